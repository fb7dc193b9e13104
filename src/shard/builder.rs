//! Creating, loading and opening tables. A new one is filled before it gets its name.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use zerocopy::transmute;

use super::layout::{Shape, ShardState, Storage};
use super::source::Source;
use super::{Init, Split, Table};
use crate::channel::is_worth_keeping;
use crate::files::batches;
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
    /// come takes 1 MiB, or 64 KiB a shard if that is more.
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
        self.init.check()?;
        let asked = self.shape(rows, columns, DEFAULT_OPTIMIZER)?;
        let (table, _) = self.make(asked, 0, |table| {
            let (mut fill, mut batch) = (self.init.filler(self.seed), Vec::new());
            batches(rows, columns).filter(|_| self.init != Init::Zeros).try_for_each(|rows| {
                batch.resize(rows.len() * columns, 0.0);
                fill(&mut batch);
                table.write_rows(rows.start as u32, &batch)
            })
        })?;
        self.check(
            &table,
            Shape { rows, columns, split: self.split, storage: Storage::of(self.split), ..table.shape },
        )
        .map(|()| table)
    }

    /// Opens a table that exists, and agrees with the options that were given.
    pub fn open(&self) -> Result<Table> {
        let table = Table::new(self.segment(None, None)?)?;
        self.check(&table, table.shape).map(|()| table)
    }

    /// Creates a table from a checkpoint, another safetensors file or a `.npy` file, with any number of shards. The
    /// tensor has one or two dimensions and finite floats. It fails if the table exists.
    ///
    /// A checkpoint brings its optimizer and that one's state. If another is given, the state is kept only if that is
    /// of the same kind.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Table> {
        let source = Source::open(path.as_ref(), self.tensor.as_deref())?;
        let ([rows, columns], saved) = (source.dimensions, source.optimizer);
        let asked = self.shape(rows, columns, saved.map_or(DEFAULT_OPTIMIZER, |saved| saved.0))?;
        let kind = |one: Optimizer| (one.rule, one.state_columns(columns));
        let step = saved.filter(|saved| kind(saved.0) == kind(asked.optimizer)).map(|saved| saved.1);
        match self.make(asked, step.unwrap_or(0), |table| source.fill(table, step.is_some()))? {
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

    fn shape(&self, rows: usize, columns: usize, optimizer: Optimizer) -> Result<Shape> {
        let (shards, workers) = (self.shards.unwrap_or(1), self.workers.unwrap_or(DEFAULT_WORKERS));
        let optimizer = self.optimizer.unwrap_or(optimizer);
        let optimizer = optimizer.learning_rate(self.learning_rate.unwrap_or(optimizer.learning_rate));
        let shape = Shape {
            rows,
            columns,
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
        let (found, place) = (table.shape, table.segment.place());
        let (shards, workers) = (self.shards.unwrap_or(found.shards), self.workers.unwrap_or(found.workers));
        let optimizer =
            self.optimizer.map_or(found.optimizer, |one| one.learning_rate(found.optimizer.learning_rate));
        match (Shape { shards, workers, optimizer, ..asked }) {
            asked if asked != found => {
                Err(place.mismatch(format_args!("has {found}, and was opened with {asked}")))
            }
            _ if self.is_persistent && !table.is_persistent() => {
                Err(place.mismatch("exists, and is not persistent"))
            }
            _ => Ok(()),
        }
    }

    /// Returns the table, and whether this call made it.
    fn make(
        &self,
        shape: Shape,
        step: u64,
        fill: impl Fn(&mut Table) -> Result<()>,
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
            let mut table = Table::new(unnamed)?;
            let state =
                ShardState { step, learning_rate: shape.optimizer.learning_rate, ..ShardState::default() };
            if let Some(shared) = &mut table.shared {
                (0..shape.shards)
                    .for_each(|shard| shared.store.initialise_metadata(shard, transmute!(state)));
            }
            fill(&mut table)
        };
        let segment = self.segment(Some(&spec), Some(&initialise))?;
        let is_new = made.get() == Some(segment.header().id);
        Ok((Table::new(segment)?, is_new))
    }
}
