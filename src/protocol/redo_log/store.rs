//! One array of a served table's rows, and reading it through the seqlocks.

#![cfg_attr(loom, allow(dead_code, reason = "the models use a part"))]

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::layout::{self, ArrayShape, COMMIT, IDS, LogShape, METADATA_WORDS};
use crate::sys::sync::{AtomicU64, fence};
use crate::sys::{Floats, Region};

pub(crate) type Metadata = [u64; METADATA_WORDS];

/// While a row is copied, the one this many places on is fetched.
const LOOKAHEAD: usize = 12;
/// The first lines of this many later rows are fetched together.
const FIRST_LINES: usize = 32;

/// An array of rows, with the seqlock versions and the logs that it shares with the others of its segment.
#[derive(Clone)]
pub(crate) struct Store {
    pub(super) log: LogShape,
    pub(super) shape: ArrayShape,
    /// The number of seqlock versions. A row has the one of its id modulo this, and all rows that share one have one
    /// owner.
    version_count: u64,
    /// 2⁶⁴ over that, rounded up, for Lemire's remainder without a division.
    reciprocal: u64,
    versions: Region,
    pub(super) logs: Region,
    pub(super) values: Floats,
    pub(super) states: Floats,
    /// The same memory as `logs`.
    pub(super) records: Floats,
    prefers_bursts: bool,
}

impl Store {
    /// `regions` are the versions, the logs, the values and the states, as long as the shapes say.
    pub fn new(log: LogShape, shape: ArrayShape, [versions, logs, values, states]: [Region; 4]) -> Self {
        let version_count = versions.len() as u64 / 8;
        // So rows that share a version are in the same place of the cycle in which blocks are dealt to the shards.
        assert!(
            log.shards == 1
                || version_count.is_multiple_of(u64::from(layout::BLOCK_ROWS) * log.shards as u64)
        );
        assert!(shape.record_floats() <= log.record_floats);
        let reciprocal = (u64::MAX / version_count).wrapping_add(1);
        let (values, states, records) = (Floats::new(values), Floats::new(states), Floats::new(logs.clone()));
        let prefers_bursts = crate::sys::cache::prefers_bursts();
        Self {
            log,
            shape,
            version_count,
            reciprocal,
            versions,
            logs,
            values,
            states,
            records,
            prefers_bursts,
        }
    }

    #[inline(always)]
    pub fn shape(&self) -> &ArrayShape {
        &self.shape
    }

    #[inline(always)]
    pub fn log(&self) -> &LogShape {
        &self.log
    }

    /// Every row's optimizer state. Unless the shards are idle, a copy may be torn.
    pub fn states(&self) -> &Floats {
        &self.states
    }

    /// Every row's values, likewise.
    #[inline(always)]
    pub fn values(&self) -> &Floats {
        &self.values
    }

    /// The number of the shard's last commit, if the rows have it.
    pub fn copied_out(&self, shard: usize) -> Option<u64> {
        Some(self.commit_word(shard)).filter(|word| word & 1 == 0).map(|word| word >> 1)
    }

    /// The index of the array that one of the last two commits changed.
    pub fn array(&self, shard: usize, commit: u64) -> usize {
        self.word(shard, layout::array(commit)).load(Relaxed) as usize
    }

    pub(super) fn commit_word(&self, shard: usize) -> u64 {
        // Acquire: pairs with both stores, in `RedoLog::seal` and `copy_out`.
        self.word(shard, COMMIT).load(Acquire)
    }

    #[inline(always)]
    pub fn owner(&self, row: u32) -> usize {
        layout::owner(row, self.log.shards)
    }

    #[inline(always)]
    pub(super) fn version(&self, row: u32) -> &AtomicU64 {
        let fraction = self.reciprocal.wrapping_mul(row.into());
        self.versions.atomic(8 * ((u128::from(fraction) * u128::from(self.version_count)) >> 64) as usize)
    }

