//! What a served table's shards, workers, supervisor and saver share.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::transmute;

use super::layout::{OVERFLOW, Served, Shape, ShardState, refusal};
use super::member::Member;
use crate::protocol::redo_log::Store;
use crate::protocol::redo_log::gate::Gate;
use crate::protocol::spsc::Lane;
use crate::protocol::spsc::layout::lane::TRAILER_BYTES;
use crate::segment::layout::Status;
use crate::segment::{Peer, Role, Segment};
use crate::sys::Region;
use crate::sys::sync::AtomicU64;
use crate::wait::EventCount;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct SharedState {
    pub segment: Arc<Segment>,
    pub layout: Served,
    pub members: Arc<[Member]>,
    pub gate: Gate,
    /// Where workers and the saver sleep.
    pub event: EventCount,
}

impl SharedState {
    pub fn new(segment: &Arc<Segment>, shape: &Shape, layout: Served) -> Self {
        let member = |(spec, table)| Member::new(spec, table, &layout, segment.region());
        let members = shape.tables.iter().zip(layout.tables.iter()).map(member).collect();
        let phase = (segment.header().version >= 2).then(|| segment.region().word(layout.gate()));
        let workers = layout.worker_slots();
        let blocks = layout.control(workers.start)..layout.control(workers.end);
        let blocks = segment.region().part(blocks.start, blocks.len());
        Self {
            segment: segment.clone(),
            members,
            gate: Gate::new(segment.peers.clone(), phase, layout.saver_slot(), workers, blocks),
            event: EventCount::new(segment.region().word(layout.workers_event())),
            layout,
        }
    }

    pub fn shards(&self) -> usize {
        self.layout.log.shards
    }

    /// The first array, through which the logs that all share are reached too.
    #[inline(always)]
    pub fn store(&self) -> &Store {
        &self.members[0].store
    }

    /// In the order of their indices.
    pub fn arrays(&self) -> impl Iterator<Item = &Store> {
        self.members.iter().flat_map(|member| [Some(&member.store), member.sightings.as_ref()]).flatten()
    }

    pub fn shard_state(&self, shard: usize) -> ShardState {
        transmute!(self.store().metadata(shard).1)
    }

    /// Where a shard keeps Adam's count for an array while it works on another. A plain segment has no such word.
    pub fn parked_step(&self, shard: usize, array: usize) -> &AtomicU64 {
        self.segment.region().atomic(self.layout.step(shard, array))
    }

    /// Adam's count for a table, while the shards are idle. A worker that died in the middle of a push may have left them
    /// one step apart.
    pub fn step(&self, member: &Member) -> u64 {
        let (store, array) = (&member.store, member.store.shape().index);
        let in_shard = |shard| match store.array(shard, store.metadata(shard).0) {
            last if last == array || self.arrays().nth(1).is_none() => self.shard_state(shard).step,
            _ => self.parked_step(shard, array).load(Relaxed),
        };
        (0..self.shards()).map(in_shard).max().unwrap_or(0)
    }

    pub fn undo_length(&self, shard: usize) -> &AtomicU64 {
        self.segment.region().atomic(self.layout.undo_length(shard))
    }

    /// The shard writes it before it releases the frame, and that orders it for a worker's flush.
    #[inline]
    pub fn overflow(&self, slot: usize, shard: usize) -> &AtomicU64 {
        self.segment.region().atomic(self.layout.lane(slot, shard) + self.layout.lane_capacity + OVERFLOW)
    }

    pub fn shard_event(&self, shard: usize) -> EventCount {
        EventCount::new(self.segment.region().word(self.layout.shard_event(shard)))
    }

    #[inline]
    pub fn control(&self, slot: usize, field: usize) -> &AtomicU64 {
        self.segment.region().atomic(self.layout.control(slot) + field)
    }

    pub fn applying(&self, shard: usize) -> &AtomicU64 {
        self.segment.region().atomic(self.layout.applying(shard))
    }

    pub fn join(&self, role: Role, slot: usize) -> Result<Peer> {
        let slots = slot..slot + 1;
        Peer::replace(&self.segment, role, slots.clone(), slots, None, |_| Ok(())).map(|(peer, ())| peer)
    }

