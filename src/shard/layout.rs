//! The body of a table's segment. Its header's parameters are the rows, the columns, the split and the number of
//! shards. Shard `n` has slot `n`.
//!
//! ```text
//!  | part 0 | part 1 | ...        a part:  | row 0 | row 1 | ...
//! ```
//!
//! A part is the matrix that one shard writes; a shared table has one for all. It starts at a multiple of 4,096, and
//! its rows of little-endian `f32` are padded with zeros to a multiple of 64 bytes.
//!
//! A table that is split by rows is served. Its further parameters are the most workers and the optimizer. The
//! supervisor, whoever saves it, and the workers have the slots after the shards'.
//!
//! ```text
//!  | control | stripes | logs | values | states | lanes
//! ```
//!
//! Rows have no padding there. Each worker has a lane to each shard, which is a hole until its slot is first taken.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::kernel::{Matrix, Optimizer};
use crate::ring::layout::{BLOCK_BYTES, journal};
use crate::segment::layout::{Header, PAGE_BYTES, Parameters, body_offset};
use crate::sys::HUGE_PAGE_BYTES;

pub(crate) const MAX_ROWS: usize = u32::MAX as usize;
pub(crate) const MAX_COLUMNS: usize = 1 << 20;
pub(crate) const MAX_SERVED_COLUMNS: usize = 1 << 16;
pub(crate) const MAX_SHARDS: usize = 256;
pub(crate) const MAX_WORKERS: usize = 1024;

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shape {
    pub rows: usize,
    pub columns: usize,
    pub split: Split,
    pub shards: usize,
    /// These two count only in a served table. The learning rate is the one that it was created with.
    pub workers: usize,
    pub optimizer: Optimizer,
}

/// Where one part lies in the table and in the file.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub columns: Range<usize>,
    /// The floats from one row to the next.
    pub stride: usize,
    pub offset: usize,
    pub bytes: usize,
}

impl Shape {
    /// The shape that a header describes, if it is a possible one and fits the file.
    pub fn of(header: &Header) -> Option<Self> {
        let [rows, columns, split, shards, workers] =
            [0, 1, 2, 3, 4].map(|index| header.parameters[index] as usize);
        let split = [Split::Rows, Split::Columns, Split::Shared]
            .into_iter()
            .find(|known| *known as usize == split)?;
        let optimizer = Optimizer::from_words(*header.parameters[5..].first_chunk()?)?;
        let shape = Self { rows, columns, split, shards, workers, optimizer }.checked().ok()?;
        (shape.slots() == header.slots() && shape.bytes() as u64 == header.bytes).then_some(shape)
    }

    pub fn checked(self) -> Result<Self, String> {
        let most_shards = if self.split == Split::Columns { self.columns } else { MAX_SHARDS };
        let limits = [
            ("rows", self.rows, MAX_ROWS),
            (
                "columns",
                self.columns,
                if self.split == Split::Rows { MAX_SERVED_COLUMNS } else { MAX_COLUMNS },
            ),
            ("shards", self.shards, most_shards.min(MAX_SHARDS)),
            ("workers", self.workers, MAX_WORKERS),
        ];
        match limits.into_iter().find(|(_, count, most)| !(1..=*most).contains(count)) {
            Some((what, count, most)) => Err(format!("this table can have 1 to {most} {what}, not {count}")),
            None => Ok(self),
        }
    }

    pub fn parameters(&self) -> Parameters {
        let mut parameters = Parameters::default();
        let values = [self.rows, self.columns, self.split as usize, self.shards, self.workers];
        parameters[..5].copy_from_slice(&values.map(|value| value as u64));
        parameters[5..12].copy_from_slice(&self.optimizer.to_words());
        parameters
    }

    pub fn served(&self) -> Option<Served> {
        (self.split == Split::Rows).then(|| Served::new(self))
    }

    pub fn slots(&self) -> usize {
        self.served().map_or(self.shards, |served| served.worker_slots().end)
    }

    pub fn extents(&self) -> Vec<Extent> {
        let Self { rows, columns, split, shards, .. } = *self;
        if let Some(Served { arrays: [.., (offset, bytes), _], .. }) = self.served() {
            return vec![Extent { columns: 0..columns, stride: columns, offset, bytes }];
        }
        let parts = if split == Split::Shared { 1 } else { shards };
        let unit = if columns.div_ceil(COLUMN_UNIT) >= parts { COLUMN_UNIT } else { 1 };
        let edge = move |part: usize| (columns.div_ceil(unit) * part / parts * unit).min(columns);
        let extents = (0..parts).scan(body_offset(shards), move |end, part| {
            let (columns, offset) = (edge(part)..edge(part + 1), end.next_multiple_of(PAGE_BYTES));
            let stride = Matrix::stride_for(columns.len());
            *end = offset + rows * stride * size_of::<f32>();
            Some(Extent { columns, stride, offset, bytes: *end - offset })
        });
        extents.collect()
    }

    /// The index of the part that `shard` writes.
    pub fn part_of(&self, shard: usize) -> usize {
        if self.split == Split::Columns { shard } else { 0 }
    }

