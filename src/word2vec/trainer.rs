//! The process that runs a training: it reads the corpus, makes the table, and supervises the rest.

use std::fmt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rand::RngExt;
use zerocopy::IntoBytes;

use super::child::{self, Role};
use super::corpus::{self, Corpus};
use super::monitor::{Monitor, diverged};
use super::plan::{self, Plan};
use super::settings::check_range;
use super::tokens::temporary_error;
use super::window::Applied;
use super::{Mode, Progress, Report, Settings, Vectors, worker};
use crate::kernel::Kernels;
use crate::launch::Job;
use crate::shard::Table;
use crate::{Error, Receiver, Result};

/// How often the reports are read. Waking for each would take the core from a shard.
const POLL: Duration = Duration::from_millis(10);
/// A column shard pays for its exchange only with about this many columns of its own, and only if a
/// core is left for the workers: one that preempts a shard stalls them all.
const SHARD_COLUMNS: usize = 128;
/// A worker makes windows several times as fast as a shard applies them.
const SHARDS_PER_WORKER: usize = 4;

type MakeCommand = dyn Fn(&str) -> Command + Send + Sync;
type Observer<'a> = &'a mut dyn FnMut(Progress<'_>) -> Result<()>;

/// Trains skip-gram vectors with negative sampling, in worker and shard processes.
///
/// By default those run this program again, so `main` must begin with
/// [`serve_if_child`](super::serve_if_child).
///
/// ```standalone_crate
/// use ringshard::word2vec::{Settings, Trainer, serve_if_child};
///
/// serve_if_child();
/// # let folder = tempfile::tempdir()?;
/// # let corpus = folder.path().join("corpus.txt");
/// std::fs::write(&corpus, "the cat sat on the mat\n".repeat(100))?;
/// let (vectors, report) = Trainer::new(Settings::default()).train(&[corpus])?;
/// assert_eq!((vectors.len(), vectors.dim(), report.corpus_words), (5, 100, 600));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Trainer {
    settings: Settings,
    workers: Option<usize>,
    folder: Option<PathBuf>,
    command: Box<MakeCommand>,
}

impl Trainer {
    /// A trainer with these settings.
    pub fn new(settings: Settings) -> Self {
        Self { settings, workers: None, folder: None, command: Box::new(|_| Command::new("/proc/self/exe")) }
    }

    /// Worker processes, up to 256. The default is one for every four shards.
    pub fn workers(self, count: usize) -> Self {
        Self { workers: Some(count), ..self }
    }

    /// The folder for the run's segments. The default is `$RINGSHARD_DIR`, or else the user's own
    /// folder in `/dev/shm`.
    pub fn dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Makes the command for each process from its role, such as `shard 1`. The program must call
    /// [`serve_if_child`](super::serve_if_child).
    pub fn command(self, command: impl Fn(&str) -> Command + Send + Sync + 'static) -> Self {
        Self { command: Box::new(command), ..self }
    }

    /// Trains on files, folders of files and, for `-`, standard input. A line is a sentence.
    pub fn train(&self, corpus: &[impl AsRef<Path>]) -> Result<(Vectors, Report)> {
        self.train_with(corpus, |_| Ok(()))
    }

