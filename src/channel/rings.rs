//! A channel's rings, once its capacity is known.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::layout::{CAPACITY, Geometry, HOLD, RECORDER_HEAD, STAMPS};
use crate::Result;
use crate::protocol::broadcast::{BroadcastRing, Control};
use crate::protocol::pool::layout::Census;
use crate::protocol::spsc::layout::lane::TRAILER_BYTES;
use crate::protocol::spsc::layout::stamps;
use crate::protocol::spsc::{Hold, Lane, RecorderHead, StampList};
use crate::segment::layout::Status;
use crate::segment::{Kind, Segment};
use crate::sys::{Region, Word};

#[derive(Clone)]
pub(super) struct Rings {
    pub geometry: Geometry,
    /// From the start of the file.
    pub region: Region,
}

impl Rings {
    /// Nothing, if the file has yet to grow.
    pub fn of(segment: &Segment) -> Result<Option<Self>> {
        let geometry = Geometry::of(segment.header()).ok_or_else(|| segment.misfit())?;
        if !geometry.grows {
            return Ok(Some(Self { geometry, region: segment.region().clone() }));
        }
        // Acquire: pairs with `grow`, so the file has its length.
        match segment.region().atomic(geometry.control() + CAPACITY).load(Acquire) {
            0 => Ok(None),
            capacity => {
                let geometry = geometry.with_capacity(capacity as usize).ok_or_else(|| segment.misfit())?;
                Ok(Some(Self { geometry, region: segment.grown(geometry.rings_end())?.clone() }))
            }
        }
    }

    /// Gives a file that grows the capacity of `geometry`, unless another peer is quicker. One that does not fit the
    /// filesystem binds nobody.
    pub fn grow(segment: &Segment, geometry: &Geometry) -> Result<()> {
        for index in geometry.rings_of(geometry.sender_slots().start) {
            segment.allocate(geometry.ring(index), geometry.ring_bytes())?;
        }
        segment.allocate(geometry.rings_end() - 1, 1)?;
        // Release: pairs with `of`.
        let word = segment.region().atomic(geometry.control() + CAPACITY);
        let _ = word.compare_exchange(0, geometry.capacity as u64, Release, Acquire);
        Ok(())
    }

    fn lane_memory(&self, index: usize) -> Region {
        self.region.part(self.geometry.ring(index), self.geometry.capacity + TRAILER_BYTES)
    }

    /// The lane on which the sender in `slot` sends.
    pub fn lane(&self, slot: usize) -> Lane {
        Lane::new(
            &self.lane_memory(self.geometry.rings_of(slot).start),
            slot,
            self.geometry.receiver_slots().start,
        )
    }

    /// The lane on which the client in `slot` is answered.
    pub fn reply_lane(&self, slot: usize) -> Lane {
        Lane::new(
            &self.lane_memory(self.geometry.rings_of(slot).start + 1),
            self.geometry.receiver_slots().start,
            slot,
        )
    }

    /// A word in the trailer of the sender's lane.
    pub fn word(&self, slot: usize, offset: usize) -> Word {
        self.trailer_word(self.geometry.rings_of(slot).start, offset)
    }

    /// A word in the trailer of the client's lane of replies.
    pub fn reply_word(&self, slot: usize, offset: usize) -> Word {
        self.trailer_word(self.geometry.rings_of(slot).start + 1, offset)
    }

    fn trailer_word(&self, index: usize, offset: usize) -> Word {
        self.region.word(self.geometry.ring(index) + self.geometry.capacity + offset)
    }

    /// Those of the ring with this index. Version 1 has none.
    pub fn stamps(&self, index: usize) -> Option<StampList> {
        let offset = self.geometry.ring(index) + self.geometry.capacity + STAMPS;
        self.geometry.has_appendix.then(|| StampList(self.region.part(offset, stamps::BYTES)))
    }

