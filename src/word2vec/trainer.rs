//! The process that runs a training: it reads the corpus, makes the table, and supervises the rest.

use std::cell::Cell;
use std::fmt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::blocks::Grid;
use super::checkpoint::{Checkpoints, Identity, State};
use super::corpus::{self, Corpus, Selection, WORDS_IN_MEMORY};
use super::huffman::Tree;
use super::monitor::Monitor;
use super::plan::Plan;
use super::run::{Observer, Run, Saving};
use super::settings::check_range;
use super::start::{self, Earlier};
use super::tokens::temporary_error;
use super::{Model, Progress, Report, Settings, Vectors, child, parallel};
use crate::kernel::{Isa, Kernels};
use crate::launch::Job;
use crate::shard::Table;
use crate::{Error, Result};

/// Workers share the shards' cores, and the slowest shard sets the pace. So they are spread thinly.
const SHARDS_PER_WORKER: usize = 2;
/// More shards than this lose too many updates when they race.
const MAX_RACING_SHARDS: usize = 16;

type MakeCommand = dyn Fn(&str) -> Command + Send + Sync;

/// Trains word vectors in worker and shard processes. A worker that is killed is replaced.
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
    init: Option<Vectors>,
    checkpoint: Option<PathBuf>,
    interval: Duration,
    resumes: bool,
}

