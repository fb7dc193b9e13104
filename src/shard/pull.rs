//! Reading a table's rows, and pooling them.

use super::Table;
use super::bags::{Bags, Ids};
use super::member::Label;
use crate::kernel::precision::Precision;
use crate::kernel::reduce::Reduction;
use crate::kernel::scratch::{Aligned, aligned, in_registers};
use crate::protocol::redo_log::Store;
use crate::protocol::redo_log::layout::nth_row;
use crate::sys::cache::prefetch_for_writing;
use crate::{Error, Result};

/// While a bag is pooled, the place of the one this many on is fetched.
const LOOKAHEAD: usize = 8;

impl Table {
    /// Copies these rows to `out`, one after another. This needs no shard, and never waits. Each row of a served table
    /// is whole, though two may be from different moments; in other tables a row may mix old and new values.
    pub fn pull(&self, ids: &[u32], out: &mut [f32]) -> Result<()> {
        let bags = self.shape.sole(Ids::Narrow(ids))?;
        if !self.shape.is_plain() {
            return self.pull_pooled(&bags, out);
        }
        let columns = bags.check(&self.shape.tables, out.len())?.columns;
        let store = self.shared.as_ref().map(|shared| shared.store());
        for (index, row) in out.chunks_exact_mut(columns).enumerate() {
            match store {
                Some(store) => {
                    store.prefetch_after(ids, index, columns);
                    store.read(ids[index], row);
                }
                None => self.parts.read(ids[index], row),
            }
        }
        Ok(())
    }

    /// As [`pull`](Self::pull), and combines the rows of each bag by [`Reduction::Sum`] or [`Reduction::Mean`]. As in
    /// PyTorch's `EmbeddingBag`, `offsets` says where in `ids` each bag starts, and an empty bag gives zeros.
    pub fn pull_bags(
        &self,
        ids: &[u32],
        offsets: &[usize],
        pooling: Reduction,
        out: &mut [f32],
    ) -> Result<()> {
        if !matches!(pooling, Reduction::Sum | Reduction::Mean) {
            return Err(Error::Invalid(format!("bags are pooled by sum or mean, not by {pooling}")));
        }
        self.pull_pooled(
            &self.shape.sole(Ids::Narrow(ids))?.offsets(offsets).mean(pooling == Reduction::Mean),
            out,
        )
    }

    /// As [`pull`](Self::pull), with a row of `out` for each bag. It takes 64-bit keys, and any table of a collection.
    pub fn pull_pooled(&self, bags: &Bags<'_>, out: &mut [f32]) -> Result<()> {
        let spec = bags.check(&self.shape.tables, out.len())?;
        let Some(shared) = &self.shared else {
            let read = |index, words: &mut [f32]| self.parts.read(bags.id(index) as u32, words);
            pool(bags, spec.precision, spec.columns, &mut vec![0.0; spec.columns], out, read);
            return Ok(());
        };
        let (member, mut rows) = (&shared.members[bags.table], Vec::with_capacity(bags.id_count()));
        member.locate(bags.id_count(), |index| bags.id(index), &mut rows);
        if spec.precision == Precision::F32 && !spec.is_keyed {
            match spec.columns {
                16 => return self.pool_plain::<16>(bags, &member.store, &rows, out),
                32 => return self.pool_plain::<32>(bags, &member.store, &rows, out),
                64 => return self.pool_plain::<64>(bags, &member.store, &rows, out),
                128 => return self.pool_plain::<128>(bags, &member.store, &rows, out),
                _ => {}
            }
        }
        let mut room = Vec::new();
        let words = aligned(&mut room, member.store.shape().columns);
        self.kernels.vectorize(
            #[inline(always)]
            || {
                pool(
                    bags,
                    spec.precision,
                    spec.columns,
                    words,
                    out,
                    #[inline(always)]
                    |index, words: &mut [f32]| {
                        member.store.prefetch_after(&rows, index, words.len());
                        member.read(bags.id(index), rows[index], words);
                    },
                )
            },
        );
        Ok(())
    }

