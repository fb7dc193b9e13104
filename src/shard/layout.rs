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
//!  | control | seqlock versions | logs | values | states | lanes
//! ```
//!
//! Rows have no padding there. Each worker has a lane to each shard, which is a hole until its slot is first taken.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Split;
use crate::kernel::{Matrix, Optimizer};
use crate::protocol::redo_log::layout as log;
use crate::protocol::spsc::layout::BLOCK_BYTES;
use crate::segment::layout::{Header, PAGE_BYTES, Parameters, body_offset};
use crate::sys::HUGE_PAGE_BYTES;

pub(crate) const MAX_ROWS: usize = u32::MAX as usize;
pub(crate) const MAX_COLUMNS: usize = 1 << 20;
pub(crate) const MAX_SERVED_COLUMNS: usize = 1 << 16;
pub(crate) const MAX_SHARDS: usize = 256;
pub(crate) const MAX_WORKERS: usize = 1024;

/// How a shard changes its cells. This is apart from which cells are its own, the [`Split`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    /// With kernels that work on the cells themselves. A kill leaves an update half done.
    InPlace,
    /// Through a redo log, and so exactly once. The docs call such a table served.
    Logged,
}

impl Storage {
    /// The format records the split alone, which implies this.
    pub fn of(split: Split) -> Self {
        if split == Split::Rows { Self::Logged } else { Self::InPlace }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shape {
    pub rows: usize,
    pub columns: usize,
    pub split: Split,
    pub storage: Storage,
    pub shards: usize,
    /// These two count only in a logged table. The learning rate is the one that it was created with.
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
        let shape = Self { rows, columns, split, storage: Storage::of(split), shards, workers, optimizer }
            .checked()
            .ok()?;
        (shape.slots() == header.slots() && shape.bytes() as u64 == header.bytes).then_some(shape)
    }

    pub fn checked(self) -> Result<Self, String> {
        let most_shards = self.split.most_shards(self.columns);
        let limits = [
            ("rows", self.rows, MAX_ROWS),
            (
                "columns",
                self.columns,
                if self.storage == Storage::Logged { MAX_SERVED_COLUMNS } else { MAX_COLUMNS },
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
        (self.storage == Storage::Logged).then(|| Served::new(self))
    }

    pub fn slots(&self) -> usize {
        self.served().map_or(self.shards, |served| served.worker_slots().end)
    }

    pub fn extents(&self) -> Vec<Extent> {
        let Self { rows, columns, split, shards, .. } = *self;
        if let Some(Served { arrays: [.., (offset, bytes), _], .. }) = self.served() {
            return vec![Extent { columns: 0..columns, stride: columns, offset, bytes }];
        }
        let extents = split.parts(columns, shards).scan(body_offset(shards), move |end, columns| {
            let offset = end.next_multiple_of(PAGE_BYTES);
            let stride = Matrix::stride_for(columns.len());
            *end = offset + rows * stride * size_of::<f32>();
            Some(Extent { columns, stride, offset, bytes: *end - offset })
        });
        extents.collect()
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
        let Self { rows, columns, split, storage, shards, workers, optimizer } = self;
        write!(f, "{rows} rows of {columns} in {shards} shard(s)")?;
        match storage {
            Storage::Logged => write!(f, ", for {workers} workers, with {optimizer}"),
            Storage::InPlace => write!(f, ", split as {split:?}"),
        }
    }
}

/// Offsets within a worker's control block, which only that worker writes.
pub(crate) mod control {
    /// The steps that it has ended. Its flag in the checkpoint gate is at 0.
    pub const CLOCK: usize = 64;
}

/// Offsets from the end of a lane's data, past the trailer.
pub(crate) mod refusal {
    /// One more than the length of the reason, once the shard has cut this lane off.
    pub const LENGTH: usize = 1024;
    pub const TEXT: usize = 1032;
    pub const MAX_BYTES: usize = 1024;
}

/// Where everything lies in a logged table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Served {
    pub store: log::LogShape,
    workers: usize,
    /// The offset and size of the seqlock versions, the logs, the values and the states.
    pub arrays: [(usize, usize); 4],
    lanes: usize,
    pub lane_capacity: usize,
}

impl Served {
    fn new(shape: &Shape) -> Self {
        let Shape { rows, columns, shards, workers, optimizer, .. } = *shape;
        let state_columns = optimizer.state_columns(columns);
        let log_rows = ((1 << 20) / shards / (4 * (columns + state_columns))).clamp(4, 1024);
        let store = log::LogShape { rows, columns, state_columns, shards, log_rows };
        let lane_capacity = ((1 << 20) / shards).max(64 << 10).max(16 * columns).next_power_of_two();
        let mut served = Self { store, workers, arrays: [(0, 0); 4], lanes: 0, lane_capacity };

        let versions = (16_384_usize.min(rows) / log::BLOCK_ROWS as usize).max(1).next_multiple_of(shards)
            * log::BLOCK_ROWS as usize;
        let mut end = served.control(served.worker_slots().end);
        served.arrays =
            [8 * versions, shards * store.log_bytes(), 4 * rows * columns, 4 * rows * state_columns].map(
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
    pub fn workers_event(&self) -> usize {
        body_offset(self.worker_slots().end)
    }

    /// The generation of the last supervisor that asked its shards to stop.
    pub fn stop(&self) -> usize {
        self.workers_event() + BLOCK_BYTES
    }

    pub fn shard_event(&self, shard: usize) -> usize {
        self.stop() + (1 + shard) * BLOCK_BYTES
    }

    /// The slot of the worker whose frame the shard is applying, or zero.
    pub fn applying(&self, shard: usize) -> usize {
        self.shard_event(shard) + 64
    }

    /// The control block of the worker in `slot`.
    pub fn control(&self, slot: usize) -> usize {
        self.shard_event(self.store.shards) + (slot - self.worker_slots().start) * BLOCK_BYTES
    }

    pub fn lane_bytes(&self) -> usize {
        self.lane_capacity + PAGE_BYTES
    }

    /// The lane from the worker in `slot` to a shard.
    pub fn lane(&self, slot: usize, shard: usize) -> usize {
        self.lanes + ((slot - self.worker_slots().start) * self.store.shards + shard) * self.lane_bytes()
    }
}

/// What a shard commits along with its rows: its redo log's metadata.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct ShardState {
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
