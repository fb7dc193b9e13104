//! Buffers in the group's memory, which collectives use where they lie.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Index, IndexMut};

use zerocopy::FromBytes;

use super::Group;
use super::layout::{Operation, part_offset};
use super::meeting::Senders;
use crate::ring::layout::sheet::BODY;
use crate::ring::{Arena, Part};
use crate::segment::layout::{Parameters, body_offset};
use crate::segment::{Blueprint, Kind, Place, Segment};
use crate::{Error, Message, Result};

/// Up to this, a copy costs less than the step that ends a loan.
const COPIED_BYTES: usize = 1 << 10;
const MAX_BYTES: usize = 1 << 38;

/// A slice in the group's memory, from [`Group::alloc`].
///
/// When the ranks that send in a collective each give the whole of their buffer, the others read it where it
/// lies. A part of a buffer counts as ordinary memory, and so does the whole after a regroup. A forked child
/// shares it, and must not write it.
///
/// ```
/// use ringshard::group::{Group, Reduction};
///
/// let mut group = Group::named("doc-buffer").join(1)?;
/// let mut gradients = group.alloc::<f32>(100_000)?;
/// gradients.fill(0.5);
/// group.all_reduce(&mut gradients, Reduction::Mean)?;
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Buffer<T> {
    part: Part,
    _elements: PhantomData<T>,
}

impl<T: Message> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        <[T]>::ref_from_bytes(self.part.bytes()).expect("a part starts on a page, and holds whole elements")
    }
}

impl<T: Message> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        <[T]>::mut_from_bytes(self.part.bytes_mut())
            .expect("a part starts on a page, and holds whole elements")
    }
}

impl<T: Message> std::fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Buffer of {} {}", self.len(), T::TYPE)
    }
}

/// The arenas of which some rank may still lend its part, each with its number.
#[derive(Default)]
pub(super) struct Arenas {
    all: Vec<(u16, Arena)>,
    last_number: u16,
    pub group_access: bool,
}

impl Arenas {
    /// The number under which to lend `source`, or zero.
    #[inline]
    pub fn loan(&self, source: &[u8]) -> u16 {
        let lent = self
            .all
            .iter()
            .take_while(|_| source.len() > COPIED_BYTES)
            .find(|(_, arena)| arena.is_own(source));
        lent.map_or(0, |(number, _)| *number)
    }

    pub fn find(&self, number: u16) -> Option<usize> {
        self.all.iter().position(|(found, _)| *found == number)
    }

    pub fn recall(&self, source: &[u8]) {
        self.all.iter().for_each(|(_, arena)| arena.recall(source));
    }

    pub fn clear(&mut self) {
        (self.all, self.last_number) = (Vec::new(), 0);
    }

    fn add(&mut self, arena: Arena) {
        self.last_number = self.last_number.wrapping_add(1).max(1);
        self.all.retain(|(number, arena)| *number != self.last_number && !arena.is_spent());
        self.all.push((self.last_number, arena));
    }
}

impl Index<usize> for Arenas {
    type Output = Arena;

    fn index(&self, index: usize) -> &Arena {
        &self.all[index].1
    }
}

impl IndexMut<usize> for Arenas {
    fn index_mut(&mut self, index: usize) -> &mut Arena {
        &mut self.all[index].1
    }
}

impl Group {
    /// Gives every rank a [`Buffer`] of `len` zeros, up to 256 GiB. This is a collective. The memory comes from the
    /// segment folder's filesystem; if that lacks room, every rank gets an error, and the group stays usable.
    pub fn alloc<T: Message>(&mut self, len: usize) -> Result<Buffer<T>> {
        let bytes = len.checked_mul(size_of::<T>()).filter(|bytes| *bytes <= MAX_BYTES);
        let bytes = bytes.ok_or_else(|| {
            Error::Invalid(format!("a buffer holds up to 256 GiB, and not {len} {}", T::TYPE))
        })?;
        self.begin_on::<T>(Operation::Alloc, 0, len)?;
        let (segment, number) = (&self.roll.segment, self.roll.epoch << 48 | self.completed);
        let name = format!("buffer.{:016x}.{number:x}", segment.header().id);
        let place = Place::new(Some(segment.place().folder()), &name)?;
        let done = self.share_memory(&place, bytes);
        // Every rank tries, since the last to hold the name may die. The mappings stay.
        let _ = std::fs::remove_file(place.path());
        Ok(Buffer { part: self.end(&[], done)?, _elements: PhantomData })
    }

    fn share_memory(&mut self, place: &Place, bytes: usize) -> Result<Part> {
        self.open(&[], Senders::All, |_, _| {})?;
        // Rank 0 goes first, or each would allocate it all in a race for the name.
        let first = (self.rank() == 0).then(|| self.open_arena(place, bytes));
        self.meet()?;
        let segment = first.unwrap_or_else(|| self.open_arena(place, bytes));
        self.steps.draft(BODY, 1)[0] = segment.is_ok().into();
        self.meet()?;
        let segment = segment?;
        if let Some(rank) = (0..self.size()).find(|rank| self.steps.read::<u8>(*rank, BODY, 1) != [1]) {
            return Err(Error::no_space(format!(
                "rank {rank} cannot map {} buffers of {bytes} bytes",
                self.size()
            )));
        }
        let parts =
            (0..self.size()).map(|rank| segment.region().part(part_offset(rank, bytes), bytes)).collect();
        let (arena, part) =
            Arena::new(parts, self.rank(), segment.region().word(body_offset(0)), segment.origin());
        self.arenas.add(arena);
        Ok(part)
    }

    fn open_arena(&self, place: &Place, bytes: usize) -> Result<Segment> {
        let mut parameters = Parameters::default();
        (parameters[0], parameters[1]) = (self.size() as u64, bytes as u64);
        let (start, end) = (part_offset(0, bytes), part_offset(self.size(), bytes));
        let blueprint = Blueprint {
            slots: 0,
            parameters,
            bytes: end,
            allocated: vec![(body_offset(0), 8), (start, end - start)],
            durable: false,
            group_access: self.arenas.group_access,
        };
        let segment = Segment::open(place.clone(), Kind::Buffer, Some(&blueprint), |_| false)?;
        if (segment.header().parameters, segment.header().bytes) != (parameters, end as u64) {
            return Err(segment.misfit());
        }
        segment.region().part(start, end - start).prefault();
        Ok(segment)
    }
}