impl Trainer {
    /// A trainer with these settings.
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            workers: None,
            folder: None,
            init: None,
            checkpoint: None,
            interval: Duration::from_secs(600),
            resumes: false,
            command: Box::new(|_| Command::new("/proc/self/exe")),
        }
    }

    /// Worker processes, up to 256. The default is one for every two shards.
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

    /// Goes on from these vectors. Their words are trained however rare they are in the corpus, as far as `max_vocab`
    /// allows; the others come last in the result, unchanged.
    pub fn init(self, vectors: Vectors) -> Self {
        Self { init: Some(vectors), ..self }
    }

    /// Saves the run in this folder: at each epoch's end, at an interval, and when the observer ends it. After a
    /// shard's death the run then goes on by itself, in sharded mode to the same result.
    pub fn checkpoint(self, folder: impl Into<PathBuf>) -> Self {
        Self { checkpoint: Some(folder.into()), ..self }
    }

    /// The longest time between checkpoints. The default is ten minutes.
    pub fn checkpoint_every(self, interval: Duration) -> Self {
        Self { interval, ..self }
    }

    /// Goes on from the folder's checkpoint, if it has one, which must be of the same corpus and settings. Without
    /// this, the checkpoint of an unfinished run is an error.
    pub fn resume(self, yes: bool) -> Self {
        Self { resumes: yes, ..self }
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
        // If `main` lacks this call, each child would come here too, and start children of its own without end.
        child::serve_if_child();
        self.run(&corpus.iter().map(|path| path.as_ref().to_owned()).collect::<Vec<_>>(), &mut observer)
    }

    fn run(&self, paths: &[PathBuf], observer: Observer<'_>) -> Result<(Vectors, Report)> {
        self.settings.check()?;
        check_range("workers", self.workers.unwrap_or(1), 1..=256)?;
        let (simd, started) = (Kernels::new()?.isa().to_string(), Instant::now());
        let earlier =
            self.init.as_ref().map(|vectors| Earlier::new(vectors, self.settings.dim)).transpose()?;
        let mut checkpoints = self.checkpoint.as_deref().map(Checkpoints::open).transpose()?;
        let settings = Settings { shards: None, ..self.settings.clone() };
        let saved = checkpoints
            .as_mut()
            .map(|checkpoints| self.state_to_resume(checkpoints, &settings))
            .transpose()?
            .flatten();

        let Settings { min_count, max_vocab, mode, .. } = settings;
        let is_known = |word: &[u8]| earlier.as_ref().is_some_and(|earlier| earlier.vector(word).is_some());
        let selection =
            Selection { min_count, max_vocab, is_known: &is_known, words_in_memory: WORDS_IN_MEMORY };
        let Corpus { vocabulary, tokens, token_count, corpus_words, crc } =
            corpus::read(paths, selection, &mut |words| observer(Progress::Reading { words }))?;
        tokens.write_all_at(vocabulary.counts.as_bytes(), 4 * token_count).map_err(temporary_error)?;
        let init_crc = earlier.as_ref().filter(|_| checkpoints.is_some()).map(Earlier::crc);
        let identity =
            Identity { settings, corpus_words, vocabulary: vocabulary.len(), corpus_crc: crc, init_crc };
        if let Some((checkpoints, saved)) = checkpoints.as_ref().zip(saved.as_ref()) {
            checkpoints.check_inputs(&saved.identity, &identity)?;
            if [&saved.simd, &simd].iter().filter(|name| ***name == Isa::Baseline.to_string()).count() == 1 {
                let message = format!(
                    "the checkpoint was made with {:?} and this run uses {simd:?}, so the last digits will differ",
                    saved.simd
                );
                observer(Progress::Warning { message: &message })?;
            }
        }
        observer(Progress::Counted { words: corpus_words, vocabulary: vocabulary.len() })?;
        let read_s = started.elapsed().as_secs_f64();

        let mut job = Job::new("train", self.folder.as_deref())?;
        let mut plan = self.plan(&vocabulary.counts, token_count, job.share(tokens), saved.as_ref());
        let blocks = plan.blocks(&vocabulary.counts);
        let reports = plan.reports(job.scope()).receiver()?;
        let table = start::create_table(&mut plan, &mut job)?;
        let state = State {
            identity,
            simd: simd.clone(),
            chunk_tokens: plan.chunk_tokens,
            grid: Some(plan.grid),
            chunks: plan.chunks(),
            tally: Default::default(),
        };
        let saving = checkpoints.map(|checkpoints| Saving {
            checkpoints,
            interval: self.interval,
            state,
            rows: start::saved_rows(&plan, &blocks).into(),
            is_ours: saved.is_some(),
        });
        let is_used = Cell::new(false);
        let initialise = |table: &Table| {
            start::initialise(
                &plan,
                &blocks,
                table,
                &vocabulary.words,
                earlier.as_ref(),
                is_used.replace(true),
            )
        };
        let mut run =
            Run { plan: &plan, job, reports, command: &self.command, initialise: &initialise, saving };
        let mut monitor = Monitor::new(&plan, corpus_words, run.rewind(&table)?);
        let setup_s = started.elapsed().as_secs_f64() - read_s;

        let table = run.complete(table, &mut monitor, observer)?;
        let train_s = started.elapsed().as_secs_f64() - read_s - setup_s;
        let words_per_s = monitor.words() / train_s;
        if !monitor.tally.has_pairs() {
            return Err(Error::Invalid(
                "nothing was trained: no sentence had two words left\n  \
                 put a sentence on each line; for a tiny corpus, lower --min-count and set --sample 0"
                    .into(),
            ));
        }
        let (Plan { workers, shards, words, .. }, loss, counts) =
            (plan.clone(), monitor.tally.losses().collect(), vocabulary.counts);
        let report = Report {
            vocabulary: words,
            corpus_words,
            words_per_s,
            loss,
            simd,
            mode,
            workers,
            shards,
            counts,
            read_s,
            setup_s,
            train_s,
        };
        Ok((start::collect_vectors(&plan, &blocks, table, vocabulary.words, earlier)?, report))
    }

    fn state_to_resume(&self, checkpoints: &mut Checkpoints, settings: &Settings) -> Result<Option<State>> {
        match checkpoints.state()? {
            Some(saved) if self.resumes => {
                checkpoints.check_settings(&saved.identity.settings, settings).map(|()| Some(saved))
            }
            Some(saved) if saved.tally.chunks < saved.chunks => Err(checkpoints.would_lose(&saved)),
            _ => Ok(None),
        }
    }

    pub(super) fn plan(
        &self,
        counts: &[u64],
        tokens: u64,
        token_file: PathBuf,
        saved: Option<&State>,
    ) -> Plan {
        let (settings, is_cbow) = (&self.settings, self.settings.model == Model::Cbow);
        let mut plan = Plan {
            settings: settings.clone(),
            workers: 1,
            shards: 1,
            words: counts.len(),
            tokens,
            token_file,
            grid: Grid { blocks: 1, rounds: 1 },
            depth: 0,
            chunk_tokens: 1,
            table_file: None,
            phase: 0..0,
        };
        // A checkpoint of version 1 has one tree for all words.
        let most_trees = if saved.is_some_and(|saved| saved.grid.is_none()) { 1 } else { usize::MAX };
        plan.grid =
            saved.and_then(|saved| saved.grid).unwrap_or_else(|| Grid::new(settings, counts, most_trees));
        if settings.hs && is_cbow {
            plan.depth = plan.blocks(counts).trees(counts).iter().map(Tree::depth).max().unwrap_or(0);
        }
        plan.chunk_tokens = saved.map_or(plan.usual_chunk_tokens(), |saved| saved.chunk_tokens);
        plan.grid.rounds = plan.grid.rounds.min(plan.epoch_chunks());
        let (cores, blocks) = (parallel::cores(), plan.grid.blocks);
        // The shards with the most blocks set the pace, so no more are started than lowers that number.
        let shards = match is_cbow {
            false => blocks.div_ceil(blocks.div_ceil(cores)),
            true if plan.races() => cores.min(MAX_RACING_SHARDS),
            true => 1,
        };
        plan.shards = settings.shards.unwrap_or(shards);
        plan.workers = self.workers.unwrap_or(plan.active_shards().div_ceil(SHARDS_PER_WORKER));
        plan
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("settings", &self.settings)
            .field("workers", &self.workers)
            .finish_non_exhaustive()
    }
}
