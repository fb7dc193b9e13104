//! What a shard does with a frame of windows.

use super::plan::Plan;
use super::window::{Applied, Window};
use crate::kernel::{Kernels, Loss, Matrix, Tile};
use crate::shard::{Exchange, Handler};
use crate::{Frame, Result, Sender};

/// While a window is applied, the rows of the one this many places on are fetched.
const LOOKAHEAD: usize = 2;

pub(super) struct Windows<'a> {
    pub plan: &'a Plan,
    pub shard: usize,
    pub kernels: Kernels,
    /// Only where a shard has some of the columns.
    pub exchange: Option<Exchange>,
    pub reports: Sender,
    /// Of the present frame.
    pub loss: Loss,
}

impl Handler for Windows<'_> {
    type Message = Window;

    fn apply(&mut self, part: Matrix<'_>, window: &Window) -> Result<()> {
        self.apply_all(part, &[window])
    }

    fn apply_frame(&mut self, part: Matrix<'_>, frame: &Frame<Window>) -> Result<()> {
        // Windows do not join, and workers stack each once.
        let windows: Vec<&Window> = frame.entries().map(|entry| Ok(entry?.0)).collect::<Result<_>>()?;
        self.apply_all(part, &windows)?;
        let loss = std::mem::take(&mut self.loss);
        let chunk = frame.sequence() * self.plan.workers as u64 + frame.originator();
        self.reports.send(&Applied { chunk, shard: self.shard as u64, pairs: loss.pairs(), loss: loss.sum() })
    }
}

fn rows<'a>(windows: &[&'a Window], index: usize) -> &'a [u32] {
    windows.get(index).map_or(&[], |window| &window.rows)
}

fn floats(window: &Window) -> usize {
    usize::from(window.inputs) * Tile::SCORE_LANES
}

impl Windows<'_> {
    fn apply_all(&mut self, part: Matrix<'_>, windows: &[&Window]) -> Result<()> {
        let Self { kernels, loss, .. } = self;
        let Some(exchange) = &mut self.exchange else {
            for (index, window) in windows.iter().enumerate() {
                kernels.train(part, window.tile()?.prefetching(rows(windows, index + LOOKAHEAD)), loss);
            }
            return Ok(());
        };

        // Each step is scored before the one ahead of it is applied, so that the other shards' scores
        // for that one have time to arrive.
        let size = self.plan.step;
        let post = |exchange: &mut Exchange, step: &[&Window]| {
            exchange.post(step.iter().copied().map(floats).sum(), |mut scores| {
                for window in step {
                    let own = scores.split_off_mut(..floats(window)).expect("sized to fit");
                    // A malformed window is reported when it is applied.
                    window.tile().into_iter().for_each(|tile| kernels.scores(part, tile, own));
                }
            })
        };
        let mut upcoming = windows.chunks(size);
        upcoming.next().map(|step| post(exchange, step)).transpose()?;
        for (number, step) in windows.chunks(size).enumerate() {
            upcoming.next().map(|step| post(exchange, step)).transpose()?;
            let mut scores = exchange.collect()?;
            for (window, ahead) in step.iter().zip((number + 2) * size..) {
                let own = scores.split_off(..floats(window)).expect("as long as what was posted");
                kernels.update(part, window.tile()?.prefetching(rows(windows, ahead)), own, loss);
            }
        }
        Ok(())
    }
}
