//! How far a broadcast's sender may go.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::layout::{Latest, SENT, TAIL_INTENT};
use crate::protocol::spsc::cursor::Cursor;
use crate::protocol::spsc::layout::cursor::LOSSLESS;
use crate::protocol::spsc::{FlowControl, LaneFlow};
use crate::sys::sync::fence;
use crate::sys::{Region, Word};

pub(crate) struct BroadcastFlow {
    pub(super) control: Region,
    pub(super) cursors: Vec<Cursor>,
    pub(super) latest_word: Word,
    /// The latest's position.
    pub(super) latest_position: u64,
    pub(super) sent: u64,
    pub(super) tail_intent: u64,
}

impl BroadcastFlow {
    #[inline(always)]
    fn set_latest(&mut self, position: u64, is_message: bool) {
        self.latest_position = position;
        // Release: pairs with `Control::latest`, so the header there is visible.
        self.latest_word.store(Latest { position, sequence: self.sent, is_message }.pack(), Release);
    }
}

// SAFETY: `free_until` gives at most a lap past the oldest lossless head and the latest counter, where any newcomer
// that it did not see starts. Lossy receivers make no references.
unsafe impl FlowControl for BroadcastFlow {
    #[inline(always)]
    fn committed(&mut self, start: u64, _end: u64) {
        self.set_latest(start, true);
        self.sent = self.sent.wrapping_add(1);
    }

    fn slowest(&self) -> Option<(usize, u64)> {
        // Acquire: pairs with `Control::join` and `leave`.
        let lossless = self
            .cursors
            .iter()
            .enumerate()
            .filter(|(_, cursor)| cursor.word::<LOSSLESS>().load(Acquire) & 1 == 1);
        lossless.map(|(index, cursor)| (index, cursor.head())).min_by_key(|&(_, head)| head)
    }

    fn kept(&self, index: usize) -> u64 {
        self.cursors[index].kept()
    }

    fn free_until(&mut self, tail: u64, end: u64, capacity: u64, held: u64) -> u64 {
        if end > self.latest_position + capacity {
            self.set_latest(tail, false);
        }
        // Pairs with the fence in `Control::join`.
        fence(SeqCst);
        let oldest = self.slowest().map_or(self.latest_position, |(_, head)| head.min(self.latest_position));
        // Lossy receivers lose what lies a lap behind the tail intent, so it moves in small steps.
        let free_until = (oldest.min(held) + capacity).min(end.max(tail + capacity / 8));
        if free_until > self.tail_intent {
            self.tail_intent = free_until;
            self.control.atomic(SENT).store(self.sent, Relaxed);
            self.control.atomic(TAIL_INTENT).store(free_until, Relaxed);
            // Pairs with the acquire in `Control::latest`, and the fence in `is_lapped`: whoever sees a later
            // latest counter, or an overwritten byte, also sees this tail intent.
            fence(Release);
        }
        free_until
    }
}

/// For the public `Sender`, which is one type on every kind of channel.
#[repr(u8)]
pub(crate) enum AnyFlow {
    Lane(LaneFlow),
    Broadcast(BroadcastFlow),
}

impl From<LaneFlow> for AnyFlow {
    fn from(flow: LaneFlow) -> Self {
        Self::Lane(flow)
    }
}

// SAFETY: each call goes to an implementation that keeps the promise.
unsafe impl FlowControl for AnyFlow {
    fn free_until(&mut self, tail: u64, end: u64, capacity: u64, held: u64) -> u64 {
        match self {
            Self::Lane(flow) => flow.free_until(tail, end, capacity, held),
            Self::Broadcast(flow) => flow.free_until(tail, end, capacity, held),
        }
    }

    #[inline(always)]
    fn committed(&mut self, start: u64, end: u64) {
        match self {
            Self::Lane(flow) => flow.committed(start, end),
            Self::Broadcast(flow) => flow.committed(start, end),
        }
    }

    fn slowest(&self) -> Option<(usize, u64)> {
        match self {
            Self::Lane(flow) => flow.slowest(),
            Self::Broadcast(flow) => flow.slowest(),
        }
    }

    fn kept(&self, receiver: usize) -> u64 {
        match self {
            Self::Lane(flow) => flow.kept(receiver),
            Self::Broadcast(flow) => flow.kept(receiver),
        }
    }
}
