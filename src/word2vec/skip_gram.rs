//! Skip-gram's shard: it sorts a round's batches into buckets, and trains those by the [schedule](super::schedule).

use std::ops::Range;

use super::buckets::{Outputs, Round};
use super::messages::Batch;
use super::plan::Plan;
use super::schedule;
use crate::kernel::Matrix;
use crate::launch::Scope;
use crate::shard::{Handler, Rows};
use crate::{Error, Frame, Receiver, Result, Sender};

/// A shard's links in the ring around which the output blocks go. A message hands one over, with the writes to its rows.
struct Neighbours {
    above: Receiver,
    below: Sender,
}

impl Neighbours {
    fn join(plan: &Plan, scope: &Scope, shard: usize) -> Result<Self> {
        let below = (shard + plan.active_shards() - 1) % plan.active_shards();
        Ok(Self {
            above: plan.handovers(scope, shard).receiver()?,
            below: plan.handovers(scope, below).sender()?,
        })
    }

    fn take_over(&mut self) -> Result<()> {
        loop {
            match self.above.recv::<u8>() {
                // The trainer hears of it too, and ends the phase.
                Err(Error::PeerDied(_)) => {}
                taken => return taken.map(drop),
            }
        }
    }
}

pub(super) struct SkipGram<'a> {
    plan: &'a Plan,
    shard: usize,
    owned: Range<usize>,
    outputs: Outputs<'a>,
    /// A round's first passes finish the one before it.
    rounds: [Round; 2],
    /// How many rounds have been sorted whole.
    sorted: usize,
    next_chunk: u64,
    neighbours: Option<Neighbours>,
    reports: Sender,
}

impl<'a> SkipGram<'a> {
    pub fn new(plan: &'a Plan, scope: &Scope, shard: usize) -> Result<Self> {
        let (blocks, shards) = (plan.grid.blocks, plan.active_shards());
        let owned = schedule::owned(blocks, shards, shard);
        Ok(Self {
            plan,
            shard,
            outputs: Outputs::new(plan)?,
            rounds: [(); 2].map(|()| Round::new(owned.clone(), blocks)),
            owned,
            sorted: 0,
            next_chunk: plan.phase.start,
            neighbours: (shards > 1).then(|| Neighbours::join(plan, scope, shard)).transpose()?,
            reports: plan.reports(scope).sender()?,
        })
    }

    /// Makes the passes of the round with this number, as far as rounds are sorted. That finishes the one before.
    fn train(&mut self, matrix: Matrix<'_>, number: usize) -> Result<()> {
        let blocks = self.plan.grid.blocks;
        for turn in
            schedule::turns(self.owned.clone(), number * blocks..(number + 1) * blocks, self.sorted * blocks)
        {
            if let Some(neighbours) = self.neighbours.as_mut().filter(|_| turn.takes_over) {
                neighbours.take_over()?;
            }
            self.outputs.train(
                matrix,
                &mut self.rounds[turn.step / blocks % 2],
                turn.input,
                turn.step % blocks,
            )?;
            if let Some(neighbours) = self.neighbours.as_mut().filter(|_| turn.hands_over) {
                neighbours.below.send(&0_u8)?;
            }
        }
        match number.checked_sub(1) {
            Some(finished) => self.reports.send(&self.rounds[finished % 2].finish()),
            None => Ok(()),
        }
    }
}

impl Handler for SkipGram<'_> {
    type Message = Batch;

    fn apply(&mut self, rows: &mut Rows<'_>, batch: &Batch) -> Result<()> {
        let round = &mut self.rounds[self.sorted % 2];
        round.chunks = self.plan.round_of(self.next_chunk);
        round.add(&self.outputs.blocks, batch, self.shard)?;
        self.next_chunk += 1;
        if self.next_chunk == round.chunks.end {
            self.sorted += 1;
            self.train(rows.matrix()?, self.sorted - 1)?;
        }
        if self.next_chunk == self.plan.phase.end { self.train(rows.matrix()?, self.sorted) } else { Ok(()) }
    }

    fn apply_frame(&mut self, rows: &mut Rows<'_>, frame: &Frame<Batch>) -> Result<()> {
        if frame.originator() != Plan::HALT {
            return frame.entries().try_for_each(|entry| self.apply(rows, entry?.0));
        }
        // Every shard halts after the same chunk, and drops the round that it was sorting.
        if self.next_chunk < self.plan.phase.end {
            self.train(rows.matrix()?, self.sorted)?;
        }
        Err(Error::Cancelled)
    }
}
