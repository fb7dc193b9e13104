//! An open channel segment, and one peer's membership of it.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::layout::{ATTACHED_NS, FIRST_REQUEST, GATE, Geometry, MESSAGE_EVENT, REPLY_EVENT, RETURNS};
use super::options::Options;
use super::rings::{self, Rings, senders_seen};
use crate::protocol::broadcast::{BroadcastRing, Control};
use crate::protocol::claims::layout::Holder;
use crate::protocol::claims::{Returns, TaskReader, holders};
use crate::protocol::requests::Gate;
use crate::protocol::spsc::layout::latency;
use crate::protocol::spsc::{Damage, Histogram, Lane, Sampler};
use crate::segment::layout::{Header, Status};
use crate::segment::{
    Awaited, Kind, Peer, Role, Segment, Since, SlotToken, Spec, Types, Watch, wake_fifo, wake_pollers,
};
use crate::sys::{Word, clock, process};
use crate::wait::{EventCount, Waiter, WakePollers};
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Channel {
    pub segment: Arc<Segment>,
    /// As the header has it. The rings have the capacity.
    pub geometry: Geometry,
    pub options: Options,
    rings: OnceLock<Rings>,
}

impl Channel {
    /// Opens it with its rings.
    pub fn open(options: &Options, kind: Kind) -> Result<Self> {
        Self::open_as(options, kind, true)
    }

    /// As [`open`](Self::open), but leaves the capacity to a sender if the options do.
    pub fn open_to_receive(options: &Options, kind: Kind) -> Result<Self> {
        Self::open_as(options, kind, options.capacity.is_some() || options.lock_memory)
    }

    fn open_as(options: &Options, kind: Kind, needs_rings: bool) -> Result<Self> {
        let asked = options.geometry(kind)?;
        let made = if needs_rings { asked } else { Geometry { capacity: 0, grows: true, ..asked } };
        let control = |geometry: &Geometry| (geometry.control(), geometry.control_end() - geometry.control());
        let first_rings = made.rings_of(made.sender_slots().start).filter(|_| needs_rings);
        let durable = if matches!(kind, Kind::Queue | Kind::WorkQueue) { Header::DURABLE } else { 0 };
        let spec = Spec {
            version: Spec::NEWEST,
            slots: made.slots(),
            parameters: made.parameters(),
            bytes: made.bytes(),
            allocated: first_rings
                .map(|index| (made.ring(index), made.ring_bytes()))
                .chain([control(&made)])
                .collect(),
            flags: durable | if made.grows { Header::GROWS } else { 0 },
            group_access: options.group_access,
        };
        let segment = Segment::open(options.place()?, kind, Some(&spec), rings::is_worth_keeping)?;
        let geometry = Geometry::of(segment.header()).ok_or_else(|| segment.misfit())?;
        let (offset, bytes) = control(&geometry);
        segment.allocate(offset, bytes)?;
        segment.region().part(0, offset + bytes).prefault();
        let mut rings = Rings::of(&segment)?;
        if rings.is_none() {
            let grown = Geometry { capacity: asked.capacity, ..geometry };
            options.check(segment.place(), &asked, &grown)?;
            if needs_rings {
                Rings::grow(&segment, &grown)?;
                rings = Rings::of(&segment)?;
            }
        }
        rings.iter().try_for_each(|rings| options.check(segment.place(), &asked, &rings.geometry))?;
        let rings = rings.map_or_else(OnceLock::new, OnceLock::from);
        Ok(Self { segment: Arc::new(segment), geometry, options: options.clone(), rings })
    }

    /// Maps the rings, which exist once a sender has been seen.
    pub fn map_rings(&self) -> Result<&Rings> {
        if self.rings.get().is_none() {
            let rings = Rings::of(&self.segment)?;
            let _ = self
                .rings
                .set(rings.ok_or_else(|| self.segment.corrupt("it has a sender, and no capacity"))?);
        }
        Ok(self.rings())
    }

    /// For a caller that has [prepared](Self::prepare_rings) one.
    pub fn rings(&self) -> &Rings {
        self.rings.get().expect("a ring has been prepared")
    }

    /// Allocates and maps the rings of the sender in `slot`, so that using them cannot fault.
    pub fn prepare_rings(&self, slot: usize) -> Result<()> {
        let Rings { geometry, region } = self.map_rings()?;
        for index in geometry.rings_of(slot) {
            let (offset, bytes) = (geometry.ring(index), geometry.ring_bytes());
            self.segment.allocate(offset, bytes)?;
            let ring = region.part(offset, bytes);
            ring.prefault();
            if self.options.lock_memory {
                let action =
                    || format!("lock {bytes} bytes of {} in memory (see ulimit -l)", self.segment.place());
                ring.lock().map_err(|cause| Error::io(action(), cause))?;
            }
        }
        Ok(())
    }

