//! The sending end of a ring: claim, write in place, and commit or abort.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, Release};

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use super::broadcast::BroadcastGate;
use super::cursor::Room;
use super::data::Data;
use super::lane::LaneGate;
use super::layout::OVERHEAD_BYTES;
use super::{Bell, Look, Patience, Waiter};
use crate::message::record::{HEADER_BYTES, Header, PADDING, stride};
use crate::sys::cache::prefetch_for_writing;
use crate::sys::sync::AtomicU64;
use crate::sys::{Origin, Region};
use crate::{Error, Result};

/// Stores complete in order, so a line that the receiver still shares would stall all behind it.
const WRITE_AHEAD_BYTES: usize = 1024;

/// What tells a writer how far it may go, and hears how far it has gone.
#[repr(u8)]
pub(super) enum Gate {
    Lane(LaneGate),
    Broadcast(BroadcastGate),
}

pub(crate) struct Writer {
    data: Data,
    /// Where the next record goes. The header there is never ready.
    tail: u64,
    /// The bytes from the tail up to here are ours, and lie within one lap. It may be stale, and so
    /// too low.
    limit: u64,
    /// Every payload's alignment, less one.
    align_mask: u64,
    origin: Origin,
    gate: Gate,
    /// Where the receivers sleep.
    bell: Bell,
    room: Room,
    /// The head that makes it worth going on, after a failure to make room.
    wanted: u64,
}

impl Writer {
    pub(super) fn new(data: Data, tail: u64, gate: Gate, bell: Bell, room: Room, origin: Origin) -> Self {
        // A predecessor may have died inside a claim.
        data.header_word(tail).store(0, Relaxed);
        Self { data, tail, limit: tail, align_mask: 7, origin, gate, bell, room, wanted: 0 }
    }

    /// Aligns every payload to at least `align`.
    pub fn aligned(self, align: usize) -> Self {
        Self { align_mask: self.align_mask | (align as u64 - 1), ..self }
    }

    pub fn position(&self) -> u64 {
        self.tail
    }

    pub fn max_payload_bytes(&self) -> usize {
        self.data.capacity() as usize - OVERHEAD_BYTES
    }

    #[cfg(feature = "binding")]
    pub fn memory(&self) -> *const [u8] {
        std::ptr::slice_from_raw_parts(self.data.region().address(0), self.data.region().len())
    }

    pub fn room_bell(&self) -> &Bell {
        &self.room.bell
    }

    /// The padding that would align the next payload.
    #[inline(always)]
    fn misalignment(&self, align: usize) -> u64 {
        (self.tail + HEADER_BYTES as u64).wrapping_neg() & (self.align_mask | (align as u64 - 1))
    }

    /// Whether a payload can be written at once. If not, [`make_room`](Self::make_room) may help.
    #[inline(always)]
    pub fn fits(&self, bytes: usize, align: usize) -> bool {
        self.has_room(bytes) && self.misalignment(align) == 0
    }

    #[inline(always)]
    fn has_room(&self, bytes: usize) -> bool {
        bytes <= isize::MAX as usize
            && self.tail + (stride(bytes) + HEADER_BYTES) as u64 <= self.limit
            && self.origin.is_here()
    }

    /// Whether payloads of this alignment never need padding.
    pub fn is_always_aligned(&self, align: usize) -> bool {
        (self.align_mask | (align as u64 - 1)) == 7
    }

    /// Looks at the receivers, and commits what padding is needed. Returns whether the payload fits.
    pub fn make_room(&mut self, bytes: usize, align: usize) -> Result<bool> {
        if !self.origin.is_here() {
            return Err(Error::Forked);
        }
        if bytes > self.max_payload_bytes() {
            let needed =
                bytes.saturating_add(OVERHEAD_BYTES).checked_next_power_of_two().unwrap_or(usize::MAX);
            return Err(Error::TooLarge { bytes, capacity: self.data.capacity() as usize, needed });
        }
        loop {
            let start = self.tail + self.misalignment(align);
            let end = start + (stride(bytes) + HEADER_BYTES) as u64;
            let lap_end = self.data.lap_end(self.tail);
            if end <= lap_end {
                if end > self.limit && !self.secure(end) {
                    return Ok(false);
                }
                if start > self.tail {
                    self.pad_to(start);
                }
                return Ok(true);
            }
            // The padding at a lap's end is committed by itself. A record of over half the capacity
            // may need the very bytes that it takes, once the receiver has passed them.
            if !self.secure(lap_end + HEADER_BYTES as u64) {
                return Ok(false);
            }
            self.pad_to(lap_end);
            self.bell.ring();
        }
    }

