//! A named table of rows by columns, and reading it.

use std::fmt;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use zerocopy::{FromZeros, IntoBytes};

use super::bags::Ids;
use super::layout::Shape;
use super::parts::Parts;
use super::shared::SharedState;
use super::spec::Descriptor;
use super::{Split, TableSpec};
use crate::kernel::{Kernels, Optimizer};
use crate::segment::Segment;
use crate::{Error, Result};

/// Rows of numbers in a segment, which any process reads in place. Each thread opens its own handle.
///
/// A segment may hold a collection of [several tables](super::TableSpec), which share its shards, its optimizer and its checkpoints.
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
        let descriptor = |offset| {
            let mut descriptor = Descriptor::new_zeroed();
            segment.file().read_exact_at(descriptor.as_mut_bytes(), offset as u64).ok().map(|()| descriptor)
        };
        let shape = Shape::of(segment.header(), descriptor).ok_or_else(|| segment.misfit())?;
        let segment = Arc::new(segment);
        // A copied file may have holes.
        segment.allocate(0, shape.allocated_bytes())?;
        let parts = Parts::map(&segment, &shape)?;
        let shared = shape.served().map(|layout| SharedState::new(&segment, &shape, layout));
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

    /// Each table in the segment: one, unless it is a collection.
    pub fn tables(&self) -> &[TableSpec] {
        &self.shape.tables
    }

    /// Whether a supervisor or every shard is running, so that pushes get applied.
    pub fn is_served(&self) -> bool {
        self.shared.as_ref().is_some_and(|shared| {
            shared.is_present(shared.layout.supervisor_slot())
                || (0..self.shards()).all(|shard| shared.is_present(shard))
        })
    }

    /// The number of rows, or the capacity, of the first table.
    pub fn rows(&self) -> usize {
        self.shape.first().rows
    }

    /// The number of columns of the first table.
    pub fn columns(&self) -> usize {
        self.shape.first().columns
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
        self.shape.require_plain("a racy view")?;
        self.shape.sole(Ids::Run(row, 1))?.check(self.tables(), self.columns()).map(drop)?;
        Ok(self.parts.values(row))
    }

    /// Overwrites whole rows from `first` on, with no shard's knowledge, and a pull meanwhile may mix old and new
    /// values. A served table refuses once it has had a shard, whose log could undo it.
    pub fn write_rows(&self, first: u32, values: &[f32]) -> Result<()> {
        if self.shared.is_some() && (0..self.shards()).any(|shard| self.segment.state(shard).generation() > 0)
        {
            let place = self.segment.place();
            return Err(Error::busy(format!("{place} has been served\n  push `Update::Assign` instead")));
        }
        self.shape.require_plain("`write_rows`")?;
        let rows = self.shape.sole(Ids::Run(first, values.len().div_ceil(self.columns())))?;
        for (index, values) in
            values.chunks_exact(rows.check(self.tables(), values.len())?.columns).enumerate()
        {
            self.parts.write(first + index as u32, values);
        }
        Ok(())
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table {} of {}", self.segment.place(), self.shape)
    }
}