    fn wake_pollers(&self, slots: Range<usize>, awaited: Awaited) -> WakePollers {
        wake_pollers(&self.segment, slots, awaited)
    }

    /// The lane on which the sender in `slot` sends.
    pub fn lane(&self, slot: usize) -> Lane {
        self.rings().lane(slot).waking_pollers(self.wake_pollers(slot..slot + 1, Awaited::Room))
    }

    /// That of the client in `slot`. Version 1 has none.
    pub fn gate(&self, slot: usize) -> Option<Gate> {
        self.geometry.has_appendix.then(|| Gate(self.rings().word(slot, GATE)))
    }

    pub fn reply_event(&self, slot: usize) -> EventCount {
        EventCount::new(self.rings().reply_word(slot, REPLY_EVENT))
            .waking_pollers(Some(self.wake_pollers(slot..slot + 1, Awaited::Message)))
    }

    pub fn first_request(&self, slot: usize) -> Word {
        self.rings().reply_word(slot, FIRST_REQUEST)
    }

    pub fn control_word(&self, offset: usize) -> Word {
        self.segment.region().word(self.geometry.control() + offset)
    }

    pub fn returns(&self) -> Returns {
        Returns(self.control_word(RETURNS))
    }

    /// A receiver's reader of the tasks that the sender in `slot` sends.
    pub fn task_reader(&self, slot: usize, receiver: &Peer) -> TaskReader {
        TaskReader::new(
            receiver.token(),
            receiver.generation(),
            &self.lane(slot),
            self.rings().task_states(slot),
            self.returns(),
            self.message_event(),
        )
    }

    /// For the work that the sender in `slot` sends: the slot of the receiver that holds the oldest
    /// task, and how many tasks near the head are held.
    pub fn held_tasks(&self, slot: usize) -> Option<(usize, u64)> {
        let (lane, task_states) = (self.rings().lane(slot), self.rings().task_states(slot));
        let mut slots = holders(&lane, &task_states).map(Holder::slot);
        let oldest = slots.next().filter(|slot| self.geometry.receiver_slots().contains(slot))?;
        Some((oldest, 1 + slots.count() as u64))
    }

    pub fn broadcast_control(&self) -> Control {
        rings::broadcast_control(&self.segment, &self.geometry)
            .waking_pollers(self.wake_pollers(self.geometry.sender_slots(), Awaited::Room))
    }

    pub fn broadcast_ring(&self) -> BroadcastRing {
        self.rings().broadcast(self.broadcast_control())
    }

    pub fn message_event(&self) -> EventCount {
        let event = EventCount::new(self.control_word(MESSAGE_EVENT));
        let wake_pollers = self.wake_pollers(self.geometry.receiver_slots(), Awaited::Message);
        event.waking_pollers(Some(wake_pollers)).waking_one(self.geometry.kind == Kind::WorkQueue)
    }

    pub fn watch_receivers(&self) -> Result<Watch> {
        Watch::new(&self.segment, self.geometry.receiver_slots(), Since::Now)
    }

    pub fn watch_senders(&self) -> Result<Watch> {
        // Unread messages outlive their senders, and so must the news of how those ended.
        let is_durable = matches!(self.geometry.kind, Kind::Queue | Kind::WorkQueue);
        Watch::new(
            &self.segment,
            self.geometry.sender_slots(),
            if is_durable { Since::Creation } else { Since::Now },
        )
    }

    /// Where the peer in `slot` counts its latencies, if it receives anything.
    fn histogram(&self, slot: usize) -> Option<(usize, Histogram)> {
        let receives = self.geometry.kind == Kind::Service || self.geometry.receiver_slots().contains(&slot);
        let offset =
            self.segment.header().appendix().filter(|_| receives)?.latencies(self.geometry.slots(), slot);
        Some((offset, Histogram(self.segment.region().part(offset, latency::BYTES))))
    }

    pub fn damaged(&self, damage: Damage) -> Error {
        self.segment.corrupt(damage)
    }

    /// The senders' slots, in the order in which a newcomer tries them. To send behind its own unread messages, it prefers a
    /// lane that this process left them in, and then one whose process has ended, as it may be that one's successor.
    fn sender_slots_by_preference(&self) -> Result<Vec<usize>> {
        let (segment, rings) = (&self.segment, self.rings());
        let mut slots = Vec::from_iter(self.geometry.sender_slots());
        let seen = Vec::from_iter(senders_seen(segment, &self.geometry).filter(|_| slots.len() > 1));
        let own_name = process::own_name();
        for &slot in seen.iter().filter(|&&slot| rings.lane(slot).has_unread()) {
            // A predecessor that has just been killed still has its lane.
            let last = segment.peers.identity(slot);
            if last.name == own_name && !last.is_this_process() {
                segment.await_if_dying(slot)?;
            } else {
                segment.probe(&(slot..slot + 1))?;
            }
        }
        slots.sort_by_cached_key(|&slot| {
            if seen.binary_search(&slot).is_err()
                || segment.state(slot).is_present()
                || !rings.lane(slot).has_unread()
            {
                return (2, Reverse(0));
            }
            let last = segment.peers.identity(slot);
            let lives_on = segment.state(slot).status() == Status::Closed && last.exists();
            let rank = if last.is_this_process() {
                0
            } else if lives_on {
                3
            } else {
                1
            };
            (rank, Reverse(rings.word(slot, ATTACHED_NS).load(Relaxed)))
        });
        Ok(slots)
    }

