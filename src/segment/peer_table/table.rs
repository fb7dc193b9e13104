//! The table's words, and each change that is made to them.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::{FromZeros, IntoBytes};

use crate::segment::layout::{Identity, MEMBERSHIP, SLOT_BYTES, SLOTS_USED, State, Status, slot};
use crate::sys::robust::Owner;
use crate::sys::sync::{AtomicU64, fence, futex_wake};
use crate::sys::thread::Futex;
use crate::sys::{Region, Word};

#[derive(Clone)]
pub(crate) struct PeerTable {
    changes: Word,
    slots_used: Word,
    slots: Region,
}

impl PeerTable {
    /// `counters` starts at the offset `MEMBERSHIP` of the segment.
    pub fn new(counters: &Region, slots: Region) -> Self {
        Self { changes: counters.word(0), slots_used: counters.word(SLOTS_USED - MEMBERSHIP), slots }
    }

    #[inline]
    pub fn word(&self, slot: usize, field: usize) -> &AtomicU64 {
        self.slots.atomic(slot * SLOT_BYTES + field)
    }

    #[inline]
    pub fn state(&self, slot: usize) -> State {
        // Acquire: pairs with `attach` and `change`.
        State(self.word(slot, slot::STATE).load(Acquire))
    }

    /// A count that goes up after each change of state.
    pub(in crate::segment) fn changes(&self) -> u64 {
        // Acquire: pairs with `announce`.
        self.changes.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn has_changed_since(&self, changes: u64) -> bool {
        self.changes.load(Relaxed) != changes
    }

    /// For sleeping until the count is no longer `changes`.
    pub(in crate::segment) fn changes_futex(&self, changes: u64) -> Futex {
        Futex::new(&*self.changes, changes as u32)
    }

    /// What the kernel says of the thread that owns a slot's life word. It is only a hint, so it orders nothing.
    pub(in crate::segment) fn life(&self, slot: usize) -> Owner {
        Owner::of(self.word(slot, slot::LIFE).load(Relaxed) as u32)
    }

    /// Those of `slots` that anyone may ever have taken.
    pub fn used(&self, slots: &Range<usize>) -> Range<usize> {
        // Relaxed: it is raised before the count of changes, which whoever needs it has acquired.
        slots.start..(self.slots_used.load(Relaxed) as usize).clamp(slots.start, slots.end)
    }

    /// Marks each attached peer of `slots` as dead if its slot is not locked.
    pub fn probe<E>(
        &self,
        slots: &Range<usize>,
        is_locked: impl Fn(usize) -> Result<bool, E>,
    ) -> Result<(), E> {
        for slot in self.used(slots) {
            let state = self.state(slot);
            if state.status() == Status::Attached && !is_locked(slot)? {
                self.change(slot, state, state.died());
            }
        }
        Ok(())
    }

    /// Does nothing unless the slot's state is `from`.
    pub(in crate::segment) fn change(&self, slot: usize, from: State, to: State) {
        // Release: pairs with `state`.
        if self.word(slot, slot::STATE).compare_exchange(from.0, to.0, Release, Relaxed).is_ok() {
            self.announce();
        }
    }

    pub(in crate::segment) fn announce(&self) {
        // Release: pairs with `changes`.
        self.changes.fetch_add(1, Release);
        futex_wake(&self.changes);
    }

    /// If the slot's last peer did not close, records its death and moves its identity aside. The caller holds the
    /// lock.
    pub fn replace_dead(&self, slot: usize) {
        let state = self.state(slot);
        if state.status() == Status::Attached {
            self.change(slot, state, state.died());
        }
        let state = self.state(slot);
        if state.status() == Status::Dead {
            self.slots.store(slot * SLOT_BYTES + slot::DEAD_IDENTITY, self.identity(slot).as_bytes());
            self.change(slot, state, state.with(Status::Replaced));
        }
        self.word(slot, slot::LIFE).store(0, Relaxed);
    }

    /// Makes the caller the slot's peer. It holds the lock, and has called [`replace_dead`](Self::replace_dead).
    pub fn attach(&self, slot: usize, identity: &Identity) -> State {
        // Pairs with the fence in `dead_identity`.
        fence(Release);
        self.slots.store(slot * SLOT_BYTES + slot::IDENTITY, identity.as_bytes());
        self.word(slot, slot::WAKE_FIFOS).store(0, Relaxed);
        self.word(slot, slot::AWAITED).store(0, Relaxed);
        self.slots_used.fetch_max(slot as u64 + 1, Relaxed);
        let state = self.state(slot).taken(Status::Attached);
        // Release: pairs with `state`.
        self.word(slot, slot::STATE).store(state.0, Release);
        self.announce();
        state
    }

    /// The identity of the peer that is, or last was, in `slot`.
    pub fn identity(&self, slot: usize) -> Identity {
        self.load_identity(slot, slot::IDENTITY)
    }

    /// The identity of the peer that last died in `slot`, even while a successor attaches.
    pub fn dead_identity(&self, slot: usize) -> Identity {
        let before = self.state(slot);
        let identity = self.identity(slot);
        // Pairs with the fence in `attach`: if the copy has a successor's bytes, the state has changed.
        fence(Acquire);
        let is_in_place = before.status() == Status::Dead && self.state(slot) == before;
        if is_in_place { identity } else { self.load_identity(slot, slot::DEAD_IDENTITY) }
    }

    fn load_identity(&self, slot: usize, field: usize) -> Identity {
        let mut identity = Identity::new_zeroed();
        self.slots.load(slot * SLOT_BYTES + field, identity.as_mut_bytes());
        identity
    }
}
