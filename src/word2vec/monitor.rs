//! Counts the chunks that the shards have applied, and watches the loss.

use std::f64::consts::LN_2;

use super::Mode;
use super::plan::Plan;
use super::window::Applied;
use crate::{Error, Result};

/// Twice the loss of guessing.
const DIVERGED: f64 = 2.0 * LN_2;

#[derive(Clone, Copy, Default)]
struct Epoch {
    loss: f64,
    pairs: u64,
}

impl Epoch {
    fn mean(&self) -> f64 {
        self.loss / self.pairs.max(1) as f64
    }
}

pub(super) struct Monitor<'a> {
    plan: &'a Plan,
    epochs: Vec<Epoch>,
    /// The epoch of the last report.
    latest: usize,
    reports: u64,
}

impl<'a> Monitor<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        Self { plan, epochs: vec![Epoch::default(); plan.settings.epochs as usize], latest: 0, reports: 0 }
    }

    pub fn note(&mut self, applied: &Applied) {
        self.reports += 1;
        // Column shards all see the same scores. One of them, in order, gives the same sum each run.
        if self.plan.settings.mode == Mode::Hogwild || applied.shard == 0 {
            self.latest = ((applied.chunk / self.plan.epoch_chunks()) as usize).min(self.epochs.len() - 1);
            self.epochs[self.latest].loss += applied.loss;
            self.epochs[self.latest].pairs += applied.pairs;
        }
    }

    /// The share of the run that is done. It is exactly 1 at the end.
    pub fn done(&self) -> f64 {
        let reports_per_chunk = if self.plan.settings.mode == Mode::Sharded { self.plan.shards } else { 1 };
        self.reports as f64 / (self.plan.chunks() * reports_per_chunk as u64) as f64
    }

    /// The present epoch, from 1, and its mean loss so far. Fails if that shows the run to be lost.
    pub fn epoch(&self) -> Result<(u64, f64)> {
        let (epoch, loss) = (self.latest as u64 + 1, self.epochs[self.latest].mean());
        if loss < DIVERGED {
            return Ok((epoch, loss));
        }
        Err(diverged(
            self.plan,
            &format!("the loss is {loss:.2} in epoch {epoch}, where guessing gives {LN_2:.2}"),
        ))
    }

    pub fn losses(&self) -> Vec<f64> {
        self.epochs.iter().map(Epoch::mean).collect()
    }

    pub fn has_pairs(&self) -> bool {
        self.epochs.iter().any(|epoch| epoch.pairs > 0)
    }
}

pub(super) fn diverged(plan: &Plan, sign: &str) -> Error {
    let rate = plan.settings.lr;
    Error::Invalid(format!(
        "training diverged: {sign}\n  lower the learning rate (--lr) from {rate}; 0.025 is usual"
    ))
}
