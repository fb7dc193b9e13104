//! Reading a table's rows.

use super::Table;
use super::bags::{Bags, Ids};
use super::member::Label;
use super::pooling::Pooling;
use crate::kernel::reduce::Reduction;
use crate::protocol::redo_log::layout::nth_row;
use crate::{Error, Result};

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
        let pooling = Pooling { bags: *bags, range: 0..bags.count(), out };
        match &self.shared {
            Some(shared) => pooling.run_served(self.kernels, &shared.members[bags.table]),
            None => {
                let (mut words, mut sum) = (vec![0.0; spec.columns], vec![0.0; spec.columns]);
                let read = |place, words: &mut [f32]| self.parts.read(bags.id(place) as u32, words);
                pooling.run(spec.precision, &mut words, &mut sum, read);
            }
        }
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

#[cfg(feature = "binding")]
#[doc(hidden)]
impl Table {
    /// Fills a matrix that has a row for each bag, on up to this many threads. Each lookup comes with its first column.
    pub fn pull_matrix(&self, lookups: &[(Bags<'_>, usize)], out: &mut [f32], threads: usize) -> Result<()> {
        /// A smaller lookup stays on the calling thread, since starting and joining another has a fixed cost.
        const IDS_PER_THREAD: usize = 8192;

        let Some(shared) = &self.shared else {
            return lookups.iter().try_for_each(|(bags, start)| {
                self.pull_pooled(bags, out.get_mut(*start..).unwrap_or_default())
            });
        };
        let (kernels, members) = (self.kernels, &shared.members);
        let (count, mut width) = (lookups.first().map_or(0, |(bags, _)| bags.count()), 0);
        for (bags, start) in lookups {
            width += bags.check(&self.shape.tables, out.len().saturating_sub(*start))?.columns;
        }
        if lookups.iter().any(|(bags, _)| bags.count() != count) || out.len() != count * width {
            return Err(Error::Invalid(format!("the lookups do not all have the {count} bags of the first")));
        }
        let ids = lookups.iter().map(|(bags, _)| bags.id_count()).sum::<usize>();
        let threads = threads.min(ids / IDS_PER_THREAD).min(count).max(1);
        let share = count.div_ceil(threads);
        let parts = std::sync::Mutex::new(
            out.chunks_mut((share * width).max(1)).zip((0..count).step_by(share.max(1))),
        );
        let next = || parts.lock().expect("taking a part does not panic").next();
        let drain = || {
            for (part, first) in std::iter::from_fn(next) {
                for (bags, start) in lookups {
                    let pooling = Pooling {
                        bags: *bags,
                        range: first..count.min(first + share),
                        out: &mut part[*start..],
                    };
                    pooling.run_served(kernels, &members[bags.table]);
                }
            }
        };
        // The calling thread only waits here: the kernel may start a thread on its creator's core, and move it only at the next tick.
        std::thread::scope(|scope| {
            for _ in (0..threads).filter(|_| threads > 1) {
                drop(std::thread::Builder::new().spawn_scoped(scope, drain));
            }
        });
        // The calling thread does all parts if no other was needed, or none could be started.
        drain();
        Ok(())
    }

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
