//! A named table of rows by columns, and reading it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::Split;
use super::layout::Shape;
use super::parts::Parts;
use super::shared::SharedState;
use crate::kernel::reduce::Reduction;
use crate::kernel::{Kernels, Optimizer};
use crate::segment::Segment;
use crate::{Error, Result};

/// Rows of `f32` in a segment, which any process reads in place. Each thread opens its own handle.
///
/// ```
/// use ringshard::shard::{Init, Table};
///
/// let table = Table::named("doc-table").init(Init::Constant(0.5)).create(1000, 2)?;
///
/// let mut rows = [0.0; 4];
/// Table::named("doc-table").open()?.pull(&[7, 999], &mut rows)?;
/// assert_eq!(rows, [0.5; 4]);
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Table {
    pub(super) segment: Arc<Segment>,
    pub(super) shape: Shape,
    pub(super) parts: Parts,
    /// Only a logged table has one.
    pub(super) shared: Option<SharedState>,
    pub(super) kernels: Kernels,
}

impl Table {
    pub(super) fn new(segment: Segment) -> Result<Self> {
        let shape = Shape::of(segment.header()).ok_or_else(|| segment.misfit())?;
        let segment = Arc::new(segment);
        // A copied file may have holes.
        segment.allocate(0, shape.allocated_bytes())?;
        let parts = Parts::map(&segment, &shape)?;
        let shared = shape.served().map(|layout| SharedState::new(&segment, layout));
        // The redo log works through the segment's own mapping.
        match shared {
            Some(_) => segment.region().part(0, shape.allocated_bytes()).prefault(),
            None => parts.prefault(),
        }
        Ok(Self { segment, shape, parts, shared, kernels: Kernels::new()? })
    }

    pub(super) fn shared(&self) -> Result<&SharedState> {
        self.shared.as_ref().ok_or_else(|| {
            Error::Invalid(format!("{} is not split by rows, so it is not served", self.segment.place()))
        })
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.shape.rows
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.shape.columns
    }

    /// Who writes each cell.
    pub fn split(&self) -> Split {
        self.shape.split
    }

    /// The number of shards.
    pub fn shards(&self) -> usize {
        self.shape.shards
    }

    /// Whether it outlives its processes.
    pub fn is_persistent(&self) -> bool {
        self.segment.is_durable()
    }

    /// The shard that writes this row of a served table. Blocks of 16 rows are dealt out in turn.
    pub fn owner(&self, row: u32) -> usize {
        self.shape.split.owner(row, self.shape.shards)
    }

    /// The optimizer, with the learning rate that is in force.
    pub fn optimizer(&self) -> Optimizer {
        let optimizer = self.shape.optimizer;
        self.shared
            .as_ref()
            .map_or(optimizer, |shared| optimizer.learning_rate(shared.shard_state(0).learning_rate))
    }

    /// One row's values, read where they lie as the iterator advances. It may mix old and new values, even in a served
    /// table.
    pub fn racy_view(&self, row: u32) -> Result<impl Iterator<Item = f32>> {
        check_ids(&self.shape, &[row])?;
        Ok(self.parts.values(row))
    }

    /// Copies these rows to `out`, one after another. This needs no shard, and never waits. Each row of a served table
    /// is whole, though two may be from different moments; in other tables a row may mix old and new values.
    pub fn pull(&self, ids: &[u32], out: &mut [f32]) -> Result<()> {
        check_ids(&self.shape, ids)?;
        check_width(&self.shape, ids.len(), out.len())?;
        out.chunks_exact_mut(self.columns()).enumerate().for_each(|(index, row)| self.read(ids, index, row));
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
        check_ids(&self.shape, ids)?;
        check_width(&self.shape, offsets.len(), out.len())?;
        if !matches!(pooling, Reduction::Sum | Reduction::Mean) {
            return Err(Error::Invalid(format!("bags are pooled by sum or mean, not by {pooling}")));
        }
        if offsets.first().map_or(!ids.is_empty(), |first| *first != 0)
            || !offsets.is_sorted()
            || offsets.last() > Some(&ids.len())
        {
            return Err(Error::Invalid(format!(
                "the bags' offsets must rise from 0 to at most {}, the number of ids",
                ids.len()
            )));
        }
        let mut row = vec![0.0; self.columns()];
        for (bag, sum) in out.chunks_exact_mut(self.columns()).enumerate() {
            let members = offsets[bag]..offsets.get(bag + 1).copied().unwrap_or(ids.len());
            sum.fill(0.0);
            for index in members.clone() {
                self.read(ids, index, &mut row);
                self.kernels.axpy(1.0, &row, sum);
            }
            if pooling == Reduction::Mean && members.len() > 1 {
                sum.iter_mut().for_each(|value| *value /= members.len() as f32);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn read(&self, ids: &[u32], index: usize, into: &mut [f32]) {
        match &self.shared {
            Some(shared) => shared.read_prefetching(ids, index, into),
            None => self.parts.read(ids[index], into),
        }
    }

    /// Overwrites whole rows from `first` on, with no shard's knowledge, and a pull meanwhile may mix old and new
    /// values. A served table refuses once it has had a shard, whose log could undo it.
    pub fn write_rows(&self, first: u32, values: &[f32]) -> Result<()> {
        if self.shared.is_some() && (0..self.shards()).any(|shard| self.segment.state(shard).generation() > 0)
        {
            let place = self.segment.place();
            return Err(Error::busy(format!("{place} has been served\n  push `Update::Assign` instead")));
        }
        for (row, values) in
            check_dense(&self.shape, first, values.len())?.zip(values.chunks_exact(self.columns()))
        {
            self.parts.write(row, values);
        }
        Ok(())
    }
}

#[inline]
pub(super) fn check_ids(shape: &Shape, ids: &[u32]) -> Result<()> {
    match ids.iter().copied().max() {
        Some(id) if id as usize >= shape.rows => Err(no_such_row(id.into(), shape.rows)),
        _ => Ok(()),
    }
}

pub(super) fn no_such_row(id: u64, rows: usize) -> Error {
    Error::Invalid(format!("there is no row {id} in a table of {rows} rows"))
}

#[inline]
pub(super) fn check_width(shape: &Shape, rows: usize, values: usize) -> Result<()> {
    if rows.checked_mul(shape.columns) == Some(values) {
        return Ok(());
    }
    let columns = shape.columns;
    Err(Error::Invalid(format!(
        "{rows} row(s) of {columns} columns take {} values, not {values}",
        rows.saturating_mul(columns)
    )))
}

/// The rows that this many values fill, from `first` on.
pub(super) fn check_dense(shape: &Shape, first: u32, values: usize) -> Result<Range<u32>> {
    let rows = values.div_ceil(shape.columns);
    check_width(shape, rows, values)?;
    match first as usize + rows {
        end if end > shape.rows => Err(no_such_row(end as u64 - 1, shape.rows)),
        end => Ok(first..end as u32),
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table {} of {}", self.segment.place(), self.shape)
    }
}
