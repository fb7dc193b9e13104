//! What a shard does with a frame of windows.

use super::Model;
use super::plan::Plan;
use super::window::{Applied, Halt, Window};
use crate::kernel::{Kernels, Loss, Matrix};
use crate::shard::{Exchange, Handler, Rows};
use crate::{Error, Frame, Result, Sender};

/// While a window is applied, the rows of the one this many places on are fetched.
const LOOKAHEAD: usize = 2;

pub(super) struct Windows<'a> {
    pub plan: &'a Plan,
    pub shard: usize,
    pub kernels: Kernels,
    /// Only where a shard has some of the columns.
    pub exchange: Option<Exchange>,
    /// The scores of the step that is being applied.
    pub sums: Vec<f32>,
    pub reports: Sender,
    /// Of the present frame.
    pub loss: Loss,
}

impl Handler for Windows<'_> {
    type Message = Window;

    fn apply(&mut self, rows: &mut Rows<'_>, window: &Window) -> Result<()> {
        self.apply_all(rows.matrix()?, &[window])
    }

    fn apply_frame(&mut self, rows: &mut Rows<'_>, frame: &Frame<Window>) -> Result<()> {
        // Windows do not join, and workers stack each once.
        let windows: Vec<&Window> = frame.entries().map(|entry| Ok(entry?.0)).collect::<Result<_>>()?;
        self.apply_all(rows.matrix()?, &windows)?;
        let loss = std::mem::take(&mut self.loss);
        let chunk = self.plan.phase.start + frame.sequence() * self.plan.workers as u64 + frame.originator();
        self.reports.send(&Applied { chunk, shard: self.shard as u64, pairs: loss.pairs(), loss: loss.sum() })
    }
}

fn rows<'a>(windows: &[&'a Window], index: usize) -> &'a [u32; 8] {
    windows.get(index).map_or(&[0; 8], |window| window.fresh_rows())
}

/// Ends the shard loop with [`Error::Cancelled`].
pub(super) struct Halts;

impl Handler for Halts {
    type Message = Halt;

    fn apply(&mut self, _: &mut Rows<'_>, _: &Halt) -> Result<()> {
        Err(Error::Cancelled)
    }

    fn apply_frame(&mut self, _: &mut Rows<'_>, _: &Frame<Halt>) -> Result<()> {
        Err(Error::Cancelled)
    }
}

impl Windows<'_> {
    fn apply_all(&mut self, part: Matrix<'_>, windows: &[&Window]) -> Result<()> {
        if !windows.iter().all(|window| window.is_whole()) {
            return Err(Error::corrupt("a window names more rows than it holds".into()));
        }
        let model = self.plan.settings.model;
        let Self { kernels, loss, sums, .. } = self;
        let floats = |window: &Window| window.tile(model).score_floats();
        let Some(exchange) = &mut self.exchange else {
            let mut tiles = Vec::new();
            for (index, window) in windows.iter().enumerate() {
                if model == Model::SkipGram {
                    kernels.train(
                        part,
                        window.tile(model).prefetching(rows(windows, index + LOOKAHEAD)),
                        loss,
                    );
                    continue;
                }
                tiles.push(window.tile(model).prefetching(rows(windows, index + 2 * LOOKAHEAD)));
                if window.positives & Window::GOES_ON == 0 {
                    kernels.train_pooled(part, &tiles, loss);
                    tiles.clear();
                }
            }
            return Ok(());
        };

        // Each window is scored two steps before it is applied, so the other shards' scores have a
        // whole step in which to arrive. Taking turns by window keeps the memory busy throughout.
        let (size, lead) = (self.plan.step, 2 * self.plan.step);
        let step = |start: usize| &windows[start.min(windows.len())..(start + size).min(windows.len())];
        for start in (0..windows.len() + lead).step_by(size) {
            let (scored, applied) = (step(start), start.checked_sub(lead).map_or(&[][..], step));
            if start >= lead {
                exchange.collect(sums)?;
            }
            let mut sums = sums.as_slice();
            let mut work = |mut scores: &mut [f32]| {
                for index in 0..size {
                    if let Some(window) = applied.get(index) {
                        let sums = sums.split_off(..floats(window)).expect("as long as what was posted");
                        let tile = window.tile(model).prefetching(rows(windows, start + index + LOOKAHEAD));
                        kernels.update(part, tile, sums, loss);
                    }
                    if let Some(window) = scored.get(index) {
                        kernels.scores(
                            part,
                            window.tile(model),
                            scores.split_off_mut(..floats(window)).expect("sized to fit"),
                        );
                    }
                }
            };
            if scored.is_empty() {
                work(&mut []);
            } else {
                exchange.post(scored.iter().copied().map(floats).sum(), work)?;
            }
        }
        Ok(())
    }
}
