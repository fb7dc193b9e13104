//! Served tables, on arrays that `ringshard._table` has prepared.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use ringshard::shard::{self, Init, Precision, TableBuilder, TableSpec, Update, Worker};
use ringshard::{Error, Result};

use crate::error::{Raise, choose};
use crate::handle::{Handle, Shared};
use crate::lookup::{Held, Lookup, side_by_side};
use crate::memory::{self, Array, Memory};
use crate::wait::{blocking, seconds};

/// What a gradient does to a row of a `Table`. Rows that get no gradient keep their values and their state.
#[pyclass(frozen, eq, str, from_py_object, module = "ringshard")]
#[derive(Clone, PartialEq)]
pub struct Optimizer(shard::Optimizer);

impl std::fmt::Display for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

fn checked(optimizer: shard::Optimizer) -> PyResult<Optimizer> {
    optimizer.check().map(|()| Optimizer(optimizer)).or_raise()
}

#[pymethods]
impl Optimizer {
    /// `g += weight_decay * w; v = momentum * v + g; w -= lr * v`
    #[staticmethod]
    #[pyo3(signature = (lr, *, momentum = 0.0, weight_decay = 0.0))]
    fn sgd(lr: f64, momentum: f64, weight_decay: f64) -> PyResult<Self> {
        checked(shard::Optimizer::sgd(lr).momentum(momentum).weight_decay(weight_decay))
    }

    /// `s += g * g; w -= lr * g / (sqrt(s) + eps)`
    #[staticmethod]
    #[pyo3(signature = (lr, *, eps = 1e-10))]
    fn adagrad(lr: f64, eps: f64) -> PyResult<Self> {
        checked(shard::Optimizer::adagrad(lr).eps(eps))
    }

    /// Adagrad with one `s` for each row, which grows by the mean of `g * g`.
    #[staticmethod]
    #[pyo3(signature = (lr, *, eps = 1e-10))]
    fn row_adagrad(lr: f64, eps: f64) -> PyResult<Self> {
        checked(shard::Optimizer::row_adagrad(lr).eps(eps))
    }

    /// PyTorch's `SparseAdam`. Each push of gradients is one step of the whole table.
    #[staticmethod]
    #[pyo3(signature = (lr, *, betas = (0.9, 0.999), eps = 1e-8))]
    fn adam(lr: f64, betas: (f64, f64), eps: f64) -> PyResult<Self> {
        checked(shard::Optimizer::adam(lr).betas(betas.0, betas.1).eps(eps))
    }

    fn __repr__(&self) -> String {
        format!("<Optimizer {self}>")
    }
}

/// The fields of a `ringshard.TableSpec`, with its name.
#[derive(FromPyObject, IntoPyObject)]
#[pyo3(from_item_all)]
struct Spec {
    name: String,
    rows: usize,
    columns: usize,
    dtype: String,
    keyed: bool,
    admit_after: u8,
    evict: bool,
    init: (String, f32, f32),
    seed: u64,
}

const DTYPES: [(&str, Precision); 3] =
    [("float32", Precision::F32), ("bfloat16", Precision::Bf16), ("float16", Precision::F16)];

impl Spec {
    fn of(spec: &TableSpec) -> Self {
        let (kind, first, second) = match spec.init {
            Init::Constant(value) => ("constant", value, 0.0),
            Init::Uniform { low, high } => ("uniform", low, high),
            Init::Normal { mean, deviation } => ("normal", mean, deviation),
            _ => ("constant", 0.0, 0.0),
        };
        Self {
            name: spec.name.clone(),
            rows: spec.rows,
            columns: spec.columns,
            dtype: DTYPES.iter().find(|dtype| dtype.1 == spec.precision).map_or("", |dtype| dtype.0).into(),
            keyed: spec.is_keyed,
            admit_after: spec.admit_after,
            evict: spec.evicts,
            init: (kind.into(), first, second),
            seed: spec.seed,
        }
    }

    fn spec(&self) -> PyResult<TableSpec> {
        let (ref kind, first, second) = self.init;
        let inits = [
            ("constant", if first == 0.0 { Init::Zeros } else { Init::Constant(first) }),
            ("uniform", Init::Uniform { low: first, high: second }),
            ("normal", Init::Normal { mean: first, deviation: second }),
        ];
        let spec = (if self.keyed { TableSpec::keyed } else { TableSpec::new })(self.rows, self.columns);
        Ok(spec
            .name(&self.name)
            .precision(choose("dtype", &self.dtype, &DTYPES)?)
            .admit_after(self.admit_after)
            .evict(self.evict)
            .init(choose("init", kind, &inits)?)
            .seed(self.seed))
    }
}

