//! The bytes of a step buffer, and of the segment of a zero-copy buffer.
//!
//! ```text
//!  a step buffer:       | step: 8 | header: 24 | body |
//!
//!  a zero-copy buffer:  | the segment's header, and the count of dropped parts | rank 0's part | rank 1's | ... |
//! ```

use crate::sys::HUGE_PAGE_BYTES;

/// The last step for which this buffer's rank has arrived with it.
pub(crate) const STEP: usize = 0;
/// Three words that say what the step is part of.
pub(crate) const HEADER: usize = 8;
pub(crate) const BODY: usize = 32;
/// A pair of ranks swaps all that follows this.
pub(crate) const FIRST_LINE: usize = 64;

/// An epoch's steps follow this one.
pub(crate) const fn step_before(epoch: u64) -> u64 {
    epoch << 48
}

/// The offset of a rank's part in a zero-copy buffer's segment. No two share a page of any size in use.
pub(crate) fn part_offset(rank: usize, bytes: usize) -> usize {
    let align = if bytes >= HUGE_PAGE_BYTES / 2 { HUGE_PAGE_BYTES } else { 64 << 10 };
    align + rank * bytes.max(1).next_multiple_of(align)
}
