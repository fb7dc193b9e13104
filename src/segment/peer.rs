//! The peer table: taking a slot, leaving it, and finding out that its holder died.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use zerocopy::{FromZeros, IntoBytes};

use super::layout::{
    self, Identity, MEMBERSHIP, SIGNED_LOCK, SLOTS_USED, State, Status, slot, slot_lock, slot_offset,
};
use super::{Role, Segment};
use crate::sys::lock::{self, Held, Locker, Mode};
use crate::sys::sync::{AtomicU64, fence};
use crate::sys::{Word, process};
use crate::{Error, PeerInfo, PeerState, Result};

/// This process's slot in a segment.
pub(crate) struct Peer {
    /// Dropped before the segment, which checks that nobody is left.
    _lock: Held,
    segment: Arc<Segment>,
    slot: usize,
    state: State,
}

impl Peer {
    /// Takes the first free slot of `slots`. `prepare` runs while it is ours but not yet published.
    pub fn join<T>(
        segment: &Arc<Segment>,
        role: Role,
        slots: Range<usize>,
        prepare: impl FnOnce(usize) -> Result<T>,
    ) -> Result<(Self, T)> {
        if !segment.origin.is_here() {
            return Err(Error::Forked);
        }
        let failed = |cause| segment.place.io("attach to", cause);
        let locker = Locker::new(&segment.file).map_err(failed)?;
        // Whoever finds it stopped with the slot must be able to name it, even before it is published.
        if role == Role::Keeper
            && !locker
                .try_lock_range(SIGNED_LOCK, std::process::id().into(), Mode::Exclusive)
                .map_err(failed)?
        {
            return Err(Error::busy(format!("{} is locked", segment.place)));
        }
        for slot in slots.clone() {
            let is_ours = || segment.state(slot).status() != Status::External;
            let try_lock = || locker.try_lock(slot_lock(slot), Mode::Exclusive).map_err(failed);
            let mut is_locked = is_ours() && try_lock()?;
            // A peer says that it has closed a moment before it unlocks.
            for _ in 0..if slots.len() == 1 { 100 } else { 0 } {
                if !is_locked && segment.state(slot).status() == Status::Closed {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                    is_locked = try_lock()?;
                }
            }
            // The second look is under the lock, which an external peer's maker also holds.
            if is_locked && is_ours() {
                let lock = locker.hold().map_err(failed)?;
                segment.bury_predecessor(slot);
                let prepared = prepare(slot)?;
                let state = segment.publish(slot, role);
                return Ok((Self { _lock: lock, segment: segment.clone(), slot, state }, prepared));
            }
        }
        let place = &segment.place;
        Err(Error::busy(match slots.len() {
            1 => format!(
                "{place} already has its one {}\n  end that process first",
                segment.describe(slots.start)
            ),
            most => format!("{place} already has {most} {role}s, the most that it was created for"),
        }))
    }

    pub fn slot(&self) -> usize {
        self.slot
    }

    pub fn generation(&self) -> u32 {
        self.state.generation()
    }

    /// Where this peer shows what it is blocked on.
    pub fn sign(&self) -> Word {
        self.segment.region.word(slot_offset(self.slot) + slot::AWAITED)
    }

    /// Tells the others that this peer has left. Dropping it does too.
    pub fn close(&self) {
        self.change(Status::Attached, Status::Closed);
    }

    /// Leaves the slot to a program that holds no lock.
    pub fn hand_over(&self) {
        self.change(Status::Attached, Status::External);
    }

    /// Undoes [`hand_over`](Self::hand_over).
    pub fn take_back(&self) {
        self.change(Status::External, Status::Attached);
    }

    fn change(&self, from: Status, to: Status) {
        if self.segment.origin.is_here() {
            self.segment.change(self.slot, self.state.with(from), self.state.with(to));
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.close();
    }
}

impl Segment {
    pub fn slot_word(&self, slot: usize, field: usize) -> &AtomicU64 {
        self.region.atomic(slot_offset(slot) + field)
    }

    pub fn state(&self, slot: usize) -> State {
        // Acquire: pairs with `publish` and `change`, so whatever the peer did before is visible.
        State(self.slot_word(slot, slot::STATE).load(Acquire))
    }

    /// Those of `slots` that anyone may ever have taken.
    pub fn used(&self, slots: &Range<usize>) -> Range<usize> {
        // Relaxed: it is raised before the membership word, which whoever needs it has acquired.
        slots.start..(self.region.atomic(SLOTS_USED).load(Relaxed) as usize).clamp(slots.start, slots.end)
    }

