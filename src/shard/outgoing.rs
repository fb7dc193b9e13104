//! Sending one table's part of a push, in as few bytes as its bags allow.

use super::connection::Connection;
use super::member::Member;
use super::push::{Action, Push};
use super::routes::{Piece, Routes};
use crate::kernel::Kernels;
use crate::{Framer, Result};

/// Room for a frame's header, an entry's, a push's and any padding.
pub(super) const OVERHEAD_BYTES: usize = 128;

pub(super) struct Outgoing<'a> {
    pub connection: &'a mut Connection,
    pub framer: &'a mut Framer<Push>,
    pub kernels: Kernels,
    pub member: &'a Member,
    pub action: Action,
    /// The action and the table, as a frame has them.
    pub code: u32,
    /// Whether every shard must hear of the step, even with no row.
    pub counts_steps: bool,
}

impl Outgoing<'_> {
    /// A shard gets one pooled frame if that fits and is smaller. Otherwise it gets a row for each id, in frames that go to the
    /// shards in turn.
    pub fn send(mut self, routes: &mut Routes, pieces: &[Piece<'_>], scratch: &mut Vec<f32>) -> Result<()> {
        let Self { member, kernels, action, .. } = self;
        let (is_keyed, room) =
            (member.spec.is_keyed, (self.connection.max_frame_bytes() - OVERHEAD_BYTES) / 4);
        let columns =
            if action == Action::State { member.store.shape().state_columns } else { member.spec.columns };
        let id_words = 1 + usize::from(is_keyed);
        let can_pool = !action.replaces() && self.connection.shared.segment.header().version >= 2;
        let most = room / (id_words + columns);
        let frames =
            routes.by_shard.iter().map(|numbers| numbers.len().div_ceil(most)).max().unwrap_or(0).max(1);
        for (frame, shard) in
            (0..frames).flat_map(|frame| (0..member.shards()).map(move |shard| (frame, shard)))
        {
            let flags = if self.counts_steps && frame == 0 { Push::NEW_STEP } else { 0 };
            let count = routes.by_shard[shard].len();
            let pooled = (can_pool && frame == 0).then(|| routes.plan_pooled(shard, columns)).flatten();
            if let Some(words) = pooled.map(|words| count * id_words + words).filter(|words| *words <= room) {
                self.frame(shard, flags | Push::POOLED, count, words, |words| {
                    routes.write_pooled(
                        pieces,
                        shard,
                        columns,
                        routes.write_ids(&routes.by_shard[shard], is_keyed, words),
                    )
                })?;
                routes.by_shard[shard].clear();
                continue;
            }
            let numbers = routes.by_shard[shard].chunks(most).nth(frame).unwrap_or_default();
            if !numbers.is_empty() || flags != 0 {
                self.frame(shard, flags, numbers.len(), numbers.len() * (id_words + columns), |words| {
                    let sums = routes.write_ids(numbers, is_keyed, words);
                    routes.write_sums(kernels, pieces, numbers, action.replaces(), sums, scratch)
                })?;
            }
        }
        Ok(())
    }

    fn frame(
        &mut self,
        shard: usize,
        flags: u32,
        rows: usize,
        words: usize,
        fill: impl FnOnce(&mut [u32]),
    ) -> Result<()> {
        self.connection.send(shard, self.framer, 4 * words + OVERHEAD_BYTES, |frame| {
            let fill = |push: &mut Push| {
                (push.action, push.rows) = (self.code | flags, rows as u32);
                fill(&mut push.words);
            };
            frame.stack_slice_with(words, fill).expect("the frame is sized to fit");
        })
    }
}
