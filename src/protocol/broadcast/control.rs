//! A broadcast ring's control words. A receiver can join through them before the ring has any data.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::layout::{ADMITS, Admits, CURSORS, LATEST, Latest, RETIRED, ROOM, SENT, TAIL_INTENT};
use crate::protocol::spsc::cursor::{Cursor, ReadPosition, Room};
use crate::protocol::spsc::data::{Damage, check_position};
use crate::protocol::spsc::layout::cursor::{LOSSLESS, UNREAD_FROM};
use crate::protocol::spsc::layout::{BLOCK_BYTES, MAX_CAPACITY};
use crate::segment::{Ownership, SlotToken};
use crate::sys::sync::fence;
use crate::sys::{Origin, Region};
use crate::wait::{EventCount, WakePollers};

/// The receiver with cursor `n` has the slot `n + 1`.
pub(super) const SENDER_SLOT: usize = 0;

#[derive(Clone)]
pub(crate) struct Control {
    pub(super) region: Region,
    wake_pollers: Option<WakePollers>,
}

/// A receiver's place in the ring, from which it has yet to read.
pub(crate) struct Joined {
    pub(super) cursor: Cursor,
    pub(super) ownership: Ownership,
    pub(super) origin: Origin,
    pub(super) start: ReadPosition,
    /// It wants no message that starts before this.
    pub(super) skip_until: u64,
    pub(super) is_lossless: bool,
}

impl Joined {
    pub fn is_lossless(&self) -> bool {
        self.is_lossless
    }

    /// That of the first message that it will get, unless a type has been retired.
    pub fn sequence(&self) -> u64 {
        self.start.messages.wrapping_add(u64::from(self.skip_until > self.start.position))
    }
}

impl Control {
    pub fn new(region: Region) -> Self {
        Self { region, wake_pollers: None }
    }

    /// Lets a sender that waits for room do so in epoll.
    pub fn waking_pollers(self, wake_pollers: WakePollers) -> Self {
        Self { wake_pollers: Some(wake_pollers), ..self }
    }

    fn cursor(&self, index: usize) -> Cursor {
        Cursor::new(&self.region, CURSORS + index * BLOCK_BYTES)
    }

    pub(super) fn cursors(&self) -> impl Iterator<Item = Cursor> {
        (0..(self.region.len() - CURSORS) / BLOCK_BYTES).map(|index| self.cursor(index))
    }

    pub(super) fn room(&self) -> Room {
        Room::new(&self.region, ROOM, self.wake_pollers.clone())
    }

    /// Where the sender sleeps.
    pub fn room_event(&self) -> EventCount {
        self.room().event
    }

    pub(super) fn tail_intent(&self) -> u64 {
        // Acquire: pairs with the full fence in `BroadcastFlow::free_until`, so the latest counter is no older.
        self.region.atomic(TAIL_INTENT).load(Acquire)
    }

    pub fn latest(&self) -> Result<Latest, Damage> {
        let mut tries = 0;
        loop {
            let before = self.tail_intent();
            // Acquire: pairs with `BroadcastFlow::set_latest`.
            let word = self.region.atomic(LATEST).load(Acquire);
            let latest = Latest::unpack(word, before, self.region.atomic(SENT).load(Relaxed));
            // If this process was stopped between the loads, the tail intent no longer dates the latest counter.
            tries += 1;
            if self.tail_intent().wrapping_sub(before) <= 2 * MAX_CAPACITY as u64 || tries == 8 {
                return check_position(latest.position).map(|_| latest);
            }
        }
    }

    /// Fixes which receivers the ring admits, unless that has been done. Returns what holds.
    pub fn settle(&self, wanted: Admits) -> Admits {
        match self.region.atomic(ADMITS).compare_exchange(0, wanted as u64, Relaxed, Relaxed) {
            Ok(_) => wanted,
            Err(found) if found == Admits::LossyOnly as u64 => Admits::LossyOnly,
            Err(_) => Admits::Any,
        }
    }