/// What a table is made or opened from.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Recipe {
    name: String,
    dir: PathBuf,
    timeout: Option<f64>,
    #[pyo3(default)]
    tables: Option<Vec<Spec>>,
    #[pyo3(default)]
    path: Option<PathBuf>,
    #[pyo3(default)]
    tensor: Option<String>,
    #[pyo3(default)]
    shards: Option<usize>,
    #[pyo3(default)]
    max_workers: Option<usize>,
    #[pyo3(default)]
    optimizer: Option<Optimizer>,
    #[pyo3(default)]
    dtype: Option<String>,
    #[pyo3(default)]
    persistent: bool,
}

impl Recipe {
    fn place(&self) -> TableBuilder {
        shard::Table::named(&self.name).dir(&self.dir)
    }

    fn builder(&self) -> PyResult<TableBuilder> {
        let precision = self.dtype.as_ref().map(|dtype| choose("dtype", dtype, &DTYPES)).transpose()?;
        let builder =
            precision.into_iter().fold(self.place().persistent(self.persistent), TableBuilder::precision);
        let builder = self.shards.into_iter().fold(builder, TableBuilder::shards);
        let builder = self.max_workers.into_iter().fold(builder, TableBuilder::max_workers);
        let builder = self.tensor.iter().fold(builder, TableBuilder::tensor);
        Ok(self.optimizer.iter().fold(builder, |builder, optimizer| builder.optimizer(optimizer.0)))
    }
}

impl Shared for shard::Table {}
impl Shared for Pusher {}
impl Shared for Option<shard::Supervisor> {}

/// A worker connects at the first call that needs one.
struct Pusher {
    worker: Option<Worker>,
    table: TableBuilder,
    timeout: Option<Duration>,
}

#[pyclass(frozen, module = "ringshard._native")]
pub struct Table {
    table: Handle<shard::Table>,
    pusher: Handle<Pusher>,
    tables: Vec<TableSpec>,
    /// What tells its segment from every other.
    #[pyo3(get)]
    id: u64,
}

impl Table {
    fn work(&self, py: Python<'_>, call: impl FnOnce(&mut Worker) -> Result<()> + Send) -> PyResult<()> {
        self.pusher.call(py, |Pusher { worker, table, timeout }| {
            let worker = match worker {
                Some(worker) => worker,
                none => none.insert(table.open()?.worker()?),
            };
            worker.set_timeout(*timeout);
            call(worker)
        })
    }
}

fn update(text: &str) -> PyResult<Update> {
    choose(
        "update",
        text,
        &[("gradient", Update::Gradient), ("add", Update::Add), ("assign", Update::Assign)],
    )
}

#[pymethods]
impl Table {
    #[new]
    fn new(py: Python<'_>, recipe: Recipe) -> PyResult<Self> {
        let (builder, timeout) = (recipe.builder()?, seconds(recipe.timeout)?);
        let specs =
            recipe.tables.as_ref().map(|specs| specs.iter().map(Spec::spec).collect::<PyResult<Vec<_>>>());
        let specs = specs.transpose()?;
        let table = blocking(py, &Default::default(), false, || match (&specs, &recipe.path) {
            (Some(specs), _) => builder.create_from(specs),
            (_, Some(path)) => builder.load(path),
            _ => builder.open(),
        });
        let (table, place, again) = (table.or_raise()?, recipe.place(), recipe.place());
        Ok(Self {
            tables: table.tables().into(),
            id: table.id(),
            table: Handle::with(table, move || again.open()),
            pusher: Handle::open(move || Ok(Pusher { worker: None, table: place.clone(), timeout }))?,
        })
    }

    fn optimizer(&self, py: Python<'_>) -> PyResult<Optimizer> {
        Ok(Optimizer(self.table.take(py)?.optimizer()))
    }

    fn tables(&self) -> Vec<Spec> {
        self.tables.iter().map(Spec::of).collect()
    }

    fn learning_rate(&self, py: Python<'_>) -> PyResult<f64> {
        Ok(self.table.take(py)?.learning_rate())
    }

