//! The bytes of one shard's redo log.
//!
//! ```text
//!  | commit: 64 | metadata of even commits: 64 | of odd ones: 64 | a word for each row's id | records |
//! ```

use crate::protocol::spsc::layout::BLOCK_BYTES;

/// Rows are dealt to the shards in blocks of this many, so that no two write one cache line.
pub(crate) const BLOCK_ROWS: u32 = 16;
pub(crate) const METADATA_WORDS: usize = 6;

#[inline(always)]
pub(crate) fn owner(row: u32, shards: usize) -> usize {
    if shards == 1 { 0 } else { (row / BLOCK_ROWS % shards as u32) as usize }
}

/// A shard's `n`th row.
#[inline(always)]
#[cfg_attr(loom, allow(dead_code))]
pub(crate) fn nth_row(shard: usize, n: usize, shards: usize) -> u32 {
    let block = BLOCK_ROWS as usize;
    ((n / block * shards + shard) * block + n % block) as u32
}

/// The inverse of [`nth_row`]: how many rows its owner has before this one.
#[cfg_attr(loom, allow(dead_code))]
pub(crate) fn rank(row: u32, shards: usize) -> usize {
    (row / BLOCK_ROWS / shards as u32 * BLOCK_ROWS + row % BLOCK_ROWS) as usize
}

/// Twice the number of the last commit, and one more until it has been copied out.
pub(crate) const COMMIT: usize = 0;
pub(crate) const IDS: usize = 192;

pub(crate) const fn metadata(commit: u64) -> usize {
    64 + 64 * (commit & 1) as usize
}

/// The number of rows, which follows the metadata.
pub(crate) const fn count(commit: u64) -> usize {
    metadata(commit) + 8 * METADATA_WORDS
}

/// The index of the array that the rows are in, which follows their number.
pub(crate) const fn array(commit: u64) -> usize {
    count(commit) + 8
}

/// What all arrays of a segment share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogShape {
    pub shards: usize,
    /// The most rows in one transaction.
    pub log_rows: usize,
    /// Those of the widest array.
    pub record_floats: usize,
}

impl LogShape {
    #[inline(always)]
    pub fn records(&self) -> usize {
        (IDS + 8 * self.log_rows).next_multiple_of(64)
    }

    #[inline(always)]
    pub fn log_bytes(&self) -> usize {
        (self.records() + 4 * self.log_rows * self.record_floats).next_multiple_of(BLOCK_BYTES)
    }
}

/// Rows of one width. The log only copies their values, which may be any 32-bit words.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ArrayShape {
    /// Its place among the segment's arrays.
    pub index: usize,
    pub rows: usize,
    pub columns: usize,
    pub state_columns: usize,
}

impl ArrayShape {
    /// A record is a row's values, and then its state.
    #[inline(always)]
    pub fn record_floats(&self) -> usize {
        self.columns + self.state_columns
    }
}
