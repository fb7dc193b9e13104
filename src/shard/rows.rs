//! The interface through which handlers change a table.

use std::sync::atomic::Ordering::Relaxed;

use zerocopy::transmute;

use super::TableSpec;
use super::bags::no_such_row;
use super::layout::ShardState;
use super::member::Member;
use super::shared::SharedState;
use super::undo::UndoWriter;
use crate::kernel::Matrix;
use crate::protocol::redo_log::{RedoLog, Store};
use crate::segment::SlotToken;
use crate::{Error, Result};

/// About what one transaction of a push stages, so that the log stays in the first-level cache.
const TRANSACTION_BYTES: usize = 8 << 10;

/// A shard's rows, as a [`Handler`](super::Handler) sees them. See there for an example.
///
/// In a served table the changes that one message makes are staged, and take effect together when the handler returns.
/// In other tables they go straight to the shard's part.
pub struct Rows<'a>(pub(super) Access<'a>);

pub(super) enum Access<'a> {
    /// With room for one row.
    Direct(Matrix<'a>, Vec<f32>),
    Staged(Box<Staging>),
}

pub(super) struct Staging {
    pub log: RedoLog,
    /// As of the next commit.
    pub state: ShardState,
    shared: SharedState,
    undo: UndoWriter,
}

impl Staging {
    /// The value of `done` for a whole frame.
    pub const ALL: u64 = u64::MAX;

    /// Finishes what the shard's predecessor had committed.
    pub fn recover(shared: &SharedState, token: &SlotToken) -> Result<Self> {
        let shard = token.slot();
        let log = RedoLog::recover(shared.arrays().cloned().collect(), token);
        let log = log.ok_or_else(|| {
            shared.segment.corrupt(format_args!("the log of shard {shard} names a row of another"))
        })?;
        Ok(Self {
            log,
            state: shared.shard_state(shard),
            shared: shared.clone(),
            undo: UndoWriter::default(),
        })
    }

    /// Says which frame is applied next. If it is the one that a predecessor began, it goes on from there.
    pub fn begin(&mut self, worker: u64, position: u64) {
        if (self.state.worker, self.state.position) != (worker, position) {
            self.state = ShardState { worker, position, done: 0, ..self.state };
        }
    }

    /// Turns to an array, and to its count of steps. Nothing may have changed since the last commit.
    pub fn select(&mut self, array: &Store) {
        let (shard, old, new) = (self.log.shard(), self.log.store().shape().index, array.shape().index);
        if old != new {
            // The next commit publishes it. Until then the last one's metadata counts, which has the same.
            self.shared.parked_step(shard, old).store(self.state.step, Relaxed);
            self.state.step = self.shared.parked_step(shard, new).load(Relaxed);
            self.log.select(new);
        }
    }

    /// How many rows of the selected array a push commits together.
    pub fn batch_rows(&self) -> usize {
        let store = self.log.store();
        (TRANSACTION_BYTES / 4 / store.shape().record_floats()).clamp(1, store.log().log_rows.min(128))
    }

    #[inline]
    pub fn commit(&mut self, done: u64) {
        self.undo.preserve(&self.shared, &self.log);
        self.state.done = done;
        self.log.commit(transmute!(self.state));
    }

    /// Goes back to the last commit.
    pub fn abort(&mut self) {
        self.state = transmute!(self.log.abort());
    }

    /// Stages a row that is not staged yet, and counts the update.
    #[inline(always)]
    fn try_stage(&mut self, row: u32) -> Option<usize> {
        self.state.updates = self.state.updates.wrapping_add(1);
        self.log.stage(row)
    }

    /// The same, with the reason if it cannot. `member` is the selected table.
    #[inline(always)]
    pub fn stage(&mut self, member: &Member, row: u32) -> Result<usize> {
        self.try_stage(row).ok_or_else(|| self.cannot_stage(member, row.into()))
    }

