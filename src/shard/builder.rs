//! Creating, loading and opening tables. A new one is filled before it gets its name.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::{IntoBytes, transmute};

use super::layout::{Shape, ShardState, Storage};
use super::source::Source;
use super::spec::Descriptor;
use super::{Init, Precision, Split, Table, TableSpec};
use crate::channel::is_worth_keeping;
use crate::kernel::Optimizer;
use crate::segment::{Initialise, Kind, Place, Segment, Spec};
use crate::{Error, Result};

const DEFAULT_OPTIMIZER: Optimizer = Optimizer::sgd(0.01);
const DEFAULT_WORKERS: usize = 128;

/// Creates or opens a [`Table`].
///
/// ```
/// use ringshard::shard::{Optimizer, Table};
///
/// let table = Table::named("doc-table-builder").shards(4).optimizer(Optimizer::adagrad(0.1)).create(1000, 64)?;
/// assert_eq!((table.rows(), table.columns(), table.shards()), (1000, 64, 4));
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TableBuilder {
    name: String,
    folder: Option<PathBuf>,
    file: Option<PathBuf>,
    split: Split,
    shards: Option<usize>,
    workers: Option<usize>,
    optimizer: Option<Optimizer>,
    learning_rate: Option<f64>,
    init: Init,
    seed: u64,
    precision: Option<Precision>,
    tensor: Option<String>,
    is_persistent: bool,
    group_access: bool,
}

impl Table {
    /// The table of this name: 1 to 200 bytes, with no slash and no dot at its start.
    pub fn named(name: impl Into<String>) -> TableBuilder {
        TableBuilder {
            name: name.into(),
            folder: None,
            file: None,
            split: Split::Rows,
            shards: None,
            workers: None,
            optimizer: None,
            learning_rate: None,
            init: Init::Zeros,
            seed: 1,
            precision: None,
            tensor: None,
            is_persistent: false,
            group_access: false,
        }
    }
}

