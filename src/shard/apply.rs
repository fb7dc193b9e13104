//! A shard's handler for pushes.

use std::sync::atomic::Ordering::Relaxed;

use super::keys::{self, Placer, Seat};
use super::member::{Label, Member};
use super::push::{Action, Body, Push};
use super::rows::Staging;
use super::shared::SharedState;
use super::{Handler, Rows};
use crate::kernel::precision::{Precision, Rounding};
use crate::kernel::scratch::aligned;
use crate::kernel::{Kernels, Optimizer, Step};
use crate::protocol::redo_log::index::mix;
use crate::{Error, Frame, Result};

/// While a row is applied, the one this many places on is fetched.
const LOOKAHEAD: usize = 8;

pub(super) struct Pushes<'a> {
    shared: &'a SharedState,
    optimizer: Optimizer,
    kernels: Kernels,
    /// Where each id of the frame is likely to be.
    rows: Vec<u32>,
    /// Room for a pooled gradient, and for a half row in `f32`.
    scratch: Vec<f32>,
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

/// What is the same for all rows of a frame.
struct Change {
    action: Action,
    precision: Precision,
    step: Step,
    kernels: Kernels,
}

impl Change {
    /// `words` and `state` are a staged row's, and `wide` has room for its values. `updates` differs for each call.
    #[inline(always)]
    fn apply(&self, values: &[f32], words: &mut [f32], state: &mut [f32], wide: &mut [f32], updates: u64) {
        match (self.action, self.precision) {
            (Action::State, _) => state.copy_from_slice(values),
            (Action::Assign, _) => self.precision.narrow(values, words, Rounding::Nearest),
            (_, Precision::F32) => self.compute(values, &mut words[..values.len()], state),
            _ => {
                self.precision.widen(words, wide);
                self.compute(values, wide, state);
                self.precision.narrow(wide, words, Rounding::Stochastic(mix(updates) as u32));
            }
        }
    }

    #[inline(always)]
    fn compute(&self, values: &[f32], row: &mut [f32], state: &mut [f32]) {
        match self.action {
            Action::Gradient => self.kernels.step(&self.step, values, row, state),
            _ => Precision::F32.accumulate(false, 1.0, values, row),
        }
    }
}

impl<'a> Pushes<'a> {
    pub fn new(shared: &'a SharedState, optimizer: Optimizer, kernels: Kernels) -> Self {
        Self { shared, optimizer, kernels, rows: Vec::new(), scratch: Vec::new() }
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
        let change = Change { action, precision: spec.precision, step, kernels: self.kernels };
        let mut placer = Placer::new(member, shard, must_admit);

        let Self { rows, scratch, kernels, .. } = self;
        let (sum, wide) = aligned(scratch, 2 * spec.columns).split_at_mut(spec.columns);
        let (batch, has_state) = (staging.batch_rows(), member.store.shape().state_columns > 0);
        let mut done = body.count.min(staging.state.done.saturating_sub(first) as usize);
        member.store.prefetch_first_lines(&rows[done..body.count.min(done + batch + LOOKAHEAD)], has_state);
        rows[done..].iter().take(LOOKAHEAD).for_each(|row| staging.log.prefetch(*row));
        while done < body.count {
            let end = body.count.min(done + batch);
            let far = (end + LOOKAHEAD).min(body.count);
            member.store.prefetch_first_lines(&rows[far..body.count.min(far + batch)], has_state);
            done = kernels.vectorize(
                #[inline(always)]
                || {
                    for index in done..end {
                        if let Some(later) = rows.get(index + LOOKAHEAD) {
                            staging.log.prefetch(*later);
                        }
                        let id = body.id(index);
                        let seat = match spec.is_keyed {
                            true => placer.stage(staging, id, rows[index])?,
                            false => Seat::Record(staging.stage(member, id as u32)?),
                        };
                        match seat {
                            Seat::Record(record) => {
                                let (values, updates) = (body.values(index, sum), staging.state.updates);
                                staging.log.edit(
                                    record,
                                    #[inline(always)]
                                    |words, state| {
                                        change.apply(values, words, state, wide, updates);
                                        if spec.is_keyed {
                                            Label { key: id, stamp: updates }.write(words);
                                        }
                                    },
                                );
                            }
                            Seat::NotAdmitted => {}
                            Seat::Full => report_overflow(self.shared, staging, push.table()),
                            Seat::AfterCommit => return Ok(index),
                        }
                    }
                    Ok::<_, Error>(end)
                },
            )?;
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
