//! Ranks that take steps together, and show each other a sheet of bytes at each.
//!
//! A rank has two sheets, for odd and even steps. It drafts the next one, posts it by storing the step's
//! number in the sheet's first word, and waits until all ranks have. They have then met, and each may read
//! all the sheets of this step until it posts again.
//!
//! The sheet that a rank drafts for step `s + 1` was last read after meeting `s - 1`. It drafts only after
//! meeting `s`, which every reader posted when it was done. So a sheet is never read and written at once.
//!
//! A core writes fastest to the lines that it has just read, since it then owns them. So the two ranks of a pair
//! swap their sheets, all but the first line, after every second step. For larger groups there are tiles: every two
//! ranks have two, which they swap at every step. A rank reads the one that it is handed, and drafts in that same one.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::{FromBytes, Immutable};

use super::layout::sheet::{self, BODY, FIRST_LINE, HEADING, STEP};
use crate::sys::Region;
use crate::sys::cache::prefetch_for_writing;
use crate::sys::sync::AtomicU64;

pub(crate) struct Lockstep {
    /// Two for each slot. The caller sees to it that each slot has one `Lockstep`.
    sheets: Region,
    sheet_bytes: usize,
    /// Where each rank's two sheets start. Both lie within `sheets`, at multiples of 8.
    starts: Vec<usize>,
    /// One for each ordered pair of slots, with the size of one and the number of slots.
    tiles: (Region, usize, usize),
    slots: Vec<usize>,
    rank: usize,
    step: u64,
    /// The ranks below this have been seen to post `step`.
    arrived: usize,
}

impl Lockstep {
    /// `slots` has each rank's. Nobody may still be reading the sheets of an earlier `epoch`.
    pub fn new(sheets: Region, sheet_bytes: usize, slots: &[usize], rank: usize, epoch: u64) -> Self {
        assert!(sheet_bytes >= BODY && sheet_bytes.is_multiple_of(8));
        assert!(slots.is_sorted_by(|a, b| a < b) && rank < slots.len());
        assert!(slots.iter().all(|slot| *slot < sheets.len() / sheet_bytes / 2));
        let starts = slots.iter().map(|slot| 2 * slot * sheet_bytes).collect();
        Self {
            tiles: (sheets.part(0, 0), 0, 0),
            slots: slots.to_vec(),
            sheets,
            sheet_bytes,
            starts,
            rank,
            step: sheet::step_before(epoch),
            arrived: slots.len(),
        }
    }

    pub fn with_tiles(self, tiles: Region, tile_bytes: usize, slots: usize) -> Self {
        assert!(tile_bytes.is_multiple_of(8) && tiles.len() == slots * slots * tile_bytes);
        assert!(self.slots.iter().all(|slot| *slot < slots));
        Self { tiles: (tiles, tile_bytes, slots), ..self }
    }

    /// The last one posted.
    #[inline(always)]
    pub fn step(&self) -> u64 {
        self.step
    }

    #[inline(always)]
    fn sheet(&self, rank: usize, step: u64) -> usize {
        self.starts[rank] + (step & 1) as usize * self.sheet_bytes
    }

    #[inline(always)]
    fn word<const OFFSET: usize>(&self, rank: usize, step: u64) -> &AtomicU64 {
        const { assert!(OFFSET < BODY && OFFSET.is_multiple_of(8)) };
        // SAFETY: the sheet is in bounds and aligned, as `starts` says, and has at least `BODY` bytes.
        unsafe { self.sheets.atomic_unchecked(self.sheet(rank, step) + OFFSET) }
    }

    /// Where a part of a sheet's body is. Panics unless the ranks have met.
    #[inline(always)]
    fn body(&self, rank: usize, step: u64, offset: usize, bytes: usize) -> usize {
        assert!(self.arrived == self.starts.len());
        assert!((BODY..=self.sheet_bytes).contains(&offset) && bytes <= self.sheet_bytes - offset);
        let is_swapped = self.starts.len() == 2 && offset >= FIRST_LINE && step & 2 != 0;
        assert!(self.starts.len() != 2 || offset >= FIRST_LINE || offset + bytes <= FIRST_LINE);
        self.sheet(rank ^ usize::from(is_swapped), step) + offset
    }