    /// Asks the kernel about each attached peer of `slots`, and marks the dead for all to see.
    pub fn probe(&self, slots: &Range<usize>) -> Result<()> {
        for slot in self.used(slots) {
            // A peer is marked attached only while it holds its lock. If the state is the same
            // after the lock was seen free, as `change` checks, then it never closed.
            let state = self.state(slot);
            if state.status() == Status::Attached && !self.is_locked(slot)? {
                self.change(slot, state, state.died());
            }
        }
        Ok(())
    }

    /// Whether a live process holds `slot`, published or not.
    pub fn is_locked(&self, slot: usize) -> Result<bool> {
        lock::is_held(&self.file, slot_lock(slot)).map_err(|cause| self.place.io("probe", cause))
    }

    fn change(&self, slot: usize, from: State, to: State) {
        // Release: pairs with `state`.
        if self.slot_word(slot, slot::STATE).compare_exchange(from.0, to.0, AcqRel, Acquire).is_ok() {
            self.announce();
        }
    }

    fn announce(&self) {
        // Release: pairs with `Watch::census`.
        self.region.atomic(MEMBERSHIP).fetch_add(1, Release);
    }

    /// Records the death of a peer that did not close. The caller holds the slot's lock.
    fn bury_predecessor(&self, slot: usize) {
        let state = self.state(slot);
        if state.status() == Status::Attached {
            self.change(slot, state, state.died());
        }
        let state = self.state(slot);
        if state.status() == Status::Dead {
            let identity = self.identity(slot, slot::IDENTITY);
            self.region.store(slot_offset(slot) + slot::DEAD_IDENTITY, identity.as_bytes());
            self.change(slot, state, state.with(Status::Buried));
        }
    }

    fn publish(&self, slot: usize, role: Role) -> State {
        let (pid, pid_namespace, name) = (std::process::id(), process::pid_namespace(), process::own_name());
        let identity = Identity { pid, role: role as u32, pid_namespace, name };
        // Pairs with the fence in `describe_dead`: whoever reads this identity sees the burial.
        fence(Release);
        self.region.store(slot_offset(slot) + slot::IDENTITY, identity.as_bytes());
        [slot::DOORBELLS, slot::AWAITED]
            .into_iter()
            .for_each(|field| self.slot_word(slot, field).store(0, Relaxed));
        self.region.atomic(SLOTS_USED).fetch_max(slot as u64 + 1, Relaxed);
        let state = self.state(slot).taken(Status::Attached);
        // Release: pairs with `state`.
        self.slot_word(slot, slot::STATE).store(state.0, Release);
        self.announce();
        state
    }

    fn identity(&self, slot: usize, field: usize) -> Identity {
        let mut identity = Identity::new_zeroed();
        self.region.load(slot_offset(slot) + field, identity.as_mut_bytes());
        identity
    }

    /// The peer that is, or last was, in `slot`.
    pub fn describe(&self, slot: usize) -> PeerInfo {
        let identity = self.identity(slot, slot::IDENTITY);
        identity.describe(match self.state(slot).status() {
            Status::Attached => identity.live_state(),
            Status::External => PeerState::External,
            _ => PeerState::Dead,
        })
    }

    /// The process that holds the signed lock, and so `slot`.
    pub fn describe_locker(&self, slot: usize, role: Role) -> Option<PeerInfo> {
        let pid = lock::length_at(&self.file, SIGNED_LOCK).ok()?? as u32;
        let unpublished = || PeerInfo {
            role: role.to_string(),
            pid,
            name: String::new(),
            state: process::state(pid),
            cause: None,
            rank: None,
        };
        Some(
            Some(self.describe(slot))
                .filter(|peer| peer.pid == pid && peer.state != PeerState::Dead)
                .unwrap_or_else(unpublished),
        )
    }

    /// The peer that last died in `slot`.
    pub fn describe_dead(&self, slot: usize) -> PeerInfo {
        let (before, identity) = (self.state(slot), self.identity(slot, slot::IDENTITY));
        // Pairs with the fence in `publish`.
        fence(Acquire);
        let in_place = before.status() == Status::Dead && self.state(slot) == before;
        if in_place { identity } else { self.identity(slot, slot::DEAD_IDENTITY) }.describe(PeerState::Dead)
    }
}

impl Identity {
    /// What the process is doing, given that it holds its lock.
    pub fn live_state(&self) -> PeerState {
        if self.pid_namespace == process::pid_namespace() {
            process::state(self.pid)
        } else {
            PeerState::Alive
        }
    }

    pub fn describe(&self, state: PeerState) -> PeerInfo {
        let role = Role::from_code(self.role).map_or("peer".to_owned(), |role| role.to_string());
        PeerInfo { role, pid: self.pid, name: layout::text(&self.name), state, cause: None, rank: None }
    }
}
