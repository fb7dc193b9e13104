//! The checkpoint gate, which keeps a push from straddling a checkpoint: a readers-writer lock by Dekker's pattern, which
//! the readers may break.
//!
//! A worker raises its own flag and then looks at the gate. The saver closes the gate and then looks at the
//! flags. Each has a full fence in between, so at least one sees the other. A worker that finds the gate closed lowers its
//! flag and waits; the saver waits for the flags to fall. Lowering a flag is a release, and the saver's load its
//! acquire, so the saver then sees every frame of that push.
//!
//! ```text
//!            saver              saver, once all is applied            a shard that cannot save a row
//!  open  <──────────>  closed  ───────────────────────────>  copying  ──────────────────────────────>  failed
//!            a worker that has waited long enough
//! ```
//!
//! The phase is one word, with the number of the attempt. Both ways out of `closed` are a compare-and-swap, so either the saver has a cut with no push
//! in it, or it knows that it has none. While it is `copying`, workers push, and shards save each row before they first change it. That
//! swap is a release, and the workers' load its acquire: what the saver read and reset for the cut comes before any later push.
//!
//! A segment of version 1 has no such word. Its gate is closed for as long as the saver has its slot.
//!
//! Both sides count only while the peer table shows them present, so a kill of either opens the gate.

#![cfg_attr(loom, allow(dead_code, reason = "the models use a part"))]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use crate::segment::PeerTable;
use crate::sys::sync::{AtomicU64, fence};
use crate::sys::{Region, Word};

const OPEN: u64 = 0;
const CLOSED: u64 = 1;
const COPYING: u64 = 2;
const FAILED: u64 = 3;

/// The gate's word: the phase in bits 0 and 1, a detail in bits 2 to 31, and the attempt in the high half.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Phase(u64);

impl Phase {
    fn is(self, phase: u64) -> bool {
        self.0 & 3 == phase
    }

    fn then(self, phase: u64, detail: u32) -> Self {
        Self(self.0 >> 32 << 32 | u64::from(detail << 2) | phase)
    }

    fn detail(self) -> u32 {
        self.0 as u32 >> 2
    }

    /// How long a worker waits at a closed gate before it breaks it. Nothing, if it cannot be broken.
    pub fn pause(self) -> Option<Duration> {
        (self.detail() != 0).then(|| Duration::from_millis(self.detail().into()))
    }
}

#[derive(Clone)]
pub(crate) struct Gate {
    peers: PeerTable,
    word: Option<Word>,
    saver_slot: usize,
    worker_slots: Range<usize>,
    /// A block of `block_bytes` for each worker, which starts with its flag.
    blocks: Region,
    block_bytes: usize,
}

impl Gate {
    pub fn new(
        peers: PeerTable,
        word: Option<Word>,
        saver_slot: usize,
        worker_slots: Range<usize>,
        blocks: Region,
    ) -> Self {
        Self { peers, word, saver_slot, block_bytes: blocks.len() / worker_slots.len(), worker_slots, blocks }
    }

    #[inline]
    fn flag(&self, worker: usize) -> &AtomicU64 {
        self.blocks.atomic((worker - self.worker_slots.start) * self.block_bytes)
    }

    #[inline]
    fn phase(&self) -> Phase {
        // Acquire: pairs with `replace`.
        Phase(self.word.as_ref().map_or(CLOSED, |word| word.load(Acquire)))
    }

    fn replace(&self, old: Phase, new: Phase) -> bool {
        // Release: pairs with `phase`.
        self.word.as_ref().is_none_or(|word| word.compare_exchange(old.0, new.0, Release, Relaxed).is_ok())
    }

    #[inline]
    fn if_in(&self, phase: u64) -> Option<Phase> {
        Some(self.phase()).filter(|found| found.is(phase) && self.peers.state(self.saver_slot).is_present())
    }

    #[inline]
    pub fn closed(&self) -> Option<Phase> {
        self.if_in(CLOSED)
    }

    /// Raises a worker's flag to the number of its push, from 1, and returns whether it may go on. Either way it must
    /// [`leave`](Self::leave).
    #[inline]
    pub fn enter(&self, worker: usize, number: u64) -> bool {
        self.flag(worker).store(number, Relaxed);
        // Pairs with the fence in `close`.
        fence(SeqCst);
        self.closed().is_none()
    }

    #[inline]
    pub fn leave(&self, worker: usize) {
        // Release: pairs with `pushing`.
        self.flag(worker).store(0, Release);
    }

    /// For a worker that has waited out the pause.
    pub fn break_open(&self, closed: Phase) {
        self.replace(closed, closed.then(OPEN, 0));
    }

    /// The number of the push that a live worker may be in the middle of.
    pub fn pushing(&self, worker: usize) -> Option<u64> {
        // Acquire: pairs with `leave`.
        Some(self.flag(worker).load(Acquire))
            .filter(|number| *number != 0 && self.peers.state(worker).is_present())
    }

    /// For a shard: the attempt for which it must save rows.
    #[inline]
    pub fn copying(&self) -> Option<Phase> {
        self.if_in(COPYING)
    }

    /// For a shard that cannot save a row. It must call this before it changes that row.
    pub fn fail(&self, copying: Phase, detail: u32) {
        self.replace(copying, copying.then(FAILED, detail));
    }

    /// For the saver: what a shard has failed with.
    pub fn failure(&self) -> Option<u32> {
        Some(self.phase()).filter(|phase| phase.is(FAILED)).map(Phase::detail)
    }

    fn begin_attempt(&self, phase: u64, detail: u32) -> Phase {
        let Some(word) = &self.word else { return Phase(CLOSED) };
        let next = Phase(word.load(Relaxed).wrapping_add(1 << 32)).then(phase, detail);
        word.store(next.0, Relaxed);
        next
    }

    /// For the saver, to end whatever a dead one left.
    pub fn open(&self) {
        self.begin_attempt(OPEN, 0);
    }

    /// For the saver, once it has attached. A worker waits for up to `pause_ms`.
    pub fn close(&self, pause_ms: u32) -> ClosedGate<'_> {
        let phase = self.begin_attempt(CLOSED, pause_ms);
        // Pairs with the fence in `enter`.
        fence(SeqCst);
        ClosedGate { gate: self, phase, workers: self.peers.used(&self.worker_slots) }
    }
}

pub(crate) struct ClosedGate<'a> {
    gate: &'a Gate,
    phase: Phase,
    /// Any worker that attaches later finds the gate closed.
    workers: Range<usize>,
}

impl ClosedGate<'_> {
    /// The slot of a live worker that may be in the middle of a push.
    pub fn worker_inside(&self) -> Option<usize> {
        self.workers.clone().find(|&slot| self.gate.pushing(slot).is_some())
    }

    pub fn is_broken(&self) -> bool {
        self.gate.phase() != self.phase
    }

    /// Lets the workers go on, with the shards saving rows. Returns false if the gate was broken.
    pub fn begin_copy(self) -> bool {
        self.gate.replace(self.phase, self.phase.then(COPYING, 0))
    }
}