    /// In the ring of the sender in `slot`, if a recorder can hold that back.
    pub fn recorder_head(&self, segment: &Segment, slot: usize) -> Option<RecorderHead> {
        Some(RecorderHead { hold: hold(segment, &self.geometry)?, head: self.word(slot, RECORDER_HEAD) })
    }

    pub fn task_states(&self, slot: usize) -> Region {
        let (offset, bytes) = self.geometry.task_states(self.geometry.rings_of(slot).start);
        self.region.part(offset, bytes)
    }

    pub fn broadcast(&self, control: Control) -> BroadcastRing {
        BroadcastRing::new(self.region.part(self.geometry.ring(0), self.geometry.capacity), control)
    }
}

/// Only queues and broadcasts of version 2 have one.
pub(super) fn hold(segment: &Segment, geometry: &Geometry) -> Option<Hold> {
    let has_one = geometry.has_appendix && matches!(geometry.kind, Kind::Queue | Kind::Broadcast);
    has_one.then(|| Hold(segment.region().word(geometry.control() + HOLD)))
}

/// It wakes no poller, and so allocates nothing.
pub(super) fn broadcast_control(segment: &Segment, geometry: &Geometry) -> Control {
    let (offset, bytes) = geometry.broadcast_control();
    Control::new(segment.region().part(offset, bytes))
}

/// The slots of the senders whose rings exist.
pub(super) fn senders_seen<'a>(
    segment: &'a Segment,
    geometry: &Geometry,
) -> impl Iterator<Item = usize> + use<'a> {
    segment.used(&geometry.sender_slots()).filter(|&slot| segment.state(slot).status() != Status::Unused)
}

/// The [`WorthKeeping`](crate::segment::WorthKeeping) of channels: a message is unread, a pool's buffer is on its way, or a Java or C
/// program may be attached. Every kind of segment opens with it, so that each sweeps away empty queues.
pub(crate) fn is_worth_keeping(segment: &Segment) -> bool {
    match Kind::from_code(segment.header().kind) {
        Some(Kind::Queue | Kind::WorkQueue) => {}
        Some(Kind::Pool) => return !Census::of(segment.file()).is_ok_and(|census| census.sent.buffers == 0),
        _ => return true,
    }
    match Rings::of(segment) {
        Ok(None) => false,
        Ok(Some(rings)) => {
            (0..rings.geometry.slots()).any(|slot| segment.state(slot).status() == Status::External)
                || senders_seen(segment, &rings.geometry).any(|slot| rings.lane(slot).has_unread())
        }
        Err(_) => true,
    }
}

/// Returns whether no message of this type is unread, or can be received any more.
pub(super) fn retire_type(segment: &Segment, id: i32) -> Result<bool> {
    let Some(rings) = Rings::of(segment)? else { return Ok(true) };
    let geometry = &rings.geometry;
    let is_unrecorded = |slot| {
        let Some(recorder) = rings.recorder_head(segment, slot).filter(|one| one.get().is_some()) else {
            return false;
        };
        let tap = match geometry.kind {
            Kind::Broadcast => rings.broadcast(broadcast_control(segment, geometry)).tap(),
            _ => rings.lane(slot).tap(),
        };
        segment.has_recorder().unwrap_or(true) && tap.has_type(id, || recorder.get().unwrap_or(0))
    };
    if senders_seen(segment, geometry).any(is_unrecorded) {
        return Ok(false);
    } else if geometry.kind == Kind::Broadcast {
        let is_alive = |index| segment.is_locked(geometry.receiver_slots().start + index).unwrap_or(true);
        let retired = rings.broadcast(broadcast_control(segment, geometry)).retire(id, is_alive);
        return retired.map_err(|damage| segment.corrupt(damage));
    }
    // A client drops the replies to its predecessor.
    let has_reply = |slot| {
        geometry.kind == Kind::Service
            && segment.state(slot).is_present()
            && rings.reply_lane(slot).has_unread_of(id)
    };
    Ok(!senders_seen(segment, geometry).any(|slot| rings.lane(slot).has_unread_of(id) || has_reply(slot)))
}
