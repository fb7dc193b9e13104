//! `ringshard train`

use std::fs::Metadata;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use ringshard::files::Destination;
use ringshard::word2vec::{self, Output, Progress, Report, Settings, Trainer, Vectors};
use serde_json::json;

use crate::command::error::{Remedy, Usage};
use crate::command::{interrupt, output};

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    /// Shards own blocks of rows, and any number of them gives the same bytes
    Sharded,
    /// CBOW's shards race on the table: faster, and different on every run
    Hogwild,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Binary,
    Safetensors,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    /// A word from each of its contexts
    Skipgram,
    /// A word from the mean of its contexts
    Cbow,
}

/// Train word vectors in worker and shard processes
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard train corpus.txt -o vectors.bin --dim 300")]
pub struct Train {
    /// Text with a sentence on each line: files (plain, gz, bz2 or zstd), folders, or - for standard input
    #[arg(required = true)]
    corpus: Vec<PathBuf>,
    /// Where to write the vectors
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The length of each vector [default: that of --init, or 100]
    #[arg(long)]
    dim: Option<usize>,
    /// The farthest that a context word is from its centre
    #[arg(long, default_value_t = Settings::default().window)]
    window: usize,
    /// Noise words for each window [default: 5, or 0 with --hs]
    #[arg(long)]
    negative: Option<usize>,
    /// Noise words are drawn by their counts to this power
    #[arg(long, value_name = "X", allow_negative_numbers = true, default_value_t = Settings::default().ns_exponent)]
    ns_exponent: f64,
    /// Train hierarchical softmax; add --negative to train both
    #[arg(long)]
    hs: bool,
    /// Keep only this many of the most frequent words
    #[arg(long, value_name = "N")]
    max_vocab: Option<usize>,
    /// Leave out rarer words
    #[arg(long, default_value_t = Settings::default().min_count)]
    min_count: u64,
    /// Thin out words with a larger share of the corpus; 0 keeps all
    #[arg(long, default_value_t = Settings::default().sample)]
    sample: f64,
    /// Passes over the corpus
    #[arg(long, default_value_t = Settings::default().epochs)]
    epochs: u64,
    /// The first learning rate
    #[arg(long, default_value_t = Settings::default().lr)]
    lr: f32,
    /// The last learning rate [default: --lr / 250]
    #[arg(long, value_name = "RATE")]
    min_lr: Option<f32>,
    /// Seeds every random choice
    #[arg(long, default_value_t = Settings::default().seed)]
    seed: u64,
    /// What is predicted from what
    #[arg(long, value_enum, default_value = "skipgram")]
    model: Model,
    /// How the shards divide the table
    #[arg(long, value_enum, default_value = "sharded")]
    mode: Mode,
    /// Worker processes [default: one for every two shards]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    workers: Option<u16>,
    /// Shard processes [default: one for each core that the blocks can keep busy]
    #[arg(long, value_name = "N")]
    shards: Option<usize>,
    /// The output's format [default: binary for .bin, safetensors for .safetensors, otherwise text]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Also write each trained word and its count, one to a line
    #[arg(long, value_name = "FILE")]
    save_vocab: Option<PathBuf>,
    /// Go on from these vectors, and add the corpus's new words
    #[arg(long, value_name = "VECTORS")]
    init: Option<PathBuf>,
    /// Save the run here at each epoch's end, at an interval and on Ctrl-C, and go on after a shard's death
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// That interval [default: 10m]
    #[arg(long, value_name = "T", value_parser = crate::command::units::duration, requires = "checkpoint")]
    checkpoint_every: Option<Duration>,
    /// Go on from the checkpoint, if there is one
    #[arg(long, requires = "checkpoint")]
    resume: bool,
    /// Print the run's figures as JSON
    #[arg(long)]
    json: bool,
}

impl Train {
    fn trainer(&self) -> Result<Trainer> {
        let mut settings = Settings::default();
        (settings.window, settings.hs) = (self.window, self.hs);
        settings.negative = self.negative.unwrap_or(if self.hs { 0 } else { settings.negative });
        (settings.ns_exponent, settings.max_vocab, settings.min_lr) =
            (self.ns_exponent, self.max_vocab, self.min_lr);
        settings.model = match self.model {
            Model::Skipgram => word2vec::Model::SkipGram,
            Model::Cbow => word2vec::Model::Cbow,
        };
        (settings.min_count, settings.sample, settings.epochs) = (self.min_count, self.sample, self.epochs);
        (settings.lr, settings.seed, settings.shards) = (self.lr, self.seed, self.shards);
        settings.mode = match self.mode {
            Mode::Sharded => word2vec::Mode::Sharded,
            Mode::Hogwild => word2vec::Mode::Hogwild,
        };
        // With `--init`, the width comes from that file.
        let init = self.init.as_ref().map(Vectors::load).transpose()?;
        settings.dim = self.dim.or(init.as_ref().map(Vectors::dim)).unwrap_or(settings.dim);
        settings.check().map_err(|error| Usage(format!("--{error}")))?;
        let trainer = init.into_iter().fold(Trainer::new(settings).resume(self.resume), Trainer::init);
        let trainer = self.workers.map(usize::from).into_iter().fold(trainer, Trainer::workers);
        let trainer = self.checkpoint_every.into_iter().fold(trainer, Trainer::checkpoint_every);
        Ok(self.checkpoint.iter().fold(trainer, Trainer::checkpoint))
    }

