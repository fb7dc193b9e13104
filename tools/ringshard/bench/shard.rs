//! `ringshard bench shard`

use std::hint::black_box;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use foldhash::{HashMap, HashMapExt};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use ringshard::group::Group;
use ringshard::inspect::Inspector;
use ringshard::kernel::{Kernels, prefetch};
use ringshard::launch::{Job, Scope};
use ringshard::shard::{Optimizer, Supervisor, Table, Update, Worker};
use serde_json::{Value, json};
use signal_hook::consts::SIGKILL;

use super::cores::Cores;
use super::harness::machine::{Machine, NEAR_NS};
use super::harness::summary::{self, time};
use super::plot::{Axis, Plot};
use super::report::Outputs;
use crate::command::{interrupt, output, sys};

/// Holds the core that a shard is to take.
const VARIABLE: &str = "RINGSHARD_BENCH_CORE";
/// Enough that the cold rows have left the caches when their turn comes again.
const DISTINCT_IDS: usize = 1 << 22;
const LOOKAHEAD: usize = 8;
const KILLS: usize = 11;

/// Measure a served table with one worker and one shard, beside the same work in one process
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard bench shard --rows 10000000")]
pub struct Shard {
    /// The table's rows; ids are drawn from Zipf(1.05), and scattered over them
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    rows: u32,
    /// Its columns
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=65536))]
    columns: u32,
    /// The rows in each push and pull
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    batch: u32,
    /// The length of each pass of each case
    #[arg(long, value_name = "T", default_value = "100ms", value_parser = crate::command::units::pass_duration)]
    duration: Duration,
    /// Interleaved passes
    #[arg(long, value_name = "N", default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    passes: u16,
    #[command(flatten)]
    cores: Cores,
    #[command(flatten)]
    outputs: Outputs,
}

/// If this process is a benchmark's shard, moves it to its core.
pub fn pin_if_child() {
    if let Some(core) = std::env::var(VARIABLE).ok().and_then(|core| core.parse().ok()) {
        let _ = sys::pin(core);
    }
}

/// One pass: the seconds for a row, ours and the baseline's, and whether the cores were near throughout.
struct Sample([f64; 2], Option<bool>);

/// Does one batch, and is told whether it is the last of its pass.
type Contestant<'a> = &'a mut dyn FnMut(&[u32], bool) -> Result<()>;

struct Bench<'a> {
    options: &'a Shard,
    machine: &'a Machine,
    scope: &'a Scope,
    ids: Vec<u32>,
    gradients: Vec<f32>,
}

/// What a program would do with no IPC and no crash safety: add up repeated ids, and call the kernel in place.
struct Baseline<'a> {
    values: &'a mut [f32],
    states: &'a mut [f32],
    optimizer: Optimizer,
    kernels: Kernels,
    /// Each id's index in `distinct`.
    seen: HashMap<u32, usize>,
    /// Each id, its first place in the push, and where its sum is if it repeats.
    distinct: Vec<(u32, usize, Option<usize>)>,
    sums: Vec<f32>,
}

impl Baseline<'_> {
    fn push(&mut self, ids: &[u32], gradients: &[f32]) {
        let Self { values, states, optimizer, kernels, seen, distinct, sums } = self;
        let (columns, step) = (gradients.len() / ids.len(), optimizer.at_step(1));
        let (width, gradient) =
            (optimizer.state_columns(columns), |place: usize| &gradients[place * columns..][..columns]);
        seen.clear();
        distinct.clear();
        sums.clear();
        for (place, &id) in ids.iter().enumerate() {
            let index = *seen.entry(id).or_insert(distinct.len());
            let Some((_, first, sum)) = distinct.get_mut(index) else {
                distinct.push((id, place, None));
                continue;
            };
            let start = *sum.get_or_insert_with(|| {
                sums.extend_from_slice(gradient(*first));
                sums.len() - columns
            });
            kernels.axpy(1.0, gradient(place), &mut sums[start..][..columns]);
        }
        for (index, &(id, first, sum)) in distinct.iter().enumerate() {
            if index.is_multiple_of(2 * LOOKAHEAD) {
                // As in a shard, so that misses of the TLB overlap.
                for &(later, ..) in distinct.iter().skip(index + 3 * LOOKAHEAD).take(2 * LOOKAHEAD) {
                    prefetch(&values[later as usize * columns..][..1]);
                    prefetch(&states[later as usize * width..][..width.min(1)]);
                }
            }
            if let Some(&(later, ..)) = distinct.get(index + LOOKAHEAD) {
                prefetch(&values[later as usize * columns..][..columns]);
                prefetch(&states[later as usize * width..][..width]);
            }
            let gradient = sum.map_or(gradient(first), |start| &sums[start..][..columns]);
            kernels.step(
                &step,
                gradient,
                &mut values[id as usize * columns..][..columns],
                &mut states[id as usize * width..][..width],
            );
        }
    }
}

