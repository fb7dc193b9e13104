//! A named table of rows by columns.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::Split;
use super::layout::{Extent, Shape};
use crate::kernel::Matrix;
use crate::segment::{Blueprint, Cells, Kind, Place, Segment};
use crate::{Error, Result};

/// Rows of `f32` in a segment, which any process reads in place. It lasts while a process has it open.
///
/// ```
/// use ringshard::shard::Table;
///
/// let table = Table::named("doc-table").create(1000, 3)?;
/// table.write_row(7, &[1.0, 2.0, 3.0]);
///
/// let mut row = [0.0; 3];
/// Table::named("doc-table").open()?.read_row(7, &mut row);
/// assert_eq!(row, [1.0, 2.0, 3.0]);
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Table {
    pub(super) segment: Arc<Segment>,
    pub(super) shape: Shape,
    parts: Vec<Extent>,
    /// The whole file.
    cells: Cells,
}

/// Creates or opens a [`Table`].
///
/// ```
/// use ringshard::shard::{Split, Table};
///
/// let table = Table::named("doc-table-builder").split(Split::Shared, 4).create(1000, 64)?;
/// assert_eq!((table.rows(), table.columns(), table.shards()), (1000, 64, 4));
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TableBuilder {
    name: String,
    folder: Option<PathBuf>,
    split: Split,
    shards: usize,
}

impl TableBuilder {
    /// The folder that holds the table. The default is `$RINGSHARD_DIR`, or else the user's own
    /// folder in `/dev/shm`.
    pub fn dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folder = Some(folder.into());
        self
    }

    /// How a new table is split, and over how many shards: up to 256. The default is one shard.
    pub fn split(self, split: Split, shards: usize) -> Self {
        Self { split, shards, ..self }
    }

    /// Creates a table of zeros, or opens one of this very shape.
    pub fn create(&self, rows: usize, columns: usize) -> Result<Table> {
        let shape = Shape { rows, columns, split: self.split, shards: self.shards };
        let shape = shape.checked().map_err(Error::Invalid)?;
        let table = self.attach(Some(&Blueprint {
            slots: shape.shards,
            parameters: shape.parameters(),
            bytes: shape.bytes(),
            allocated: shape.extents().map(|part| (part.offset, part.bytes)).collect(),
            durable: false,
            group_access: false,
        }))?;
        if table.shape != shape {
            let place = table.segment.place();
            return Err(place.mismatch(format_args!("has {:?}, and was opened with {shape:?}", table.shape)));
        }
        Ok(table)
    }

    /// Opens a table that exists.
    pub fn open(&self) -> Result<Table> {
        self.attach(None)
    }

    fn attach(&self, blueprint: Option<&Blueprint>) -> Result<Table> {
        let place = Place::new(self.folder.as_deref(), &self.name)?;
        let segment = Segment::open(place, Kind::Table, blueprint, |_| true)?;
        let shape = Shape::of(segment.header());
        let shape = shape.ok_or_else(|| segment.misfit())?;
        // A copied file may have holes.
        segment.allocate(0, shape.bytes())?;
        let cells = Cells::new(&segment, 0, shape.bytes())?;
        Ok(Table { segment: Arc::new(segment), shape, parts: shape.extents().collect(), cells })
    }
}

impl Table {
    /// The table of this name: 1 to 200 bytes, with no slash and no dot at its start.
    pub fn named(name: impl Into<String>) -> TableBuilder {
        TableBuilder { name: name.into(), folder: None, split: Split::Columns, shards: 1 }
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

    pub(super) fn part(&self, index: usize) -> Matrix<'_> {
        let Extent { columns, offset, bytes } = &self.parts[index];
        Matrix::new(&self.cells.get()[offset / size_of::<f32>()..][..bytes / size_of::<f32>()], columns.len())
    }

    /// Copies a row out. If a shard is writing it, the copy may mix old and new values.
    ///
    /// # Panics
    /// If there is no such row, or `into` is not as long as one.
    pub fn read_row(&self, id: u32, into: &mut [f32]) {
        assert_eq!(into.len(), self.columns(), "the slice must be as long as a row");
        for (index, part) in self.parts.iter().enumerate() {
            let pairs = into[part.columns.clone()].iter_mut().zip(self.part(index).row(id));
            pairs.for_each(|(value, cell)| *value = cell.get());
        }
    }

    /// Overwrites a row, for use before the shards start.
    ///
    /// # Panics
    /// If there is no such row, or `from` is not as long as one.
    pub fn write_row(&self, id: u32, from: &[f32]) {
        assert_eq!(from.len(), self.columns(), "the slice must be as long as a row");
        for (index, part) in self.parts.iter().enumerate() {
            let pairs = from[part.columns.clone()].iter().zip(self.part(index).row(id));
            pairs.for_each(|(value, cell)| cell.set(*value));
        }
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table {} of {:?}", self.segment.place(), self.shape)
    }
}
