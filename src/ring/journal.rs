//! Rows that a shard changes in transactions, and that anyone reads without waiting.
//!
//! A shard stages the new rows and their optimizer state in its log, with notes on how far it has got. One store
//! commits them. It then makes the rows' stripes odd, copies the rows out, makes the stripes even, and marks the log
//! as done. A successor that finds the log committed and not done repeats all that, which changes nothing that was
//! already copied.
//!
//! A reader that finds a row's stripe odd looks for the row in the log, which is whole and stays so until the stripe
//! changes. Either way it reads the stripe again afterwards, and repeats only if that has changed. So a dead or
//! stopped shard holds up no reader.

#![cfg_attr(loom, allow(dead_code, reason = "the models use a part"))]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::journal::{self, BLOCK_ROWS, COMMIT, IDS, NOTE_WORDS, Shape};
use crate::sys::sync::{AtomicU64, fence};
use crate::sys::{Floats, Region};

pub(crate) type Notes = [u64; NOTE_WORDS];

/// The memory of a table that is split by rows.
#[derive(Clone)]
pub(crate) struct Store {
    shape: Shape,
    /// The number of stripes. A row has the one of its id modulo this, and all rows of a stripe have one owner.
    stripe_count: u32,
    stripes: Region,
    logs: Region,
    values: Floats,
    states: Floats,
    /// The same memory as `logs`.
    records: Floats,
}

impl Store {
    /// `regions` are the stripes, the logs, the values and the states, as long as `shape` says.
    pub fn new(shape: Shape, [stripes, logs, values, states]: [Region; 4]) -> Self {
        let (values, states, records) = (Floats::new(values), Floats::new(states), Floats::new(logs.clone()));
        Self { shape, stripe_count: (stripes.len() / 8) as u32, stripes, logs, values, states, records }
    }

    #[inline(always)]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Every row's values, and every row's state. Unless the shards are idle, a copy may be torn.
    pub fn arrays(&self) -> [&Floats; 2] {
        [&self.values, &self.states]
    }

    /// Overwrites part of the values (0) or the states (1) of a table that nobody else has yet.
    pub fn initialise(&mut self, array: usize, start: usize, from: &[f32]) {
        // SAFETY: no `Journal` of it exists, and only those write it or make references into it.
        unsafe { self.arrays()[array].store(start, from) };
    }

    #[inline(always)]
    pub fn owner(&self, row: u32) -> usize {
        if self.shape.shards == 1 { 0 } else { (row / BLOCK_ROWS % self.shape.shards as u32) as usize }
    }