    /// All up to here is allocated at creation.
    pub fn allocated_bytes(&self) -> usize {
        let parts = || self.extents().last().map_or(0, |last| last.offset + last.bytes);
        self.served().map_or_else(parts, |served| served.lanes)
    }

    pub fn bytes(&self) -> usize {
        self.served()
            .map_or_else(|| self.allocated_bytes(), |served| served.lane(served.worker_slots().end, 0))
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { rows, columns, split, shards, workers, optimizer } = self;
        write!(f, "{rows} rows of {columns} in {shards} shard(s)")?;
        match split {
            Split::Rows => write!(f, ", for {workers} workers, with {optimizer}"),
            _ => write!(f, ", split as {split:?}"),
        }
    }
}

/// Offsets within a worker's card, which only that worker writes.
pub(crate) mod card {
    /// One while it is in the middle of a push.
    pub const PUSHING: usize = 0;
    /// The steps that it has ended.
    pub const CLOCK: usize = 64;
}

/// Offsets from the end of a lane's data, past the trailer.
pub(crate) mod refusal {
    /// One more than the length of the reason, once the shard has cut this lane off.
    pub const LENGTH: usize = 1024;
    pub const TEXT: usize = 1032;
    pub const MAX_BYTES: usize = 1024;
}

/// Where everything lies in a served table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Served {
    pub store: journal::Shape,
    workers: usize,
    /// The offset and size of the stripes, the logs, the values and the states.
    pub arrays: [(usize, usize); 4],
    lanes: usize,
    pub lane_capacity: usize,
}

impl Served {
    fn new(shape: &Shape) -> Self {
        let Shape { rows, columns, shards, workers, optimizer, .. } = *shape;
        let state_columns = optimizer.state_columns(columns);
        let log_rows = ((1 << 20) / shards / (4 * (columns + state_columns))).clamp(4, 1024);
        let store = journal::Shape { rows, columns, state_columns, shards, log_rows };
        let lane_capacity = ((1 << 20) / shards).max(64 << 10).max(16 * columns).next_power_of_two();
        let mut served = Self { store, workers, arrays: [(0, 0); 4], lanes: 0, lane_capacity };

        let stripes = (16_384_usize.min(rows) / journal::BLOCK_ROWS as usize).max(1).next_multiple_of(shards)
            * journal::BLOCK_ROWS as usize;
        let mut end = served.card(served.worker_slots().end);
        served.arrays =
            [8 * stripes, shards * store.log_bytes(), 4 * rows * columns, 4 * rows * state_columns].map(
                |bytes| {
                    let offset = end.next_multiple_of(PAGE_BYTES);
                    end = offset + bytes;
                    (offset, bytes)
                },
            );
        served.lanes =
            end.next_multiple_of(if end >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { PAGE_BYTES });
        served
    }

    pub fn supervisor_slot(&self) -> usize {
        self.store.shards
    }

    pub fn saver_slot(&self) -> usize {
        self.store.shards + 1
    }

    pub fn worker_slots(&self) -> Range<usize> {
        self.store.shards + 2..self.store.shards + 2 + self.workers
    }

    /// Where workers and the saver sleep.
    pub fn workers_bell(&self) -> usize {
        body_offset(self.worker_slots().end)
    }

    /// The generation of the last supervisor that asked its shards to stop.
    pub fn stop(&self) -> usize {
        self.workers_bell() + BLOCK_BYTES
    }

    pub fn shard_bell(&self, shard: usize) -> usize {
        self.stop() + (1 + shard) * BLOCK_BYTES
    }

    /// The slot of the worker whose frame the shard is applying, or zero.
    pub fn in_hand(&self, shard: usize) -> usize {
        self.shard_bell(shard) + 64
    }

    /// The card of the worker in `slot`.
    pub fn card(&self, slot: usize) -> usize {
        self.shard_bell(self.store.shards) + (slot - self.worker_slots().start) * BLOCK_BYTES
    }

    pub fn lane_bytes(&self) -> usize {
        self.lane_capacity + PAGE_BYTES
    }

    /// The lane from the worker in `slot` to a shard.
    pub fn lane(&self, slot: usize, shard: usize) -> usize {
        self.lanes + ((slot - self.worker_slots().start) * self.store.shards + shard) * self.lane_bytes()
    }
}

/// What a shard commits along with its rows.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct Progress {
    /// Who sent the last frame that it began: the slot, and in the high half the generation.
    pub worker: u64,
    /// That frame's position in its lane.
    pub position: u64,
    /// How many of its messages, or of a push's rows, are applied. All ones stands for the whole frame.
    pub done: u64,
    /// Adam's count.
    pub step: u64,
    pub learning_rate: f64,
    /// The rows that it has changed so far.
    pub updates: u64,
}

#[cfg(test)]
#[test]
fn every_column_has_one_owner_and_every_shard_a_column() {
    for columns in 1..200 {
        for shards in 1..=columns {
            let shape = Shape {
                rows: 3,
                columns,
                split: Split::Columns,
                shards,
                workers: 1,
                optimizer: Optimizer::sgd(0.0),
            };
            assert!(shape.extents().iter().all(|extent| !extent.columns.is_empty()));
            assert!(shape.extents().into_iter().flat_map(|extent| extent.columns).eq(0..columns));
        }
    }
}
