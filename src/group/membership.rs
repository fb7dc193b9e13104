//! Who is in a group, who has gone, and the errors that name them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::layout::{Geometry, MAX_ID_BYTES, Operation, control, title};
use crate::protocol::barrier::{Barrier, BarrierMemory};
use crate::segment::layout::Status;
use crate::segment::{Peer, Segment};
use crate::sys::sync::AtomicU64;
use crate::wait::{EventCount, Poll};
use crate::{Error, PeerInfo, PeerState, Result};

#[derive(Clone)]
pub(super) struct Membership {
    pub peer: Arc<Peer>,
    pub segment: Arc<Segment>,
    pub geometry: Geometry,
    /// Every wait of every rank sleeps here.
    pub event: EventCount,
    /// Each rank's slot, ascending.
    pub slots: Vec<usize>,
    /// Each rank's id, once all have joined.
    pub ids: Vec<String>,
    pub rank: usize,
    pub epoch: u64,
}

impl Membership {
    pub fn new(segment: Arc<Segment>, geometry: Geometry, peer: Peer) -> Self {
        let (event, rank) = (EventCount::new(segment.region().word(geometry.event())), peer.slot());
        Self {
            peer: Arc::new(peer),
            segment,
            geometry,
            event,
            slots: (0..geometry.size).collect(),
            ids: Vec::new(),
            rank,
            epoch: 0,
        }
    }

    /// The same, with the ranks numbered as they joined.
    pub fn as_joined(&self) -> Self {
        Self { slots: (0..self.geometry.size).collect(), rank: self.peer.slot(), ..self.clone() }
    }

    /// Writes the id in the control block of a slot that is about to be published.
    pub fn write_id(segment: &Segment, geometry: &Geometry, slot: usize, id: &str) {
        let control = geometry.control(slot);
        segment.region().atomic(control + control::ID).store(id.len() as u64, Relaxed);
        segment.region().store(control + control::ID + 8, id.as_bytes());
    }

    pub fn read_id(&self, rank: usize) -> String {
        let mut id = vec![0; (self.control(rank, control::ID).load(Relaxed) as usize).min(MAX_ID_BYTES)];
        self.segment.region().load(self.geometry.control(self.slots[rank]) + control::ID + 8, &mut id);
        String::from_utf8_lossy(&id).into_owned()
    }

    #[inline]
    fn control(&self, rank: usize, field: usize) -> &AtomicU64 {
        self.segment.region().atomic(self.geometry.control(self.slots[rank]) + field)
    }

    /// The barrier of epoch 0.
    pub fn barrier(&self) -> Barrier {
        let part = |(offset, bytes)| self.segment.region().part(offset, bytes);
        let memory = BarrierMemory {
            slots: self.geometry.size,
            step_buffers: part(self.geometry.step_buffers()),
            pair_buffers: part(self.geometry.pair_buffers()),
        };
        Barrier::new(self.peer.token(), memory)
    }

    /// Sets a word that only the inspector reads.
    #[inline]
    pub fn show(&self, field: usize, value: u64) {
        self.control(self.rank, field).store(value, Relaxed);
    }

    pub fn show_operation(&self, current: Option<(Operation, usize)>) {
        self.show(
            control::OPERATION,
            current.map_or(0, |(operation, rank)| operation as u64 | (self.slots[rank] as u64) << 8),
        );
    }

    /// Tells the others that this rank takes no further step in this epoch.
    pub fn give_up(&self) {
        // Release: pairs with `has_given_up`, so whoever sees it sees every step that this rank arrived at.
        self.control(self.rank, control::GAVE_UP).store(self.epoch + 1, Release);
        self.event.wake_all();
    }

    fn has_given_up(&self, rank: usize) -> bool {
        // Acquire: pairs with `give_up`.
        self.control(rank, control::GAVE_UP).load(Acquire) == self.epoch + 1
    }

    fn status(&self, rank: usize) -> Status {
        self.segment.state(self.slots[rank]).status()
    }

