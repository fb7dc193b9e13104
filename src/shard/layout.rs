//! The body of a table's segment. Its header's parameters are the rows, the columns, the split and
//! the number of shards. Shard `n` has slot `n`.
//!
//! ```text
//!  | part 0 | part 1 | ...        a part:  | row 0 | row 1 | ...
//! ```
//!
//! A part is the matrix that one shard writes; a shared table has one for all. It starts at a
//! multiple of 4,096, and its rows of little-endian `f32` are padded with zeros to a multiple of 64 bytes.

use std::ops::Range;

use crate::kernel::Matrix;
use crate::segment::layout::{Header, PAGE_BYTES, Parameters, body_offset};

pub(crate) const MAX_ROWS: usize = u32::MAX as usize;
pub(crate) const MAX_COLUMNS: usize = 1 << 20;
pub(crate) const MAX_SHARDS: usize = 256;

/// Columns are dealt out in vectors of this many, where there are enough.
const COLUMN_UNIT: usize = 8;

/// Who writes each cell of a [`Table`](super::Table).
///
/// ```
/// use ringshard::shard::{Split, Table};
///
/// let table = Table::named("doc-split").split(Split::Columns, 2).create(10, 100)?;
/// assert_eq!(table.split(), Split::Columns);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// The shard that owns the column. Every shard reads every frame.
    Columns = 2,
    /// Any shard, with no synchronisation, so updates may be lost (Hogwild).
    Shared = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub rows: usize,
    pub columns: usize,
    pub split: Split,
    pub shards: usize,
}

/// Where one part lies in the table and in the file.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub columns: Range<usize>,
    pub offset: usize,
    pub bytes: usize,
}

impl Shape {
    /// The shape that a header describes, if it is a possible one and fits the file.
    pub fn of(header: &Header) -> Option<Self> {
        let [rows, columns, split, shards] = [0, 1, 2, 3].map(|index| header.parameters[index] as usize);
        let split = [Split::Columns, Split::Shared].into_iter().find(|known| *known as usize == split)?;
        let shape = Self { rows, columns, split, shards }.checked().ok()?;
        (shape.shards == header.slots() && shape.bytes() as u64 == header.bytes).then_some(shape)
    }

    pub fn checked(self) -> Result<Self, String> {
        let most_shards = if self.split == Split::Columns { self.columns } else { MAX_SHARDS };
        let limits = [
            ("rows", self.rows, MAX_ROWS),
            ("columns", self.columns, MAX_COLUMNS),
            ("shards", self.shards, most_shards.min(MAX_SHARDS)),
        ];
        match limits.into_iter().find(|(_, count, most)| !(1..=*most).contains(count)) {
            Some((what, count, most)) => Err(format!("this table can have 1 to {most} {what}, not {count}")),
            None => Ok(self),
        }
    }

    pub fn parameters(&self) -> Parameters {
        let mut parameters = Parameters::default();
        let values = [self.rows, self.columns, self.split as usize, self.shards];
        parameters[..4].copy_from_slice(&values.map(|value| value as u64));
        parameters
    }

    pub fn extents(&self) -> impl Iterator<Item = Extent> + use<> {
        let Self { rows, columns, split, shards } = *self;
        let parts = if split == Split::Shared { 1 } else { shards };
        let unit = if columns.div_ceil(COLUMN_UNIT) >= parts { COLUMN_UNIT } else { 1 };
        let edge = move |part: usize| (columns.div_ceil(unit) * part / parts * unit).min(columns);
        (0..parts).scan(body_offset(shards), move |end, part| {
            let (columns, offset) = (edge(part)..edge(part + 1), end.next_multiple_of(PAGE_BYTES));
            let bytes = rows * Matrix::stride_for(columns.len()) * size_of::<f32>();
            *end = offset + bytes;
            Some(Extent { columns, offset, bytes })
        })
    }

    /// The index of the part that `shard` writes.
    pub fn part_of(&self, shard: usize) -> usize {
        if self.split == Split::Shared { 0 } else { shard }
    }

    pub fn bytes(&self) -> usize {
        self.extents().last().map_or(0, |last| last.offset + last.bytes)
    }
}

#[cfg(test)]
#[test]
fn every_column_has_one_owner_and_every_shard_a_column() {
    for columns in 1..200 {
        for shards in 1..=columns {
            let shape = Shape { rows: 3, columns, split: Split::Columns, shards };
            assert!(shape.extents().all(|extent| !extent.columns.is_empty()));
            assert!(shape.extents().flat_map(|extent| extent.columns).eq(0..columns));
        }
    }
}
