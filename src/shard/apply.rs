//! A shard's handler for pushes.

use std::sync::atomic::Ordering::Relaxed;

use super::change::{Change, Scratch, Staged};
use super::keys::{self, Placer, Seat};
use super::member::{Label, Member};
use super::push::{Action, Body, Push};
use super::rows::Staging;
use super::shared::SharedState;
use super::{Handler, Rows};
use crate::kernel::{Kernels, Optimizer};
use crate::{Error, Frame, Result};

pub(super) struct Pushes<'a> {
    shared: &'a SharedState,
    optimizer: Optimizer,
    kernels: Kernels,
    /// Where each id of the frame is likely to be.
    rows: Vec<u32>,
    scratch: Scratch,
}

impl Handler for Pushes<'_> {
    type Message = Push;

    fn apply_frame(&mut self, rows: &mut Rows<'_>, frame: &Frame<Push>) -> Result<()> {
        match frame.entries().next().transpose()? {
            Some((push, 1)) if frame.len() == 1 => self.apply(rows, push),
            _ => Err(Error::corrupt("a push must have its frame to itself".into())),
        }
    }

    fn apply(&mut self, rows: &mut Rows<'_>, push: &Push) -> Result<()> {
        let malformed = || {
            let (action, count, words) = (push.action, push.rows, push.words.len());
            Error::corrupt(format!(
                "a push with action {action}, {count} rows and {words} words is malformed"
            ))
        };
        let (staging, shared) = (rows.staging()?, self.shared);
        let (action, member) = push.action().zip(shared.members.get(push.table())).ok_or_else(malformed)?;
        match action {
            Action::LearningRate => {
                staging.state.learning_rate = f64::from_bits(push.number().ok_or_else(malformed)?);
                self.optimizer.learning_rate(staging.state.learning_rate).check()
            }
            Action::Step => {
                staging.select(&member.store);
                staging.state.step = push.number().ok_or_else(malformed)?;
                Ok(())
            }
            Action::Clear => keys::clear(staging, member),
            _ => {
                let columns = if action == Action::State {
                    member.store.shape().state_columns
                } else {
                    member.spec.columns
                };
                let body = push.body(member.spec.is_keyed, columns).ok_or_else(malformed)?;
                self.update(staging, member, push, action, &body)
            }
        }
    }
}

impl<'a> Pushes<'a> {
    pub fn new(shared: &'a SharedState, optimizer: Optimizer, kernels: Kernels) -> Self {
        Self { shared, optimizer, kernels, rows: Vec::new(), scratch: Scratch::default() }
    }

    fn update(
        &mut self,
        staging: &mut Staging,
        member: &Member,
        push: &Push,
        action: Action,
        body: &Body<'_>,
    ) -> Result<()> {
        let (spec, shard) = (&member.spec, staging.log.shard());
        let is_ours = |id: &u64| member.owner(*id) == shard && (spec.is_keyed || *id < spec.rows as u64);
        if let Some(id) = (0..body.count).map(|index| body.id(index)).find(|id| !is_ours(id)) {
            return Err(staging.cannot_stage(member, id));
        }
        member.locate(body.count, |index| body.id(index), &mut self.rows);

        // A frame's progress counts its sightings first, and then its rows.
        let must_admit = member.sightings.is_some() && !action.replaces();
        let first = if must_admit { body.count as u64 } else { 0 };
        if must_admit {
            keys::count_sightings(staging, member, body, &self.rows)?;
        }
        staging.select(&member.store);
        if push.action & Push::NEW_STEP != 0 && staging.state.done <= first {
            staging.state.step = staging.state.step.wrapping_add(1);
        }
        let step = self.optimizer.learning_rate(staging.state.learning_rate).at_step(staging.state.step);
        let change = Change { kernels: self.kernels, action, precision: spec.precision, step, body };
        let mut placer = Placer::new(member, shard, must_admit);

        let (batch, has_state) = (staging.batch_rows(), member.store.shape().state_columns > 0);
        let mut done = body.count.min(staging.state.done.saturating_sub(first) as usize);
        self.rows[done..].iter().take(batch).for_each(|row| staging.log.prefetch(*row));
        while done < body.count {
            self.scratch.staged.clear();
            let end = body.count.min(done + batch);
            let upcoming = &self.rows[end..body.count.min(end + batch)];
            member.store.prefetch_first_lines(upcoming, has_state);
            while done < end {
                let id = body.id(done);
                let seat = match spec.is_keyed {
                    true => placer.stage(staging, id, self.rows[done])?,
                    false => Seat::Record(staging.stage(member, id as u32)?),
                };
                match seat {
                    Seat::Record(record) => {
                        let updates = staging.state.updates;
                        if spec.is_keyed {
                            staging
                                .log
                                .edit(record, |words, _| Label { key: id, stamp: updates }.write(words));
                        }
                        self.scratch.staged.push(Staged { index: done, updates });
                    }
                    Seat::NotAdmitted => {}
                    Seat::Full => report_overflow(self.shared, staging, push.table()),
                    Seat::AfterCommit => break,
                }
                done += 1;
            }
            change.apply(&mut staging.log, &mut self.scratch, upcoming);
            staging.commit(first + done as u64);
            placer.after_commit();
        }
        Ok(())
    }
}

#[cold]
fn report_overflow(shared: &SharedState, staging: &Staging, table: usize) {
    let word = shared.overflow(staging.state.worker as u32 as usize, staging.log.shard());
    word.store((staging.state.position / 8 + 1) << 16 | table as u64, Relaxed);
}
