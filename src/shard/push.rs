//! The message that carries a worker's updates, and its handler.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute_ref};

use super::{Handler, Rows};
use crate::kernel::{Kernels, Optimizer};
use crate::message::MessageType;
use crate::{Error, Frame, Result};

/// While a row is applied, the one this many places on is fetched.
const LOOKAHEAD: usize = 8;
/// About what one transaction stages, so that the log stays in the first-level cache.
const TRANSACTION_BYTES: usize = 8 << 10;

/// What a [push](super::Worker::push) does to each of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update {
    /// Replaces the row. Of repeated ids the last counts. The optimizer's state stays.
    Assign = 1,
    /// Adds to the row.
    Add = 2,
    /// Takes one step of the table's optimizer. The gradients of repeated ids are added up first.
    Gradient = 3,
}

/// Part of a push, for one shard. It has its frame to itself.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Push {
    /// An [`Update`], or [`Push::LEARNING_RATE`], and perhaps [`Push::NEW_STEP`].
    pub action: u32,
    pub rows: u32,
    /// The ids, which differ, and then each row's values.
    pub words: [u32],
}
crate::message!(Push { action, rows, ..words }, type_id = MessageType::FIRST_BUILT_IN_ID + 0x200);

impl Push {
    /// The words are the halves of an `f64`.
    pub const LEARNING_RATE: u32 = 4;
    /// Adam's count goes up first.
    pub const NEW_STEP: u32 = 0x100;
}

pub(super) struct Pushes {
    pub optimizer: Optimizer,
    pub kernels: Kernels,
}

impl Handler for Pushes {
    type Message = Push;

    fn apply_frame(&mut self, rows: &mut Rows<'_>, frame: &Frame<Push>) -> Result<()> {
        match frame.entries().next().transpose()? {
            Some((push, 1)) if frame.len() == 1 => self.apply(rows, push),
            _ => Err(Error::corrupt("a push must have its frame to itself".into())),
        }
    }

    fn apply(&mut self, rows: &mut Rows<'_>, push: &Push) -> Result<()> {
        let staging = rows.staging()?;
        let (shape, count, action) = (*staging.log.store().shape(), push.rows as usize, push.action);
        let malformed = || {
            Error::corrupt(format!(
                "a push with action {action}, {count} rows and {} words is malformed",
                push.words.len()
            ))
        };
        if let (Push::LEARNING_RATE, &[low, high]) = (action, &push.words) {
            staging.state.learning_rate = f64::from_bits(u64::from(high) << 32 | u64::from(low));
            return self.optimizer.learning_rate(staging.state.learning_rate).check();
        }
        let update = [Update::Assign, Update::Add, Update::Gradient]
            .into_iter()
            .find(|one| *one as u32 == action & !Push::NEW_STEP);
        let update =
            update.filter(|_| push.words.len() == count * (1 + shape.columns)).ok_or_else(malformed)?;
        let (ids, values): (_, &[f32]) = (&push.words[..count], transmute_ref!(&push.words[count..]));
        if let Some(id) = ids.iter().find(|id| !staging.log.owns(**id)) {
            return Err(staging.cannot_stage(*id));
        }

        let mut done = count.min(staging.state.done as usize);
        if action & Push::NEW_STEP != 0 && done == 0 {
            staging.state.step = staging.state.step.wrapping_add(1);
        }
        let step = self.optimizer.learning_rate(staging.state.learning_rate).at_step(staging.state.step);
        let batch = (TRANSACTION_BYTES / 4 / shape.record_floats()).clamp(1, shape.log_rows.min(128));
        staging
            .log
            .store()
            .prefetch_first_lines(&ids[done..count.min(done + batch + LOOKAHEAD)], shape.state_columns > 0);
        ids[done..].iter().take(LOOKAHEAD).for_each(|id| staging.log.prefetch(*id));
        while done < count {
            let end = count.min(done + batch);
            let far = (end + LOOKAHEAD).min(count);
            staging
                .log
                .store()
                .prefetch_first_lines(&ids[far..count.min(far + batch)], shape.state_columns > 0);
            for index in done..end {
                if let Some(later) = ids.get(index + LOOKAHEAD) {
                    staging.log.prefetch(*later);
                }
                let (record, values) =
                    (staging.stage(ids[index])?, &values[index * shape.columns..][..shape.columns]);
                staging.log.edit(record, |row, state| match update {
                    Update::Assign => row.copy_from_slice(values),
                    Update::Add => self.kernels.axpy(1.0, values, row),
                    Update::Gradient => self.kernels.step(&step, values, row, state),
                });
            }
            done = end;
            staging.commit(done as u64);
        }
        Ok(())
    }
}
