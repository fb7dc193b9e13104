//! Writing a new table's rows, before it has a name and so before anyone else can see it.

use zerocopy::IntoBytes;

use super::manifest::Part;
use super::member::{Label, Member};
use super::source::{Source, Stored};
use super::{Init, Table};
use crate::Result;
use crate::files::batches;
use crate::kernel::precision::Rounding;
use crate::protocol::redo_log::layout::nth_row;

impl Member {
    /// `words` has room for a row.
    fn write(&self, row: u32, values: &[f32], label: Label, words: &mut [f32]) {
        self.spec.precision.narrow(values, words, Rounding::Nearest);
        if self.spec.is_keyed {
            label.write(words);
        }
        self.store.values().store_atomically(row as usize * words.len(), words);
    }

    /// Gives a key the next free row of its shard, if there is one. `taken` counts each shard's.
    fn append(&self, key: u64, taken: &mut [usize]) -> Option<u32> {
        let hashed = self.hash(key);
        let row = nth_row(hashed.shard, taken[hashed.shard], self.shards());
        taken[hashed.shard] += 1;
        let is_new = self.index.find(hashed, |row| self.label(row).is_for(key)).is_none();
        (is_new && taken[hashed.shard] <= self.keys_per_shard && self.index.insert(hashed, row))
            .then_some(row)
    }
}

impl Table {
    /// For a table without keys.
    fn fill_rows(&self, table: usize, first: usize, values: &[f32]) -> Result<()> {
        let Some(member) = self.shared.as_ref().map(|shared| &shared.members[table]) else {
            return self.write_rows(first as u32, values);
        };
        let mut words = vec![0.0; member.store.shape().columns];
        for (row, values) in (first..).zip(values.chunks_exact(member.spec.columns)) {
            member.write(row as u32, values, Label::default(), &mut words);
        }
        Ok(())
    }

    pub(super) fn fill_with(&self, table: usize, init: Init, seed: u64) -> Result<()> {
        let (spec, mut fill, mut batch) = (&self.tables()[table], init.filler(seed), Vec::new());
        batches(spec.rows, spec.columns).filter(|_| init != Init::Zeros && !spec.is_keyed).try_for_each(
            |rows| {
                batch.resize(rows.len() * spec.columns, 0.0);
                fill(&mut batch);
                self.fill_rows(table, rows.start, &batch)
            },
        )
    }

    pub(super) fn fill_from(&self, source: &Source, table: usize, with_state: bool) -> Result<()> {
        let (stored, spec) = (&source.tables[table], &self.tables()[table]);
        let member = self.shared.as_ref().map(|shared| &shared.members[table]);
        let (mut batch, mut state, mut taken) = (Vec::new(), Vec::new(), vec![0; self.shards()]);
        let is_by_columns = stored.parts[Part::Weight as usize].is_some_and(|array| array.is_by_columns);
        // A file in column order takes a read for each column of a batch, so those are 256 rows at least.
        for run in batches(stored.rows, if is_by_columns { spec.columns.min(256) } else { spec.columns }) {
            batch.resize(run.len() * spec.columns, 0.0);
            read_values(source, stored, run.start, &mut batch)?;
            // A checkpoint loads as it was saved, even if its model had diverged.
            let (most, is_saved) = (spec.precision.max(), source.manifest.is_some());
            let fits = |value: f32| value.abs() <= most;
            if !(is_saved && spec.precision == stored.spec.precision || fits(self.kernels.max_abs(&batch))) {
                let row =
                    run.start + batch.iter().position(|value| !fits(*value)).unwrap_or(0) / spec.columns;
                let precision = spec.precision.name();
                return Err(source.invalid(format_args!(
                    "row {row} has a value that is NaN, infinite or too large for {precision}"
                )));
            }
            let rows = match member.filter(|_| spec.is_keyed) {
                Some(member) => append_keys(source, stored, member, run.start, &batch, &mut taken)?,
                None => self.fill_rows(table, run.start, &batch).map(|()| run.clone().collect())?,
            };
            if let Some((member, array)) =
                member.zip(stored.parts[Part::State as usize]).filter(|_| with_state)
            {
                let width = member.store.shape().state_columns;
                state.resize(run.len() * width, 0.0);
                source.read(&array, run.start * width, &mut state)?;
                for (row, state) in rows.into_iter().zip(state.chunks_exact(width)) {
                    member.store.states().store_atomically(row * width, state);
                }
            }
        }
        Ok(())
    }
}

/// Fills `batch` with the rows from `first` on.
fn read_values(source: &Source, stored: &Stored, first: usize, batch: &mut [f32]) -> Result<()> {
    let (columns, array) =
        (stored.spec.columns, stored.parts[Part::Weight as usize].expect("every table has values"));
    if !array.is_by_columns {
        return source.read(&array, first * columns, batch);
    }
    let mut column = vec![0.0; batch.len() / columns];
    (0..columns).try_for_each(|index| {
        source.read(&array, index * stored.rows + first, &mut column)?;
        batch[index..].iter_mut().step_by(columns).zip(&column).for_each(|(into, value)| *into = *value);
        Ok(())
    })
}

/// Stores a batch of keyed rows, and returns where each went.
fn append_keys(
    source: &Source,
    stored: &Stored,
    member: &Member,
    first: usize,
    batch: &[f32],
    taken: &mut [usize],
) -> Result<Vec<usize>> {
    let read = |part: Part| {
        let mut numbers = vec![0_u64; batch.len() / member.spec.columns];
        let array = stored.parts[part as usize].expect("a keyed table has both");
        source.read_bytes(&array, first, numbers.as_mut_bytes()).map(|()| numbers)
    };
    let (labels, mut words) =
        (read(Part::Keys)?.into_iter().zip(read(Part::Stamps)?), vec![0.0; member.store.shape().columns]);
    let append = |((key, stamp), values): ((u64, u64), &[f32])| {
        let row = member.append(key, taken);
        let row = row.ok_or_else(|| {
            source.corrupt(format_args!("the key {key} comes twice, or its shard has too many"))
        })?;
        member.write(row, values, Label { key, stamp: stamp.max(1) }, &mut words);
        Ok(row as usize)
    };
    labels.zip(batch.chunks_exact(member.spec.columns)).map(append).collect()
}
