//! How a table is split: which shard writes each cell.

use std::ops::Range;

/// Columns are dealt out in vectors of this many, where there are enough.
const COLUMN_UNIT: usize = 8;

/// Who writes each cell of a [`Table`](super::Table).
///
/// ```
/// use ringshard::shard::{Split, Table};
///
/// let table = Table::named("doc-split").split(Split::Columns).shards(2).create(10, 100)?;
/// assert_eq!(table.split(), Split::Columns);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// The shard that owns the row. The table is served: workers push updates, and each is applied exactly once.
    Rows = 1,
    /// The shard that owns the column. Every shard reads every frame.
    Columns = 2,
    /// Any shard, with no synchronisation, so updates may be lost (Hogwild).
    Shared = 3,
}

impl Split {
    pub(crate) fn most_shards(self, columns: usize) -> usize {
        if self == Self::Columns { columns } else { usize::MAX }
    }

    /// The columns of each part. A part is a matrix of its own, so that no two column shards share a cache line.
    pub(crate) fn parts(self, columns: usize, shards: usize) -> impl Iterator<Item = Range<usize>> {
        let parts = if self == Self::Columns { shards } else { 1 };
        let unit = if columns.div_ceil(COLUMN_UNIT) >= parts { COLUMN_UNIT } else { 1 };
        let edge = move |part: usize| (columns.div_ceil(unit) * part / parts * unit).min(columns);
        (0..parts).map(move |part| edge(part)..edge(part + 1))
    }

    /// The index of the part that `shard` writes.
    pub(crate) fn part_of(self, shard: usize) -> usize {
        if self == Self::Columns { shard } else { 0 }
    }

    /// The shard that owns a row. Where every shard writes every row, it is the first.
    pub(crate) fn owner(self, row: u32, shards: usize) -> usize {
        if self == Self::Rows { crate::protocol::redo_log::layout::owner(row, shards) } else { 0 }
    }
}

#[cfg(test)]
#[test]
fn every_column_has_one_owner_and_every_shard_a_column() {
    for columns in 1..200 {
        for shards in 1..=columns {
            assert!(Split::Columns.parts(columns, shards).all(|part| !part.is_empty()));
            assert!(Split::Columns.parts(columns, shards).flatten().eq(0..columns));
        }
    }
}