    #[inline(always)]
    pub(super) fn word(&self, shard: usize, offset: usize) -> &AtomicU64 {
        self.logs.atomic(shard * self.log.log_bytes() + offset)
    }

    /// Where a record starts among the logs' floats.
    #[inline(always)]
    pub(super) fn record(&self, shard: usize, index: usize) -> usize {
        (shard * self.log.log_bytes() + self.log.records()) / 4 + index * self.shape.record_floats()
    }

    /// The rows of a commit that has not been copied out.
    pub(super) fn logged(&self, shard: usize, commit: u64) -> impl Iterator<Item = u32> {
        let count = (self.word(shard, layout::count(commit)).load(Relaxed) as usize).min(self.log.log_rows);
        (0..count).map(move |index| self.word(shard, IDS + 8 * index).load(Relaxed) as u32)
    }

    /// The shard's last commit and its metadata. While the shard runs, that may be mixed with a later one.
    pub fn metadata(&self, shard: usize) -> (u64, Metadata) {
        let commit = self.commit_word(shard) >> 1;
        (
            commit,
            std::array::from_fn(|index| self.word(shard, layout::metadata(commit) + 8 * index).load(Relaxed)),
        )
    }

    /// Sets the metadata of a table that nobody else has yet.
    pub fn initialise_metadata(&self, shard: usize, metadata: Metadata) {
        self.logs.store(
            shard * self.log.log_bytes() + layout::metadata(0),
            zerocopy::IntoBytes::as_bytes(&metadata),
        );
    }

    /// Fetches the first line of each of these rows, where a [burst](crate::sys::cache::prefers_bursts) pays. In a large table each
    /// misses the TLB. Any id is harmless.
    #[inline(always)]
    pub fn prefetch_first_lines(&self, rows: &[u32], with_state: bool) {
        if !self.prefers_bursts {
            return;
        }
        for &row in rows {
            self.values.prefetch_line(row as usize * self.shape.columns);
            if with_state {
                self.states.prefetch_line(row as usize * self.shape.state_columns);
            }
        }
    }

    /// Starts to fetch the rows that will be [read](Self::read) after `rows[index]`. Any id is harmless. `columns` is their
    /// width, which the caller may know as a constant.
    #[inline(always)]
    pub fn prefetch_after(&self, rows: &[u32], index: usize, columns: usize) {
        if index.is_multiple_of(FIRST_LINES) {
            let start = if index == 0 { 0 } else { rows.len().min(index + FIRST_LINES) };
            self.prefetch_first_lines(&rows[start..rows.len().min(index + 2 * FIRST_LINES)], false);
        }
        if let Some(&row) = rows.get(index + LOOKAHEAD) {
            crate::sys::cache::prefetch(self.version(row));
            self.values.prefetch(row as usize * columns, columns.min(256), false);
        }
    }

    /// Copies out a row as of one commit. `into` is as long as one.
    #[inline(always)]
    pub fn read(&self, row: u32, into: &mut [f32]) {
        let seqlock = self.version(row);
        loop {
            // Acquire: pairs with `RedoLog::set_versions`.
            let version = seqlock.load(Acquire);
            if version & 1 == 0 || !self.read_logged(row, version >> 1, into) {
                self.values.load(row as usize * self.shape.columns, into);
            }
            // Pairs with the fences in `copy_out`: if the copy has anything written later, the version has changed.
            fence(Acquire);
            if seqlock.load(Relaxed) == version {
                return;
            }
        }
    }

    #[cold]
    fn read_logged(&self, row: u32, commit: u64, into: &mut [f32]) -> bool {
        let shard = self.owner(row);
        let index = self.logged(shard, commit).position(|logged| logged == row);
        let Some(index) = index.filter(|_| self.array(shard, commit) == self.shape.index) else {
            return false;
        };
        self.records.load(self.record(shard, index), into);
        true
    }
}
