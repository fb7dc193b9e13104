//! A lane's memory, from which its two ends are made.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::cursor::{Cursor, Room};
use super::data::{Damage, Data, check_position};
use super::layout::lane::{CURSOR, HEAD_CACHE, ROOM, TAIL, TRAILER_BYTES};
use super::{FlowControl, Reader, Tap, Writer};
use crate::message::record::{HEADER_BYTES, Header, PADDING};
use crate::segment::SlotToken;
use crate::sys::sync::fence;
use crate::sys::{Region, Word};
use crate::wait::{EventCount, WakePollers};

#[derive(Clone)]
pub(crate) struct Lane {
    pub(in crate::protocol) data: Data,
    trailer: Region,
    sender_slot: usize,
    receiver_slot: usize,
    wake_pollers: Option<WakePollers>,
}

impl Lane {
    /// `region` is the data and the trailer. Only the holders of these slots can make its ends.
    pub fn new(region: &Region, sender_slot: usize, receiver_slot: usize) -> Self {
        let capacity = region.len() - TRAILER_BYTES;
        Self {
            data: Data::new(region.part(0, capacity)),
            trailer: region.part(capacity, TRAILER_BYTES),
            sender_slot,
            receiver_slot,
            wake_pollers: None,
        }
    }

    /// Lets a sender that waits for room do so in epoll.
    pub fn waking_pollers(self, wake_pollers: WakePollers) -> Self {
        Self { wake_pollers: Some(wake_pollers), ..self }
    }

    pub(in crate::protocol) fn cursor(&self) -> Cursor {
        Cursor::new(&self.trailer, CURSOR)
    }

    pub(in crate::protocol) fn room(&self) -> Room {
        Room::new(&self.trailer, ROOM, self.wake_pollers.clone())
    }

    /// Where the sender sleeps.
    pub fn room_event(&self) -> EventCount {
        self.room().event
    }

    /// A writer that goes on after the last committed record, and notifies `event` of each of its own.
    pub fn writer<F: FlowControl + From<LaneFlow>>(
        &self,
        token: &SlotToken,
        event: EventCount,
    ) -> Result<Writer<F>, Damage> {
        let ownership = token.own(self.sender_slot, &self.trailer, TAIL);
        // The tail word cannot be trusted: a sender may die between the commit and that store. A
        // receiver that moves on meanwhile changes nothing that the walk reads.
        let tail = self.data.walk(self.cursor().head(), drop)?;
        let mut flow = LaneFlow {
            cursor: self.cursor(),
            tail: self.trailer.word(TAIL),
            head_cache: self.trailer.word(HEAD_CACHE),
        };
        flow.committed(tail, tail);
        Ok(Writer::new(ownership, token.origin(), self.data.clone(), tail, flow.into(), event, self.room()))
    }

    /// A reader that goes on from the first message not yet released.
    pub fn reader(&self, token: &SlotToken) -> Result<Reader, Damage> {
        let ownership = token.own(self.receiver_slot, &self.trailer, CURSOR);
        Reader::new(ownership, token.origin(), self.data.clone(), self.cursor(), self.room())
            .map(Reader::evicting)
    }

    /// Where the committed records end, and what stands there, if an Agrona writer has begun another. That moves the tail first, and
    /// gives a claim a negative length.
    pub fn unfinished(&self) -> Result<Option<(u64, Header)>, Damage> {
        let end = self.data.walk(self.cursor().head(), drop)?;
        let (tail, header) = (self.trailer.word(TAIL).load(Relaxed), self.data.header(end));
        Ok((!header.is_ready() && tail != end).then_some((end, header)))
    }

    /// Drops an [unfinished](Self::unfinished) record, whose writer has died.
    pub fn drop_unfinished(&self, (end, header): (u64, Header)) -> Result<(), Damage> {
        if header.length() == 0 {
            self.trailer.word(TAIL).store(end, Relaxed);
            return Ok(());
        }
        let bytes = (header.length().unsigned_abs() as usize).saturating_sub(HEADER_BYTES);
        let padding = Header::committed(PADDING, bytes);
        if !padding.is_valid((self.data.lap_end(end) - end) as usize) {
            return Err(Damage::Record { position: end, header });
        }
        // Release: pairs with `Data::header`, as a commit does.
        let _ = self.data.header_word(end).compare_exchange(header.0, padding.0, Release, Relaxed);
        Ok(())
    }

    pub fn tap(&self) -> Tap {
        Tap { data: self.data.clone(), room: self.room(), bound: self.trailer.word(HEAD_CACHE), lag: 0 }
    }

    /// Where the first unread record starts.
    #[cfg(feature = "recording")]
    pub fn head(&self) -> u64 {
        self.cursor().head()
    }

    /// Whether a message of this type is unread. A damaged lane counts as having one.
    pub fn has_unread_of(&self, type_id: i32) -> bool {
        let cursor = self.cursor();
        !matches!(self.data.find_type(type_id, || cursor.head()), Ok((false, _)))
    }

    /// Whether any message is unread. Nobody may be writing. A damaged lane counts as unread.
    pub fn has_unread(&self) -> bool {
        let mut position = self.cursor().head();
        // Only a few paddings can come in a row. The bound is for a file that has nothing else.
        for _ in 0..64 {
            match check_position(position).and_then(|position| self.data.record(position)) {
                Ok(None) => return false,
                Ok(Some(record)) if record.is_padding() => position = record.end(),
                _ => break,
            }
        }
        true
    }
}

/// A lane's writer stays within a lap of the one receiver.
pub(crate) struct LaneFlow {
    cursor: Cursor,
    tail: Word,
    head_cache: Word,
}

// SAFETY: `free_until` gives at most a lap past the head, which `Cursor::head` has acquired.
unsafe impl FlowControl for LaneFlow {
    fn free_until(&mut self, tail: u64, end: u64, capacity: u64, held: u64) -> u64 {
        // An inspector trusts what lies from the cache on, so that moves in small steps. An Agrona writer
        // that takes over this lane starts from it too.
        let enough = end.max(tail + capacity / 8).saturating_sub(capacity);
        // It never goes back: a predecessor may have written that far into a claim.
        let head = self.cursor.head().min(tail).min(enough.min(held).max(self.head_cache.load(Relaxed)));
        self.head_cache.store(head, Relaxed);
        // Pairs with `Data::header` in `TaskReader::find`, and with an inspector's read: whoever sees an
        // overwritten byte sees this head.
        fence(Release);
        head + capacity
    }

    #[inline(always)]
    fn committed(&mut self, _start: u64, end: u64) {
        // Release: pairs with the volatile read in Agrona's `producerPosition`.
        self.tail.store(end, Release);
    }

    fn slowest(&self) -> Option<(usize, u64)> {
        Some((0, self.cursor.head()))
    }

    fn kept(&self, _receiver: usize) -> u64 {
        self.cursor.kept()
    }
}
