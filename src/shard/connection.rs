//! A worker's slot and lanes, and all its waits.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use super::layout::control;
use super::shared::SharedState;
use crate::message::FrameBuilder;
use crate::protocol::spsc::{LaneFlow, Reserved, Writer};
use crate::segment::layout::Status;
use crate::segment::{Awaited, Peer, Role, SlotToken, Types};
use crate::wait::{Deadline, Poll, Wait, Waiter};

use crate::{Error, Frame, Framer, Message, Result};

/// The end of a lane whose frames the shard cannot see.
const HIDDEN: u64 = u64::MAX;

pub(super) struct Connection {
    peer: Peer,
    pub shared: SharedState,
    /// One for each shard.
    writers: Vec<Writer<LaneFlow>>,
    /// Where the last frame on each lane ends.
    ends: Vec<u64>,
    /// Each lane's report of a full table, as last seen.
    overflows: Vec<u64>,
    /// How many pushes it has begun.
    pushes: u64,
    types: Types,
    pub waiter: Waiter,
    pub deadline: Deadline,
}

/// The slot and the clock of the live worker that has ended the fewest steps.
fn slowest(shared: &SharedState) -> Option<(usize, u64)> {
    let live = shared.workers_seen().filter(|slot| shared.is_present(*slot));
    // Acquire: pairs with `Worker::end_step`.
    live.map(|slot| (slot, shared.control(slot, control::CLOCK).load(Acquire))).min_by_key(|worker| worker.1)
}

/// Waits until `blocker` names no slot. A timeout's error names the last one.
pub(super) fn wait(
    shared: &SharedState,
    waiter: &mut Waiter,
    deadline: Deadline,
    awaited: &str,
    mut blocker: impl FnMut(Poll) -> Result<Option<usize>>,
) -> Result<()> {
    let Some(mut slot) = blocker(Poll::Quick)? else { return Ok(()) };
    let is_free = waiter.until(deadline, |poll| {
        if poll == Poll::Probe {
            shared.probe_unless_monitored()?;
        }
        let Some(found) = blocker(poll)? else { return Ok(Some(())) };
        slot = found;
        Ok(None)
    })?;
    let (None, Deadline::After(timeout)) = (is_free, deadline) else { return Ok(()) };
    Err(timed_out(shared, timeout, awaited, slot))
}

pub(super) fn timed_out(shared: &SharedState, timeout: Duration, awaited: &str, slot: usize) -> Error {
    let peer = shared.is_present(slot).then(|| shared.segment.describe(slot));
    let peer = peer.map(|peer| if slot < shared.shards() { shared.name_shard(slot, peer) } else { peer });
    let cause = peer
        .as_ref()
        .map_or(format!("shard {slot} is not running"), |peer| format!("{peer} is {}", peer.state));
    Error::waited(timeout, awaited, shared.segment.place(), &cause, peer)
}

/// Fails if the lane from `slot` to `shard` is cut off, or, unless the poll is quick, if the shard is gone for good.
#[inline]
fn check_lane(shared: &SharedState, slot: usize, shard: usize, poll: Poll) -> Result<()> {
    if let Some(reason) = shared.refusal(slot, shard) {
        let (place, reason) = (shared.segment.place(), reason.replace(char::is_control, " "));
        return Err(Error::refused(format!(
            "shard {shard} of {place} has cut this worker off: {reason}\n  what it sent there since is dropped; connect a new worker"
        )));
    }
    if poll == Poll::Quick { Ok(()) } else { shared.require_shard(shard) }
}

/// Fails if the shard waits at a frame that was committed. Damage can make one look as if it were not.
fn check_visible(
    shared: &SharedState,
    slot: usize,
    shard: usize,
    writer: &Writer<LaneFlow>,
    end: &mut u64,
    poll: Poll,
) -> Result<()> {
    if *end == HIDDEN || poll == Poll::Probe && !shared.lane(slot, shard).has_unread() && writer.head() < *end
    {
        *end = HIDDEN;
        let place = shared.segment.place();
        return Err(Error::refused(format!(
            "damage to its lane to shard {shard} of {place} has cut this worker off\n  connect a new worker"
        )));
    }
    Ok(())
}