    /// Makes the bytes up to `end` ours, or else asks to be woken.
    fn secure(&mut self, end: u64) -> bool {
        let capacity = self.data.capacity();
        let free_until = match &mut self.gate {
            Gate::Lane(lane) => lane.free_until(self.tail, end, capacity),
            Gate::Broadcast(ring) => ring.free_until(self.tail, end, capacity),
        };
        // The second bound makes `fits` refuse whatever `make_room` would.
        let largest = self.tail + (stride(self.max_payload_bytes()) + HEADER_BYTES) as u64;
        self.limit = free_until.min(largest.max(end)).min(self.data.lap_end(self.tail));
        if free_until < end {
            // Going on at the first free byte would cost a wake, or a cache miss, for each message.
            self.wanted = (end - capacity).max(self.tail.saturating_sub(capacity / 2));
            self.room.want(self.wanted);
        }
        free_until >= end
    }

    /// The position before which every receiver has released everything.
    pub fn head(&self) -> u64 {
        match &self.gate {
            Gate::Lane(lane) => lane.cursor.head(),
            Gate::Broadcast(ring) => ring.slowest().map_or(self.tail, |(_, head)| head),
        }
    }

    /// Waits until the payload fits. Returns false if patience runs out. `survey` is called on every
    /// look but a glance, and ends the wait by failing.
    pub fn await_room(
        &mut self,
        waiter: &mut Waiter,
        bytes: usize,
        align: usize,
        patience: Patience,
        mut survey: impl FnMut(Look) -> Result<()>,
    ) -> Result<bool> {
        if self.make_room(bytes, align)? {
            return Ok(true);
        }
        let found = waiter.until(patience, |look| {
            if look != Look::Glance {
                survey(look)?;
            }
            // A probe settles for any room, in case the receiver has stopped short of `wanted`.
            let mut settles = look == Look::Probe;
            // A try that fails may raise `wanted`. The head is then read again, since a receiver
            // that got there first did not ring.
            while std::mem::take(&mut settles) || self.head() >= self.wanted {
                if self.make_room(bytes, align)? {
                    return Ok(Some(()));
                }
            }
            Ok(None)
        })?;
        Ok(found.is_some() || self.make_room(bytes, align)?)
    }

    /// The receiver that is furthest behind: its index, and how many messages it keeps.
    pub fn slowest(&self) -> Option<(usize, u64)> {
        match &self.gate {
            Gate::Lane(lane) => Some((0, lane.cursor.kept())),
            Gate::Broadcast(ring) => ring.slowest().map(|(index, _)| (index, ring.kept(index))),
        }
    }

    fn pad_to(&mut self, end: u64) {
        let padding = Header::committed(PADDING, (end - self.tail) as usize - HEADER_BYTES);
        put(self.data.header_word(self.tail), padding, self.data.header_word(end));
        self.tail = end;
    }

    /// Commits the record at the tail, after `write` has had its payload's offset. Whatever is needed is
    /// loaded first: the compiler must assume that a store to the ring changes `self`.
    ///
    /// # Safety
    /// There is [room](Self::has_room) for the payload.
    #[inline(always)]
    unsafe fn commit(&mut self, type_id: i32, bytes: usize, write: impl FnOnce(&Region, usize)) {
        let (region, start, stride) = (self.data.region(), self.tail, stride(bytes));
        let (offset, end) = (self.data.offset(start), start + stride as u64);
        // SAFETY: the record and the header after it end by the limit, which is within this lap.
        let (header, next) =
            unsafe { (region.atomic_unchecked(offset), region.atomic_unchecked(offset + stride)) };
        let ahead = region.address(offset + stride + WRITE_AHEAD_BYTES);
        write(region, offset + HEADER_BYTES);
        put(header, Header::committed(type_id, bytes), next);
        self.tail = end;
        match &mut self.gate {
            Gate::Lane(lane) => lane.committed(end),
            Gate::Broadcast(ring) => ring.committed(start),
        }
        self.bell.ring();
        prefetch_for_writing(ahead);
    }

