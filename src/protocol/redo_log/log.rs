//! A served table's rows, and each shard's log.

#![cfg_attr(loom, allow(dead_code, reason = "the models use a part"))]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{self, COMMIT, IDS, LogShape, METADATA_WORDS};
use crate::segment::{Ownership, SlotToken};
use crate::sys::sync::{AtomicU64, fence};
use crate::sys::{Floats, Region};

pub(crate) type Metadata = [u64; METADATA_WORDS];

/// The memory of a table that is split by rows.
#[derive(Clone)]
pub(crate) struct Store {
    shape: LogShape,
    /// The number of seqlock versions. A row has the one of its id modulo this, and all rows that share one have one
    /// owner.
    version_count: u32,
    versions: Region,
    logs: Region,
    values: Floats,
    states: Floats,
    /// The same memory as `logs`.
    records: Floats,
}

impl Store {
    /// `regions` are the versions, the logs, the values and the states, as long as `shape` says.
    pub fn new(shape: LogShape, [versions, logs, values, states]: [Region; 4]) -> Self {
        // So rows that share a version are in the same place of the cycle in which blocks are dealt to the shards.
        assert!(
            shape.shards == 1
                || (versions.len() / 8).is_multiple_of(layout::BLOCK_ROWS as usize * shape.shards)
        );
        let (values, states, records) = (Floats::new(values), Floats::new(states), Floats::new(logs.clone()));
        Self { shape, version_count: (versions.len() / 8) as u32, versions, logs, values, states, records }
    }

    #[inline(always)]
    pub fn shape(&self) -> &LogShape {
        &self.shape
    }

    /// Every row's optimizer state. Unless the shards are idle, a copy may be torn.
    pub fn states(&self) -> &Floats {
        &self.states
    }

    #[cfg(all(test, loom))]
    pub(super) fn values(&self) -> &Floats {
        &self.values
    }

    /// Whether `recover` would find this commit copied out.
    #[cfg(all(test, loom))]
    pub(super) fn is_copied_out(&self, shard: usize, commit: u64) -> bool {
        self.commit_word(shard) == commit << 1
    }

    fn commit_word(&self, shard: usize) -> u64 {
        // Acquire: pairs with both stores, in `RedoLog::seal` and `copy_out`.
        self.word(shard, COMMIT).load(Acquire)
    }

    #[inline(always)]
    pub fn owner(&self, row: u32) -> usize {
        layout::owner(row, self.shape.shards)
    }

    #[inline(always)]
    fn version(&self, row: u32) -> &AtomicU64 {
        self.versions.atomic(8 * (row % self.version_count) as usize)
    }

    #[inline(always)]
    fn word(&self, shard: usize, offset: usize) -> &AtomicU64 {
        self.logs.atomic(shard * self.shape.log_bytes() + offset)
    }

    /// Where a record starts among the logs' floats.
    #[inline(always)]
    fn record(&self, shard: usize, index: usize) -> usize {
        (shard * self.shape.log_bytes() + self.shape.records()) / 4 + index * self.shape.record_floats()
    }