    pub fn is_lossy_only(&self) -> bool {
        self.region.atomic(ADMITS).load(Relaxed) == Admits::LossyOnly as u64
    }

    /// Gives a receiver its place: at the next message sent or, if `from_latest`, the last one.
    pub fn join(&self, token: &SlotToken, is_lossless: bool, from_latest: bool) -> Result<Joined, Damage> {
        // A dead predecessor may still hold the sender back.
        self.leave(token);
        let (cursor, ownership) = self.own_cursor(token);
        let start_at = |latest: Latest| ReadPosition { position: latest.position, messages: latest.sequence };
        let first = self.latest()?;
        cursor.publish(start_at(first));
        if is_lossless {
            let joined = cursor.word::<LOSSLESS>().load(Relaxed);
            // Release: pairs with `BroadcastFlow::slowest`, which then sees this head or a later one.
            cursor.word::<LOSSLESS>().store(joined.wrapping_add(2) | 1, Release);
        } else {
            cursor.word::<UNREAD_FROM>().store(first.position + 1, Relaxed);
        }
        // Pairs with the fences in `BroadcastFlow::free_until` and `retire_until`.
        fence(SeqCst);
        let latest = self.latest()?;
        cursor.publish(start_at(latest));
        let unwanted = if latest.is_message && !from_latest { latest.position + 1 } else { 0 };
        let skip_until = unwanted.max(self.region.atomic(RETIRED).load(Relaxed).min(self.tail_intent()));
        Ok(Joined {
            cursor,
            ownership,
            origin: token.origin(),
            start: start_at(latest),
            skip_until,
            is_lossless,
        })
    }

    pub(super) fn retire_until(&self, position: u64) {
        self.region.atomic(RETIRED).fetch_max(position, Relaxed);
        // Pairs with the fence in `join`: a newcomer sees this position, or `oldest_unread` sees the newcomer.
        fence(SeqCst);
    }

    /// The earliest position that a live receiver may have yet to read.
    pub(super) fn oldest_unread(&self, is_alive: impl Fn(usize) -> bool) -> Option<u64> {
        let is_gated = !self.is_lossy_only();
        // Acquire: pairs with `join`, and with `CopyingReceiver::publish_unread`, so that receiver's reads are over.
        let unread_from = |cursor: Cursor| match cursor.word::<LOSSLESS>().load(Acquire) & 1 {
            1 => is_gated.then(|| cursor.head()),
            _ => cursor.word::<UNREAD_FROM>().load(Acquire).checked_sub(1),
        };
        self.cursors()
            .enumerate()
            .filter_map(|(index, cursor)| unread_from(cursor).filter(|_| is_alive(index)))
            .min()
    }

    /// The cursor of the token's slot.
    fn own_cursor(&self, token: &SlotToken) -> (Cursor, Ownership) {
        let index = token.slot().checked_sub(SENDER_SLOT + 1).expect("the sender has no cursor");
        (self.cursor(index), token.own(token.slot(), &self.region, CURSORS + index * BLOCK_BYTES))
    }

    /// Stops holding the sender back. Panics while the slot's reader, or a message that it kept, lives.
    pub fn leave(&self, token: &SlotToken) {
        let (cursor, _ownership) = self.own_cursor(token);
        cursor.word::<UNREAD_FROM>().store(0, Relaxed);
        // Release: pairs with `BroadcastFlow::slowest`.
        cursor.word::<LOSSLESS>().fetch_and(!1, Release);
    }

    /// Drops each lossless receiver of which `is_alive` says no.
    pub fn drop_dead<E>(&self, mut is_alive: impl FnMut(usize) -> Result<bool, E>) -> Result<(), E> {
        for (index, cursor) in self.cursors().enumerate() {
            let word = cursor.word::<LOSSLESS>();
            let joined = word.load(Relaxed);
            // If a successor has joined since the load, the count has gone up, and it stays.
            if joined & 1 == 1 && !is_alive(index)? {
                let _ = word.compare_exchange(joined, joined & !1, Relaxed, Relaxed);
            }
        }
        Ok(())
    }
}
