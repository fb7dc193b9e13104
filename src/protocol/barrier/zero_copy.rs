//! Memory of which each rank owns a part, and lends it to the others for the length of a collective.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::Barrier;
use super::layout::part_offset;
use crate::sys::{Origin, Region, Word};

/// A rank's view of the others' parts.
pub(crate) struct ZeroCopyBuffer {
    /// One for each rank, of the same length.
    parts: Vec<Region>,
    rank: usize,
    /// Counts the owners that have dropped their part.
    dropped: Word,
}

/// A rank's own part.
pub(crate) struct OwnPart {
    region: Region,
    dropped: Word,
    origin: Origin,
}

impl ZeroCopyBuffer {
    /// Cuts a segment's whole mapping into a part of `bytes` for each rank. The count of dropped parts is at the offset
    /// `dropped`. Panics if anything else in this process reaches that mapping.
    pub fn new(
        mut memory: Region,
        dropped: usize,
        bytes: usize,
        barrier: &Barrier,
        origin: Origin,
    ) -> (Self, OwnPart) {
        assert!(memory.is_sole_view() && memory.starts_mapping() && dropped < part_offset(0, bytes));

        let parts: Vec<_> =
            (0..barrier.slots().len()).map(|rank| memory.part(part_offset(rank, bytes), bytes)).collect();
        // SAFETY: `part_offset` gives each part pages of its own, and nothing else reaches the mapping.
        unsafe { Self::from_parts(parts, barrier.rank(), memory.word(dropped), origin) }
    }

    /// # Safety
    /// The parts have one length and pages of their own, and nothing else in this process reaches them.
    pub(super) unsafe fn from_parts(
        parts: Vec<Region>,
        rank: usize,
        dropped: Word,
        origin: Origin,
    ) -> (Self, OwnPart) {
        let own = OwnPart { region: parts[rank].clone(), dropped: dropped.clone(), origin };
        (Self { parts, rank, dropped }, own)
    }

    /// Whether `bytes` are the whole of this rank's part.
    #[inline]
    pub fn is_own(&self, bytes: &[u8]) -> bool {
        let own = &self.parts[self.rank];
        bytes.as_ptr() == own.address(0) && bytes.len() == own.len()
    }

    /// Whether nobody can lend a part of it again.
    pub fn is_spent(&self) -> bool {
        self.dropped.load(Relaxed) >= self.parts.len() as u64
    }

    /// The length of each part.
    pub fn bytes(&self) -> usize {
        self.parts[self.rank].len()
    }

    /// What another rank has lent for this step. The result borrows the barrier, and so ends before the next.
    #[inline]
    pub fn read<'a>(&'a self, barrier: &'a Barrier, rank: usize, range: Range<usize>) -> &'a [u8] {
        barrier.assert_all_arrived();
        assert!(rank != self.rank && range.start <= range.end && range.end <= self.bytes());
        // SAFETY: in bounds, and the invariant keeps other processes from writing. In this process only `write`
        // reaches it, and that needs `&mut self`.
        let aligned = unsafe {
            self.parts[rank].for_reading(range.start & !7, range.end - (range.start & !7)).as_ref()
        };
        &aligned[range.start & 7..]
    }

    /// Overwrites what another rank has lent, from a multiple of 8. Nobody else reaches this range in this step.
    #[inline]
    pub fn write(&mut self, barrier: &Barrier, rank: usize, offset: usize, from: &[u8]) {
        barrier.assert_all_arrived();
        assert!(offset.is_multiple_of(8));
        assert!(rank != self.rank && offset <= self.bytes() && from.len() <= self.bytes() - offset);
        // SAFETY: in bounds. `&mut self` shows that no result of `read` is alive.
        unsafe { self.parts[rank].write(offset, from) };
    }

    /// If `lent` is this rank's part, moves it to private memory at the same address. Ranks that still take
    /// it for lent then neither see its changes nor change it.
    pub fn recall(&self, lent: &[u8]) {
        if self.is_own(lent) {
            // SAFETY: the part has its pages to itself, and `lent` borrows all of it, so no thread writes it.
            unsafe { self.parts[self.rank].make_private() };
        }
    }
}

impl OwnPart {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the whole region. Others write it only while it is lent through `bytes_mut`.
        unsafe { self.region.for_reading(0, self.region.len()).as_ref() }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the whole region. Others reach it only while the holder of this borrow lends it, and
        // then each byte belongs to one rank. The lender does not touch the others' bytes until the step that ends the
        // lending, so the compiler has no copy of them that could be stale.
        unsafe { self.region.for_writing(0, self.region.len()).as_mut() }
    }
}

impl Drop for OwnPart {
    fn drop(&mut self) {
        if self.origin.is_here() {
            // SAFETY: the part has its pages to itself, and is neither borrowed nor lent.
            unsafe { self.region.discard() };
            self.dropped.fetch_add(1, Relaxed);
        }
    }
}