    /// Where a part of the tile that this rank holds of its pair with `other` is. Panics unless the ranks have met.
    #[inline(always)]
    fn tile(&self, other: usize, offset: usize, bytes: usize) -> usize {
        let (_, tile_bytes, slots) = self.tiles;
        assert!(self.arrived == self.starts.len() && other != self.rank);
        assert!(offset <= tile_bytes && bytes <= tile_bytes - offset);
        let (row, column) = if self.step & 1 == 0 { (self.rank, other) } else { (other, self.rank) };
        (self.slots[row] * slots + self.slots[column]) * tile_bytes + offset
    }

    /// Part of this rank's sheet for the next step. `offset` is a multiple of 8.
    #[inline(always)]
    pub fn draft(&mut self, offset: usize, bytes: usize) -> &mut [u8] {
        let start = self.body(self.rank, self.step + 1, offset, bytes);
        // SAFETY: in bounds, as `body` checked. The ranks have met, so by the module's argument nobody
        // reads it until `post`, which ends this borrow.
        unsafe { self.sheets.for_writing(start, bytes).as_mut() }
    }

    /// Part of a rank's sheet for this step. `offset` is a multiple of 8 and of `T`'s alignment.
    #[inline(always)]
    pub fn read<T: FromBytes + Immutable>(&self, rank: usize, offset: usize, count: usize) -> &[T] {
        let start = self.body(rank, self.step, offset, count.saturating_mul(size_of::<T>()));
        // SAFETY: in bounds, as `body` checked. The ranks have met, so the writer has done, and nobody
        // writes here again before this rank's next `post`, which ends this borrow.
        unsafe { view(&self.sheets, start, count) }
    }

    /// Part of the tile that goes to another rank with the next step. It is the one that came from there.
    #[inline(always)]
    pub fn draft_tile(&mut self, to: usize, offset: usize, bytes: usize) -> &mut [u8] {
        let start = self.tile(to, offset, bytes);
        // SAFETY: in bounds, as `tile` checked. From the meeting until `post` the tile is this rank's alone.
        unsafe { self.tiles.0.for_writing(start, bytes).as_mut() }
    }

    /// Part of the tile that came from another rank with this step.
    #[inline(always)]
    pub fn read_tile<T: FromBytes + Immutable>(&self, from: usize, offset: usize, count: usize) -> &[T] {
        let start = self.tile(from, offset, count.saturating_mul(size_of::<T>()));
        // SAFETY: as in `draft_tile`, which cannot be called during this borrow.
        unsafe { view(&self.tiles.0, start, count) }
    }

    /// The three words that a rank posted with this step, once it has.
    #[inline(always)]
    pub fn heading(&self, rank: usize) -> [u64; 3] {
        let step = self.step;
        [
            self.word::<HEADING>(rank, step),
            self.word::<{ HEADING + 8 }>(rank, step),
            self.word::<{ HEADING + 16 }>(rank, step),
        ]
        .map(|word| word.load(Relaxed))
    }

    #[inline(always)]
    pub fn post(&mut self, heading: [u64; 3]) {
        assert!(self.arrived == self.starts.len());
        (self.step, self.arrived) = (self.step + 1, 0);
        let (rank, step) = (self.rank, self.step);
        self.word::<HEADING>(rank, step).store(heading[0], Relaxed);
        self.word::<{ HEADING + 8 }>(rank, step).store(heading[1], Relaxed);
        self.word::<{ HEADING + 16 }>(rank, step).store(heading[2], Relaxed);
        // Release: pairs with `has_posted`. It covers the draft, and the reads of the step before.
        self.word::<STEP>(rank, step).store(step, Release);
    }

    #[inline(always)]
    pub fn has_posted(&self, rank: usize) -> bool {
        // Acquire: pairs with `post`.
        rank == self.rank || self.word::<STEP>(rank, self.step).load(Acquire) == self.step
    }

    /// Whether all ranks have posted this step.
    #[inline(always)]
    pub fn have_met(&mut self) -> bool {
        while self.arrived < self.starts.len() && self.has_posted(self.arrived) {
            self.arrived += 1;
        }
        let have_met = self.arrived == self.starts.len();
        if have_met {
            // The others have done with it, and will not poll it for a moment.
            prefetch_for_writing(self.word::<STEP>(self.rank, self.step + 1));
        }
        have_met
    }

    /// The ranks that have not posted this step.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (self.arrived..self.starts.len()).filter(|&rank| !self.has_posted(rank))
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