    /// Sends a copy of `payload`, if it [fits](Self::fits).
    #[cfg(all(test, loom))]
    pub fn write(&mut self, type_id: i32, payload: &[u8], align: usize) -> bool {
        self.misalignment(align) == 0 && self.write_here(type_id, payload)
    }

    /// Sends a copy of `payload` if there is room, wherever the tail is.
    #[inline(always)]
    pub fn write_here(&mut self, type_id: i32, payload: &[u8]) -> bool {
        let fits = self.has_room(payload.len());
        if fits {
            // SAFETY: it ends before the limit, so it is in bounds, and no receiver is reading it.
            unsafe { self.commit(type_id, payload.len(), |region, offset| region.write(offset, payload)) };
        }
        fits
    }

    /// Claims a payload, if it [fits](Self::fits).
    #[inline(always)]
    pub fn reserve(&mut self, type_id: i32, bytes: usize, align: usize) -> Option<Reserved<'_, [u8]>> {
        if !self.fits(bytes, align) {
            return None;
        }
        self.data.header_word(self.tail).store(Header::claimed(type_id, bytes).0, Relaxed);
        // SAFETY: it ends before the limit, so it is in bounds.
        let value =
            unsafe { self.data.region().for_writing(self.data.offset(self.tail) + HEADER_BYTES, bytes) };
        Some(Reserved { claim: OpenClaim(self), value, type_id, bytes, _borrow: PhantomData })
    }
}

/// Commits a record. `next` is the header of the one after it.
#[inline(always)]
fn put(word: &AtomicU64, header: Header, next: &AtomicU64) {
    next.store(0, Relaxed);
    // Release: pairs with `Data::header`. This store is the commit.
    word.store(header.0, Release);
}

/// Clears the sign of an open claim when dropped.
struct OpenClaim<'a>(&'a mut Writer);

impl Drop for OpenClaim<'_> {
    fn drop(&mut self) {
        if self.0.origin.is_here() {
            self.0.data.header_word(self.0.tail).store(0, Relaxed);
        }
    }
}

/// A claimed payload. Until the commit nobody else knows of it, so to drop or leak it is to abort.
pub(crate) struct Reserved<'a, T: ?Sized> {
    claim: OpenClaim<'a>,
    /// Within the payload.
    value: NonNull<T>,
    type_id: i32,
    /// The payload's size. It only ever shrinks.
    bytes: usize,
    _borrow: PhantomData<&'a mut T>,
}

// SAFETY: it acts as a `&mut T` and a `&mut Writer`.
unsafe impl<T: ?Sized + Send> Send for Reserved<'_, T> {}

impl<'a> Reserved<'a, [u8]> {
    /// Views the first `bytes` of the payload as a `T`, if their size and alignment are right.
    #[inline(always)]
    pub fn cast<T: FromBytes + IntoBytes + KnownLayout + ?Sized>(
        mut self,
        bytes: usize,
    ) -> Option<Reserved<'a, T>> {
        let value = NonNull::from(T::mut_from_bytes(&mut self[..bytes]).ok()?);
        Some(Reserved {
            claim: self.claim,
            value,
            type_id: self.type_id,
            bytes: self.bytes,
            _borrow: PhantomData,
        })
    }
}

impl<T: ?Sized> Reserved<'_, T> {
    /// Commits at most the first `bytes` of the payload. In a forked child it does nothing.
    #[inline(always)]
    pub fn commit(self, bytes: usize) {
        let mut claim = std::mem::ManuallyDrop::new(self.claim);
        if claim.0.origin.is_here() {
            // SAFETY: `self.bytes` fitted, and the claim has borrowed the writer since.
            unsafe { claim.0.commit(self.type_id, bytes.min(self.bytes), |_, _| {}) };
        }
    }
}

impl<T: ?Sized> Deref for Reserved<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the payload is mapped while the writer lives, is valid for any bits, and is ours
        // until the commit, which consumes `self`.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for Reserved<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { self.value.as_mut() }
    }
}