impl Connection {
    /// Returns the clock to start from, too.
    pub fn open(shared: &SharedState) -> Result<(Self, u64)> {
        let (place, slots) = (shared.segment.place(), shared.layout.worker_slots());
        shared.segment.await_place(&slots, Duration::ZERO, || Self::try_open(shared))?.ok_or_else(|| {
            Error::busy(format!(
                "{place} already has {} workers, the most that it was created for\n  one that has left counts until its pushes are applied",
                slots.len()
            ))
        })
    }

    fn try_open(shared: &SharedState) -> Result<Option<(Self, u64)>> {
        shared.probe()?;
        let clock = slowest(shared).map_or(0, |worker| worker.1);
        for slot in shared.layout.worker_slots().filter(|slot| !shared.is_present(*slot)) {
            match Peer::join(&shared.segment, Role::Worker, slot..slot + 1, |token| {
                prepare(shared, token, clock)
            }) {
                Err(Error::Busy { .. }) => {}
                joined => {
                    let (peer, writers) = joined?;
                    let waiter = shared
                        .segment
                        .waiter(shared.event.clone(), Wait::Adaptive)
                        .reporting(peer.report(Awaited::Shards));
                    let (shared, types) = (shared.clone(), Types::fixed(&shared.segment));
                    return Ok(Some((
                        Self {
                            ends: vec![0; writers.len()],
                            overflows: vec![0; writers.len()],
                            pushes: 0,
                            peer,
                            shared,
                            writers,
                            types,
                            waiter,
                            deadline: Deadline::Never,
                        },
                        clock,
                    )));
                }
            }
        }
        Ok(None)
    }

    pub fn slot(&self) -> usize {
        self.peer.slot()
    }

    pub fn max_frame_bytes(&self) -> usize {
        self.shared.layout.lane_capacity / 2
    }