    /// Takes a sender's slot. `prepare` runs before anyone is told.
    pub fn join_senders<T>(
        self,
        prepare: impl FnOnce(&Self, &SlotToken) -> Result<T>,
    ) -> Result<(Arc<Member>, T)> {
        let (role, slots, order) =
            (self.geometry.roles().0, self.geometry.sender_slots(), self.sender_slots_by_preference()?);
        self.join(role, slots, order.iter().copied(), |channel, token| {
            channel.prepare_rings(token.slot())?;
            if channel.geometry.has_appendix {
                channel
                    .rings()
                    .word(token.slot(), ATTACHED_NS)
                    .store(clock::monotonic().as_nanos() as u64, Relaxed);
            }
            prepare(channel, token)
        })
    }

    /// Takes a receiver's slot. `prepare` runs before anyone is told.
    pub fn join_receivers<T>(
        self,
        prepare: impl FnOnce(&Self, &SlotToken) -> Result<T>,
    ) -> Result<(Arc<Member>, T)> {
        let (role, slots) = (self.geometry.roles().1, self.geometry.receiver_slots());
        // So that the first message finds its ring mapped.
        if self.rings.get().is_some() {
            self.prepare_rings(self.geometry.sender_slots().start)?;
        }
        self.join(role, slots.clone(), slots, prepare)
    }

    fn join<T>(
        self,
        role: Role,
        slots: Range<usize>,
        order: impl Iterator<Item = usize> + Clone,
        prepare: impl FnOnce(&Self, &SlotToken) -> Result<T>,
    ) -> Result<(Arc<Member>, T)> {
        let prepare = |token: &SlotToken| {
            if let Some((offset, histogram)) = self.histogram(token.slot()) {
                self.segment.allocate(offset, latency::BYTES)?;
                histogram.clear();
            }
            Ok((Types::of_peer(&self.segment, token, rings::retire_type)?, prepare(&self, token)?))
        };
        let (peer, (types, prepared)) =
            Peer::replace(&self.segment, role, slots, order, self.options.attach_timeout, prepare)?;
        let member = Member { peer, types, channel: self };
        member.wake_other_end();
        Ok((Arc::new(member), prepared))
    }
}

/// A handle shares this with the messages that it keeps, so it stays attached until the last goes. Each
/// drops its end of the ring first.
pub(super) struct Member {
    pub peer: Peer,
    pub types: Types,
    pub channel: Channel,
}

impl Member {
    pub fn is_sender(&self) -> bool {
        self.channel.geometry.sender_slots().contains(&self.peer.slot())
    }

    pub fn waiter(&self, event: EventCount, awaited: Awaited) -> Waiter {
        let Channel { segment, options, .. } = &self.channel;
        let waiter = segment.waiter(event, options.wait).reporting(self.peer.report(awaited));
        waiter.woken_through(wake_fifo(segment, self.peer.slot(), awaited))
    }

    /// Times what this peer receives from the ring with this index.
    pub fn sampler(&self, ring: usize) -> Option<Sampler> {
        Some(Sampler::new(self.channel.rings().stamps(ring)?, self.channel.histogram(self.peer.slot())?.1))
    }

    pub fn other_role(&self) -> Role {
        let (sending, receiving) = self.channel.geometry.roles();
        if self.is_sender() { receiving } else { sending }
    }

    /// Makes the peers at the other end look at the peer table.
    fn wake_other_end(&self) {
        let (channel, kind) = (&self.channel, self.channel.geometry.kind);
        if self.is_sender() {
            channel.message_event().wake_all();
            if kind == Kind::Service {
                channel.rings().reply_lane(self.peer.slot()).room_event().wake_all();
            }
        } else if kind == Kind::Broadcast {
            channel.broadcast_control().room_event().wake_all();
        } else {
            for slot in
                senders_seen(&channel.segment, &channel.geometry).filter(|_| channel.map_rings().is_ok())
            {
                channel.lane(slot).room_event().wake_all();
                if kind == Kind::Service {
                    channel.reply_event(slot).wake_all();
                }
            }
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let Channel { segment, geometry, .. } = &self.channel;
        if segment.origin().is_here() {
            if geometry.kind == Kind::Broadcast && !self.is_sender() {
                self.channel.broadcast_control().leave(self.peer.token());
            }
            self.peer.close();
            self.wake_other_end();
        }
    }
}
