//! An open channel segment, and one peer's membership of it.

use std::ops::Range;
use std::sync::Arc;

use super::layout::{FIRST_REQUEST, Geometry, MESSAGE_EVENT, REPLY_EVENT, RETURNS};
use super::options::Options;
use crate::protocol::broadcast::BroadcastRing;
use crate::protocol::claims::layout::Holder;
use crate::protocol::claims::{Returns, TaskReader, holders};
use crate::protocol::spsc::layout::lane::TRAILER_BYTES;
use crate::protocol::spsc::{Damage, Lane};
use crate::segment::layout::{PAGE_BYTES, Status};
use crate::segment::{
    Awaited, Kind, Peer, Role, Segment, Since, SlotToken, Spec, Types, Watch, wake_fifo, wake_pollers,
};
use crate::sys::{Region, Word};
use crate::wait::{EventCount, Waiter, WakePollers};
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Channel {
    pub segment: Arc<Segment>,
    pub geometry: Geometry,
    pub options: Options,
}

impl Channel {
    pub fn open(options: &Options, kind: Kind) -> Result<Self> {
        let asked = options.geometry(kind)?;
        let control = |geometry: &Geometry| (geometry.control(), PAGE_BYTES + geometry.broadcast_control().1);
        let first_rings =
            asked.rings_of(asked.sender_slots().start).map(|index| (asked.ring(index), asked.ring_bytes()));
        let spec = Spec {
            version: Spec::NEWEST,
            slots: asked.slots(),
            parameters: asked.parameters(),
            bytes: asked.bytes(),
            allocated: first_rings.chain([control(&asked)]).collect(),
            durable: matches!(kind, Kind::Queue | Kind::WorkQueue),
            group_access: options.group_access,
        };
        let segment = Segment::open(options.place()?, kind, Some(&spec), has_unread)?;
        let geometry = Geometry::of(segment.header());
        let geometry = geometry.ok_or_else(|| segment.misfit())?;
        options.check(segment.place(), &asked, &geometry)?;
        let (offset, bytes) = control(&geometry);
        segment.allocate(offset, bytes)?;
        segment.region().part(0, offset + bytes).prefault();
        Ok(Self { segment: Arc::new(segment), geometry, options: options.clone() })
    }

