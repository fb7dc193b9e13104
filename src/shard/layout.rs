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
//!  | control | descriptors | step counts | seqlock versions | logs | a table | a table | ... | lanes
//!
//!  a table:  | values | states | index | sightings |
//! ```
//!
//! A plain segment, with one unnamed table of `f32` by row number, has no descriptors or step counts. Only a keyed table has an
//! index, and sightings if it admits. Rows have no padding there. Each worker has a lane to each shard, which is a hole until its slot is first taken.

use std::ops::Range;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::bags::Ids;
use super::spec::Descriptor;
use super::{Bags, Split, TableSpec};
use crate::kernel::{Matrix, Optimizer};
use crate::protocol::redo_log::index::{BUCKET_BYTES, KeyIndex};
use crate::protocol::redo_log::layout::{self as log, ArrayShape};
use crate::protocol::spsc::layout::BLOCK_BYTES;
use crate::segment::layout::{Header, PAGE_BYTES, Parameters, body_offset};
use crate::sys::HUGE_PAGE_BYTES;

pub(crate) const MAX_ROWS: usize = u32::MAX as usize;
pub(crate) const MAX_KEYS: usize = 1 << 31;
pub(crate) const MAX_TABLES: usize = 4096;
/// So that no offset overflows.
const MAX_CELLS: usize = 1 << 52;
/// After a keyed row's values come its key, and the shard's count of updates when it was last changed. That is zero in
/// a free row.
pub(crate) const KEY_WORDS: usize = 4;
/// In a bucket of sightings. Each has a key's tag, and in the low byte its count.
pub(crate) const SIGHTING_CELLS: usize = 16;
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

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Shape {
    /// At least one.
    pub tables: Arc<[TableSpec]>,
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
    /// The shape that a header and its descriptors give, if it is a possible one and fits the file.
    pub fn of(header: &Header, descriptor: impl Fn(usize) -> Option<Descriptor>) -> Option<Self> {
        let [rows, columns, split, shards, workers, described] =
            [0, 1, 2, 3, 4, 12].map(|index| header.parameters[index] as usize);
        let split = [Split::Rows, Split::Columns, Split::Shared]
            .into_iter()
            .find(|known| *known as usize == split)?;
        let optimizer = Optimizer::from_words(*header.parameters[5..].first_chunk()?)?;
        let tables = Arc::from([TableSpec::new(rows, columns)]);
        let mut shape =
            Self { tables, split, storage: Storage::of(split), shards, workers, optimizer }.checked().ok()?;
        if described > 0 && header.version >= 2 {
            let first = shape.served()?.descriptors();
            let offsets =
                (0..described.min(MAX_TABLES + 1)).map(|index| first + index * size_of::<Descriptor>());
            shape.tables = offsets.map(|offset| descriptor(offset)?.spec()).collect::<Option<_>>()?;
            shape = shape.checked().ok()?;
        }
        (shape.slots() == header.slots() && shape.bytes() as u64 == header.bytes).then_some(shape)
    }

    /// The only table, unless this is a collection.
    #[inline(always)]
    pub fn first(&self) -> &TableSpec {
        &self.tables[0]
    }

    /// Ids for the calls that cannot say which table they mean.
    pub(super) fn sole<'a>(&self, ids: Ids<'a>) -> crate::Result<Bags<'a>> {
        match self.tables.len() {
            1 => Ok(Bags::of(ids)),
            count => Err(crate::Error::Invalid(format!(
                "this is a collection of {count} tables\n  name one with `Bags`, in `pull_pooled` or `push_pooled`"
            ))),
        }
    }

    /// For what works on a table's memory as rows of `f32`.
    pub(super) fn require_plain(&self, what: &str) -> crate::Result<()> {
        let refusal = || format!("{what} is not for keys, half rows or collections");
        self.is_plain().then_some(()).ok_or_else(|| crate::Error::Invalid(refusal()))
    }

    /// Whether it has the format of the first release.
    pub fn is_plain(&self) -> bool {
        matches!(&*self.tables, [only] if only.is_plain())
    }

    pub fn checked(self) -> Result<Self, String> {
        let is_logged = self.storage == Storage::Logged;
        if !(1..=MAX_TABLES).contains(&self.tables.len()) {
            return Err(format!("a collection has 1 to {MAX_TABLES} tables, not {}", self.tables.len()));
        } else if !is_logged && !self.is_plain() {
            return Err("only a served table can have keys, half rows or a name in a collection".into());
        }
        let (mut names, mut cells) = (foldhash::HashSet::default(), 0);
        for table in self.tables.iter() {
            table.check()?;
            let limits = [
                if table.is_keyed { ("keys", table.rows, MAX_KEYS) } else { ("rows", table.rows, MAX_ROWS) },
                ("columns", table.columns, if is_logged { MAX_SERVED_COLUMNS } else { MAX_COLUMNS }),
                ("shards", self.shards, self.split.most_shards(table.columns).min(MAX_SHARDS)),
                ("workers", self.workers, MAX_WORKERS),
            ];
            if let Some((what, count, most)) =
                limits.into_iter().find(|(_, count, most)| !(1..=*most).contains(count))
            {
                let title = if table.name.is_empty() { "this table".into() } else { table.title() };
                return Err(format!("{title} can have 1 to {most} {what}, not {count}"));
            }
            cells += table.rows * table.columns;
            if cells > MAX_CELLS {
                return Err(format!("a collection holds up to {MAX_CELLS} values"));
            } else if !names.insert(&table.name) || table.name.is_empty() && self.tables.len() > 1 {
                return Err(format!(
                    "each table of a collection needs a name of its own, and {:?} is not one",
                    table.name
                ));
            }
        }
        drop(names);
        Ok(self)
    }

    pub fn parameters(&self) -> Parameters {
        let mut parameters = Parameters::default();
        let values =
            [self.first().rows, self.first().columns, self.split as usize, self.shards, self.workers];
        parameters[..5].copy_from_slice(&values.map(|value| value as u64));
        parameters[5..12].copy_from_slice(&self.optimizer.to_words());
        parameters[12] = self.described().len() as u64;
        parameters
    }

    /// The tables that have descriptors.
    pub fn described(&self) -> &[TableSpec] {
        if self.is_plain() { &[] } else { &self.tables }
    }

    pub fn served(&self) -> Option<Served> {
        (self.storage == Storage::Logged).then(|| Served::new(self))
    }

    pub fn slots(&self) -> usize {
        self.served().map_or(self.shards, |served| served.worker_slots().end)
    }

    /// Those of the first table. They describe its cells only if the segment is plain.
    pub fn extents(&self) -> Vec<Extent> {
        let (Self { split, shards, .. }, &TableSpec { rows, columns, .. }) = (self, self.first());
        if let Some(served) = self.served() {
            let (offset, bytes) = served.tables[0].rows.values;
            return vec![Extent { columns: 0..columns, stride: columns, offset, bytes }];
        }
        let extents = split.parts(columns, *shards).scan(body_offset(*shards), move |end, columns| {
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
        let Self { tables, split, storage, shards, workers, optimizer } = self;
        write!(
            f,
            "{} in {shards} shard(s)",
            Vec::from_iter(tables.iter().map(ToString::to_string)).join("; ")
        )?;
        match storage {
            Storage::Logged => write!(f, ", for {workers} workers, with {optimizer}"),
            Storage::InPlace => write!(f, ", split as {split:?}"),
        }
    }
}

/// Offsets within a worker's control block, which only that worker writes.
pub(crate) mod control {
    /// Its flag in the checkpoint gate.
    #[cfg(feature = "inspect")]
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

/// From the end of a lane's data too. It has the index of a keyed table that had no room for a key of this lane's, and from
/// bit 16 up one more than an eighth of that frame's position.
pub(crate) const OVERFLOW: usize = 2112;

/// An offset and a size.
pub(crate) type Span = (usize, usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct ArrayLayout {
    pub shape: ArrayShape,
    pub values: Span,
    pub states: Span,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TableLayout {
    pub rows: ArrayLayout,
    /// How many keys each shard can hold, or zero.
    pub keys_per_shard: usize,
    pub index: Span,
    pub sightings: Option<ArrayLayout>,
}

/// A shard's share of a capacity. Keys fall to the shards at random, and seven standard deviations cover that.
fn keys_per_shard(capacity: usize, shards: usize) -> usize {
    let mean = capacity.div_ceil(shards);
    capacity.min(mean + 7 * mean.isqrt() + 16)
}

/// How many keys a shard holds, by bisection: they have its first rows.
pub(crate) fn count_keys<E>(
    most: usize,
    shard: usize,
    shards: usize,
    is_taken: impl Fn(u32) -> Result<bool, E>,
) -> Result<usize, E> {
    let (mut taken, mut free) = (0, most);
    while taken < free {
        let middle = taken.midpoint(free);
        if is_taken(log::nth_row(shard, middle, shards))? { taken = middle + 1 } else { free = middle }
    }
    Ok(taken)
}

/// Deals out pages in order.
struct Pages {
    end: usize,
    arrays: usize,
}

impl Pages {
    fn take(&mut self, bytes: usize) -> Span {
        let offset = self.end.next_multiple_of(PAGE_BYTES);
        self.end = offset + bytes;
        (offset, bytes)
    }

    fn array(&mut self, rows: usize, columns: usize, state_columns: usize) -> ArrayLayout {
        let shape = ArrayShape { index: self.arrays, rows, columns, state_columns };
        self.arrays += 1;
        ArrayLayout {
            shape,
            values: self.take(4 * rows * columns),
            states: self.take(4 * rows * state_columns),
        }
    }

    fn table(&mut self, spec: &TableSpec, shape: &Shape) -> TableLayout {
        let (shards, state_columns) = (shape.shards, shape.optimizer.state_columns(spec.columns));
        if !spec.is_keyed {
            let rows = self.array(spec.rows, spec.value_words(), state_columns);
            return TableLayout { rows, keys_per_shard: 0, index: (0, 0), sightings: None };
        }
        let in_blocks =
            |rows_per_shard: usize| shards * rows_per_shard.next_multiple_of(log::BLOCK_ROWS as usize);
        let keys_per_shard = keys_per_shard(spec.rows, shards);
        let buckets = (8 * keys_per_shard / SIGHTING_CELLS).max(64);
        TableLayout {
            rows: self.array(in_blocks(keys_per_shard), spec.value_words() + KEY_WORDS, state_columns),
            keys_per_shard,
            index: self.take(shards * KeyIndex::buckets_for(keys_per_shard) * BUCKET_BYTES),
            sightings: (spec.admit_after > 1).then(|| self.array(in_blocks(buckets), SIGHTING_CELLS, 0)),
        }
    }

    fn tables(&mut self, shape: &Shape) -> Arc<[TableLayout]> {
        shape.tables.iter().map(|spec| self.table(spec, shape)).collect()
    }
}

/// In the order of their indices.
pub(crate) fn arrays(tables: &[TableLayout]) -> impl Iterator<Item = ArrayLayout> {
    tables.iter().flat_map(|table| [Some(table.rows), table.sightings]).flatten()
}

/// Where everything lies in a logged table.
#[derive(Clone, Debug)]
pub(crate) struct Served {
    pub log: log::LogShape,
    workers: usize,
    /// For each shard and array, Adam's count as it was when the shard last turned to another array.
    steps: usize,
    array_count: usize,
    pub versions: Span,
    pub logs: Span,
    pub tables: Arc<[TableLayout]>,
    lanes: usize,
    pub lane_capacity: usize,
}

impl Served {
    fn new(shape: &Shape) -> Self {
        let Shape { shards, workers, .. } = *shape;
        // Laid out once from zero, for the shapes alone.
        let tables = Pages { end: 0, arrays: 0 }.tables(shape);
        let most =
            |of: fn(&ArrayShape) -> usize| arrays(&tables).map(|array| of(&array.shape)).max().unwrap_or(1);
        let (record_floats, rows) = (most(ArrayShape::record_floats), most(|array| array.rows));
        let log_rows = ((1 << 20) / shards / (4 * record_floats)).clamp(4, 1024);
        // A collection's worker sends a whole batch of each table in one frame, and goes on to the next.
        let share = if tables.len() > 1 { ((8 << 20) / shards).min(4 << 20) } else { (1 << 20) / shards };
        let widest = shape.tables.iter().map(|table| table.columns).max().unwrap_or(1);
        let mut served = Self {
            log: log::LogShape { shards, log_rows, record_floats },
            workers,
            steps: 0,
            array_count: arrays(&tables).count(),
            versions: (0, 0),
            logs: (0, 0),
            tables,
            lanes: 0,
            lane_capacity: share.max(64 << 10).max(16 * widest).next_power_of_two(),
        };

        served.steps = served.descriptors() + shape.described().len() * size_of::<Descriptor>();
        let end = if shape.is_plain() { served.steps } else { served.step(shards, 0) };
        let mut pages = Pages { end, arrays: 0 };
        let blocks = (16_384_usize.min(rows) / log::BLOCK_ROWS as usize).max(1).next_multiple_of(shards);
        served.versions = pages.take(8 * blocks * log::BLOCK_ROWS as usize);
        served.logs = pages.take(shards * served.log.log_bytes());
        served.tables = pages.tables(shape);
        served.lanes = pages.end.next_multiple_of(if pages.end >= HUGE_PAGE_BYTES {
            HUGE_PAGE_BYTES
        } else {
            PAGE_BYTES
        });
        served
    }

    pub fn supervisor_slot(&self) -> usize {
        self.log.shards
    }

    pub fn saver_slot(&self) -> usize {
        self.log.shards + 1
    }

    pub fn worker_slots(&self) -> Range<usize> {
        self.log.shards + 2..self.log.shards + 2 + self.workers
    }

    pub fn descriptors(&self) -> usize {
        self.control(self.worker_slots().end)
    }

    pub fn step(&self, shard: usize, array: usize) -> usize {
        self.steps + 8 * (shard * self.array_count + array)
    }

    /// Where workers and the saver sleep.
    pub fn workers_event(&self) -> usize {
        body_offset(self.worker_slots().end)
    }

    /// The generation of the last supervisor that asked its shards to stop.
    pub fn stop(&self) -> usize {
        self.workers_event() + BLOCK_BYTES
    }

    /// The checkpoint gate's phase, from version 2.
    pub fn gate(&self) -> usize {
        self.stop() + 64
    }

    pub fn shard_event(&self, shard: usize) -> usize {
        self.stop() + (1 + shard) * BLOCK_BYTES
    }

    /// The slot of the worker whose frame the shard is applying, or zero.
    pub fn applying(&self, shard: usize) -> usize {
        self.shard_event(shard) + 64
    }

    /// The bytes of the shard's undo log that are whole.
    pub fn undo_length(&self, shard: usize) -> usize {
        self.applying(shard) + 8
    }

    /// The control block of the worker in `slot`.
    pub fn control(&self, slot: usize) -> usize {
        self.shard_event(self.log.shards) + (slot - self.worker_slots().start) * BLOCK_BYTES
    }

    pub fn lane_bytes(&self) -> usize {
        self.lane_capacity + PAGE_BYTES
    }

    /// The lane from the worker in `slot` to a shard.
    pub fn lane(&self, slot: usize, shard: usize) -> usize {
        self.lanes + ((slot - self.worker_slots().start) * self.log.shards + shard) * self.lane_bytes()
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
    /// Adam's count, for the array that this commit changed.
    pub step: u64,
    pub learning_rate: f64,
    /// The rows that it has changed so far.
    pub updates: u64,
}
