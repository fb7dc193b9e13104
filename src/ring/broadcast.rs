//! The broadcast ring: one sender, and a cursor for each receiver.
//!
//! The sender never overwrites a lossless receiver's head, nor the mark. A newcomer publishes its
//! cursor and then reads the mark; the sender publishes the mark and then reads the cursors; each
//! has a full fence in between. So either the sender sees the newcomer, or the newcomer starts at a
//! mark no older than the one that the sender's limit came from.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::cursor::{Cursor, Progress, Room};
use super::data::{Damage, Data, check_position};
use super::layout::broadcast::{CURSORS, HORIZON, MARK, ROOM, SENT};
use super::layout::cursor::LOSSLESS;
use super::layout::{BLOCK_BYTES, MAX_CAPACITY, Mark};
use super::writer::Gate;
use super::{Bell, Reader, Writer};
use crate::segment::Doorbells;
use crate::sys::sync::fence;
use crate::sys::{Origin, Region, Word};

/// A broadcast ring's memory. The caller sees to it that there is one writer at a time, and one
/// reader for each cursor.
#[derive(Clone)]
pub(crate) struct BroadcastRing {
    pub(super) data: Data,
    control: Region,
    doorbells: Option<Doorbells>,
}

impl BroadcastRing {
    pub fn new(data: Region, control: Region) -> Self {
        Self { data: Data::new(data), control, doorbells: None }
    }

    /// Lets a sender that waits for room do so in epoll.
    pub fn knocking(self, doorbells: Doorbells) -> Self {
        Self { doorbells: Some(doorbells), ..self }
    }

    pub(super) fn cursor(&self, index: usize) -> Cursor {
        Cursor::new(&self.control, CURSORS + index * BLOCK_BYTES)
    }

    fn cursors(&self) -> impl Iterator<Item = Cursor> {
        (0..(self.control.len() - CURSORS) / BLOCK_BYTES).map(|index| self.cursor(index))
    }

    fn room(&self) -> Room {
        Room::new(&self.control, ROOM, self.doorbells.clone())
    }

    /// Where the sender sleeps.
    pub fn room_bell(&self) -> Bell {
        self.room().bell
    }

    pub(super) fn horizon(&self) -> u64 {
        // Acquire: pairs with the full fence in `BroadcastGate::free_until`, so the mark is no older.
        self.control.atomic(HORIZON).load(Acquire)
    }

    pub(super) fn mark(&self) -> Result<Mark, Damage> {
        let mut tries = 0;
        loop {
            let before = self.horizon();
            // Acquire: pairs with `BroadcastGate::set_mark`.
            let word = self.control.atomic(MARK).load(Acquire);
            let mark = Mark::unpack(word, before, self.control.atomic(SENT).load(Relaxed));
            // If this process was stopped between the loads, the horizon no longer dates the mark.
            tries += 1;
            if self.horizon().wrapping_sub(before) <= 2 * MAX_CAPACITY as u64 || tries == 8 {
                return check_position(mark.position).map(|_| mark);
            }
        }
    }

    /// A writer that goes on after the last committed record, and rings `bell` for each of its own.
    pub fn writer(&self, bell: Bell, origin: Origin) -> Result<Writer, Damage> {
        let mark = self.mark()?;
        let mut gate = BroadcastGate {
            cursors: self.cursors().collect(),
            mark_word: self.control.word(MARK),
            control: self.control.clone(),
            marked: mark.position,
            sent: mark.sequence,
            horizon: self.horizon(),
        };
        let tail = self.data.walk(mark.position, |record| {
            if !record.is_padding() {
                gate.committed(record.position);
            }
        })?;
        Ok(Writer::new(self.data.clone(), tail, Gate::Broadcast(gate), bell, self.room(), origin))
    }

    /// A lossless reader. It starts with the next message sent or, if `latest`, the last one.
    pub fn reader(&self, index: usize, latest: bool, origin: Origin) -> Result<Reader, Damage> {
        let cursor = self.cursor(index);
        let progress = |mark: Mark| Progress { position: mark.position, messages: mark.sequence };
        let first = self.mark()?;
        cursor.publish(progress(first));
        let joined = cursor.word::<LOSSLESS>().load(Relaxed);
        // Release: pairs with `BroadcastGate::slowest`, which then sees this head or a later one.
        cursor.word::<LOSSLESS>().store(joined.wrapping_add(2) | 1, Release);
        // Pairs with the fence in `BroadcastGate::free_until`.
        fence(SeqCst);
        let mark = self.mark()?;
        cursor.publish(progress(mark));
        let mut reader = Reader::new(self.data.clone(), cursor, self.room(), origin)?;
        if mark.is_message
            && !latest
            && let Some(record) = reader.seek()?
        {
            reader.pass(record);
            reader.release();
        }
        Ok(reader)
    }

    /// Stops holding the sender back. The caller owns the cursor, and has finished reading.
    pub fn leave(&self, index: usize) {
        // Release: pairs with `BroadcastGate::slowest`.
        self.cursor(index).word::<LOSSLESS>().fetch_and(!1, Release);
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

pub(super) struct BroadcastGate {
    control: Region,
    cursors: Vec<Cursor>,
    mark_word: Word,
    /// The mark's position.
    marked: u64,
    sent: u64,
    horizon: u64,
}

impl BroadcastGate {
    #[inline(always)]
    fn set_mark(&mut self, position: u64, is_message: bool) {
        self.marked = position;
        // Release: pairs with `BroadcastRing::mark`, so the header there is visible.
        self.mark_word.store(Mark { position, sequence: self.sent, is_message }.pack(), Release);
    }

    #[inline(always)]
    pub fn committed(&mut self, start: u64) {
        self.set_mark(start, true);
        self.sent = self.sent.wrapping_add(1);
    }

    /// The index and the head of the lossless receiver that is furthest behind.
    pub fn slowest(&self) -> Option<(usize, u64)> {
        // Acquire: pairs with `BroadcastRing::reader` and `leave`.
        let lossless = self
            .cursors
            .iter()
            .enumerate()
            .filter(|(_, cursor)| cursor.word::<LOSSLESS>().load(Acquire) & 1 == 1);
        lossless.map(|(index, cursor)| (index, cursor.head())).min_by_key(|&(_, head)| head)
    }

    pub fn kept(&self, index: usize) -> u64 {
        self.cursors[index].kept()
    }

    /// How far the writer may go, given that it needs to reach `end`.
    pub fn free_until(&mut self, tail: u64, end: u64, capacity: u64) -> u64 {
        if end > self.marked + capacity {
            self.set_mark(tail, false);
        }
        // Pairs with the fence in `BroadcastRing::reader`.
        fence(SeqCst);
        let oldest = self.slowest().map_or(self.marked, |(_, head)| head.min(self.marked));
        // Lossy receivers lose what lies a lap behind the horizon, so it moves in small steps.
        let free_until = (oldest + capacity).min(end.max(tail + capacity / 8));
        if free_until > self.horizon {
            self.horizon = free_until;
            self.control.atomic(SENT).store(self.sent, Relaxed);
            self.control.atomic(HORIZON).store(free_until, Relaxed);
            // Pairs with the acquire in `BroadcastRing::mark`, and the fence in `is_lapped`: whoever sees a later
            // mark, or an overwritten byte, also sees this horizon.
            fence(Release);
        }
        free_until
    }
}
