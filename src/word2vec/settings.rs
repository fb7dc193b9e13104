//! What decides the vectors that a run gives.

use std::fmt::Debug;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The largest vocabulary. Each word has up to three rows.
pub(super) const MAX_WORDS: usize = 1 << 30;

/// How the shards divide the table.
///
/// ```
/// use ringshard::word2vec::{Mode, Settings};
///
/// assert_eq!(Settings::default().mode, Mode::Sharded);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// Each shard owns some blocks of rows; CBOW has one block. The same corpus and settings give the same bytes on
    /// every run, for any number of shards and workers, on any processor with a fused multiply-add.
    Sharded,
    /// CBOW's shards share the table and race on it, and no two runs are the same. Skip-gram uses blocks all the same.
    Hogwild,
}

/// What is predicted from what.
///
/// ```
/// use ringshard::word2vec::{Model, Settings};
///
/// assert_eq!(Settings::default().model, Model::SkipGram);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Model {
    /// A word from each of its contexts.
    SkipGram,
    /// A word from the mean of its contexts.
    Cbow,
}

/// The settings of a run. Start from the default, which is word2vec's, and change what you need.
///
/// ```
/// let mut settings = ringshard::word2vec::Settings::default();
/// settings.dim = 300;
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Settings {
    /// The length of each vector, up to 65,536. The default is 100.
    pub dim: usize,
    /// The farthest that a context word is from its centre, up to 10,000. The default is 5.
    pub window: usize,
    /// What is predicted from what. The default is skip-gram.
    pub model: Model,
    /// Whether to train hierarchical softmax. It goes beside negative sampling, unless `negative` is 0.
    pub hs: bool,
    /// Noise words for each window, up to 1,000. The default is 5.
    pub negative: usize,
    /// Noise words are drawn by their counts to this power, from -8 to 8. The default is 0.75.
    pub ns_exponent: f64,
    /// Only this many of the most frequent words are kept. By default all are.
    pub max_vocab: Option<usize>,
    /// Rarer words are left out. The default is 5.
    pub min_count: u64,
    /// Words with a larger share of the corpus are thinned out, unless it is 0. The default is 0.001.
    pub sample: f64,
    /// Passes over the corpus, up to 1,000,000. The default is 5.
    pub epochs: u64,
    /// The first learning rate. The default is 0.025.
    pub lr: f32,
    /// The last learning rate, up to `lr`. The default is `lr / 250`, which for 0.025 is gensim's 0.0001.
    pub min_lr: Option<f32>,
    /// Seeds every random choice. The default is 1.
    pub seed: u64,
    /// How the shards divide the table.
    pub mode: Mode,
    /// Shard processes, up to 256. By default there is one for each core that the blocks can keep busy.
    pub shards: Option<usize>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            dim: 100,
            window: 5,
            model: Model::SkipGram,
            hs: false,
            negative: 5,
            ns_exponent: 0.75,
            max_vocab: None,
            min_count: 5,
            sample: 1e-3,
            epochs: 5,
            lr: 0.025,
            min_lr: None,
            seed: 1,
            mode: Mode::Sharded,
            shards: None,
        }
    }
}

pub(super) fn check_range<T: PartialOrd + Debug>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name} runs from {:?} to {:?}, and cannot be {value:?}",
        range.start(),
        range.end()
    )))
}

impl Settings {
    /// Fails with [`Error::Invalid`] if a setting is out of its range.
    pub fn check(&self) -> Result<()> {
        check_range("dim", self.dim, 1..=65_536)?;
        check_range("window", self.window, 1..=10_000)?;
        check_range("negative", self.negative, usize::from(!self.hs)..=1000)?;
        check_range("ns-exponent", self.ns_exponent, -8.0..=8.0)?;
        check_range("max-vocab", self.max_vocab.unwrap_or(1), 1..=MAX_WORDS)?;
        check_range("sample", self.sample, 0.0..=1.0)?;
        check_range("epochs", self.epochs, 1..=1_000_000)?;
        check_range("lr", self.lr, 1e-30..=1e30)?;
        check_range("min-lr", self.min_lr.unwrap_or(0.0), 0.0..=self.lr)?;
        check_range("shards", self.shards.unwrap_or(1), 1..=256)
    }
}