    #[cold]
    pub fn cannot_stage(&self, member: &Member, id: u64) -> Error {
        let (spec, owner) = (&member.spec, member.owner(id));
        if !spec.is_keyed && id >= spec.rows as u64 {
            no_such_row(id, spec)
        } else if owner != self.log.shard() {
            Error::Invalid(format!("row {id} belongs to shard {owner}, and was sent to another"))
        } else {
            Error::Invalid(format!(
                "one message can change up to {} rows of this table",
                self.log.store().log().log_rows
            ))
        }
    }
}

impl<'a> Rows<'a> {
    /// The number of rows in the table.
    pub fn rows(&self) -> usize {
        match &self.0 {
            Access::Direct(part, _) => part.rows(),
            Access::Staged(staging) => staging.log.store().shape().rows,
        }
    }

    fn no_such_row(&self, row: u32) -> Error {
        no_such_row(row.into(), &TableSpec::new(self.rows(), self.columns()))
    }

    /// The number of columns that this shard has.
    pub fn columns(&self) -> usize {
        match &self.0 {
            Access::Direct(part, _) => part.columns(),
            Access::Staged(staging) => staging.log.store().shape().columns,
        }
    }

    /// Copies out any row, with this message's changes so far.
    pub fn read(&mut self, row: u32, into: &mut [f32]) -> Result<()> {
        if row as usize >= self.rows() {
            return Err(self.no_such_row(row));
        } else if into.len() != self.columns() {
            return Err(Error::Invalid(format!("a row has {} columns, not {}", self.columns(), into.len())));
        }
        match &mut self.0 {
            Access::Direct(part, _) => {
                into.iter_mut().zip(part.row(row)).for_each(|(value, cell)| *value = cell.get())
            }
            Access::Staged(staging) => match staging.log.find(row) {
                Some(index) => staging.log.edit(index, |values, _| into.copy_from_slice(values)),
                None => staging.log.store().read(row, into),
            },
        }
        Ok(())
    }

    /// Changes a row. In a served table it must be one that this shard [owns](super::Table::owner). One message can
    /// change as many as fit in 1 MiB over the number of shards, with their state: at least 4, and at most 1,024.
    #[inline]
    pub fn update<R>(&mut self, row: u32, change: impl FnOnce(&mut [f32]) -> R) -> Result<R> {
        if row as usize >= self.rows() {
            return Err(self.no_such_row(row));
        }
        match &mut self.0 {
            Access::Direct(part, copy) => {
                copy.clear();
                copy.extend(part.row(row).iter().map(std::cell::Cell::get));
                let result = change(copy);
                part.row(row).iter().zip(copy).for_each(|(cell, value)| cell.set(*value));
                Ok(result)
            }
            Access::Staged(staging) => {
                let index = staging.log.find(row).or_else(|| staging.try_stage(row));
                let index =
                    index.ok_or_else(|| staging.cannot_stage(&staging.shared.members[0], row.into()))?;
                Ok(staging.log.edit(index, |values, _| change(values)))
            }
        }
    }

    /// The shard's part itself, for kernels that work in place. A served table has none.
    #[inline]
    pub fn matrix(&self) -> Result<Matrix<'a>> {
        match &self.0 {
            Access::Direct(part, _) => Ok(*part),
            Access::Staged(_) => Err(Error::Invalid("a served table cannot be changed in place".into())),
        }
    }

    #[inline]
    pub(super) fn staging(&mut self) -> Result<&mut Staging> {
        match &mut self.0 {
            Access::Staged(staging) => Ok(staging),
            Access::Direct(..) => Err(Error::Invalid("only a served table takes pushes".into())),
        }
    }

    /// Runs the `number`th transaction of a frame, counted from 1, unless a predecessor has.
    #[inline]
    pub(super) fn once(&mut self, number: u64, apply: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if matches!(&self.0, Access::Staged(staging) if staging.state.done >= number) {
            return Ok(());
        }
        apply(self)?;
        if let Access::Staged(staging) = &mut self.0 {
            staging.commit(number);
        }
        Ok(())
    }
}

impl std::fmt::Debug for Rows<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} rows of {}", self.rows(), self.columns())
    }
}
