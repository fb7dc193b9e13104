//! A peer: taking a slot, leaving it, and naming whoever has one.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::layout::{self, Identity, PID_LOCK, State, Status, slot, slot_lock, slot_offset};
use super::monitor::{self, Registration};
use super::{Kind, Role, Segment, SlotToken};
use crate::sys::lock::{self, Locker, Mode};
use crate::sys::{Word, clock, process};
use crate::wait::{Deadline, retry};
use crate::{Error, PeerInfo, PeerState, Result};

/// A peer says that it has closed a moment before it unlocks. Whoever needs that very slot waits this long for it.
const UNLOCK_TIMEOUT: Duration = Duration::from_millis(100);

/// This process's slot in a segment.
pub(crate) struct Peer {
    /// Dropped while the slot is still locked.
    _registration: Option<Registration>,
    token: SlotToken,
    segment: Arc<Segment>,
    state: State,
}

impl Peer {
    /// Takes the first free slot of `slots`. `prepare` runs while it is ours but not yet published.
    pub fn join<T>(
        segment: &Arc<Segment>,
        role: Role,
        slots: Range<usize>,
        prepare: impl FnOnce(&SlotToken) -> Result<T>,
    ) -> Result<(Self, T)> {
        if !segment.origin.is_here() {
            return Err(Error::Forked);
        }
        let failed = |cause| segment.place.io("attach to", cause);
        let locker = Locker::new(&segment.file).map_err(failed)?;
        if role == Role::Keeper {
            // Whoever finds it stopped with the slot must be able to name it, even before it is published.
            let pid = std::process::id().into();
            if !locker.try_lock_range(PID_LOCK, pid, Mode::Exclusive).map_err(failed)? {
                return Err(Error::busy(format!("{} is locked", segment.place)));
            }
        }
        for slot in slots.clone() {
            let status = || segment.state(slot).status();
            let try_lock = || locker.try_lock(slot_lock(slot), Mode::Exclusive).map_err(failed);
            if status() == Status::External {
                continue;
            }
            let mut is_locked = try_lock()?;
            if !is_locked && slots.len() == 1 && status() == Status::Closed {
                let attempt = || {
                    is_locked = try_lock()?;
                    Ok((is_locked || status() != Status::Closed).then_some(()))
                };
                retry(Deadline::After(UNLOCK_TIMEOUT), attempt)?;
            }
            // The status is read again under the lock, which an external peer's maker also holds.
            if is_locked && status() != Status::External {
                let token =
                    SlotToken::new(slot, locker.hold().map_err(failed)?, &segment.region, segment.origin);
                segment.peers.replace_dead(slot);
                let prepared = prepare(&token)?;
                // Nobody sleeps on a ledger.
                let is_monitored =
                    segment.header.has_life_words() && segment.header.kind != Kind::Ledger as u32;
                let registration = is_monitored.then(|| Registration::new(segment, slot)).flatten();
                let state = segment.peers.attach(slot, &Identity::own(role));
                return Ok((
                    Self { _registration: registration, token, segment: segment.clone(), state },
                    prepared,
                ));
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
        self.token.slot()
    }

    pub fn token(&self) -> &SlotToken {
        &self.token
    }

    pub fn generation(&self) -> u32 {
        self.state.generation()
    }

    /// Where this peer shows what it is blocked on.
    pub fn blocked_on(&self) -> Word {
        self.segment.region.word(slot_offset(self.slot()) + slot::AWAITED)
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
            self.segment.peers.change(self.slot(), self.state.with(from), self.state.with(to));
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.close();
    }
}

impl Segment {
    #[inline]
    pub fn state(&self, slot: usize) -> State {
        self.peers.state(slot)
    }

    /// Those of `slots` that anyone may ever have taken.
    pub fn used(&self, slots: &Range<usize>) -> Range<usize> {
        self.peers.used(slots)
    }

    /// Asks the kernel about each attached peer of `slots`, and marks the dead for all to see.
    pub fn probe(&self, slots: &Range<usize>) -> Result<()> {
        self.peers.probe(slots, |slot| self.is_locked(slot))
    }

    /// As [`probe`](Self::probe), for a waiter: it does nothing while a monitor keeps the table true.
    pub fn probe_unless_monitored(&self, slots: &Range<usize>) -> Result<()> {
        if self.liveness.is_monitored(clock::coarse()) {
            return Ok(());
        }
        monitor::resume_if_paused();
        self.probe(slots)
    }

    /// Whether a live process holds `slot`, published or not.
    pub fn is_locked(&self, slot: usize) -> Result<bool> {
        lock::is_held(&self.file, slot_lock(slot)).map_err(|cause| self.place.io("probe", cause))
    }

    /// The peer that is, or last was, in `slot`.
    pub fn describe(&self, slot: usize) -> PeerInfo {
        let identity = self.peers.identity(slot);
        identity.describe(match self.state(slot).status() {
            Status::Attached => identity.live_state(),
            Status::External => PeerState::External,
            _ => PeerState::Dead,
        })
    }

    /// The process that holds the pid lock, and so `slot`.
    pub fn describe_locker(&self, slot: usize, role: Role) -> Option<PeerInfo> {
        let pid = lock::length_at(&self.file, PID_LOCK).ok()?? as u32;
        let published = self.describe(slot);
        if published.pid == pid && published.state != PeerState::Dead {
            return Some(published);
        }
        let state = process::state(pid);
        Some(PeerInfo { role: role.to_string(), pid, name: String::new(), state, cause: None, rank: None })
    }

    /// The peer that last died in `slot`.
    pub fn describe_dead(&self, slot: usize) -> PeerInfo {
        self.peers.dead_identity(slot).describe(PeerState::Dead)
    }
}

impl Identity {
    fn own(role: Role) -> Self {
        Self {
            pid: std::process::id(),
            role: role as u32,
            pid_namespace: process::pid_namespace(),
            name: process::own_name(),
        }
    }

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