impl Bench<'_> {
    fn is_near(&self) -> Result<Option<bool>> {
        Ok(self.machine.floor(Duration::from_millis(5))?.map(|floor| floor.value_at_quantile(0.5) < NEAR_NS))
    }

    /// Gives both contestants the same batches, in turn.
    fn compare(&self, mut contestants: [Contestant<'_>; 2]) -> Result<Vec<Sample>> {
        let (mut batches, mut count, mut samples) =
            (self.ids.chunks_exact(self.options.batch as usize).cycle(), 16, Vec::new());
        for _ in 0..=self.options.passes {
            let (was_near, mut seconds) = (self.is_near()?, [0.0; 2]);
            let pass: Vec<_> = batches.by_ref().take(count).collect();
            let mut is_near = None;
            for (contestant, seconds) in contestants.iter_mut().zip(&mut seconds) {
                let started = Instant::now();
                pass.iter().enumerate().try_for_each(|(index, ids)| contestant(ids, index + 1 == count))?;
                *seconds = started.elapsed().as_secs_f64() / count as f64;
                is_near = is_near.or(self.is_near()?);
            }
            samples.push(Sample(
                seconds.map(|each| each / f64::from(self.options.batch)),
                is_near.filter(|_| is_near == was_near),
            ));
            count = ((self.options.duration.as_secs_f64() / seconds[0]) as usize).max(1);
            interrupt::check()?;
        }
        Ok(samples.split_off(1))
    }

    /// Pushes with one optimizer. With `is_last`, it also pulls, and kills the shard.
    fn run(&self, optimizer: Optimizer, is_last: bool, results: &mut Vec<Value>) -> Result<()> {
        let (rows, columns, name) =
            (self.options.rows as usize, self.options.columns as usize, self.scope.name(optimizer.name()));
        let table = Table::named(&name).dir(self.scope.dir()).optimizer(optimizer).create(rows, columns)?;
        let core = if self.machine.is_pinned { self.machine.cores.get(1).copied() } else { None };
        let (restarted, restarts) = crossbeam_channel::unbounded();
        let command = move |_| {
            let mut command = crate::own_command();
            command.envs(core.map(|core| (VARIABLE, core.to_string())));
            command
        };
        let shards = Supervisor::builder()
            .command(command)
            .on_restart(move |_| {
                let _ = restarted.send(());
            })
            .start(&table)?;
        let mut worker = table.worker()?;

        // A group's buffers give the baseline the same huge pages as the table has.
        let mut group = Group::named(self.scope.name("baseline")).dir(self.scope.dir()).join(1)?;
        let (mut values, mut states) =
            (group.alloc(rows * columns)?, group.alloc(rows * optimizer.state_columns(columns))?);
        let (kernels, seen) = (Kernels::new()?, HashMap::new());
        let mut baseline = Baseline {
            values: &mut values,
            states: &mut states,
            optimizer,
            kernels,
            seen,
            distinct: Vec::new(),
            sums: Vec::new(),
        };
        let samples = self.compare([
            &mut |ids, is_last| {
                Ok(worker
                    .push(Update::Gradient, ids, &self.gradients)
                    .and_then(|()| if is_last { worker.flush() } else { Ok(()) })?)
            },
            &mut |ids, _| {
                baseline.push(ids, &self.gradients);
                Ok(())
            },
        ])?;
        ensure!(
            (0..)
                .zip(values.chunks(columns))
                .all(|(row, theirs)| table.racy_view(row).is_ok_and(|ours| ours.eq(theirs.iter().copied()))),
            "the table differs from the baseline's"
        );
        results.push(summarise(&format!("push-{}", optimizer.name()), &samples));

        if is_last {
            let [mut ours, mut theirs] = [(); 2].map(|()| self.gradients.clone());
            let samples =
                self.compare([&mut |ids, _| Ok(table.pull(ids, black_box(&mut ours))?), &mut |ids, _| {
                    let rows = black_box(&mut theirs).chunks_exact_mut(columns).zip(ids);
                    rows.for_each(|(row, id)| {
                        row.copy_from_slice(&values[*id as usize * columns..][..columns])
                    });
                    Ok(())
                }])?;
            ensure!(ours == theirs, "a pull differs from the baseline's gather");
            results.push(summarise("pull", &samples));

            let inspector = Inspector::open(self.scope.dir().join(&name))?;
            let mut delays = (0..KILLS)
                .map(|_| {
                    self.recover(&inspector, &mut worker)
                        .and_then(|delay| Ok(restarts.recv().and(Ok(delay))?))
                })
                .collect::<Result<Vec<_>>>()?;
            delays.sort_unstable();
            results.push(json!({ "name": "recovery", "p50_ns": delays[KILLS / 2].as_nanos(), "max_ns": delays[KILLS - 1].as_nanos() }));
            let own = 4 * rows * (columns + optimizer.state_columns(columns));
            results.push(json!({ "name": "memory", "table_bytes": own, "extra_bytes": inspector.snapshot()?.bytes.saturating_sub(own as u64) }));
        }
        Ok(shards.stop()?)
    }

    /// From a shard's death until its successor has applied a push.
    fn recover(&self, inspector: &Inspector, worker: &mut Worker) -> Result<Duration> {
        let pid = inspector.snapshot()?.peer(0).context("the shard is not running")?.pid;
        let killed = Instant::now();
        sys::signal_process(pid, SIGKILL)?;
        // It may run a moment longer, and must not be the one that applies the push.
        while inspector
            .snapshot()?
            .peer(0)
            .is_some_and(|peer| peer.pid == pid && peer.state != ringshard::PeerState::Dead)
        {
            std::thread::sleep(Duration::from_micros(100));
        }
        worker.push(Update::Gradient, &self.ids[..self.options.batch as usize], &self.gradients)?;
        worker.flush()?;
        Ok(killed.elapsed())
    }
}

