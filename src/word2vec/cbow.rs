//! CBOW's shard: what it does with a frame of windows.

use super::messages::{Applied, Window};
use super::plan::Plan;
use crate::kernel::{Kernels, Loss, Matrix};
use crate::launch::Scope;
use crate::shard::{Handler, Rows};
use crate::{Error, Frame, Result, Sender};

/// While a window is applied, the rows of the one this many places on are fetched.
const LOOKAHEAD: usize = 4;

pub(super) struct Cbow<'a> {
    plan: &'a Plan,
    kernels: Kernels,
    reports: Sender,
    /// Of the present frame.
    loss: Loss,
}

impl Handler for Cbow<'_> {
    type Message = Window;

    fn apply(&mut self, rows: &mut Rows<'_>, window: &Window) -> Result<()> {
        self.apply_all(rows.matrix()?, &[window])
    }

    fn apply_frame(&mut self, rows: &mut Rows<'_>, frame: &Frame<Window>) -> Result<()> {
        if frame.originator() == Plan::HALT {
            return Err(Error::Cancelled);
        }
        // Windows do not join, and workers stack each once.
        let windows: Vec<&Window> = frame.entries().map(|entry| Ok(entry?.0)).collect::<Result<_>>()?;
        self.apply_all(rows.matrix()?, &windows)?;
        let loss = std::mem::take(&mut self.loss);
        let chunk = self.plan.phase.start + frame.sequence() * self.plan.workers as u64 + frame.originator();
        self.reports.send(&Applied { chunk, chunks: 1, pairs: loss.pairs(), loss: loss.sum() })
    }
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

    fn apply_all(&mut self, part: Matrix<'_>, windows: &[&Window]) -> Result<()> {
        if !windows.iter().all(|window| window.is_whole()) {
            return Err(Error::corrupt("a window names more rows than it holds".into()));
        }
        let mut tiles = Vec::new();
        for (index, window) in windows.iter().enumerate() {
            let upcoming = windows.get(index + LOOKAHEAD).map_or(&[0; 8], |window| window.fresh_rows());
            tiles.push(window.tile().prefetching(upcoming));
            if window.positives & Window::GOES_ON == 0 {
                self.kernels.train_pooled(part, &tiles, &mut self.loss);
                tiles.clear();
            }
        }
        Ok(())
    }
}