    /// As [`train`](Self::train), and calls `observer` many times a second. Its error ends the run.
    pub fn train_with(
        &self,
        corpus: &[impl AsRef<Path>],
        mut observer: impl FnMut(Progress<'_>) -> Result<()>,
    ) -> Result<(Vectors, Report)> {
        // A program that forgot to would otherwise start copies of itself without end.
        child::serve_if_child();
        self.run(&corpus.iter().map(|path| path.as_ref().to_owned()).collect::<Vec<_>>(), &mut observer)
    }

    fn run(&self, paths: &[PathBuf], observer: Observer<'_>) -> Result<(Vectors, Report)> {
        self.settings.check()?;
        check_range("workers", self.workers.unwrap_or(1), 1..=256)?;
        let (simd, started) = (Kernels::new()?.isa().to_string(), Instant::now());
        let Corpus { vocabulary, tokens, token_count, corpus_words } =
            corpus::read(paths, self.settings.min_count, &mut |words| observer(Progress::Reading { words }))?;
        tokens.write_all_at(vocabulary.counts().as_bytes(), 4 * token_count).map_err(temporary_error)?;
        observer(Progress::Counted { words: corpus_words, vocabulary: vocabulary.len() })?;
        let read_s = started.elapsed().as_secs_f64();

        let mut job = Job::new("train", self.folder.as_deref())?;
        let shards = self.shards();
        let plan = Plan {
            settings: self.settings.clone(),
            workers: self.workers.unwrap_or(shards.div_ceil(SHARDS_PER_WORKER)),
            shards,
            words: vocabulary.len(),
            tokens: token_count,
            token_file: job.share(tokens),
            step: plan::step(&self.settings, vocabulary.counts()),
        };
        let table = plan.table(job.scope()).create(2 * plan.words, plan.settings.dim)?;
        randomise(&plan, &table)?;
        let reports = plan.reports(job.scope()).receiver()?;
        let setup_s = started.elapsed().as_secs_f64() - read_s;

        let (all_words, started) = (corpus_words as f64 * plan.settings.epochs as f64, Instant::now());
        self.start(&plan, &mut job, observer)?;
        let loss = supervise(&plan, &mut job, reports, all_words, observer)?;
        let train_s = started.elapsed().as_secs_f64();
        drop(job);

        let Plan { workers, words, settings: Settings { mode, dim, .. }, .. } = plan;
        let mut values = vec![0.0; words * dim];
        table.pull(&Vec::from_iter(0..words as u32), &mut values)?;
        if !values.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err(diverged(&plan, "some values are not finite"));
        }
        let words_per_s = all_words / train_s;
        let report = Report {
            vocabulary: words,
            corpus_words,
            words_per_s,
            loss,
            simd,
            mode,
            workers,
            shards,
            read_s,
            setup_s,
            train_s,
        };
        Ok((Vectors::new(vocabulary.into_words(), dim, values), report))
    }

    fn shards(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.settings.shards.unwrap_or(match self.settings.mode {
            Mode::Sharded => (self.settings.dim / SHARD_COLUMNS).clamp(1, (cores - 1).clamp(1, 8)),
            Mode::Hogwild => cores.min(16),
        })
    }

    fn start(&self, plan: &Plan, job: &mut Job, observer: Observer<'_>) -> Result<()> {
        for role in (0..plan.shards).map(Role::Shard).chain((0..plan.workers).map(Role::Worker)) {
            let orders = serde_json::to_string(&(role, plan)).expect("a plan is plain data");
            // Two shards that wait for each other would otherwise often take turns on one core.
            let is_pinned = matches!(role, Role::Shard(_)) && plan.exchanges();
            let role = role.to_string();
            let mut command = (self.command)(&role);
            command.env(child::VARIABLE, orders);
            let pid = if is_pinned { job.spawn_pinned(&role, command) } else { job.spawn(&role, command) }?;
            observer(Progress::Started { role: &role, pid })?;
        }
        Ok(())
    }
}

/// Gives the inputs small random values. The outputs stay zero.
fn randomise(plan: &Plan, table: &Table) -> Result<()> {
    let (mut random, mut row) = (worker::stream(plan.settings.seed, u64::MAX), vec![0.0; plan.settings.dim]);
    let scale = 2.0 / plan.settings.dim as f32;
    for id in 0..plan.words as u32 {
        row.fill_with(|| (random.random::<f32>() - 0.5) * scale);
        table.write_rows(id, &row)?;
    }
    Ok(())
}

/// Waits until every chunk is applied, and returns each epoch's loss.
fn supervise(
    plan: &Plan,
    job: &mut Job,
    mut reports: Receiver,
    all_words: f64,
    observer: Observer<'_>,
) -> Result<Vec<f64>> {
    let (mut monitor, started) = (Monitor::new(plan), Instant::now());
    while monitor.done() < 1.0 {
        if let Some(exit) = job.wait(POLL)? {
            exit.check()?;
            if exit.role.starts_with("shard") {
                return Err(Error::ProcessFailed(format!(
                    "{} (pid {}) ended before its work was done\n  its program must call `serve_if_child`",
                    exit.role, exit.pid
                )));
            }
        }
        match reports.try_recv_batch(usize::MAX, |applied: &Applied| monitor.note(applied)) {
            // The job says more about a death.
            Ok(_) | Err(Error::Empty | Error::PeerDied(_)) => {}
            Err(error) => return Err(error),
        }
        let ((epoch, loss), done) = (monitor.epoch()?, monitor.done());
        let words_per_s = done * all_words / started.elapsed().as_secs_f64();
        observer(Progress::Training { done, epoch, words_per_s, loss })?;
    }
    if !monitor.has_pairs() {
        return Err(Error::Invalid(
            "nothing was trained: no sentence had two words left\n  \
             put a sentence on each line; for a tiny corpus, lower --min-count and set --sample 0"
                .into(),
        ));
    }
    Ok(monitor.losses())
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("settings", &self.settings)
            .field("workers", &self.workers)
            .finish_non_exhaustive()
    }
}
