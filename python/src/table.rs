//! Served tables, on arrays that `ringshard._table` has prepared.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use ringshard::group::Reduction;
use ringshard::shard::{self, Init, TableBuilder, Update, Worker};
use ringshard::{Error, Result};

use crate::error::{Raise, choose};
use crate::handle::{Handle, Shared};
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

/// What a table is made or opened from.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Recipe {
    name: String,
    dir: PathBuf,
    timeout: Option<f64>,
    #[pyo3(default)]
    shape: Option<(usize, usize)>,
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
    init: Option<(String, f32, f32)>,
    #[pyo3(default)]
    seed: u64,
    #[pyo3(default)]
    persistent: bool,
}

impl Recipe {
    fn place(&self) -> TableBuilder {
        shard::Table::named(&self.name).dir(&self.dir)
    }

    fn builder(&self) -> PyResult<TableBuilder> {
        let init = self.init.as_ref().map(|&(ref kind, first, second)| {
            let uniform = Init::Uniform { low: first, high: second };
            let normal = Init::Normal { mean: first, deviation: second };
            choose(
                "init",
                kind,
                &[("constant", Init::Constant(first)), ("uniform", uniform), ("normal", normal)],
            )
        });
        let builder = self
            .place()
            .seed(self.seed)
            .persistent(self.persistent)
            .init(init.transpose()?.unwrap_or_default());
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
    #[pyo3(get)]
    shape: (usize, usize),
}

impl Table {
    fn ids(&self, ids: &Array<'_>) -> PyResult<Vec<u32>> {
        let row = |id: &i64| u32::try_from(*id).ok().filter(|row| (*row as usize) < self.shape.0).ok_or(*id);
        let rows = Memory::of_array(ids)?.values()?.iter().map(row).collect::<Result<_, _>>();
        rows.map_err(|id| {
            PyIndexError::new_err(format!("there is no row {id} in a table of {} rows", self.shape.0))
        })
    }

    fn rows<'py>(
        &self,
        py: Python<'py>,
        count: usize,
        fill: impl FnOnce(&shard::Table, &mut [f32]) -> Result<()> + Send,
    ) -> PyResult<Array<'py>> {
        let rows = memory::empty(&numpy::dtype::<f32>(py), &[count, self.shape.1])?;
        let mut memory = Memory::of_array(&rows)?;
        let values = memory.values_mut()?;
        self.table.call(py, |table| fill(table, values)).map(|()| rows)
    }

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
        let table = blocking(py, &Default::default(), false, || match (recipe.shape, &recipe.path) {
            (Some((rows, columns)), _) => builder.create(rows, columns),
            (_, Some(path)) => builder.load(path),
            _ => builder.open(),
        });
        let (table, place, again) = (table.or_raise()?, recipe.place(), recipe.place());
        Ok(Self {
            shape: (table.rows(), table.columns()),
            table: Handle::with(table, move || again.open()),
            pusher: Handle::open(move || Ok(Pusher { worker: None, table: place.clone(), timeout }))?,
        })
    }

    fn optimizer(&self, py: Python<'_>) -> PyResult<Optimizer> {
        Ok(Optimizer(self.table.take(py)?.optimizer()))
    }

    fn pull<'py>(&self, py: Python<'py>, ids: Array<'py>) -> PyResult<Array<'py>> {
        let ids = self.ids(&ids)?;
        self.rows(py, ids.len(), |table, rows| table.pull(&ids, rows))
    }

    fn pull_bags<'py>(
        &self,
        py: Python<'py>,
        ids: Array<'py>,
        offsets: Array<'py>,
        mode: &str,
    ) -> PyResult<Array<'py>> {
        let pooling = choose("mode", mode, &[("sum", Reduction::Sum), ("mean", Reduction::Mean)])?;
        let (ids, offsets) = (self.ids(&ids)?, Memory::of_array(&offsets)?.values::<usize>()?.to_vec());
        self.rows(py, offsets.len(), |table, rows| table.pull_bags(&ids, &offsets, pooling, rows))
    }

    fn push(&self, py: Python<'_>, ids: Array<'_>, values: Array<'_>, kind: &str) -> PyResult<()> {
        let (ids, kind, values) = (self.ids(&ids)?, update(kind)?, Memory::of_array(&values)?);
        let values = values.values()?;
        self.work(py, |worker| worker.push(kind, &ids, values))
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
