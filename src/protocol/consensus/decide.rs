//! One member's part in a consensus.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::layout::{
    COMPLETED, DECISION, DECLARED, PROPOSED_COMPLETED, PROPOSED_MEMBERS, pack, record, unpack,
};
use crate::protocol::barrier::Barrier;
use crate::sys::Region;
use crate::sys::sync::AtomicU64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Decision {
    /// Some of the old members. If the memory is damaged, it may lack this one, whose barrier then stays closed.
    pub slots: Vec<usize>,
    /// The fewest collectives that any of them has completed.
    pub completed: u64,
}

/// A member that has declared for an epoch. It borrows the barrier, whose ownership covers its record too.
pub(crate) struct Consensus<'a> {
    region: Region,
    barrier: &'a mut Barrier,
    epoch: u64,
}

impl<'a> Consensus<'a> {
    /// Leaves the present epoch, having completed so many collectives, and declares for the next.
    pub fn declare(region: Region, barrier: &'a mut Barrier, completed: u64) -> Self {
        barrier.leave_epoch();
        let consensus = Self { region, epoch: barrier.epoch() + 1, barrier };
        let own = consensus.barrier.slot();
        consensus.word(own, COMPLETED).store(completed, Relaxed);
        // Release: pairs with `has_declared`.
        consensus.word(own, DECLARED).store(consensus.epoch, Release);
        consensus
    }

    fn word(&self, slot: usize, field: usize) -> &AtomicU64 {
        self.region.atomic(record(slot) + field)
    }

    pub fn has_declared(&self, slot: usize) -> bool {
        // Acquire: pairs with `declare`.
        self.word(slot, DECLARED).load(Acquire) >= self.epoch
    }

    /// The decision, unless a member has neither declared nor gone. With it, the barrier begins the new epoch.
    pub fn decide(&mut self, is_gone: impl Fn(usize) -> bool) -> Option<Decision> {
        assert!(self.barrier.epoch() < self.epoch, "this epoch has begun");
        let word = self.region.atomic(DECISION);
        // Acquire: pairs with the exchange below, in whichever member won it.
        let mut decided = word.load(Acquire);
        if unpack(decided).0 != self.epoch {
            if !self.propose(is_gone) {
                return None;
            }
            let ours = pack(self.epoch, self.barrier.slot());
            decided = word.compare_exchange(decided, ours, AcqRel, Acquire).err().unwrap_or(ours);
        }
        let decision = self.proposal_of(unpack(decided).1);
        if decision.slots.contains(&self.barrier.slot()) {
            // SAFETY: the proposal's author saw every live member declare, which each did after `leave_epoch`. All
            // adopt this same proposal.
            unsafe { self.barrier.begin_epoch(self.epoch, |slot| decision.slots.contains(&slot)) };
        }
        Some(decision)
    }

    /// Writes this member's proposal. Returns false if it is too early for one.
    fn propose(&self, is_gone: impl Fn(usize) -> bool) -> bool {
        let mut members = [0_u64; 4];
        let mut completed = u64::MAX;
        for &slot in self.barrier.slots().iter().filter(|&&slot| !is_gone(slot)) {
            if !self.has_declared(slot) {
                return false;
            }
            members[slot / 64] |= 1 << (slot % 64);
            completed = completed.min(self.word(slot, COMPLETED).load(Relaxed));
        }
        let own = self.barrier.slot();
        self.word(own, PROPOSED_COMPLETED).store(completed, Relaxed);
        for (index, bits) in members.into_iter().enumerate() {
            self.word(own, PROPOSED_MEMBERS + 8 * index).store(bits, Relaxed);
        }
        true
    }

    fn proposal_of(&self, author: usize) -> Decision {
        let members = self.barrier.slots();
        if !members.contains(&author) {
            return Decision { slots: Vec::new(), completed: 0 };
        }
        let read = |field| self.word(author, field).load(Relaxed);
        let is_in = |slot: &usize| read(PROPOSED_MEMBERS + 8 * (slot / 64)) >> (slot % 64) & 1 == 1;
        Decision {
            slots: members.iter().copied().filter(is_in).collect(),
            completed: read(PROPOSED_COMPLETED),
        }
    }
}