    #[inline(always)]
    fn stripe(&self, row: u32) -> &AtomicU64 {
        self.stripes.atomic(8 * (row % self.stripe_count) as usize)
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

    /// The rows of a commit that has not been done.
    fn logged(&self, shard: usize, commit: u64) -> impl Iterator<Item = u32> {
        let count =
            (self.word(shard, journal::count(commit)).load(Relaxed) as usize).min(self.shape.log_rows);
        (0..count).map(move |index| self.word(shard, IDS + 8 * index).load(Relaxed) as u32)
    }

    /// The shard's last commit and its notes. They may be mixed with later ones while it runs.
    pub fn notes(&self, shard: usize) -> (u64, Notes) {
        // Acquire: pairs with `Journal::commit`.
        let commit = self.word(shard, COMMIT).load(Acquire) >> 1;
        (
            commit,
            std::array::from_fn(|index| self.word(shard, journal::notes(commit) + 8 * index).load(Relaxed)),
        )
    }

    /// Sets the notes of a table that nobody else has yet.
    pub fn initialise_notes(&mut self, shard: usize, notes: Notes) {
        self.logs
            .store(shard * self.shape.log_bytes() + journal::notes(0), zerocopy::IntoBytes::as_bytes(&notes));
    }

    /// Fetches the first line of each of these rows. In a large table each misses the TLB, and the walks of the page
    /// tables overlap only if they start together. Any id is harmless.
    #[inline(always)]
    pub fn scout(&self, rows: &[u32], with_state: bool) {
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
        crate::sys::cache::prefetch(self.stripe(row));
        self.values.prefetch(row as usize * self.shape.columns, self.shape.columns.min(256), false);
    }

    /// Copies out a whole version of a row. `into` is as long as one.
    #[inline(always)]
    pub fn read(&self, row: u32, into: &mut [f32]) {
        let stripe = self.stripe(row);
        loop {
            // Acquire: pairs with both stores in `Journal::copy_out`.
            let version = stripe.load(Acquire);
            if version & 1 == 0 || !self.read_logged(row, version >> 1, into) {
                self.values.load(row as usize * self.shape.columns, into);
            }
            // Pairs with the fences in `copy_out`: if the copy has anything written later, the stripe has changed.
            fence(Acquire);
            if stripe.load(Relaxed) == version {
                return;
            }
        }
    }

    #[cold]
    fn read_logged(&self, row: u32, commit: u64, into: &mut [f32]) -> bool {
        let shard = self.owner(row);
        let index = self.logged(shard, commit).position(|logged| logged == row);
        index.map(|index| self.records.load(self.record(shard, index), into)).is_some()
    }
}

/// A shard's right to write its rows. The caller sees to it that each shard has one.
pub(crate) struct Journal {
    store: Store,
    shard: usize,
    /// The number of the last commit.
    commit: u64,
    /// The rows that are staged, in the order of their records. Each is in the table, and this shard's.
    staged: Vec<u32>,
}

impl Journal {
    /// Finishes what a predecessor committed. Returns nothing if the log names a row that is not this shard's.
    pub fn recover(store: Store, shard: usize) -> Option<Self> {
        // Acquire: pairs with `commit`.
        let word = store.word(shard, COMMIT).load(Acquire);
        let staged = Vec::with_capacity(store.shape.log_rows);
        let mut journal = Self { store, shard, commit: word >> 1, staged };
        if word & 1 == 1 {
            journal.staged.extend(journal.store.logged(shard, journal.commit));
            journal.staged.iter().all(|row| journal.owns(*row)).then_some(())?;
            journal.copy_out();
        }
        Some(journal)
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
        let Shape { columns, state_columns, .. } = self.store.shape;
        self.store.values.prefetch(row as usize * columns, columns.min(256), true);
        self.store.states.prefetch(row as usize * state_columns, state_columns.min(256), true);
        crate::sys::cache::prefetch_for_writing(self.store.stripe(row));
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
        (self.owns(row) && index < self.store.shape.log_rows).then_some(())?;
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
        // SAFETY: only this journal writes its log, and it is borrowed exclusively.
        unsafe { store.records.edit(store.record(*shard, index), store.shape.record_floats(), split) }
    }

    /// Forgets what is staged.
    pub fn abort(&mut self) {
        self.staged.clear();
    }

    /// Makes the staged rows and the notes count, all or none.
    #[inline]
    pub fn commit(&mut self, notes: Notes) {
        self.seal(notes);
        self.copy_out();
    }

    #[inline(always)]
    pub(super) fn seal(&mut self, notes: Notes) {
        self.commit += 1;
        let word = |offset| self.store.word(self.shard, offset);
        notes
            .into_iter()
            .enumerate()
            .for_each(|(index, note)| word(journal::notes(self.commit) + 8 * index).store(note, Relaxed));
        word(journal::count(self.commit)).store(self.staged.len() as u64, Relaxed);
        // Release: pairs with `recover` and `Store::notes`. A kill cannot leave it stored before the log is.
        word(COMMIT).store(self.commit << 1 | 1, Release);
    }

    /// Release: pairs with `Store::read`. An odd version covers the log, and an even one the rows.
    #[inline(always)]
    pub(super) fn mark(&self, is_odd: bool) {
        self.staged
            .iter()
            .for_each(|row| self.store.stripe(*row).store(self.commit << 1 | u64::from(is_odd), Release));
    }

    #[inline(always)]
    fn copy_out(&mut self) {
        self.mark(true);
        // Pairs with the fence in `Store::read`, as does the one below for the next records.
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
        self.mark(false);
        // Release: a kill cannot leave it stored before the rows are.
        self.store.word(self.shard, COMMIT).store(self.commit << 1, Release);
        fence(Release);
        self.staged.clear();
    }
}
