//! A peer: taking a slot, leaving it, and naming whoever has one.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::layout::{self, Identity, PID_LOCK, State, Status, slot, slot_lock, slot_offset};
use super::monitor::{self, Registration};
use super::vacancy::UNLOCK_TIMEOUT;
use super::{Awaited, Kind, Role, Segment, SlotToken};
use crate::sys::lock::{self, Locker, Mode};
use crate::sys::{Word, clock, process};
use crate::wait::report::Report;
use crate::wait::{Deadline, retry};
use crate::{Error, PeerInfo, PeerState, Result};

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
        let mut prepare = Some(prepare);
        let attempt = || {
            let is_closing = slots.len() == 1 && segment.state(slots.start).status() == Status::Closed;
            match Self::try_join(segment, role, slots.clone(), &mut prepare)? {
                None if is_closing
                    || slots.len() == 1 && segment.state(slots.start).status() == Status::Closed =>
                {
                    Ok(None)
                }
                joined => Ok(Some(joined)),
            }
        };
        retry(Deadline::After(UNLOCK_TIMEOUT), attempt)?
            .flatten()
            .ok_or_else(|| segment.no_place(role, &slots, None))
    }

    /// As [`join`](Self::join), for a peer that may be a replacement: it [waits for a place](Segment::await_place). It tries
    /// the slots in the given `order`.
    pub fn replace<T>(
        segment: &Arc<Segment>,
        role: Role,
        slots: Range<usize>,
        order: impl Iterator<Item = usize> + Clone,
        timeout: Option<Duration>,
        prepare: impl FnOnce(&SlotToken) -> Result<T>,
    ) -> Result<(Self, T)> {
        let mut prepare = Some(prepare);
        let attempt = || Self::try_join(segment, role, order.clone(), &mut prepare);
        segment
            .await_place(&slots, timeout.unwrap_or_default(), attempt)?
            .ok_or_else(|| segment.no_place(role, &slots, timeout))
    }

    /// Returns nothing, and leaves `prepare` there, if no slot is free.
    fn try_join<T>(
        segment: &Arc<Segment>,
        role: Role,
        slots: impl Iterator<Item = usize>,
        prepare: &mut Option<impl FnOnce(&SlotToken) -> Result<T>>,
    ) -> Result<Option<(Self, T)>> {
        if !segment.origin.is_here() {
            return Err(Error::Forked);
        }
        let failed = |cause| segment.place.io("attach to", cause);
        let spare = segment.spares.lock().ok().and_then(|mut spares| spares.pop());
        let locker = spare
            .map_or_else(|| Locker::new(&segment.file), |spare| Ok(Locker::on(spare)))
            .map_err(failed)?;
        if role == Role::Keeper {
            // Whoever finds it stopped with the slot must be able to name it, even before it is published.
            let pid = std::process::id().into();
            if !locker.try_lock_range(PID_LOCK, pid, Mode::Exclusive).map_err(failed)? {
                return Err(Error::busy(format!("{} is locked", segment.place)));
            }
        }
        for slot in slots {
            let is_external = || segment.state(slot).status() == Status::External;
            // The status is read again under the lock, which an external peer's maker also holds.
            if !is_external()
                && locker.try_lock(slot_lock(slot), Mode::Exclusive).map_err(failed)?
                && !is_external()
            {
                let token = SlotToken::new(slot, locker.hold().map_err(failed)?, segment);
                segment.peers.replace_dead(slot);
                let prepared = prepare.take().expect("only one slot is taken")(&token)?;
                // Nobody sleeps on a ledger or a pool.
                let is_monitored = segment.header.has_life_words()
                    && ![Kind::Ledger as u32, Kind::Pool as u32].contains(&segment.header.kind);
                let registration = is_monitored.then(|| Registration::new(segment, slot)).flatten();
                let state = segment.peers.attach(slot, &Identity::own(role));
                let peer = Self { _registration: registration, token, segment: segment.clone(), state };
                return Ok(Some((peer, prepared)));
            }
        }
        Ok(None)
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

    /// Where its waits for `awaited` show.
    pub fn report(&self, awaited: Awaited) -> Report {
        let blocked_ns = self.segment.region.word(slot_offset(self.slot()) + slot::BLOCKED_NS);
        let blocked_ns = (self.segment.header.version >= 2).then_some(blocked_ns);
        Report { awaited: self.blocked_on(), code: awaited as u64, blocked_ns }
    }

    /// Tells the others that this peer has left. Dropping it does too.
    pub fn close(&self) {
        self.change(Status::Attached, Status::Closed);
    }

    /// Leaves the slot to a program that holds no lock.
    pub fn hand_over(&self) {
        self.change(Status::Attached, Status::External);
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
    /// Closes a place that has been [handed over](Peer::hand_over), if it is still in this state.
    pub fn close_external(&self, slot: usize, state: State) {
        if self.origin.is_here() && state.status() == Status::External {
            self.peers.change(slot, state, state.with(Status::Closed));
        }
    }

    fn no_place(&self, role: Role, slots: &Range<usize>, timeout: Option<Duration>) -> Error {
        let holder = (slots.len() == 1).then(|| self.describe(slots.start));
        let cause = match &holder {
            Some(holder) => format!("already has its one {holder}\n  end that process first"),
            None => format!("already has {} {role}s, the most that it was created for", slots.len()),
        };
        match timeout {
            Some(timeout) => Error::waited(timeout, "a place", &self.place, &format!("it {cause}"), holder),
            None => Error::busy(format!("{} {cause}", self.place)),
        }
    }

    #[inline]
    pub fn state(&self, slot: usize) -> State {
        self.peers.state(slot)
    }

    /// A count that goes up whenever a peer comes, goes or is found dead.
    pub fn changes(&self) -> u64 {
        self.peers.changes()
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

    pub fn has_recorder(&self) -> Result<bool> {
        lock::is_held(&self.file, layout::RECORDER_LOCK).map_err(|cause| self.place.io("probe", cause))
    }

    /// Nothing, if another recorder has the lock.
    #[cfg(feature = "recording")]
    pub fn lock_for_recorder(&self) -> Result<Option<lock::LockGuard>> {
        let locked = Locker::new(&self.file).and_then(|locker| {
            locker.try_lock(layout::RECORDER_LOCK, Mode::Exclusive)?.then(|| locker.hold()).transpose()
        });
        locked.map_err(|cause| self.place.io("record", cause))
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

    pub fn is_this_process(&self) -> bool {
        (self.pid_namespace, self.pid) == (process::pid_namespace(), std::process::id())
    }

    /// Whether the process can be seen to be there.
    pub fn exists(&self) -> bool {
        self.pid_namespace == process::pid_namespace() && process::exists(self.pid)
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