    /// Allocates and maps the rings of the sender in `slot`, so that using them cannot fault.
    pub fn prepare_rings(&self, slot: usize) -> Result<()> {
        for index in self.geometry.rings_of(slot) {
            let (offset, bytes) = (self.geometry.ring(index), self.geometry.ring_bytes());
            self.segment.allocate(offset, bytes)?;
            let ring = self.segment.region().part(offset, bytes);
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
        lane(&self.segment, &self.geometry, slot)
            .waking_pollers(self.wake_pollers(slot..slot + 1, Awaited::Room))
    }

    /// The lane on which the client in `slot` is answered.
    pub fn reply_lane(&self, slot: usize) -> Lane {
        let memory = lane_memory(&self.segment, &self.geometry, self.geometry.rings_of(slot).start + 1);
        Lane::new(&memory, self.geometry.receiver_slots().start, slot)
    }

    fn reply_word(&self, slot: usize, offset: usize) -> Word {
        let ring = self.geometry.ring(self.geometry.rings_of(slot).start + 1);
        self.segment.region().word(ring + self.geometry.capacity + offset)
    }

    pub fn reply_event(&self, slot: usize) -> EventCount {
        EventCount::new(self.reply_word(slot, REPLY_EVENT))
            .waking_pollers(Some(self.wake_pollers(slot..slot + 1, Awaited::Message)))
    }

    pub fn first_request(&self, slot: usize) -> Word {
        self.reply_word(slot, FIRST_REQUEST)
    }

    pub fn returns(&self) -> Returns {
        Returns(self.segment.region().word(self.geometry.control() + RETURNS))
    }

    /// A receiver's reader of the tasks that the sender in `slot` sends.
    pub fn task_reader(&self, slot: usize, receiver: &Peer) -> TaskReader {
        let (offset, bytes) = self.geometry.task_states(self.geometry.rings_of(slot).start);
        let task_states = self.segment.region().part(offset, bytes);
        TaskReader::new(
            receiver.token(),
            receiver.generation(),
            &self.lane(slot),
            task_states,
            self.returns(),
            self.message_event(),
        )
    }

    /// For the work that the sender in `slot` sends: the slot of the receiver that holds the oldest
    /// task, and how many tasks near the head are held.
    pub fn held_tasks(&self, slot: usize) -> Option<(usize, u64)> {
        let lane = lane(&self.segment, &self.geometry, slot);
        let (offset, bytes) = self.geometry.task_states(self.geometry.rings_of(slot).start);
        let task_states = self.segment.region().part(offset, bytes);
        let mut slots = holders(&lane, &task_states).map(Holder::slot);
        let oldest = slots.next().filter(|slot| self.geometry.receiver_slots().contains(slot))?;
        Some((oldest, 1 + slots.count() as u64))
    }

    /// It wakes no poller, and so allocates nothing.
    pub fn bare_broadcast_ring(&self) -> BroadcastRing {
        let (region, (control, bytes)) = (self.segment.region(), self.geometry.broadcast_control());
        BroadcastRing::new(
            region.part(self.geometry.ring(0), self.geometry.capacity),
            region.part(control, bytes),
        )
    }

    pub fn broadcast_ring(&self) -> BroadcastRing {
        self.bare_broadcast_ring()
            .waking_pollers(self.wake_pollers(self.geometry.sender_slots(), Awaited::Room))
    }

    pub fn message_event(&self) -> EventCount {
        let event = EventCount::new(self.segment.region().word(self.geometry.control() + MESSAGE_EVENT));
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

    pub fn damaged(&self, damage: Damage) -> Error {
        self.segment.corrupt(damage)
    }

    /// Takes a sender's slot. `prepare` runs before anyone is told.
    pub fn join_senders<T>(
        self,
        prepare: impl FnOnce(&Self, &SlotToken) -> Result<T, Damage>,
    ) -> Result<(Arc<Member>, T)> {
        let (role, slots) = (self.geometry.roles().0, self.geometry.sender_slots());
        self.join(role, slots, |channel, token| {
            channel.prepare_rings(token.slot())?;
            prepare(channel, token).map_err(|damage| channel.damaged(damage))
        })
    }

    /// Takes a receiver's slot. `prepare` runs before anyone is told.
    pub fn join_receivers<T>(
        self,
        prepare: impl FnOnce(&Self, &SlotToken) -> Result<T>,
    ) -> Result<(Arc<Member>, T)> {
        let (role, slots) = (self.geometry.roles().1, self.geometry.receiver_slots());
        self.prepare_rings(self.geometry.sender_slots().start)?;
        self.join(role, slots, prepare)
    }

    fn join<T>(
        self,
        role: Role,
        slots: Range<usize>,
        prepare: impl FnOnce(&Self, &SlotToken) -> Result<T>,
    ) -> Result<(Arc<Member>, T)> {
        let (peer, prepared) = Peer::join(&self.segment, role, slots, |token| prepare(&self, token))?;
        let member = Member { peer, types: self.segment.types(), channel: self };
        member.wake_other_end();
        Ok((Arc::new(member), prepared))
    }
}

fn lane_memory(segment: &Segment, geometry: &Geometry, index: usize) -> Region {
    segment.region().part(geometry.ring(index), geometry.capacity + TRAILER_BYTES)
}

/// The lane on which the sender in `slot` sends.
fn lane(segment: &Segment, geometry: &Geometry, slot: usize) -> Lane {
    let memory = lane_memory(segment, geometry, geometry.rings_of(slot).start);
    Lane::new(&memory, slot, geometry.receiver_slots().start)
}

/// The slots of the senders whose rings exist.
fn senders_seen<'a>(segment: &'a Segment, geometry: &Geometry) -> impl Iterator<Item = usize> + use<'a> {
    segment.used(&geometry.sender_slots()).filter(|&slot| segment.state(slot).status() != Status::Unused)
}

/// Whether a message is unread, or a Java or C program may be attached.
fn has_unread(segment: &Segment) -> bool {
    Geometry::of(segment.header()).is_none_or(|geometry| {
        (0..geometry.slots()).any(|slot| segment.state(slot).status() == Status::External)
            || senders_seen(segment, &geometry).any(|slot| lane(segment, &geometry, slot).has_unread())
    })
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
        let waiter = segment.waiter(event, options.wait).reporting(self.peer.blocked_on(), awaited as u64);
        waiter.woken_through(wake_fifo(segment, self.peer.slot(), awaited))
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
                channel.reply_lane(self.peer.slot()).room_event().wake_all();
            }
        } else if kind == Kind::Broadcast {
            channel.broadcast_ring().room_event().wake_all();
        } else {
            for slot in senders_seen(&channel.segment, &channel.geometry) {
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
                self.channel.broadcast_ring().leave(self.peer.token());
            }
            self.peer.close();
            self.wake_other_end();
        }
    }
}
