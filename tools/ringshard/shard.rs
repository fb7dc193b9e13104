//! `ringshard shard`, `save` and `load`

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use ringshard::shard::{Init, Optimizer, Precision, Supervisor, Table, TableBuilder, TableSpec};

use crate::command::error::{Usage, missing};
use crate::command::interrupt;

/// Serve a table: start its shards, and restart any that dies
///
/// It prints one line once the shards are ready. On SIGTERM or Ctrl-C they apply what has been pushed, and it ends.
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("shape").args(["rows", "tables"]),
    after_help = "Example:\n  ringshard shard users --rows 1000000 --columns 64 --init normal:0,0.1 --optimizer adagrad --lr 0.1"
)]
pub struct Shard {
    /// The table's name; without --rows, --table or --from it must exist
    name: String,
    /// The rows of a new table
    #[arg(long, value_name = "N", requires = "columns")]
    rows: Option<usize>,
    /// Its columns
    #[arg(long, value_name = "N", requires = "rows")]
    columns: Option<usize>,
    /// Make a collection, with this table in it; give it once for each
    #[arg(long = "table", value_name = "NAME=ROWSxCOLUMNS", value_parser = table)]
    tables: Vec<TableSpec>,
    /// Take any 64-bit keys as ids; the rows are then the capacity
    #[arg(long, requires = "shape")]
    keyed: bool,
    /// Give a new key its row once it has come in this many pushes
    #[arg(long, value_name = "N", default_value_t = 1, requires = "keyed", value_parser = clap::value_parser!(u8).range(1..))]
    admit_after: u8,
    /// When the table is full, give cold rows to new keys
    #[arg(long, requires = "keyed")]
    evict: bool,
    /// Its first values: zeros, constant:VALUE, uniform:LOW,HIGH or normal:MEAN,DEVIATION
    #[arg(long, value_parser = init, requires = "shape")]
    init: Option<Init>,
    /// The seed for --init [default: 1]
    #[arg(long, value_name = "N", requires = "init")]
    seed: Option<u64>,
    /// Make the table from a checkpoint, a safetensors file or a .npy file
    #[arg(long, value_name = "FILE", conflicts_with = "shape")]
    from: Option<PathBuf>,
    /// Let a new table outlive its processes
    #[arg(long)]
    persistent: bool,
    /// Write a checkpoint before ending
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

/// Write a table's checkpoint, as safetensors; workers may go on pushing
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard save users users.safetensors")]
pub struct Save {
    /// The table's name
    name: String,
    /// The file to write or replace
    file: PathBuf,
}

/// Make a persistent table from a checkpoint, a safetensors file or a .npy file
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ringshard load users users.safetensors --shards 4 && ringshard shard users"
)]
pub struct Load {
    /// The new table's name
    name: String,
    /// The file to read
    file: PathBuf,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Rule {
    Sgd,
    Adagrad,
    /// Adagrad with one accumulator for each row
    RowAdagrad,
    /// PyTorch's SparseAdam
    Adam,
}

#[derive(clap::Args)]
struct Options {
    /// Shard processes [default: the table's, or 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    shards: Option<u16>,
    /// The most workers at once [default: the table's, or 128]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    max_workers: Option<u16>,
    /// How a new table stores its values: f32, bf16 or f16 [default: the checkpoint's, or f32]
    #[arg(long, value_name = "TYPE", value_parser = precision)]
    precision: Option<Precision>,
    /// The tensor to take from a safetensors file that has several
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// What a gradient does [default: the table's or the checkpoint's, or sgd]
    #[arg(long)]
    optimizer: Option<Rule>,
    /// The learning rate, also for a table that exists [default: the table's or the checkpoint's; or 0.01, and 0.001 for adam]
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// For sgd [default: 0]
    #[arg(long, value_name = "X", requires = "optimizer")]
    momentum: Option<f64>,
    /// For sgd [default: 0]
    #[arg(long, value_name = "X", requires = "optimizer")]
    weight_decay: Option<f64>,
    /// For adam [default: 0.9,0.999]
    #[arg(long, value_name = "FIRST,SECOND", value_parser = pair::<f64>, requires = "optimizer")]
    betas: Option<(f64, f64)>,
    /// For adagrad [default: 1e-10] and adam [default: 1e-8]
    #[arg(long, value_name = "X", requires = "optimizer")]
    eps: Option<f64>,
}

fn pair<T: std::str::FromStr>(text: &str) -> Result<(T, T), &'static str> {
    let parsed = text.split_once(',').and_then(|(a, b)| a.trim().parse().ok().zip(b.trim().parse().ok()));
    parsed.ok_or("expected two numbers with a comma between")
}

fn init(text: &str) -> Result<Init, &'static str> {
    match text.split_once(':').unwrap_or((text, "")) {
        ("zeros", "") => Ok(Init::Zeros),
        ("constant", value) => {
            value.trim().parse().map(Init::Constant).or(Err("expected a number, as in constant:0.5"))
        }
        ("uniform", values) => pair(values).map(|(low, high)| Init::Uniform { low, high }),
        ("normal", values) => pair(values).map(|(mean, deviation)| Init::Normal { mean, deviation }),
        _ => Err("expected zeros, constant:VALUE, uniform:LOW,HIGH or normal:MEAN,DEVIATION"),
    }
}