    /// With the width as a constant, no copy is a call and no loop over a row is left.
    fn pool_plain<const N: usize>(
        &self,
        bags: &Bags<'_>,
        store: &Store,
        rows: &[u32],
        out: &mut [f32],
    ) -> Result<()> {
        self.kernels.vectorize(
            #[inline(always)]
            || {
                pool(
                    &{ *bags },
                    Precision::F32,
                    N,
                    &mut Aligned([0.0; N]).0,
                    out,
                    #[inline(always)]
                    |index, words: &mut [f32]| {
                        store.prefetch_after(rows, index, N);
                        store.read(rows[index], words);
                    },
                )
            },
        );
        Ok(())
    }

    /// The keys that a table holds, in no order. With pushes under way, it may miss some that come or go.
    pub fn keys(&self, table: usize) -> Result<Vec<u64>> {
        let member = self.shared()?.members.get(table).filter(|member| member.spec.is_keyed);
        let member = member.ok_or_else(|| Error::Invalid(format!("there is no keyed table {table}")))?;
        let (mut keys, mut words) = (Vec::new(), vec![0.0; member.store.shape().columns]);
        for shard in 0..self.shards() {
            for n in 0..member.keys_in(shard) {
                member.store.read(nth_row(shard, n, self.shards()), &mut words);
                keys.extend(Some(Label::of(&words)).filter(|label| label.stamp != 0).map(|label| label.key));
            }
        }
        Ok(keys)
    }
}

/// `read` copies out the row of the id at a place.
#[inline(always)]
fn pool(
    bags: &Bags<'_>,
    precision: Precision,
    columns: usize,
    words: &mut [f32],
    out: &mut [f32],
    read: impl Fn(usize, &mut [f32]),
) {
    for bag in 0..bags.count() {
        let later = out.as_ptr().wrapping_add(bags.span(bag + LOOKAHEAD, columns).start);
        (0..columns.min(256)).step_by(16).for_each(|column| prefetch_for_writing(later.wrapping_add(column)));
        in_registers(
            &mut out[bags.span(bag, columns).start..][..columns],
            #[inline(always)]
            |sum| {
                let mut count = 0;
                for index in bags.places(bag) {
                    if bags.padding.is_none_or(|padding| bags.id(index) != padding) {
                        read(index, words);
                        precision.accumulate(
                            count == 0,
                            bags.weight(index),
                            &words[..precision.words(sum.len())],
                            sum,
                        );
                        count += 1;
                    }
                }
                if count == 0 {
                    sum.fill(0.0);
                } else if bags.is_mean && count > 1 {
                    for value in sum {
                        *value /= count as f32;
                    }
                }
            },
        );
    }
}

#[cfg(feature = "binding")]
#[doc(hidden)]
impl Table {
    /// These ids' optimizer state, and Adam's count. The shards should be idle.
    pub fn optimizer_state(&self, table: usize, ids: &[u64]) -> Result<(Vec<f32>, u64)> {
        let (shared, bags) = (self.shared()?, Bags::new(ids).table(table));
        bags.check(self.tables(), ids.len() * self.tables().get(table).map_or(0, |spec| spec.columns))?;
        let (member, mut rows) = (&shared.members[table], Vec::new());
        let (shape, mut words) = (member.store.shape(), vec![0.0; member.store.shape().columns]);
        let mut state = vec![0.0; ids.len() * shape.state_columns];
        member.locate(ids.len(), |index| ids[index], &mut rows);
        for ((id, row), state) in ids.iter().zip(rows).zip(state.chunks_exact_mut(shape.state_columns.max(1)))
        {
            match member.read(*id, row, &mut words) {
                super::member::NO_ROW => {}
                row => member.store.states().load(row as usize * shape.state_columns, state),
            }
        }
        Ok((state, shared.step(member)))
    }

    pub fn learning_rate(&self) -> f64 {
        self.optimizer().learning_rate
    }

    /// What tells this segment from every other.
    pub fn id(&self) -> u64 {
        self.segment.header().id
    }
}
