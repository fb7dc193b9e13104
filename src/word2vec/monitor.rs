//! Counts the chunks that the shards have applied, and watches the loss.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::Progress;
use super::messages::Applied;
use super::plan::Plan;
use crate::{Error, Result};

/// Twice the loss of guessing.
const DIVERGED: f64 = 2.0 * LN_2;

/// How far a run has come.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Tally {
    pub chunks: u64,
    /// For each epoch that has begun, the sum of the loss and the pairs that it covers.
    epochs: Vec<(f64, u64)>,
}

impl Tally {
    pub fn losses(&self) -> impl Iterator<Item = f64> {
        self.epochs.iter().map(|(loss, pairs)| loss / (*pairs).max(1) as f64)
    }

    pub fn has_pairs(&self) -> bool {
        self.epochs.iter().any(|epoch| epoch.1 > 0)
    }
}

pub(super) struct Monitor<'a> {
    plan: &'a Plan,
    pub tally: Tally,
    /// By first chunk, the rounds that only some shards have reported: how many, with their sums.
    partial: BTreeMap<u64, (usize, f64, u64)>,
    /// For the speed: the corpus words in a chunk, and the chunks that were done when this process began.
    chunk_words: f64,
    first: (u64, Instant),
}

impl<'a> Monitor<'a> {
    pub fn new(plan: &'a Plan, corpus_words: u64, tally: Tally) -> Self {
        let chunk_words = corpus_words as f64 / plan.epoch_chunks() as f64;
        Self { plan, first: (tally.chunks, Instant::now()), tally, partial: BTreeMap::new(), chunk_words }
    }

    pub fn begin_phase(&mut self) {
        self.partial.clear();
    }

    pub fn note(&mut self, applied: &Applied) {
        let (reports, loss, pairs) = self.partial.entry(applied.chunk).or_default();
        (*reports, *loss, *pairs) = (*reports + 1, *loss + applied.loss, *pairs + applied.pairs);
        if *reports < self.plan.active_shards() && !self.plan.races() {
            return;
        }
        let (_, loss, pairs) = self.partial.remove(&applied.chunk).unwrap_or_default();
        let (epochs, epoch) = (
            &mut self.tally.epochs,
            (applied.chunk / self.plan.epoch_chunks()).min(self.plan.settings.epochs - 1) as usize,
        );
        epochs.resize(epochs.len().max(epoch + 1), (0.0, 0));
        epochs[epoch] = (epochs[epoch].0 + loss, epochs[epoch].1 + pairs);
        self.tally.chunks += applied.chunks;
    }

    /// Whether every shard has applied this many chunks.
    pub fn has_reached(&self, chunks: u64) -> bool {
        self.tally.chunks >= chunks
    }

    /// Whether that will be so very soon.
    pub fn is_near(&self, chunks: u64) -> bool {
        self.tally.chunks + 16.max(2 * self.plan.round_chunks()) >= chunks
    }

    /// The corpus words that this process has trained on, over all epochs.
    pub fn words(&self) -> f64 {
        self.tally.chunks.saturating_sub(self.first.0) as f64 * self.chunk_words
    }

    /// Fails if the loss shows the run to be lost.
    pub fn progress(&self) -> Result<Progress<'static>> {
        let epoch = self.tally.epochs.len().max(1) as u64;
        let loss = self.tally.epochs.last().map_or(0.0, |(loss, pairs)| loss / (*pairs).max(1) as f64);
        if loss < DIVERGED {
            let done = self.tally.chunks as f64 / self.plan.chunks() as f64;
            return Ok(Progress::Training {
                done,
                epoch,
                words_per_s: self.words() / self.first.1.elapsed().as_secs_f64(),
                loss,
            });
        }
        Err(diverged(
            self.plan,
            &format!("the loss is {loss:.2} in epoch {epoch}, where guessing gives {LN_2:.2}"),
        ))
    }
}

pub(super) fn diverged(plan: &Plan, sign: &str) -> Error {
    let rate = plan.settings.lr;
    Error::Invalid(format!(
        "training diverged: {sign}\n  lower the learning rate (--lr) from {rate}; 0.025 is usual"
    ))
}