    /// Runs `push`, which sends frames that no checkpoint may come between.
    pub fn pushing(&mut self, push: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.waiter.admit(self.deadline)?;
        let slot = self.slot();
        for (shard, (writer, end)) in self.writers.iter().zip(&mut self.ends).enumerate() {
            check_lane(&self.shared, slot, shard, Poll::Quick)?;
            check_visible(&self.shared, slot, shard, writer, end, Poll::Quick)?;
        }
        self.check_overflows("\n  nothing of this push was sent")?;
        self.pushes += 1;
        while !self.shared.gate.enter(slot, self.pushes) {
            self.leave_gate();
            self.await_gate()?;
        }
        /// Leaves the gate, even if a message's own code panics.
        struct Inside<'a>(&'a mut Connection);
        impl Drop for Inside<'_> {
            fn drop(&mut self) {
                self.0.leave_gate();
            }
        }
        push(Inside(self).0)
    }

    #[cold]
    fn await_gate(&mut self) -> Result<()> {
        let Self { shared, waiter, deadline, .. } = self;
        let Some(closed) = shared.gate.closed() else { return Ok(()) };
        let is_closed = |_| Ok((shared.gate.closed() == Some(closed)).then_some(shared.layout.saver_slot()));
        let limit = closed.pause().map_or(*deadline, |pause| Deadline::After(pause.min(deadline.timeout())));
        match wait(shared, waiter, limit, "a checkpoint", is_closed) {
            Err(Error::TimedOut { .. }) if closed.pause().is_some() => {
                shared.gate.break_open(closed);
                shared.event.wake_all();
                Ok(())
            }
            waited => waited,
        }
    }

    /// Fails once after a keyed table has had no room for this worker's keys.
    fn check_overflows(&mut self, note: &str) -> Result<()> {
        let mut full = None;
        for (shard, seen) in self.overflows.iter_mut().enumerate() {
            let word = self.shared.overflow(self.peer.slot(), shard).load(Relaxed);
            if std::mem::replace(seen, word) != word {
                full = self.shared.members.get(word as u16 as usize);
            }
        }
        full.map_or(Ok(()), |member| {
            Err(Error::no_space(format!(
                "{} in {} is full, at its capacity of {} keys, so the updates of new keys were dropped\n  \
                 give it a larger capacity, or let it evict{note}",
                member.spec.title(),
                self.shared.segment.place(),
                member.spec.rows,
            )))
        })
    }

    fn leave_gate(&self) {
        self.shared.gate.leave(self.slot());
        if self.shared.gate.closed().is_some() {
            self.shared.event.notify();
        }
    }

    /// Sends a frame of up to `bytes`, which `fill` builds in the lane.
    #[inline]
    pub fn send<M: Message + ?Sized>(
        &mut self,
        shard: usize,
        framer: &mut Framer<M>,
        bytes: usize,
        fill: impl FnOnce(&mut FrameBuilder<'_, M, Reserved<'_, [u8], LaneFlow>>),
    ) -> Result<()> {
        let Self { shared, writers, ends, waiter, peer, types, deadline, .. } = self;
        let (writer, frame) = (&mut writers[shard], Frame::<M>::TYPE);
        types.check(&frame)?;
        wait(shared, waiter, *deadline, "room", |poll| {
            if writer.fits(bytes, frame.align) || writer.make_room(bytes, frame.align)? {
                return Ok(None);
            }
            check_visible(shared, peer.slot(), shard, writer, &mut ends[shard], poll)?;
            check_lane(shared, peer.slot(), shard, poll).map(|()| Some(shard))
        })?;
        let mut builder = framer.begin(writer.reserve(frame.id, bytes, frame.align).ok_or(Error::Forked)?)?;
        fill(&mut builder);
        let (record, bytes) = builder.finish();
        record.commit(bytes);
        ends[shard] = writer.position();
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        let Self { shared, writers, ends, waiter, peer, deadline, .. } = self;
        waiter.admit(*deadline)?;
        for (shard, writer) in writers.iter().enumerate() {
            wait(shared, waiter, *deadline, "a flush", |poll| {
                // Asked first, since a shard applies all that it can before it ends.
                let checked = check_lane(shared, peer.slot(), shard, poll);
                check_visible(shared, peer.slot(), shard, writer, &mut ends[shard], poll)?;
                if writer.head() >= ends[shard] { Ok(None) } else { checked.map(|()| Some(shard)) }
            })?;
        }
        self.check_overflows("")
    }

    /// Waits until every live worker has ended this many steps.
    pub fn await_clock(&mut self, clock: u64) -> Result<()> {
        let behind = |_| Ok(slowest(&self.shared).filter(|worker| worker.1 < clock).map(|worker| worker.0));
        wait(&self.shared, &mut self.waiter, self.deadline, "the slowest worker", behind)
    }
}

/// Makes the lanes of a slot ready. While a predecessor's frames wait there, the slot counts as busy.
fn prepare(shared: &SharedState, token: &SlotToken, clock: u64) -> Result<Vec<Writer<LaneFlow>>> {
    let slot = token.slot();
    let (shards, is_used) = (0..shared.shards(), shared.segment.state(slot).status() != Status::Unused);
    if is_used && shards.clone().any(|shard| shared.has_backlog(slot, shard)) {
        return Err(Error::busy(String::new()));
    }
    shared.segment.allocate(shared.layout.lane(slot, 0), shared.shards() * shared.layout.lane_bytes())?;
    shared.gate.leave(slot);
    shared.control(slot, control::CLOCK).store(clock, Relaxed);
    let writer = |shard| {
        shared.lane_memory(slot, shard).prefault();
        shared.overflow(slot, shard).store(0, Relaxed);
        if shared.refusal(slot, shard).is_some() {
            shared.reset(slot, shard);
        }
        shared
            .lane(slot, shard)
            .writer(token, shared.shard_event(shard))
            .map_err(|damage| shared.segment.corrupt(damage))
    };
    shards.map(writer).collect()
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.shared.segment.origin().is_here() {
            self.peer.close();
            self.shared.event.wake_all();
        }
    }
}
