//! How the survivors of a group agree on who they are.
//!
//! Each declares itself for the next epoch. Whoever finds every member declared or gone writes a verdict in
//! its own record, and tries to name that record in the one decision word. All adopt the record that is named.
//! A kill at any point leaves the word either as it was, or naming a whole verdict.
//!
//! A record's verdict is rewritten only when every live member has declared for a later epoch, and so has read it.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::layout::accord::{COMPLETED, DECISION, DECLARED, MEMBERS, VERDICT, pack, record, unpack};
use crate::sys::Region;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Verdict {
    pub slots: Vec<usize>,
    /// The fewest operations that any of them has completed.
    pub completed: u64,
}

pub(crate) struct Accord {
    region: Region,
    slot: usize,
}

impl Accord {
    pub fn new(region: Region, slot: usize) -> Self {
        Self { region, slot }
    }

    /// Says that this slot has left the epoch before, and will not read its sheets again.
    pub fn declare(&self, epoch: u64, completed: u64) {
        self.region.atomic(record(self.slot) + COMPLETED).store(completed, Relaxed);
        // Release: pairs with `has_declared`.
        self.region.atomic(record(self.slot) + DECLARED).store(epoch, Release);
    }

    pub fn has_declared(&self, slot: usize, epoch: u64) -> bool {
        // Acquire: pairs with `declare`.
        self.region.atomic(record(slot) + DECLARED).load(Acquire) >= epoch
    }

    /// The verdict for `epoch`, unless one of the present `members` has neither declared nor gone. It has only
    /// members, but if the memory is damaged it may lack this one.
    pub fn decide(&self, epoch: u64, members: &[usize], is_gone: impl Fn(usize) -> bool) -> Option<Verdict> {
        let word = self.region.atomic(DECISION);
        // Acquire: pairs with the exchange below, in whichever rank won it.
        let mut decision = word.load(Acquire);
        if unpack(decision).0 != epoch {
            let (mut bits, mut completed) = ([0_u64; 4], u64::MAX);
            for &slot in members.iter().filter(|&&slot| !is_gone(slot)) {
                self.has_declared(slot, epoch).then_some(())?;
                bits[slot / 64] |= 1 << (slot % 64);
                completed = completed.min(self.region.atomic(record(slot) + COMPLETED).load(Relaxed));
            }
            self.region.atomic(record(self.slot) + VERDICT).store(completed, Relaxed);
            for (index, bits) in bits.into_iter().enumerate() {
                self.region.atomic(record(self.slot) + MEMBERS + 8 * index).store(bits, Relaxed);
            }
            let mine = pack(epoch, self.slot);
            decision = word.compare_exchange(decision, mine, AcqRel, Acquire).err().unwrap_or(mine);
        }
        let winner = members.iter().find(|&&slot| slot == unpack(decision).1);
        let read = |offset| winner.map_or(0, |&slot| self.region.atomic(record(slot) + offset).load(Relaxed));
        let is_in = |slot: &usize| read(MEMBERS + 8 * (slot / 64)) >> (slot % 64) & 1 == 1;
        Some(Verdict { slots: members.iter().copied().filter(is_in).collect(), completed: read(VERDICT) })
    }
}