    /// Asks the kernel about every peer.
    pub fn probe(&self) -> Result<()> {
        self.segment.probe(&(0..self.layout.worker_slots().end))
    }

    pub fn probe_unless_monitored(&self) -> Result<()> {
        self.segment.probe_unless_monitored(&(0..self.layout.worker_slots().end))
    }

    #[inline]
    pub fn is_present(&self, slot: usize) -> bool {
        self.segment.state(slot).is_present()
    }

    /// The slots whose lanes exist.
    pub fn workers_seen(&self) -> impl Iterator<Item = usize> {
        self.segment
            .used(&self.layout.worker_slots())
            .filter(|&slot| self.segment.state(slot).status() != Status::Unused)
    }

    /// Fails if the shard has died or ended, and no supervisor will start another.
    pub fn require_shard(&self, shard: usize) -> Result<()> {
        match self.segment.state(shard).status() {
            _ if self.is_present(self.layout.supervisor_slot()) => Ok(()),
            Status::Dead | Status::Replaced => {
                Err(Error::PeerDied(Box::new(self.name_shard(shard, self.segment.describe_dead(shard)))))
            }
            Status::Closed => Err(Error::Closed),
            _ if self.segment.is_unlinked() && !self.is_present(shard) => Err(self.segment.removed()),
            _ => Ok(()),
        }
    }

    pub fn name_shard(&self, shard: usize, peer: crate::PeerInfo) -> crate::PeerInfo {
        crate::PeerInfo { role: format!("shard {shard}"), ..peer }
    }

    /// The data and the page after it.
    pub fn lane_memory(&self, slot: usize, shard: usize) -> Region {
        self.segment.region().part(self.layout.lane(slot, shard), self.layout.lane_bytes())
    }

    pub fn lane(&self, slot: usize, shard: usize) -> Lane {
        Lane::new(
            &self.lane_memory(slot, shard).part(0, self.layout.lane_capacity + TRAILER_BYTES),
            slot,
            shard,
        )
    }

    #[inline]
    fn refusal_word(&self, slot: usize, shard: usize) -> (&AtomicU64, usize) {
        let end = self.layout.lane(slot, shard) + self.layout.lane_capacity;
        (self.segment.region().atomic(end + refusal::LENGTH), end + refusal::TEXT)
    }

    /// Cuts a lane off. The shard does not touch it again until a new worker has reset it.
    pub fn refuse(&self, slot: usize, shard: usize, reason: &str) {
        let ((word, text), reason) =
            (self.refusal_word(slot, shard), &reason[..reason.floor_char_boundary(refusal::MAX_BYTES)]);
        self.segment.region().store(text, reason.as_bytes());
        // Release: pairs with `refusal`.
        word.store(reason.len() as u64 + 1, Release);
        self.event.wake_all();
    }

    /// Why the lane was cut off, if it was.
    #[inline]
    pub fn refusal(&self, slot: usize, shard: usize) -> Option<String> {
        let (word, text) = self.refusal_word(slot, shard);
        // Acquire: pairs with `refuse` and `reset`.
        let mut reason = vec![0; (word.load(Acquire).checked_sub(1)? as usize).min(refusal::MAX_BYTES)];
        self.segment.region().load(text, &mut reason);
        Some(String::from_utf8_lossy(&reason).into_owned())
    }

    /// Empties a lane that was cut off. The caller holds the worker's slot.
    pub fn reset(&self, slot: usize, shard: usize) {
        let memory = self.lane_memory(slot, shard);
        (0..self.layout.lane_capacity + TRAILER_BYTES)
            .step_by(8)
            .for_each(|offset| memory.atomic(offset).store(0, Relaxed));
        // Release: pairs with `refusal`.
        self.refusal_word(slot, shard).0.store(0, Release);
    }

    /// Whether the shard has yet to apply something from this slot. Its worker must not be pushing.
    pub fn has_backlog(&self, slot: usize, shard: usize) -> bool {
        self.refusal(slot, shard).is_none() && self.lane(slot, shard).has_unread()
    }
}
