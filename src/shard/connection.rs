//! A worker's slot and lanes, and all its waits.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::hub::Hub;
use super::layout::card;
use crate::message::FrameBuilder;
use crate::ring::{Look, Patience, Reserved, Wait, Waiter, Writer};
use crate::segment::layout::Status;
use crate::segment::{Awaited, Peer, Role, Types};
use crate::sys::sync::fence;
use crate::{Error, Frame, Framer, Message, Result};

/// The end of a lane whose frames the shard cannot see.
const HIDDEN: u64 = u64::MAX;

pub(super) struct Connection {
    peer: Peer,
    pub hub: Hub,
    /// One for each shard.
    writers: Vec<Writer>,
    /// Where the last frame on each lane ends.
    ends: Vec<u64>,
    types: Types,
    pub waiter: Waiter,
    pub patience: Patience,
}

/// The slot and the clock of the live worker that has ended the fewest steps.
fn slowest(hub: &Hub) -> Option<(usize, u64)> {
    let live = hub.workers_seen().filter(|slot| hub.is_present(*slot));
    // Acquire: pairs with `Worker::end_step`.
    live.map(|slot| (slot, hub.card(slot, card::CLOCK).load(Acquire))).min_by_key(|worker| worker.1)
}

/// Waits until `blocker` names no slot. A timeout's error names the last one.
pub(super) fn wait(
    hub: &Hub,
    waiter: &mut Waiter,
    patience: Patience,
    awaited: &str,
    mut blocker: impl FnMut(Look) -> Result<Option<usize>>,
) -> Result<()> {
    let Some(mut slot) = blocker(Look::Glance)? else { return Ok(()) };
    let is_free = waiter.until(patience, |look| {
        if look == Look::Probe {
            hub.probe()?;
        }
        Ok(blocker(look)?.map(|found| slot = found).is_none().then_some(()))
    })?;
    let (None, Patience::For(timeout)) = (is_free, patience) else { return Ok(()) };
    let peer = hub.is_present(slot).then(|| hub.segment.describe(slot));
    let peer = peer.map(|peer| if slot < hub.shards() { hub.name_shard(slot, peer) } else { peer });
    let cause = peer
        .as_ref()
        .map_or(format!("shard {slot} is not running"), |peer| format!("{peer} is {}", peer.state));
    Err(Error::waited(timeout, awaited, hub.segment.place(), &cause, peer))
}

/// Fails if the lane from `slot` to `shard` is cut off, or on a closer look if the shard is gone for good.
#[inline]
fn check_lane(hub: &Hub, slot: usize, shard: usize, look: Look) -> Result<()> {
    if let Some(reason) = hub.refusal(slot, shard) {
        let (place, reason) = (hub.segment.place(), reason.replace(char::is_control, " "));
        return Err(Error::refused(format!(
            "shard {shard} of {place} has cut this worker off: {reason}\n  what it sent there since is dropped; connect a new worker"
        )));
    }
    if look == Look::Glance { Ok(()) } else { hub.require_shard(shard) }
}

/// Fails if the shard waits at a frame that was committed. Damage can make one look as if it were not.
fn check_visible(
    hub: &Hub,
    slot: usize,
    shard: usize,
    writer: &Writer,
    end: &mut u64,
    look: Look,
) -> Result<()> {
    if *end == HIDDEN || look == Look::Probe && !hub.lane(slot, shard).has_unread() && writer.head() < *end {
        *end = HIDDEN;
        let place = hub.segment.place();
        return Err(Error::refused(format!(
            "damage to its lane to shard {shard} of {place} has cut this worker off\n  connect a new worker"
        )));
    }
    Ok(())
}

impl Connection {
    /// Returns the clock to start from, too.
    pub fn open(hub: &Hub) -> Result<(Self, u64)> {
        hub.probe()?;
        let clock = slowest(hub).map_or(0, |worker| worker.1);
        for slot in hub.layout.worker_slots().filter(|slot| !hub.is_present(*slot)) {
            match Peer::join(&hub.segment, Role::Worker, slot..slot + 1, |slot| prepare(hub, slot, clock)) {
                Err(Error::Busy { .. }) => {}
                joined => {
                    let (peer, writers) = joined?;
                    let waiter = Waiter::new(hub.bell.clone(), Wait::Adaptive, hub.segment.origin())
                        .signing(peer.sign(), Awaited::Shards as u64);
                    let (hub, types) = (hub.clone(), hub.segment.types());
                    return Ok((
                        Self {
                            ends: vec![0; writers.len()],
                            peer,
                            hub,
                            writers,
                            types,
                            waiter,
                            patience: Patience::Endless,
                        },
                        clock,
                    ));
                }
            }
        }
        let (place, most) = (hub.segment.place(), hub.layout.worker_slots().len());
        Err(Error::busy(format!(
            "{place} already has {most} workers, the most that it was created for\n  one that has left counts until its pushes are applied"
        )))
    }

    pub fn slot(&self) -> usize {
        self.peer.slot()
    }