    /// The rows of a commit that has not been copied out.
    fn logged(&self, shard: usize, commit: u64) -> impl Iterator<Item = u32> {
        let count = (self.word(shard, layout::count(commit)).load(Relaxed) as usize).min(self.shape.log_rows);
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
    pub fn initialise_metadata(&mut self, shard: usize, metadata: Metadata) {
        self.logs.store(
            shard * self.shape.log_bytes() + layout::metadata(0),
            zerocopy::IntoBytes::as_bytes(&metadata),
        );
    }

    /// Fetches the first line of each of these rows. In a large table each misses the TLB, and the walks of the page
    /// tables overlap only if they start together. Any id is harmless.
    #[inline(always)]
    pub fn prefetch_first_lines(&self, rows: &[u32], with_state: bool) {
        for &row in rows {
            self.values.prefetch_line(row as usize * self.shape.columns);
            if with_state {
                self.states.prefetch_line(row as usize * self.shape.state_columns);
            }
        }
    }

    /// Starts to fetch a row for [`read`](Self::read). Any id is harmless.
    #[inline(always)]
    pub fn prefetch(&self, row: u32) {
        crate::sys::cache::prefetch(self.version(row));
        self.values.prefetch(row as usize * self.shape.columns, self.shape.columns.min(256), false);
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
        let Some(index) = self.logged(shard, commit).position(|logged| logged == row) else { return false };
        self.records.load(self.record(shard, index), into);
        true
    }
}

/// A shard's log, and its right to write its rows.
pub(crate) struct RedoLog {
    store: Store,
    shard: usize,
    _ownership: Ownership,
    /// The number of the last commit.
    commit: u64,
    /// The rows that are staged, in the order of their records. Each is in the table, and this shard's.
    staged: Vec<u32>,
}

impl RedoLog {
    /// Finishes what a predecessor committed. Returns nothing if the log names a row that is not this shard's.
    /// Shard `n` has slot `n`.
    pub fn recover(store: Store, token: &SlotToken) -> Option<Self> {
        let shard = token.slot();
        assert!(shard < store.shape.shards);
        let ownership = token.own(shard, &store.logs, shard * store.shape.log_bytes());
        let word = store.commit_word(shard);
        let staged = Vec::with_capacity(store.shape.log_rows);
        let mut log = Self { store, shard, _ownership: ownership, commit: word >> 1, staged };
        if word & 1 == 1 {
            log.staged.extend(log.store.logged(shard, log.commit));
            if !log.staged.iter().all(|row| log.owns(*row)) {
                return None;
            }
            log.copy_out();
        }
        Some(log)
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    #[inline(always)]
    pub fn owns(&self, row: u32) -> bool {
        (row as usize) < self.store.shape.rows && self.store.owner(row) == self.shard
    }

    /// Starts to fetch a row for [`stage`](Self::stage). Any id is harmless.
    #[inline(always)]
    pub fn prefetch(&self, row: u32) {
        let LogShape { columns, state_columns, .. } = self.store.shape;
        self.store.values.prefetch(row as usize * columns, columns.min(256), true);
        self.store.states.prefetch(row as usize * state_columns, state_columns.min(256), true);
        crate::sys::cache::prefetch_for_writing(self.store.version(row));
    }

    /// The index of a row's record, if it is staged.
    #[inline]
    pub fn find(&self, row: u32) -> Option<usize> {
        self.staged.iter().position(|staged| *staged == row)
    }

    /// Copies a row and its state to a new record. Returns its index, unless the row is not this shard's or the log
    /// is full.
    #[inline(always)]
    pub fn stage(&mut self, row: u32) -> Option<usize> {
        let index = self.staged.len();
        if !self.owns(row) || index >= self.store.shape.log_rows {
            return None;
        }
        self.staged.push(row);
        self.store.word(self.shard, IDS + 8 * index).store(row.into(), Relaxed);
        self.with_record(index, |store, values, state| {
            store.values.load(row as usize * values.len(), values);
            if !state.is_empty() {
                store.states.load(row as usize * state.len(), state);
            }
        });
        Some(index)
    }

    /// Hands out a staged row's values and state.
    #[inline(always)]
    pub fn edit<R>(&mut self, index: usize, edit: impl FnOnce(&mut [f32], &mut [f32]) -> R) -> R {
        self.with_record(index, |_, values, state| edit(values, state))
    }

    #[inline(always)]
    fn with_record<R>(&mut self, index: usize, edit: impl FnOnce(&Store, &mut [f32], &mut [f32]) -> R) -> R {
        let Self { store, shard, staged, .. } = self;
        assert!(index < staged.len());
        let split = |record: &mut [f32]| {
            let (values, state) = record.split_at_mut(store.shape.columns);
            edit(store, values, state)
        };
        // SAFETY: only the owner of this log writes it, and it is borrowed exclusively.
        unsafe { store.records.edit(store.record(*shard, index), store.shape.record_floats(), split) }
    }

    /// Forgets what is staged. Returns the last commit's metadata.
    pub fn abort(&mut self) -> Metadata {
        self.staged.clear();
        self.store.metadata(self.shard).1
    }

    /// Makes the staged rows and the metadata count, all or none.
    #[inline]
    pub fn commit(&mut self, metadata: Metadata) {
        self.seal(metadata);
        self.copy_out();
    }

    #[inline(always)]
    pub(super) fn seal(&mut self, metadata: Metadata) {
        self.commit += 1;
        let word = |offset| self.store.word(self.shard, offset);
        for (index, value) in metadata.into_iter().enumerate() {
            word(layout::metadata(self.commit) + 8 * index).store(value, Relaxed);
        }
        word(layout::count(self.commit)).store(self.staged.len() as u64, Relaxed);
        // Release: pairs with `Store::commit_word`. A kill cannot leave it stored before the log is.
        word(COMMIT).store(self.commit << 1 | 1, Release);
    }

    #[inline(always)]
    pub(super) fn set_versions(&self, is_odd: bool) {
        for &row in &self.staged {
            // Release: pairs with `Store::read`. An odd version covers the log, and an even one the rows.
            self.store.version(row).store(self.commit << 1 | u64::from(is_odd), Release);
        }
    }

    #[inline(always)]
    fn copy_out(&mut self) {
        self.set_versions(true);
        // Pairs with the fence in `Store::read`.
        fence(Release);
        for index in 0..self.staged.len() {
            let row = self.staged[index] as usize;
            // SAFETY: the row is this shard's, and nothing makes references into the table.
            self.with_record(index, |store, values, state| unsafe {
                store.values.store(row * values.len(), values);
                if !state.is_empty() {
                    store.states.store(row * state.len(), state);
                }
            });
        }
        self.set_versions(false);
        // Release: pairs with `Store::commit_word`. A kill cannot leave it stored before the rows are.
        self.store.word(self.shard, COMMIT).store(self.commit << 1, Release);
        // As the fence above, for the records that are staged next.
        fence(Release);
        self.staged.clear();
    }
}
