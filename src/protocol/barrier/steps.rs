//! One rank's end of the barrier, with its step buffers and pair buffers.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::{FromBytes, Immutable};

use super::layout::{BODY, FIRST_LINE, HEADER, STEP, step_before};
use crate::segment::{Ownership, SlotToken};
use crate::sys::Region;
use crate::sys::cache::prefetch_for_writing;
use crate::sys::sync::AtomicU64;

/// The step of a rank that has left its epoch. No other rank arrives at it.
const LEFT: u64 = u64::MAX / 2;

pub(crate) struct BarrierMemory {
    pub slots: usize,
    /// Two for each slot.
    pub step_buffers: Region,
    /// One for each ordered pair of slots.
    pub pair_buffers: Region,
}

pub(crate) struct Barrier {
    step_buffers: Region,
    step_buffer_bytes: usize,
    /// Where each rank's two step buffers start. Both lie within `step_buffers`, at multiples of 8.
    starts: Vec<usize>,
    pair_buffers: Region,
    pair_buffer_bytes: usize,
    /// The slots that the memory is laid out for.
    slot_count: usize,
    /// Each rank's slot, ascending.
    slots: Vec<usize>,
    rank: usize,
    epoch: u64,
    step: u64,
    /// The ranks below this have been seen to arrive at `step`.
    arrived: usize,
    _ownership: Ownership,
}

impl Barrier {
    /// The barrier of epoch 0, in which each slot is the rank of that number.
    pub fn new(token: &SlotToken, memory: BarrierMemory) -> Self {
        let BarrierMemory { slots, step_buffers, pair_buffers } = memory;
        let step_buffer_bytes = step_buffers.len() / (2 * slots);
        let pair_buffer_bytes = pair_buffers.len() / (slots * slots);
        assert!(step_buffer_bytes >= BODY && step_buffer_bytes.is_multiple_of(8));
        assert!(pair_buffer_bytes.is_multiple_of(8) && token.slot() < slots);
        Self {
            _ownership: token.own(token.slot(), &step_buffers, 2 * token.slot() * step_buffer_bytes),
            step_buffers,
            step_buffer_bytes,
            starts: (0..slots).map(|slot| 2 * slot * step_buffer_bytes).collect(),
            pair_buffers,
            pair_buffer_bytes,
            slot_count: slots,
            slots: (0..slots).collect(),
            rank: token.slot(),
            epoch: 0,
            step: step_before(0),
            arrived: slots,
        }
    }

    /// Ends this rank's epoch: it can reach no buffer until the next begins.
    pub(in crate::protocol) fn leave_epoch(&mut self) {
        self.step = LEFT;
        self.arrived = 0;
    }

    /// Goes on with the ranks whose slots `stays`. Panics unless this one does.
    ///
    /// # Safety
    /// Every live rank has [left](Self::leave_epoch) all earlier epochs, and goes on with the same slots.
    pub(in crate::protocol) unsafe fn begin_epoch(&mut self, epoch: u64, stays: impl Fn(usize) -> bool) {
        let own = self.slot();
        assert!(stays(own));
        self.slots.retain(|&slot| slot == own || stays(slot));
        self.starts = self.slots.iter().map(|slot| 2 * slot * self.step_buffer_bytes).collect();
        self.rank = self.slots.partition_point(|slot| *slot < own);
        self.epoch = epoch;
        self.step = step_before(epoch);
        self.arrived = self.slots.len();
    }

    pub(in crate::protocol) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(in crate::protocol) fn slot(&self) -> usize {
        self.slots[self.rank]
    }

    /// Each rank's slot.
    pub(in crate::protocol) fn slots(&self) -> &[usize] {
        &self.slots
    }

    pub(super) fn rank(&self) -> usize {
        self.rank
    }

    /// Panics unless all ranks have been seen to arrive. Only then may this one reach any buffer.
    #[inline(always)]
    pub(super) fn assert_all_arrived(&self) {
        assert!(self.arrived == self.starts.len());
    }

    /// The last one that this rank has arrived at.
    #[inline(always)]
    pub fn step(&self) -> u64 {
        self.step
    }

    #[inline(always)]
    fn step_buffer(&self, rank: usize, step: u64) -> usize {
        self.starts[rank] + (step & 1) as usize * self.step_buffer_bytes
    }

    #[inline(always)]
    fn word<const OFFSET: usize>(&self, rank: usize, step: u64) -> &AtomicU64 {
        const { assert!(OFFSET < BODY && OFFSET.is_multiple_of(8)) };
        // SAFETY: the step buffer is in bounds and aligned, as `starts` says, and has at least `BODY` bytes.
        unsafe { self.step_buffers.atomic_unchecked(self.step_buffer(rank, step) + OFFSET) }
    }

    /// Where a part of a step buffer's body is. Panics unless all have arrived.
    #[inline(always)]
    fn body(&self, rank: usize, step: u64, offset: usize, bytes: usize) -> usize {
        self.assert_all_arrived();
        assert!(
            (BODY..=self.step_buffer_bytes).contains(&offset) && bytes <= self.step_buffer_bytes - offset
        );
        let is_swapped = self.starts.len() == 2 && offset >= FIRST_LINE && step & 2 != 0;
        assert!(self.starts.len() != 2 || offset >= FIRST_LINE || offset + bytes <= FIRST_LINE);
        self.step_buffer(rank ^ usize::from(is_swapped), step) + offset
    }