impl TableBuilder {
    /// The folder that holds the table. The default is `$RINGSHARD_DIR`, or else the user's own
    /// folder in `/dev/shm`.
    pub fn dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Keeps a table that is not served in this file and not in the folder: a memfd that a
    /// [job shares](crate::launch::Job::share), say. To create the table, the file must be empty.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        Self { file: Some(path.into()), ..self }
    }

    /// The number of shards, up to 256. The default is the existing table's, or one.
    pub fn shards(self, count: usize) -> Self {
        Self { shards: Some(count), ..self }
    }

    /// How a new table is split. The default is by rows.
    pub fn split(self, split: Split) -> Self {
        Self { split, ..self }
    }

    /// How many workers it can have at once, up to 1,024. The default is the existing table's, or 128. Each that has
    /// come takes 1 MiB, or up to 8 in a collection, or 64 KiB a shard if that is more.
    pub fn max_workers(self, count: usize) -> Self {
        Self { workers: Some(count), ..self }
    }

    /// What a gradient does. The default is the existing table's or the checkpoint's, or SGD at a rate of 0.01.
    pub fn optimizer(self, optimizer: Optimizer) -> Self {
        Self { optimizer: Some(optimizer), ..self }
    }

    /// A new table's learning rate, in place of its optimizer's or its checkpoint's.
    pub fn learning_rate(self, rate: f64) -> Self {
        Self { learning_rate: Some(rate), ..self }
    }

    /// What a new table holds. The default is zeros.
    pub fn init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// The seed for [`init`](Self::init). The default is 1.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How [`create`](Self::create) and [`load`](Self::load) store the values. The default is the checkpoint's, or `f32`.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// Which tensor to [`load`](Self::load) from a safetensors file that has several.
    pub fn tensor(self, name: impl Into<String>) -> Self {
        Self { tensor: Some(name.into()), ..self }
    }

    /// Makes a new table outlive its processes, until `ringshard gc --force NAME` or a reboot. Otherwise it lasts while
    /// a process has it open.
    pub fn persistent(self, yes: bool) -> Self {
        Self { is_persistent: yes, ..self }
    }

    /// Lets the file's group use a new table too. Put it in a folder that has that group and the set-group-ID bit.
    pub fn group_access(self, yes: bool) -> Self {
        Self { group_access: yes, ..self }
    }

    /// Creates a table, or opens one that agrees with this shape and with the options that were given. An existing
    /// table keeps its values and its learning rate.
    pub fn create(&self, rows: usize, columns: usize) -> Result<Table> {
        let spec = TableSpec::new(rows, columns).init(self.init).seed(self.seed);
        self.create_from(&[spec.precision(self.precision.unwrap_or_default())])
    }

    /// As [`create`](Self::create), for a keyed table or a collection. Each table has its own first values and precision.
    pub fn create_from(&self, tables: &[TableSpec]) -> Result<Table> {
        let asked = self.shape(tables.to_vec(), DEFAULT_OPTIMIZER)?;
        let fill = |table: &Table| {
            (0..).zip(tables).try_for_each(|(index, spec)| table.fill_with(index, spec.init, spec.seed))
        };
        let (table, _) = self.make(&asked, None, fill)?;
        let (tables, split, storage) = (asked.tables, asked.split, asked.storage);
        self.check(&table, Shape { tables, split, storage, ..table.shape }).map(|()| table)
    }

    /// Opens a table or a collection that exists, and agrees with the options that were given.
    pub fn open(&self) -> Result<Table> {
        let table = Table::new(self.segment(None, None)?)?;
        self.check(&table, table.shape.clone()).map(|()| table)
    }

    /// Creates a table from a checkpoint, another safetensors file or a `.npy` file, with any number of shards. The
    /// tensor has one or two dimensions and finite floats. It fails if the table exists.
    ///
    /// A checkpoint brings its optimizer and that one's state. If another is given, the state is kept only if that is
    /// of the same kind.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Table> {
        let source = Source::open(path.as_ref(), self.tensor.as_deref())?;
        let stored = source.tables.iter().map(|stored| &stored.spec);
        let tables = stored.map(|spec| spec.clone().precision(self.precision.unwrap_or(spec.precision)));
        let saved = source.manifest.as_ref();
        let asked = self.shape(tables.collect(), saved.map_or(DEFAULT_OPTIMIZER, |saved| saved.optimizer))?;
        let kind = |one: Optimizer| (one.rule, one.state_columns(1));
        let with_state = saved.is_some_and(|saved| kind(saved.optimizer) == kind(asked.optimizer));
        let steps = Vec::from_iter(
            saved.iter().flat_map(|saved| &saved.tables).map(|table| table.1 * u64::from(with_state)),
        );
        let fill = |table: &Table| {
            (0..source.tables.len()).try_for_each(|index| table.fill_from(&source, index, with_state))
        };
        match self.make(&asked, saved.map(|saved| (&steps[..], saved.updates)), fill)? {
            (table, true) => Ok(table),
            (table, false) => Err(table.segment.place().mismatch("exists already, so nothing was loaded")),
        }
    }

    fn segment(&self, spec: Option<&Spec>, initialise: Option<Initialise<'_>>) -> Result<Segment> {
        let place = Place::new(self.folder.as_deref(), &self.name)?;
        let Some(path) = &self.file else {
            return Segment::open_with(place, Kind::Table, spec, is_worth_keeping, initialise);
        };
        if spec.is_some() && Storage::of(self.split) == Storage::Logged {
            return Err(Error::Invalid(
                "a served table needs its name in the segment folder, and cannot be in another file".into(),
            ));
        }
        let file = std::fs::File::options()
            .read(true)
            .write(true)
            .open(path)
            .map_err(|cause| Error::io(format!("open {path:?}"), cause))?;
        Segment::in_file(&place, file, Kind::Table, spec, initialise)
    }

    fn shape(&self, tables: Vec<TableSpec>, optimizer: Optimizer) -> Result<Shape> {
        let (shards, workers) = (self.shards.unwrap_or(1), self.workers.unwrap_or(DEFAULT_WORKERS));
        let optimizer = self.optimizer.unwrap_or(optimizer);
        let optimizer = optimizer.learning_rate(self.learning_rate.unwrap_or(optimizer.learning_rate));
        let shape = Shape {
            tables: tables.into(),
            split: self.split,
            storage: Storage::of(self.split),
            shards,
            workers,
            optimizer,
        };
        shape.optimizer.check().and(shape.checked().map_err(Error::Invalid))
    }

    /// Fails unless the table is as `asked` and the options say.
    fn check(&self, table: &Table, asked: Shape) -> Result<()> {
        let comparable = |shape: &Shape| Shape {
            tables: shape.tables.iter().map(TableSpec::without_init).collect(),
            ..*shape
        };
        let (found, place) = (comparable(&table.shape), table.segment.place());
        let (shards, workers) = (self.shards.unwrap_or(found.shards), self.workers.unwrap_or(found.workers));
        let optimizer =
            self.optimizer.map_or(found.optimizer, |one| one.learning_rate(found.optimizer.learning_rate));
        match (Shape { shards, workers, optimizer, ..comparable(&asked) }) {
            asked if asked != found => {
                Err(place.mismatch(format_args!("has {found}, and was opened with {asked}")))
            }
            _ if self.is_persistent && !table.is_persistent() => {
                Err(place.mismatch("exists, and is not persistent"))
            }
            _ => Ok(()),
        }
    }

    /// Returns the table, and whether this call made it. `saved` has each table's count of steps, and the count of updates.
    fn make(
        &self,
        shape: &Shape,
        saved: Option<(&[u64], u64)>,
        fill: impl Fn(&Table) -> Result<()>,
    ) -> Result<(Table, bool)> {
        let spec = Spec {
            version: Spec::NEWEST,
            slots: shape.slots(),
            parameters: shape.parameters(),
            bytes: shape.bytes(),
            allocated: vec![(0, shape.allocated_bytes())],
            flags: if self.is_persistent { crate::segment::layout::Header::DURABLE } else { 0 },
            group_access: self.group_access,
        };
        let made = Cell::new(None);
        let initialise = |unnamed: Segment| {
            made.set(Some(unnamed.header().id));
            if let Some(layout) = shape.served() {
                let descriptors = Vec::from_iter(shape.described().iter().map(Descriptor::of));
                unnamed.region().store(layout.descriptors(), descriptors.as_bytes());
            }
            let (table, (steps, updates)) = (Table::new(unnamed)?, saved.unwrap_or((&[0], 0)));
            let learning_rate = shape.optimizer.learning_rate;
            let state = ShardState { step: steps[0], learning_rate, updates, ..ShardState::default() };
            for (shared, shard) in
                table.shared.iter().flat_map(|shared| (0..shape.shards).map(move |shard| (shared, shard)))
            {
                shared.store().initialise_metadata(shard, transmute!(state));
                for (member, step) in shared.members.iter().zip(steps).skip(1) {
                    shared.parked_step(shard, member.store.shape().index).store(*step, Relaxed);
                }
            }
            fill(&table)
        };
        let segment = self.segment(Some(&spec), Some(&initialise))?;
        let is_new = made.get() == Some(segment.header().id);
        Ok((Table::new(segment)?, is_new))
    }
}
