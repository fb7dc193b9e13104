//! CBOW's shard: it applies each chunk's examples.

use super::messages::{Applied, Examples};
use super::plan::Plan;
use crate::kernel::{Kernels, Loss};
use crate::launch::Scope;
use crate::shard::{Handler, Rows};
use crate::{Error, Frame, Result, Sender};

pub(super) struct Cbow<'a> {
    plan: &'a Plan,
    kernels: Kernels,
    reports: Sender,
    /// Of the present frame.
    loss: Loss,
}

impl<'a> Cbow<'a> {
    pub fn new(plan: &'a Plan, scope: &Scope) -> Result<Self> {
        Ok(Self {
            plan,
            kernels: Kernels::new()?,
            reports: plan.reports(scope).sender()?,
            loss: Loss::default(),
        })
    }
}

impl Handler for Cbow<'_> {
    type Message = Examples;

    fn apply(&mut self, rows: &mut Rows<'_>, examples: &Examples) -> Result<()> {
        Examples::train(self.kernels, rows.matrix()?, &examples.words, examples.rate, &mut self.loss)
    }

    fn apply_frame(&mut self, rows: &mut Rows<'_>, frame: &Frame<Examples>) -> Result<()> {
        if frame.originator() == Plan::HALT {
            return Err(Error::Cancelled);
        }
        frame.entries().try_for_each(|entry| self.apply(rows, entry?.0))?;
        let loss = std::mem::take(&mut self.loss);
        let chunk = self.plan.phase.start + frame.sequence() * self.plan.workers as u64 + frame.originator();
        self.reports.send(&Applied { chunk, chunks: 1, pairs: loss.pairs(), loss: loss.sum() })
    }
}
