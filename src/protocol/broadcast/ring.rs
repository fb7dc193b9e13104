//! A broadcast ring's memory, from which its sender and its lossless receivers are made.

use std::sync::atomic::Ordering::Acquire;

use super::control::{Control, Joined, SENDER_SLOT};
use super::flow::{AnyFlow, BroadcastFlow};
use super::layout::{Admits, LATEST, TAIL_INTENT};
use crate::protocol::spsc::data::{Damage, Data};
use crate::protocol::spsc::{FlowControl, Reader, Tap, Writer};
use crate::segment::SlotToken;
use crate::sys::Region;
use crate::sys::sync::fence;
use crate::wait::EventCount;

#[derive(Clone)]
pub(crate) struct BroadcastRing {
    pub(super) data: Data,
    pub control: Control,
}

impl BroadcastRing {
    pub fn new(data: Region, control: Control) -> Self {
        Self { data: Data::new(data), control }
    }

    /// A writer that goes on after the last committed record, and notifies `event` of each of its own.
    pub fn writer(&self, token: &SlotToken, event: EventCount) -> Result<Writer<AnyFlow>, Damage> {
        let control = &self.control;
        let ownership = token.own(SENDER_SLOT, &control.region, LATEST);
        let (latest, is_gated) = (control.latest()?, control.settle(Admits::Any) == Admits::Any);
        let mut flow = BroadcastFlow {
            cursors: control.cursors().filter(|_| is_gated).collect(),
            latest_word: control.region.word(LATEST),
            control: control.region.clone(),
            latest_position: latest.position,
            sent: latest.sequence,
            tail_intent: control.tail_intent(),
        };
        let tail = self.data.walk(latest.position, |record| {
            if !record.is_padding() {
                flow.committed(record.position, record.end());
            }
        })?;
        Ok(Writer::new(
            ownership,
            token.origin(),
            self.data.clone(),
            tail,
            AnyFlow::Broadcast(flow),
            event,
            control.room(),
        ))
    }

    /// The reader of a receiver that has joined as a lossless one, unless the ring admits none.
    pub fn reader(&self, joined: Joined) -> Result<Option<Reader>, Damage> {
        assert!(joined.is_lossless);
        if self.control.settle(Admits::Any) != Admits::Any {
            return Ok(None);
        }
        let Joined { cursor, ownership, origin, skip_until, .. } = joined;
        let mut end = cursor.head();
        let mut reader = Reader::new(ownership, origin, self.data.clone(), cursor, self.control.room())?;
        while end < skip_until
            && let Some(record) = reader.seek()?.filter(|record| record.position < skip_until)
        {
            reader.pass(record);
            reader.release();
            end = record.end();
        }
        Ok(Some(reader))
    }

    pub fn tap(&self) -> Tap {
        let bound = self.control.region.word(TAIL_INTENT);
        Tap { data: self.data.clone(), room: self.control.room(), bound, lag: self.data.capacity() }
    }

    /// Whether what has just been read at `position` may have been overwritten.
    pub(super) fn is_lapped(&self, position: u64) -> bool {
        // Pairs with the release fence in `BroadcastFlow::free_until`.
        fence(Acquire);
        self.control.tail_intent() > position + self.data.capacity()
    }

    /// Where the records end, unless none from `start` on has this type. Those that cannot be read may have it.
    fn find_type(&self, type_id: i32, start: u64) -> Option<u64> {
        match self.data.find_type(type_id, || start) {
            Ok((is_found, end)) if !self.is_lapped(start) => is_found.then_some(end),
            _ => Some(start),
        }
    }

    /// For a type that nobody sends any more: returns whether no live receiver has a message of it unread. If so, no
    /// newcomer gets one.
    pub fn retire(&self, type_id: i32, is_alive: impl Fn(usize) -> bool) -> Result<bool, Damage> {
        let is_unread = || {
            self.control.oldest_unread(&is_alive).and_then(|start| self.find_type(type_id, start)).is_some()
        };
        if is_unread() {
            return Ok(false);
        }
        if let Some(end) = self.find_type(type_id, self.control.latest()?.position) {
            self.control.retire_until(end);
        }
        Ok(!is_unread())
    }
}
