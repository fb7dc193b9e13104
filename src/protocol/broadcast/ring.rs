//! A broadcast ring's memory, from which its sender and its lossless receivers are made.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::flow::{AnyFlow, BroadcastFlow};
use super::layout::{CURSORS, LATEST, Latest, ROOM, SENT, TAIL_INTENT};
use crate::protocol::spsc::cursor::{Cursor, ReadPosition, Room};
use crate::protocol::spsc::data::{Damage, Data, check_position};
use crate::protocol::spsc::layout::cursor::LOSSLESS;
use crate::protocol::spsc::layout::{BLOCK_BYTES, MAX_CAPACITY};
use crate::protocol::spsc::{FlowControl, Reader, Writer};
use crate::segment::{Ownership, SlotToken};
use crate::sys::Region;
use crate::sys::sync::fence;
use crate::wait::{EventCount, WakePollers};

/// The receiver with cursor `n` has the slot `n + 1`.
const SENDER_SLOT: usize = 0;

#[derive(Clone)]
pub(crate) struct BroadcastRing {
    pub(super) data: Data,
    control: Region,
    wake_pollers: Option<WakePollers>,
}

impl BroadcastRing {
    pub fn new(data: Region, control: Region) -> Self {
        Self { data: Data::new(data), control, wake_pollers: None }
    }

    /// Lets a sender that waits for room do so in epoll.
    pub fn waking_pollers(self, wake_pollers: WakePollers) -> Self {
        Self { wake_pollers: Some(wake_pollers), ..self }
    }

    fn cursor(&self, index: usize) -> Cursor {
        Cursor::new(&self.control, CURSORS + index * BLOCK_BYTES)
    }

    fn cursors(&self) -> impl Iterator<Item = Cursor> {
        (0..(self.control.len() - CURSORS) / BLOCK_BYTES).map(|index| self.cursor(index))
    }

    fn room(&self) -> Room {
        Room::new(&self.control, ROOM, self.wake_pollers.clone())
    }

    /// Where the sender sleeps.
    pub fn room_event(&self) -> EventCount {
        self.room().event
    }

    pub(super) fn tail_intent(&self) -> u64 {
        // Acquire: pairs with the full fence in `BroadcastFlow::free_until`, so the latest counter is no older.
        self.control.atomic(TAIL_INTENT).load(Acquire)
    }

    pub(super) fn latest(&self) -> Result<Latest, Damage> {
        let mut tries = 0;
        loop {
            let before = self.tail_intent();
            // Acquire: pairs with `BroadcastFlow::set_latest`.
            let word = self.control.atomic(LATEST).load(Acquire);
            let latest = Latest::unpack(word, before, self.control.atomic(SENT).load(Relaxed));
            // If this process was stopped between the loads, the tail intent no longer dates the latest counter.
            tries += 1;
            if self.tail_intent().wrapping_sub(before) <= 2 * MAX_CAPACITY as u64 || tries == 8 {
                return check_position(latest.position).map(|_| latest);
            }
        }
    }

    /// A writer that goes on after the last committed record, and notifies `event` of each of its own.
    pub fn writer(&self, token: &SlotToken, event: EventCount) -> Result<Writer<AnyFlow>, Damage> {
        let ownership = token.own(SENDER_SLOT, &self.control, LATEST);
        let latest = self.latest()?;
        let mut flow = BroadcastFlow {
            cursors: self.cursors().collect(),
            latest_word: self.control.word(LATEST),
            control: self.control.clone(),
            latest_position: latest.position,
            sent: latest.sequence,
            tail_intent: self.tail_intent(),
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
            self.room(),
        ))
    }

    /// A lossless reader. It starts with the next message sent or, if `from_latest`, the last one.
    pub fn reader(&self, token: &SlotToken, from_latest: bool) -> Result<Reader, Damage> {
        let (cursor, ownership) = self.own_cursor(token);
        let start_at = |latest: Latest| ReadPosition { position: latest.position, messages: latest.sequence };
        let first = self.latest()?;
        cursor.publish(start_at(first));
        let joined = cursor.word::<LOSSLESS>().load(Relaxed);
        // Release: pairs with `BroadcastFlow::slowest`, which then sees this head or a later one.
        cursor.word::<LOSSLESS>().store(joined.wrapping_add(2) | 1, Release);
        // Pairs with the fence in `BroadcastFlow::free_until`.
        fence(SeqCst);
        let latest = self.latest()?;
        cursor.publish(start_at(latest));
        let mut reader = Reader::new(ownership, token.origin(), self.data.clone(), cursor, self.room())?;
        if latest.is_message
            && !from_latest
            && let Some(record) = reader.seek()?
        {
            reader.pass(record);
            reader.release();
        }
        Ok(reader)
    }

    /// The cursor of the token's slot.
    pub(super) fn own_cursor(&self, token: &SlotToken) -> (Cursor, Ownership) {
        let index = token.slot().checked_sub(SENDER_SLOT + 1).expect("the sender has no cursor");
        (self.cursor(index), token.own(token.slot(), &self.control, CURSORS + index * BLOCK_BYTES))
    }

    /// Stops holding the sender back. Panics while the slot's reader, or a message that it kept, lives.
    pub fn leave(&self, token: &SlotToken) {
        // Release: pairs with `BroadcastFlow::slowest`.
        self.own_cursor(token).0.word::<LOSSLESS>().fetch_and(!1, Release);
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