    pub fn is_dead(&self, rank: usize) -> bool {
        matches!(self.status(rank), Status::Dead | Status::Replaced)
    }

    /// Whether the member in `slot` has died or closed.
    pub fn is_gone(&self, slot: usize) -> bool {
        !matches!(self.segment.state(slot).status(), Status::Unused | Status::Attached)
    }

    /// Whether `rank` will do nothing more in this epoch. What it did before is visible afterwards.
    pub fn is_out(&self, rank: usize) -> bool {
        self.is_gone(self.slots[rank]) || self.has_given_up(rank)
    }

    #[inline]
    pub fn check_rank(&self, rank: usize) -> Result<()> {
        if rank < self.slots.len() {
            Ok(())
        } else {
            Err(Error::Invalid(format!("there is no rank {rank} among {}", self.slots.len())))
        }
    }

    /// Asks the kernel now who is alive.
    pub fn probe(&self) -> Result<()> {
        self.segment.probe(&(0..self.geometry.size))
    }

    /// For a probe, brings the peer table up to date.
    pub fn check_peers(&self, poll: Poll) -> Result<()> {
        if poll != Poll::Probe {
            return Ok(());
        }
        // Once all have joined, they need the name no more.
        if self.ids.is_empty() && self.segment.is_unlinked() {
            return Err(self.segment.removed());
        }
        self.segment.probe_unless_monitored(&(0..self.geometry.size))
    }

    fn describe(&self, rank: usize) -> PeerInfo {
        let role = title(rank, Some(&self.read_id(rank)));
        PeerInfo { role, rank: Some(rank), ..self.segment.describe(self.slots[rank]) }
    }

    /// The error for a call that needs these ranks, which are out. It names the first cause, and not a rank that
    /// went because of it.
    #[cold]
    pub fn blame(&self, needed: &[usize]) -> Error {
        // If the kernel cannot be asked, the table's last word stands.
        let _ = self.probe();
        let key = |rank: &usize| (self.has_given_up(*rank), !needed.contains(rank), !self.is_dead(*rank));
        let suspects = (0..self.slots.len()).filter(|rank| needed.contains(rank) || self.is_dead(*rank));
        let rank = suspects.min_by_key(key).unwrap_or(self.rank);
        let (peer, place) = (Box::new(self.describe(rank)), self.segment.place());
        let message = match (self.is_dead(rank), self.has_given_up(rank)) {
            (true, _) => return Error::PeerDied(peer),
            (_, true) => format!("{peer} has given up on {place}, after a failed call or to regroup"),
            (_, false) => format!("{peer} has left {place}"),
        };
        Error::PeerLeft { message: message + "\n  regroup to go on", peer }
    }

    /// The error for a wait in which these ranks did not do their part.
    #[cold]
    pub fn timed_out(&self, timeout: Duration, during: impl std::fmt::Display, late: &[usize]) -> Error {
        const MOST_NAMED: usize = 8;
        let peer = |&rank: &usize| (self.status(rank) != Status::Unused).then(|| self.describe(rank));
        let clause = |rank: &usize| match peer(rank) {
            Some(peer) => format!("{peer}, which is {}", peer.state),
            None => format!("rank {rank}, which has not joined"),
        };
        let mut clauses: Vec<_> = late.iter().take(MOST_NAMED).map(clause).collect();
        clauses.extend((late.len() > MOST_NAMED).then(|| format!("{} more", late.len() - MOST_NAMED)));
        let (place, clauses) = (self.segment.place(), clauses.join("; and "));
        Error::TimedOut {
            message: format!("timed out after {timeout:?} in {during} on {place}, waiting for {clauses}"),
            peer: late
                .iter()
                .filter_map(peer)
                .min_by_key(|peer| peer.state != PeerState::Stopped)
                .map(Box::new),
        }
    }

    /// Tells the others that this member has left.
    pub fn leave(&self) {
        if self.segment.origin().is_here() {
            self.peer.close();
            self.event.wake_all();
        }
    }
}
