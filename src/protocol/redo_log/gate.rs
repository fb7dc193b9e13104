//! The checkpoint gate, which keeps a push from straddling a checkpoint: a readers-writer lock by Dekker's pattern.
//!
//! A worker raises its own flag and then looks for the saver. The saver attaches to its slot and then looks at the
//! flags. Each has a full fence in between, so at least one sees the other. A worker that sees the saver lowers its
//! flag and waits; the saver waits for the flags to fall. Lowering a flag is a release, and the saver's load its
//! acquire, so the saver then sees every frame of that push.
//!
//! Both sides count only while the peer table shows them present, so a kill of either opens the gate.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::segment::PeerTable;
use crate::sys::Region;
use crate::sys::sync::{AtomicU64, fence};

#[derive(Clone)]
pub(crate) struct Gate {
    peers: PeerTable,
    saver_slot: usize,
    worker_slots: Range<usize>,
    /// A block of `block_bytes` for each worker, which starts with its flag.
    blocks: Region,
    block_bytes: usize,
}

impl Gate {
    pub fn new(peers: PeerTable, saver_slot: usize, worker_slots: Range<usize>, blocks: Region) -> Self {
        Self { peers, saver_slot, block_bytes: blocks.len() / worker_slots.len(), worker_slots, blocks }
    }

    #[inline]
    fn flag(&self, worker: usize) -> &AtomicU64 {
        self.blocks.atomic((worker - self.worker_slots.start) * self.block_bytes)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.peers.state(self.saver_slot).is_present()
    }

    /// Raises a worker's flag, and returns whether it may push. Either way it must [`leave`](Self::leave).
    #[inline]
    pub fn enter(&self, worker: usize) -> bool {
        self.flag(worker).store(1, Relaxed);
        // Pairs with the fence in `close`.
        fence(SeqCst);
        !self.is_closed()
    }

    #[inline]
    pub fn leave(&self, worker: usize) {
        // Release: pairs with `ClosedGate::worker_inside`.
        self.flag(worker).store(0, Release);
    }

    /// For the saver, once it has attached. The gate stays closed until it leaves its slot.
    pub fn close(&self) -> ClosedGate<'_> {
        // Pairs with the fence in `enter`.
        fence(SeqCst);
        ClosedGate { gate: self, workers: self.peers.used(&self.worker_slots) }
    }
}

pub(crate) struct ClosedGate<'a> {
    gate: &'a Gate,
    /// Any worker that attaches later finds the gate closed.
    workers: Range<usize>,
}

impl ClosedGate<'_> {
    /// The slot of a live worker that may be in the middle of a push.
    pub fn worker_inside(&self) -> Option<usize> {
        // Acquire: pairs with `Gate::leave`.
        let is_raised = |slot| self.gate.flag(slot).load(Acquire) != 0;
        self.workers.clone().find(|&slot| is_raised(slot) && self.gate.peers.state(slot).is_present())
    }
}
