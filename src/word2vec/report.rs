//! What a run tells its caller, while it goes and when it is done.

use serde::Serialize;

use super::Mode;

/// How far a run has come.
///
/// ```
/// use ringshard::word2vec::Progress;
///
/// let show = |progress: Progress<'_>| {
///     if let Progress::Training { done, loss, .. } = progress {
///         eprintln!("{:.0}%, loss {loss:.3}", 100.0 * done);
///     }
/// };
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// The corpus is being read. No process or segment exists yet.
    #[non_exhaustive]
    Reading {
        /// The words so far.
        words: u64,
    },
    /// The corpus is read, and the table and the processes come next.
    #[non_exhaustive]
    Counted {
        /// All the words of the corpus.
        words: u64,
        /// The distinct words that get a vector.
        vocabulary: usize,
    },
    /// A process has been started. After a checkpoint or a death, all are started again.
    #[non_exhaustive]
    Started {
        /// Such as `shard 1`.
        role: &'a str,
        /// Its process id.
        pid: u32,
    },
    /// Something is amiss, and the run goes on: a process has died, say.
    #[non_exhaustive]
    Warning {
        /// What happened, and what is done about it.
        message: &'a str,
    },
    /// The shards are at work.
    #[non_exhaustive]
    Training {
        /// The share of the run that is done, from 0 to 1.
        done: f64,
        /// The present epoch, from 1.
        epoch: u64,
        /// Corpus words a second, so far.
        words_per_s: f64,
        /// The present epoch's mean loss, so far.
        loss: f64,
    },
}

/// The figures of a finished run. [`Trainer`](super::Trainer) has an example.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The distinct words that were trained.
    pub vocabulary: usize,
    /// All the words of the corpus, the rare ones included.
    pub corpus_words: u64,
    /// Corpus words times epochs, over the time spent training.
    pub words_per_s: f64,
    /// Each epoch's mean of `-ln p` over the pairs of an input and a centre word, a noise word or a node of
    /// the tree. Guessing gives 0.693.
    pub loss: Vec<f64>,
    /// The instruction set, such as `avx2`.
    pub simd: String,
    /// How the shards divided the table.
    pub mode: Mode,
    /// The number of worker processes.
    pub workers: usize,
    /// The number of shard processes.
    pub shards: usize,
    /// How often each trained word occurs in the corpus, in the order of the vectors.
    #[serde(skip)]
    pub counts: Vec<u64>,
    /// The time spent reading and counting the corpus.
    pub read_s: f64,
    /// The time spent making the table.
    pub setup_s: f64,
    /// The time from starting the processes to the last update.
    pub train_s: f64,
}
