//! A shard's side of its redo log: staging, committing and recovering.

#![cfg_attr(loom, allow(dead_code, reason = "the models use a part"))]

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::layout::{self, ArrayShape, COMMIT, IDS};
use super::store::{Metadata, Store};
use crate::segment::{Ownership, SlotToken};
use crate::sys::sync::fence;

/// A shard's log, and its right to write its rows.
pub(crate) struct RedoLog {
    /// The array that rows are staged from.
    store: Store,
    arrays: Vec<Store>,
    shard: usize,
    _ownership: Ownership,
    /// The number of the last commit.
    commit: u64,
    /// The rows that are staged, in the order of their records. Each is in the table, and this shard's.
    staged: Vec<u32>,
}

impl RedoLog {
    /// Finishes what a predecessor committed. Returns nothing if the log names an array that does not exist, or a row
    /// that is not this shard's. Shard `n` has slot `n`.
    pub fn recover(arrays: Vec<Store>, token: &SlotToken) -> Option<Self> {
        let (shard, first) = (token.slot(), &arrays[0]);
        assert!(shard < first.log.shards);
        let ownership = token.own(shard, &first.logs, shard * first.log.log_bytes());
        let word = first.commit_word(shard);
        let store = arrays.get(first.array(shard, word >> 1))?.clone();
        let staged = Vec::with_capacity(store.log.log_rows);
        let mut log = Self { store, arrays, shard, _ownership: ownership, commit: word >> 1, staged };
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

    pub fn shard(&self) -> usize {
        self.shard
    }

    /// Makes later rows come from this array. Nothing may be staged.
    pub fn select(&mut self, array: usize) {
        assert!(self.staged.is_empty());
        self.store = self.arrays[array].clone();
    }

    pub fn staged(&self) -> &[u32] {
        &self.staged
    }

    #[inline(always)]
    pub fn owns(&self, row: u32) -> bool {
        (row as usize) < self.store.shape.rows && self.store.owner(row) == self.shard
    }

    /// Starts to fetch a row for [`stage`](Self::stage). Any id is harmless.
    #[inline(always)]
    pub fn prefetch(&self, row: u32) {
        let ArrayShape { columns, state_columns, .. } = self.store.shape;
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
        if !self.owns(row) || index >= self.store.log.log_rows {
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
        self.with_record(
            index,
            #[inline(always)]
            |_, values, state| edit(values, state),
        )
    }

    /// Hands out the records of all staged rows. Each is a row's values, and then its state.
    #[inline(always)]
    pub fn edit_all(&mut self, edit: impl FnOnce(&mut [f32])) {
        let Self { store, shard, staged, .. } = self;
        // SAFETY: only the owner of this log writes it, and it is borrowed exclusively.
        unsafe {
            store.records.edit(store.record(*shard, 0), staged.len() * store.shape.record_floats(), edit)
        }
    }

    #[inline(always)]
    fn with_record<R>(&mut self, index: usize, edit: impl FnOnce(&Store, &mut [f32], &mut [f32]) -> R) -> R {
        let Self { store, shard, staged, .. } = self;
        assert!(index < staged.len());
        // SAFETY: only the owner of this log writes it, and it is borrowed exclusively.
        unsafe {
            store.records.edit(
                store.record(*shard, index),
                store.shape.record_floats(),
                #[inline(always)]
                |record| {
                    let (values, state) = record.split_at_mut(store.shape.columns);
                    edit(store, values, state)
                },
            )
        }
    }

    /// Forgets what is staged, and which array was selected. Returns the last commit's metadata.
    pub fn abort(&mut self) -> Metadata {
        self.staged.clear();
        if let Some(store) = self.arrays.get(self.store.array(self.shard, self.commit)) {
            self.store = store.clone();
        }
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
        word(layout::array(self.commit)).store(self.store.shape.index as u64, Relaxed);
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