    pub fn max_frame_bytes(&self) -> usize {
        self.hub.layout.lane_capacity / 2
    }

    /// Runs `push`, which sends frames that no checkpoint may come between.
    pub fn pushing(&mut self, push: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.waiter.admit(self.patience)?;
        let (slot, saver) = (self.slot(), self.hub.layout.saver_slot());
        for (shard, (writer, end)) in self.writers.iter().zip(&mut self.ends).enumerate() {
            check_lane(&self.hub, slot, shard, Look::Glance)?;
            check_visible(&self.hub, slot, shard, writer, end, Look::Glance)?;
        }
        loop {
            self.hub.card(slot, card::PUSHING).store(1, Relaxed);
            // Pairs with the fence in `Table::hold_still`: either this sees the saver, or the saver sees this.
            fence(SeqCst);
            if !self.hub.is_present(saver) {
                break;
            }
            self.rest();
            let is_saving = |_| Ok(self.hub.is_present(saver).then_some(saver));
            wait(&self.hub, &mut self.waiter, self.patience, "a checkpoint", is_saving)?;
        }
        /// Also if a message's own code panics.
        struct Resting<'a>(&'a mut Connection);
        impl Drop for Resting<'_> {
            fn drop(&mut self) {
                self.0.rest();
            }
        }
        push(Resting(self).0)
    }

    fn rest(&self) {
        // Release: pairs with `Table::hold_still`, which then sees the frames.
        self.hub.card(self.slot(), card::PUSHING).store(0, Release);
        if self.hub.is_present(self.hub.layout.saver_slot()) {
            self.hub.bell.ring();
        }
    }

    /// Sends a frame of up to `bytes`, which `fill` builds in the lane.
    #[inline]
    pub fn send<M: Message + ?Sized>(
        &mut self,
        shard: usize,
        framer: &mut Framer<M>,
        bytes: usize,
        fill: impl FnOnce(&mut FrameBuilder<'_, M, Reserved<'_, [u8]>>),
    ) -> Result<()> {
        let Self { hub, writers, ends, waiter, peer, types, patience } = self;
        let (writer, frame) = (&mut writers[shard], Frame::<M>::TYPE);
        types.check(&frame)?;
        wait(hub, waiter, *patience, "room", |look| {
            if writer.fits(bytes, frame.align) || writer.make_room(bytes, frame.align)? {
                return Ok(None);
            }
            check_visible(hub, peer.slot(), shard, writer, &mut ends[shard], look)?;
            check_lane(hub, peer.slot(), shard, look).map(|()| Some(shard))
        })?;
        let mut builder = framer.begin(writer.reserve(frame.id, bytes, frame.align).ok_or(Error::Forked)?)?;
        fill(&mut builder);
        let (record, bytes) = builder.finish();
        record.commit(bytes);
        ends[shard] = writer.position();
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        let Self { hub, writers, ends, waiter, peer, patience, .. } = self;
        waiter.admit(*patience)?;
        for (shard, writer) in writers.iter().enumerate() {
            wait(hub, waiter, *patience, "a flush", |look| {
                // Asked first, since a shard applies all that it can before it ends.
                let verdict = check_lane(hub, peer.slot(), shard, look);
                check_visible(hub, peer.slot(), shard, writer, &mut ends[shard], look)?;
                if writer.head() >= ends[shard] { Ok(None) } else { verdict.map(|()| Some(shard)) }
            })?;
        }
        Ok(())
    }

    /// Waits until every live worker has ended this many steps.
    pub fn await_clock(&mut self, clock: u64) -> Result<()> {
        let behind = |_| Ok(slowest(&self.hub).filter(|worker| worker.1 < clock).map(|worker| worker.0));
        wait(&self.hub, &mut self.waiter, self.patience, "the slowest worker", behind)
    }
}

/// Makes the lanes of a slot ready. While a predecessor's frames wait there, the slot counts as busy.
fn prepare(hub: &Hub, slot: usize, clock: u64) -> Result<Vec<Writer>> {
    let (shards, is_used) = (0..hub.shards(), hub.segment.state(slot).status() != Status::Unused);
    if is_used && shards.clone().any(|shard| hub.has_backlog(slot, shard)) {
        return Err(Error::busy(String::new()));
    }
    hub.segment.allocate(hub.layout.lane(slot, 0), hub.shards() * hub.layout.lane_bytes())?;
    hub.card(slot, card::PUSHING).store(0, Relaxed);
    hub.card(slot, card::CLOCK).store(clock, Relaxed);
    let writer = |shard| {
        hub.lane_memory(slot, shard).prefault();
        if hub.refusal(slot, shard).is_some() {
            hub.reset(slot, shard);
        }
        hub.lane(slot, shard)
            .writer(hub.shard_bell(shard), hub.segment.origin())
            .map_err(|damage| hub.segment.corrupt(damage))
    };
    shards.map(writer).collect()
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.hub.segment.origin().is_here() {
            self.peer.close();
            self.hub.bell.wake();
        }
    }
}