    pub fn run(self) -> Result<()> {
        let (started, trainer) = (Instant::now(), self.trainer()?);
        let format = match self.format {
            Some(Format::Text) => word2vec::Format::Text,
            Some(Format::Binary) => word2vec::Format::Binary,
            Some(Format::Safetensors) => word2vec::Format::Safetensors,
            None => word2vec::Format::for_path(&self.output),
        };
        let identity = |path: &PathBuf| {
            path.metadata().ok().filter(Metadata::is_file).map(|file| (file.dev(), file.ino()))
        };
        for target in [&self.output].into_iter().chain(&self.save_vocab) {
            let is_input = identity(target)
                .is_some_and(|target| self.corpus.iter().filter_map(identity).any(|input| input == target));
            ensure!(
                !is_input,
                Usage(format!(
                    "{target:?} is the corpus, and would be overwritten\n  choose another name for the output"
                ))
            );
        }
        let output = Output::new(&self.output, format)?;
        let vocabulary = self.save_vocab.as_ref().map(Destination::new).transpose()?;
        let (vectors, report) =
            train(trainer, &self.corpus, |_, _| {}).map_err(|error| match error.downcast_ref() {
                Some(ringshard::Error::PeerDied(_)) if self.checkpoint.is_none() => error
                    .context(Remedy("with --checkpoint DIR, a run goes on by itself after a shard's death")),
                _ => error,
            })?;
        let writing = Instant::now();
        output.write_unless(&vectors, &interrupt::STOP)?;
        if let Some(destination) = vocabulary {
            let line = |(index, count)| [vectors.word(index), format!(" {count}\n").as_bytes()].concat();
            destination.write(|mut file| {
                file.write_all(&report.counts.iter().enumerate().flat_map(line).collect::<Vec<_>>())
            })?;
        }

        let total = started.elapsed().as_secs_f64();
        if self.json {
            let mut document = serde_json::to_value(&report)?;
            (document["write_s"], document["total_s"]) =
                (json!(writing.elapsed().as_secs_f64()), json!(total));
            return Ok(output::json(&document)?);
        }
        let (words, dim) = (HumanCount(vectors.len() as u64), vectors.dim());
        // Not on standard output, which may be where the vectors went.
        let _ = writeln!(
            io::stderr(),
            "{}\nwrote {words} vectors of {dim} to {:?} in {total:.2} s",
            summary(&report),
            self.output
        );
        Ok(())
    }
}

pub fn summary(report: &Report) -> String {
    let Report { workers, shards, simd, loss, .. } = report;
    format!(
        "trained on {} words at {:.1} M words/s with {workers} worker(s), {shards} shard(s) and {simd}; loss {:.3} to {:.3}",
        HumanCount(report.corpus_words),
        report.words_per_s / 1e6,
        loss[0],
        loss[loss.len() - 1],
    )
}

/// Trains with a progress bar, until done or interrupted. `started` hears of each process.
pub fn train(
    trainer: Trainer,
    corpus: &[PathBuf],
    mut started: impl FnMut(&str, u32),
) -> Result<(Vectors, Report)> {
    const STEPS: u64 = 10_000;
    interrupt::listen()?;
    let trainer = trainer.command(|role| {
        // The arguments are for `ps` alone.
        let mut command = crate::own_command();
        command.args(role.split(' '));
        command
    });
    let bar = ProgressBar::new(STEPS).with_style(ProgressStyle::with_template("{msg}")?);
    let training = ProgressStyle::with_template("{wide_bar} {percent:>3}%  {msg}  {eta} left")?;
    let trained = trainer.train_with(corpus, |progress| {
        match progress {
            Progress::Reading { words, .. } => {
                bar.set_message(format!("reading: {} words", HumanCount(words)))
            }
            Progress::Counted { .. } => {
                interrupt::defer();
                bar.set_style(training.clone());
                bar.reset_eta();
            }
            Progress::Started { role, pid, .. } => bar.suspend(|| started(role, pid)),
            Progress::Warning { message, .. } => {
                bar.suspend(|| drop(writeln!(io::stderr(), "warning: {message}")))
            }
            Progress::Training { done, epoch, words_per_s, loss, .. } => {
                bar.set_position((done * STEPS as f64) as u64);
                bar.set_message(format!("epoch {epoch}  {:.1} M words/s  loss {loss:.3}", words_per_s / 1e6));
            }
            _ => {}
        }
        interrupt::check()
    });
    bar.finish_and_clear();
    Ok(trained?)
}