    fn is_served(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.table.take(py)?.is_served())
    }

    /// Fills a matrix that has a row for each bag, and the columns of each lookup in turn.
    fn pull(&self, py: Python<'_>, lookups: Vec<Lookup<'_>>, out: Array<'_>, threads: usize) -> PyResult<()> {
        let (held, mut out) =
            (lookups.iter().map(Held::new).collect::<PyResult<Vec<_>>>()?, Memory::of_array(&out)?);
        let (each, out) = (side_by_side(&held, &self.tables)?, out.values_mut::<f32>()?);
        let pulled = self.table.call(py, |table| table.pull_matrix(&each, out, threads));
        pulled.map_err(|error| held.iter().find_map(|one| one.index_error(&self.tables)).unwrap_or(error))
    }

    /// Each part has lookups, and a matrix as `pull` fills it.
    fn push(&self, py: Python<'_>, parts: Vec<(Vec<Lookup<'_>>, Array<'_>)>, kind: &str) -> PyResult<()> {
        let mut held = Vec::new();
        for (lookups, values) in &parts {
            held.push((
                lookups.iter().map(Held::new).collect::<PyResult<Vec<_>>>()?,
                Memory::of_array(values)?,
            ));
        }
        let (kind, mut pieces) = (update(kind)?, Vec::new());
        for (lookups, values) in &held {
            let (each, values) = (side_by_side(lookups, &self.tables)?, values.values::<f32>()?);
            pieces.extend(
                each.into_iter().map(|(bags, start)| (bags, values.get(start..).unwrap_or_default())),
            );
        }
        self.work(py, |worker| worker.push_pooled(kind, &pieces)).map_err(|error| {
            held.iter()
                .flat_map(|part| &part.0)
                .find_map(|one| one.index_error(&self.tables))
                .unwrap_or(error)
        })
    }

    /// As bytes.
    fn keys<'py>(&self, py: Python<'py>, table: usize) -> PyResult<Array<'py>> {
        memory::adopt(py, self.table.call(py, |segment| segment.keys(table))?)
    }

    /// The state as bytes, and Adam's count.
    fn state<'py>(&self, py: Python<'py>, table: usize, ids: Array<'py>) -> PyResult<(Array<'py>, u64)> {
        let ids = Memory::of_array(&ids)?;
        let ids = ids.values()?;
        let (state, step) = self.table.call(py, |segment| segment.optimizer_state(table, ids))?;
        Ok((memory::adopt(py, state)?, step))
    }

    fn restore_state(
        &self,
        py: Python<'_>,
        table: usize,
        ids: Array<'_>,
        state: Array<'_>,
        step: u64,
    ) -> PyResult<()> {
        let (ids, state) = (Memory::of_array(&ids)?, Memory::of_array(&state)?);
        let (ids, state) = (ids.values()?, state.values()?);
        self.work(py, |worker| worker.restore_state(table, ids, state, step))
    }

    fn clear(&self, py: Python<'_>, table: usize) -> PyResult<()> {
        self.work(py, |worker| worker.clear(table))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.work(py, Worker::flush)
    }

    fn end_step(&self, py: Python<'_>, max_lead: Option<u64>) -> PyResult<()> {
        self.work(py, |worker| {
            worker.set_max_lead(max_lead);
            worker.end_step()
        })
    }

    fn set_learning_rate(&self, py: Python<'_>, rate: f64) -> PyResult<()> {
        self.work(py, |worker| worker.set_learning_rate(rate))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.table.call(py, |table| table.save(path))
    }

    fn serve(&self, py: Python<'_>) -> PyResult<Supervisor> {
        let shards = self
            .table
            .call(py, |table| shard::Supervisor::builder().command(|_| crate::own_command()).start(table))?;
        Ok(Supervisor(Handle::with(Some(shards), || Ok::<_, Error>(None))))
    }

    fn close(&self, py: Python<'_>) {
        self.pusher.close(py);
        self.table.close(py);
    }
}

#[pyclass(frozen, module = "ringshard._native")]
pub struct Supervisor(Handle<Option<shard::Supervisor>>);

#[pymethods]
impl Supervisor {
    fn stop(&self, py: Python<'_>) -> PyResult<()> {
        self.0.call(py, |shards| shards.take().map_or(Ok(()), shard::Supervisor::stop))
    }
}
