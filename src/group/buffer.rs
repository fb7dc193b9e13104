//! Buffers in the group's memory, which collectives use where they lie.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use zerocopy::FromBytes;

use super::Group;
use super::handle::Senders;
use super::layout::Operation;
use crate::channel::is_worth_keeping;
use crate::protocol::barrier::layout::{BODY, part_offset};
use crate::protocol::barrier::{OwnPart, ZeroCopyBuffer};
use crate::segment::layout::{Parameters, body_offset};
use crate::segment::{Kind, Place, Segment, Spec};
use crate::{Error, Message, Result};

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
    part: OwnPart,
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

impl Group {
    /// Gives every rank a [`Buffer`] of `len` zeros, up to 256 GiB. This is a collective. The memory comes from the
    /// segment folder's filesystem; if that lacks room, every rank gets an error, and the group stays usable.
    pub fn alloc<T: Message>(&mut self, len: usize) -> Result<Buffer<T>> {
        let bytes = len.checked_mul(size_of::<T>()).filter(|bytes| *bytes <= MAX_BYTES);
        let bytes = bytes.ok_or_else(|| {
            Error::Invalid(format!("a buffer holds up to 256 GiB, and not {len} {}", T::TYPE))
        })?;
        self.begin_on::<T>(Operation::Alloc, 0, len)?;
        let (segment, number) = (&self.members.segment, self.members.epoch << 48 | self.completed);
        let name = format!("buffer.{:016x}.{number:x}", segment.header().id);
        let place = Place::new(Some(segment.place().folder()), &name)?;
        let done = self.share_memory(&place, bytes);
        // Every rank tries, since the last to hold the name may die. The mappings stay.
        let _ = std::fs::remove_file(place.path());
        Ok(Buffer { part: self.end(&[], done)?, _elements: PhantomData })
    }

    fn share_memory(&mut self, place: &Place, bytes: usize) -> Result<OwnPart> {
        self.open(&[], Senders::All, |_, _| {})?;
        // Rank 0 goes first, or each would allocate it all in a race for the name.
        let first = (self.rank() == 0).then(|| self.open_buffer_segment(place, bytes));
        self.synchronise()?;
        let segment = first.unwrap_or_else(|| self.open_buffer_segment(place, bytes));
        self.steps.outgoing(BODY, 1)[0] = segment.is_ok().into();
        self.synchronise()?;
        let segment = segment?;
        if let Some(rank) = (0..self.size()).find(|rank| self.steps.read::<u8>(*rank, BODY, 1) != [1]) {
            return Err(Error::no_space(format!(
                "rank {rank} cannot map {} buffers of {bytes} bytes",
                self.size()
            )));
        }
        let (memory, origin) = (segment.region().clone(), segment.origin());
        drop(segment);
        let (shared, part) = ZeroCopyBuffer::new(memory, body_offset(0), bytes, &self.steps, origin);
        self.zero_copy_buffers.add(shared);
        Ok(part)
    }

    fn open_buffer_segment(&self, place: &Place, bytes: usize) -> Result<Segment> {
        let mut parameters = Parameters::default();
        (parameters[0], parameters[1]) = (self.size() as u64, bytes as u64);
        let (start, end) = (part_offset(0, bytes), part_offset(self.size(), bytes));
        let spec = Spec {
            // Every rank that could open the group must be able to open this.
            version: self.members.segment.header().version,
            slots: 0,
            parameters,
            bytes: end,
            allocated: vec![(body_offset(0), 8), (start, end - start)],
            flags: 0,
            group_access: self.zero_copy_buffers.group_access,
        };
        let segment = Segment::open(place.clone(), Kind::Buffer, Some(&spec), is_worth_keeping)?;
        if (segment.header().parameters, segment.header().bytes) != (parameters, end as u64) {
            return Err(segment.misfit());
        }
        segment.region().part(start, end - start).prefault();
        Ok(segment)
    }
}