    /// Where a part of the pair buffer that this rank holds of its pair with `other` is. Panics unless all have
    /// arrived.
    #[inline(always)]
    fn pair_buffer(&self, other: usize, offset: usize, bytes: usize) -> usize {
        let Self { pair_buffer_bytes, slot_count: slots, .. } = *self;
        self.assert_all_arrived();
        assert!(other != self.rank);
        assert!(offset <= pair_buffer_bytes && bytes <= pair_buffer_bytes - offset);
        let (row, column) = if self.step & 1 == 0 { (self.rank, other) } else { (other, self.rank) };
        (self.slots[row] * slots + self.slots[column]) * pair_buffer_bytes + offset
    }

    /// Part of this rank's step buffer for the next step. `offset` is a multiple of 8.
    #[inline(always)]
    pub fn outgoing(&mut self, offset: usize, bytes: usize) -> &mut [u8] {
        let start = self.body(self.rank, self.step + 1, offset, bytes);
        // SAFETY: in bounds, as `body` checked. All have arrived, so by the invariant nobody
        // reads it until `arrive`, which ends this borrow.
        unsafe { self.step_buffers.for_writing(start, bytes).as_mut() }
    }

    /// Part of a rank's step buffer for this step. `offset` is a multiple of 8 and of `T`'s alignment.
    #[inline(always)]
    pub fn read<T: FromBytes + Immutable>(&self, rank: usize, offset: usize, count: usize) -> &[T] {
        let start = self.body(rank, self.step, offset, count.saturating_mul(size_of::<T>()));
        // SAFETY: in bounds, as `body` checked. All have arrived, so the writer has done, and nobody
        // writes here again before this rank's next `arrive`, which ends this borrow.
        unsafe { view(&self.step_buffers, start, count) }
    }

    /// Part of the pair buffer that goes to another rank with the next step. It is the one that came from there.
    #[inline(always)]
    pub fn outgoing_to(&mut self, to: usize, offset: usize, bytes: usize) -> &mut [u8] {
        let start = self.pair_buffer(to, offset, bytes);
        // SAFETY: in bounds, as `pair_buffer` checked. From when all have arrived until `arrive` the pair buffer is
        // this rank's alone.
        unsafe { self.pair_buffers.for_writing(start, bytes).as_mut() }
    }

    /// Part of the pair buffer that came from another rank with this step.
    #[inline(always)]
    pub fn read_from<T: FromBytes + Immutable>(&self, from: usize, offset: usize, count: usize) -> &[T] {
        let start = self.pair_buffer(from, offset, count.saturating_mul(size_of::<T>()));
        // SAFETY: as in `outgoing_to`, which cannot be called during this borrow.
        unsafe { view(&self.pair_buffers, start, count) }
    }

    /// The three words with which a rank arrived at this step, once it has.
    #[inline(always)]
    pub fn header(&self, rank: usize) -> [u64; 3] {
        let step = self.step;
        [
            self.word::<HEADER>(rank, step),
            self.word::<{ HEADER + 8 }>(rank, step),
            self.word::<{ HEADER + 16 }>(rank, step),
        ]
        .map(|word| word.load(Relaxed))
    }

    #[inline(always)]
    pub fn arrive(&mut self, header: [u64; 3]) {
        self.assert_all_arrived();
        self.step += 1;
        self.arrived = 0;
        let (rank, step) = (self.rank, self.step);
        self.word::<HEADER>(rank, step).store(header[0], Relaxed);
        self.word::<{ HEADER + 8 }>(rank, step).store(header[1], Relaxed);
        self.word::<{ HEADER + 16 }>(rank, step).store(header[2], Relaxed);
        // Release: pairs with `has_arrived`. It covers what this rank wrote, and the reads of the step before.
        self.word::<STEP>(rank, step).store(step, Release);
    }

    #[inline(always)]
    pub fn has_arrived(&self, rank: usize) -> bool {
        // Acquire: pairs with `arrive`.
        rank == self.rank || self.word::<STEP>(rank, self.step).load(Acquire) == self.step
    }

    /// Whether all ranks have arrived at this step.
    #[inline(always)]
    pub fn all_arrived(&mut self) -> bool {
        while self.arrived < self.starts.len() && self.has_arrived(self.arrived) {
            self.arrived += 1;
        }
        let all_arrived = self.arrived == self.starts.len();
        if all_arrived {
            // The others are done with this rank's next buffer, and will not poll it for a moment.
            prefetch_for_writing(self.word::<STEP>(self.rank, self.step + 1));
        }
        all_arrived
    }

    /// The ranks that have not arrived at this step.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (self.arrived..self.starts.len()).filter(|&rank| !self.has_arrived(rank))
    }
}

/// # Safety
/// The values are in bounds, and nobody writes them while the result lives.
#[inline(always)]
unsafe fn view<T: FromBytes + Immutable>(region: &Region, offset: usize, count: usize) -> &[T] {
    // SAFETY: in bounds, by the caller's promise.
    let first = unsafe { region.for_reading(offset, count * size_of::<T>()) }.cast::<T>();
    assert!(first.is_aligned());
    // SAFETY: aligned, any bytes are a `T`, and the caller rules out writers.
    unsafe { NonNull::slice_from_raw_parts(first, count).as_ref() }
}
