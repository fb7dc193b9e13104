//! The lane: one sender, one receiver, and byte for byte an Agrona `OneToOneRingBuffer`.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::cursor::{Cursor, Room};
use super::data::{Damage, Data};
use super::layout::lane::{CURSOR, HEAD_CACHE, ROOM, TAIL, TRAILER_BYTES};
use super::writer::Gate;
use super::{Bell, Reader, Writer};
use crate::segment::Doorbells;
use crate::sys::sync::fence;
use crate::sys::{Origin, Region, Word};

/// A lane's memory. The caller sees to it that there is one writer and one reader at a time.
#[derive(Clone)]
pub(crate) struct Lane {
    pub(super) data: Data,
    trailer: Region,
    doorbells: Option<Doorbells>,
}

impl Lane {
    /// `region` is the data and the trailer.
    pub fn new(region: &Region) -> Self {
        let capacity = region.len() - TRAILER_BYTES;
        Self {
            data: Data::new(region.part(0, capacity)),
            trailer: region.part(capacity, TRAILER_BYTES),
            doorbells: None,
        }
    }

    /// Lets a sender that waits for room do so in epoll.
    pub fn knocking(self, doorbells: Doorbells) -> Self {
        Self { doorbells: Some(doorbells), ..self }
    }

    pub(super) fn cursor(&self) -> Cursor {
        Cursor::new(&self.trailer, CURSOR)
    }

    pub(super) fn room(&self) -> Room {
        Room::new(&self.trailer, ROOM, self.doorbells.clone())
    }

    /// Where the sender sleeps.
    pub fn room_bell(&self) -> Bell {
        self.room().bell
    }

    /// A writer that goes on after the last committed record, and rings `bell` for each of its own.
    pub fn writer(&self, bell: Bell, origin: Origin) -> Result<Writer, Damage> {
        // The tail word cannot be trusted: a sender may die between the commit and that store. A
        // receiver that moves on meanwhile changes nothing that the walk reads.
        let tail = self.data.walk(self.cursor().head(), drop)?;
        let gate = LaneGate {
            cursor: self.cursor(),
            tail: self.trailer.word(TAIL),
            head_cache: self.trailer.word(HEAD_CACHE),
        };
        gate.committed(tail);
        Ok(Writer::new(self.data.clone(), tail, Gate::Lane(gate), bell, self.room(), origin))
    }

    /// A reader that goes on from the first message not yet released.
    pub fn reader(&self, origin: Origin) -> Result<Reader, Damage> {
        Reader::new(self.data.clone(), self.cursor(), self.room(), origin)
    }

    /// Whether any message is unread. Nobody may be writing. A damaged lane counts as unread.
    pub fn has_unread(&self) -> bool {
        let mut position = self.cursor().head();
        // Only a few paddings can come in a row. The bound is for a file that has nothing else.
        for _ in 0..64 {
            match super::data::check_position(position).and_then(|position| self.data.record(position)) {
                Ok(None) => return false,
                Ok(Some(record)) if record.is_padding() => position = record.end(),
                _ => break,
            }
        }
        true
    }
}

pub(super) struct LaneGate {
    pub cursor: Cursor,
    tail: Word,
    head_cache: Word,
}

impl LaneGate {
    /// How far the writer may go, given that it needs to reach `end`.
    pub fn free_until(&self, tail: u64, end: u64, capacity: u64) -> u64 {
        // An inspector trusts what lies from the cache on, so that moves in small steps. An Agrona writer
        // that takes over this lane starts from it too.
        let enough = end.max(tail + capacity / 8).saturating_sub(capacity);
        // It never goes back: a predecessor may have written that far into a claim.
        let head = self.cursor.head().min(tail).min(enough.max(self.head_cache.load(Relaxed)));
        self.head_cache.store(head, Relaxed);
        // Pairs with `Data::header` in `Seeker::find`, and with an inspector's read: whoever sees an
        // overwritten byte sees this head.
        fence(Release);
        head + capacity
    }

    #[inline(always)]
    pub fn committed(&self, tail: u64) {
        // Release: pairs with the volatile read in Agrona's `producerPosition`.
        self.tail.store(tail, Release);
    }
}