fn table(text: &str) -> Result<TableSpec, &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, shape)| {
        let (rows, columns) = shape.split_once('x')?;
        Some(TableSpec::new(rows.parse().ok()?, columns.parse().ok()?).name(name))
    });
    parsed.ok_or("expected a name and a shape, as in users=100000x64")
}

fn precision(text: &str) -> Result<Precision, &'static str> {
    let known = [Precision::F32, Precision::Bf16, Precision::F16];
    known.into_iter().find(|one| one.name() == text).ok_or("expected f32, bf16 or f16")
}

/// Applies a builder's method, if its option was given.
fn given<B, T>(builder: B, option: Option<T>, method: impl FnOnce(B, T) -> B) -> B {
    match option {
        Some(value) => method(builder, value),
        None => builder,
    }
}

impl Options {
    fn builder(&self, name: &str) -> Result<TableBuilder, Usage> {
        let optimizer = self.optimizer.map(|rule| match rule {
            Rule::Sgd => Optimizer::sgd(0.01),
            Rule::Adagrad => Optimizer::adagrad(0.01),
            Rule::RowAdagrad => Optimizer::row_adagrad(0.01),
            Rule::Adam => Optimizer::adam(0.001),
        });
        let tuned = given(optimizer.unwrap_or(Optimizer::sgd(0.01)), self.lr, Optimizer::learning_rate);
        let tuned = given(
            given(tuned, self.momentum, Optimizer::momentum),
            self.weight_decay,
            Optimizer::weight_decay,
        );
        let tuned = given(given(tuned, self.eps, Optimizer::eps), self.betas, |one, (first, second)| {
            one.betas(first, second)
        });
        tuned.check().map_err(|error| Usage(error.to_string()))?;

        let builder = given(Table::named(name), optimizer.and(Some(tuned)), TableBuilder::optimizer);
        let builder = given(builder, self.lr, TableBuilder::learning_rate);
        let builder = given(builder, self.shards.map(usize::from), TableBuilder::shards);
        let builder = given(builder, self.max_workers.map(usize::from), TableBuilder::max_workers);
        let builder = given(builder, self.precision, TableBuilder::precision);
        Ok(given(builder, self.tensor.as_ref(), TableBuilder::tensor))
    }
}

fn describe(name: &str, table: &Table) -> String {
    let tables = match table.tables() {
        [only] => only.to_string(),
        several => format!("{} tables", several.len()),
    };
    format!("{name:?}: {tables} in {} shard(s), with {}", table.shards(), table.optimizer())
}

impl Shard {
    /// The tables to make, each with a seed of its own.
    fn specs(&self) -> Vec<TableSpec> {
        let only = self.rows.zip(self.columns).map(|(rows, columns)| TableSpec::new(rows, columns));
        let complete = |(mut spec, index): (TableSpec, u64)| {
            spec.is_keyed = self.keyed;
            spec.precision(self.options.precision.unwrap_or_default())
                .init(self.init.unwrap_or_default())
                .seed(self.seed.unwrap_or(1).wrapping_add(index))
                .admit_after(self.admit_after)
                .evict(self.evict)
        };
        self.tables.iter().cloned().chain(only).zip(0..).map(complete).collect()
    }

    pub fn run(self) -> Result<()> {
        ensure!(self.from.is_some() || self.options.tensor.is_none(), Usage("--tensor needs --from".into()));
        let builder = self.options.builder(&self.name)?.persistent(self.persistent);
        self.save.as_ref().map(Table::destination).transpose()?;
        interrupt::listen()?;
        let table = match (&self.from, &self.specs()[..]) {
            (Some(file), _) => builder.load(file)?,
            (_, specs @ [_, ..]) => builder.create_from(specs)?,
            _ => builder
                .open()
                .map_err(|error| missing(error, "give --rows and --columns, or --from, to make it"))?,
        };
        interrupt::defer();
        let report = |exit: &ringshard::launch::Exit| {
            let cause = exit.check().err().map_or_else(String::new, |error| error.to_string());
            let _ = writeln!(io::stderr(), "warning: {cause}; it has been started again");
        };
        let shards =
            Supervisor::builder().command(|_| crate::own_command()).on_restart(report).start(&table)?;
        if let Some(message) = shards.unpinned() {
            let _ = writeln!(io::stderr(), "warning: {message}");
        }
        if let Some(rate) =
            self.options.lr.filter(|rate| table.optimizer().learning_rate(*rate) != table.optimizer())
        {
            let mut worker = table.worker()?;
            worker.set_learning_rate(rate).and_then(|()| worker.flush())?;
        }
        // Whoever waited for this line may have gone, and the workers still need their shards.
        let _ = writeln!(io::stdout(), "ready {}", describe(&self.name, &table));
        while interrupt::check().is_ok() && !shards.has_failed() {
            std::thread::sleep(Duration::from_millis(20));
        }
        // What has been applied is worth saving, even if a shard has failed.
        let stopped = shards.stop();
        Ok(self.save.iter().try_for_each(|file| table.save(file)).and(stopped)?)
    }
}

impl Save {
    pub fn run(self) -> Result<()> {
        let table = Table::named(&self.name)
            .open()
            .map_err(|error| missing(error, "`ringshard ls` lists the tables"))?;
        Ok(table.save(&self.file)?)
    }
}

impl Load {
    pub fn run(self) -> Result<()> {
        let table = self.options.builder(&self.name)?.persistent(true).load(&self.file)?;
        Ok(writeln!(io::stdout(), "loaded {}", describe(&self.name, &table))?)
    }
}