/// The medians of the passes in which the cores were as they mostly were.
fn summarise(name: &str, samples: &[Sample]) -> Value {
    let median = |state: Option<Option<bool>>, pick: &dyn Fn([f64; 2]) -> f64| {
        let like = samples.iter().filter(|sample| state.is_none_or(|state| sample.1 == state));
        summary::median(like.map(|sample| pick(sample.0)))
    };
    let usual = summary::is_usually_near(samples.iter().map(|sample| sample.1)).map(Some);
    let speedup = |state| median(state, &|[ours, theirs]| theirs / ours);
    json!({
        "name": name, "speedup": speedup(usual), "is_near": usual.flatten(),
        "rows_per_s": median(usual, &|seconds| 1.0 / seconds[0]), "baseline_rows_per_s": median(usual, &|seconds| 1.0 / seconds[1]),
        "speedup_near": speedup(Some(Some(true))), "speedup_far": speedup(Some(Some(false))),
    })
}

impl Shard {
    pub fn run(self) -> Result<()> {
        let machine = self.cores.machine(2)?;
        self.outputs.prepare(None)?;
        interrupt::listen()?;
        interrupt::defer();
        let (mut random, zipf) = (
            Xoshiro256PlusPlus::seed_from_u64(1),
            rand_distr::Zipf::new(f64::from(self.rows), 1.05).ok().context("no rows")?,
        );
        // A prime above any number of rows, so that this maps ranks to rows one to one.
        let scatter = |rank: f64| (u128::from(rank as u64) * 4_294_967_311 % u128::from(self.rows)) as u32;
        let count = DISTINCT_IDS.min(64 * self.rows as usize).max(self.batch as usize);
        let ids = (0..count).map(|_| scatter(random.sample(zipf))).collect();
        let gradients = (0..u64::from(self.batch) * u64::from(self.columns))
            .map(|_| random.random_range(-1.0..1.0))
            .collect();

        let (job, mut results) = (Job::new("bench", None)?, Vec::new());
        let bench = Bench { options: &self, machine: &machine, scope: job.scope(), ids, gradients };
        if machine.is_pinned {
            sys::pin(machine.cores[0])?;
        }
        bench.run(Optimizer::sgd(0.01), false, &mut results)?;
        bench.run(Optimizer::adagrad(0.01), true, &mut results)?;
        self.publish(&machine, &results)
    }

    fn publish(&self, machine: &Machine, results: &[Value]) -> Result<()> {
        let title = format!("A table of {} by {}, {} rows at a time", self.rows, self.columns, self.batch);
        let mut text = format!(
            "{title}\n{machine}\n\n{:<13}{:>10}{:>10}{:>7}  cores\n",
            "M rows/s", "ringshard", "baseline", "ratio"
        );
        let mut plot = Plot::new(title.clone(), Axis::Bytes, Axis::BytesPerSecond);
        for result in results {
            let (name, number) = (result["name"].as_str().unwrap_or_default(), |key: &str| {
                result[key].as_f64().unwrap_or(0.0)
            });
            let (ours, theirs, row_bytes) =
                (number("rows_per_s"), number("baseline_rows_per_s"), 4.0 * f64::from(self.columns));
            text += &match name {
                "recovery" => format!(
                    "\nfrom a shard's death to the next update: {}, at worst {}\n",
                    time(number("p50_ns")),
                    time(number("max_ns"))
                ),
                "memory" => format!(
                    "memory beyond the table and its state: {}\n",
                    bytesize::ByteSize(number("extra_bytes") as u64)
                ),
                _ => {
                    plot.add(&format!("{name}, ringshard"), false, (row_bytes, ours * row_bytes));
                    plot.add(&format!("{name}, baseline"), true, (row_bytes, theirs * row_bytes));
                    let cores = result["is_near"]
                        .as_bool()
                        .map_or("", |near| if near { "near" } else { "far apart" });
                    format!(
                        "{name:<13}{:>10.1}{:>10.1}{:>7.2}  {cores}\n",
                        ours / 1e6,
                        theirs / 1e6,
                        number("speedup")
                    )
                }
            };
        }
        self.outputs.plot.iter().try_for_each(|path| plot.draw(path))?;
        if self.outputs.json {
            return Ok(output::json(
                &json!({ "title": title, "rows": self.rows, "columns": self.columns, "batch": self.batch, "machine": machine, "results": results }),
            )?);
        }
        Ok(write!(io::stdout(), "{text}")?)
    }
}
