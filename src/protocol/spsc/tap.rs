//! A recorder's view of a ring: it copies records with no cursor of the ring's own, and then checks that they were whole.
//!
//! The check is a seqlock's. The writer says from where nothing is overwritten (a lane's cache of the head; a lap before a broadcast's tail
//! intent) before it overwrites anything earlier, with a release fence that pairs with the acquire fence here.
//!
//! A **hold** makes that never fail. While its word is on, the writer treats the recorder's head like a receiver's. No reference into the
//! ring depends on it, so a writer that misses it for a moment causes a gap that the recorder sees, and no harm. The recorder holds a file lock too,
//! and a writer that must wait turns off the hold of a dead one. The word has a count, so that this cannot turn off a successor's.

#![cfg_attr(
    any(loom, not(feature = "recording")),
    allow(dead_code, reason = "the models and the writer use a part")
)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::cursor::Room;
use super::data::{Damage, Data, check_position};
use crate::message::record::MAX_ALIGN;
use crate::sys::Word;
use crate::sys::sync::fence;

/// Bit 0 is set while a recorder holds the writers back. Bits 1 to 31 count recorders, and the high half is the last one's pid.
#[derive(Clone)]
pub(crate) struct Hold(pub Word);

impl Hold {
    /// The recorder's pid, while it is on.
    #[inline]
    pub fn holder(&self) -> Option<u32> {
        // Acquire: pairs with `turn_on`, so the recorder's heads are its own.
        Some(self.0.load(Acquire)).filter(|word| word & 1 == 1).map(|word| (word >> 32) as u32)
    }

    /// For the holder of the lock.
    pub fn turn_on(&self, pid: u32) {
        let count = (self.0.load(Relaxed) as u32).wrapping_add(2) | 1;
        // Release: pairs with `holder`.
        self.0.store(u64::from(pid) << 32 | u64::from(count), Release);
    }

    pub fn turn_off(&self) {
        self.0.fetch_and(!1, Relaxed);
    }

    /// Returns whether it is still on.
    pub fn drop_if_dead<E>(&self, is_locked: impl FnOnce() -> Result<bool, E>) -> Result<bool, E> {
        let word = self.0.load(Relaxed);
        Ok(word & 1 == 1
            && (is_locked()? || self.0.compare_exchange(word, word & !1, Relaxed, Relaxed).is_err()))
    }
}

/// A recorder's head in one ring, and the hold that makes it count.
#[derive(Clone)]
pub(crate) struct RecorderHead {
    pub hold: Hold,
    pub head: Word,
}

impl RecorderHead {
    pub fn get(&self) -> Option<u64> {
        // Acquire: pairs with `Tap::release`.
        self.hold.holder().map(|_| self.head.load(Acquire))
    }
}

/// Records that lie side by side in a ring.
#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    /// Past any long padding.
    pub start: u64,
    pub end: u64,
    pub messages: u64,
    /// Where the last message starts.
    pub last: u64,
}

/// A ring's memory, for copying.
pub(crate) struct Tap {
    pub(in crate::protocol) data: Data,
    pub(in crate::protocol) room: Room,
    /// Nothing is overwritten from `bound` less `lag` on.
    pub(in crate::protocol) bound: Word,
    pub(in crate::protocol) lag: u64,
}

impl Tap {
    pub fn capacity(&self) -> usize {
        self.data.capacity() as usize
    }

    /// Whether all that has just been read from `position` on was whole.
    pub fn is_intact(&self, position: u64) -> bool {
        // Pairs with the release fence in each `FlowControl::free_until`.
        fence(Acquire);
        self.bound.load(Relaxed).saturating_sub(self.lag) <= position
    }

    /// Whether [`scan`](Self::scan) has anything to say.
    #[inline]
    pub fn is_ready(&self, position: u64) -> bool {
        self.data.header(position).is_ready() || !self.is_intact(position)
    }

    /// The committed records from `position` on, until a lap ends or either bound is reached. `note` hears of each change of type.
    /// Nothing, if they have been overwritten.
    #[inline]
    pub fn scan(
        &self,
        position: u64,
        max_bytes: u64,
        max_messages: u64,
        mut note: impl FnMut(i32),
    ) -> Result<Option<Span>, Damage> {
        let start = check_position(position)?;
        let (mut span, mut type_id) = (Span { start, end: start, messages: 0, last: start }, 0);
        let mut stop = (start + max_bytes).min(self.data.lap_end(start));
        let scanned = loop {
            let record = match self.data.record(span.end) {
                Ok(Some(record)) => record,
                ended => break ended,
            };
            if record.is_padding() {
                let is_long = record.payload_bytes() >= MAX_ALIGN;
                if span.messages == 0 && record.end() - start <= self.data.capacity() {
                    (span.start, span.end) = (record.end(), record.end());
                    stop = (span.start + max_bytes).min(self.data.lap_end(span.start));
                    continue;
                } else if is_long || span.messages == 0 || record.end() > self.data.lap_end(span.start) {
                    break Ok(None);
                }
            } else if span.messages == max_messages || span.end >= stop {
                break Ok(None);
            } else {
                if record.type_id() != type_id {
                    type_id = record.type_id();
                    note(type_id);
                }
                (span.last, span.messages) = (span.end, span.messages + 1);
            }
            span.end = record.end();
        };
        if self.is_intact(position) { scanned.map(|_| Some(span)) } else { Ok(None) }
    }

    /// Appends the span's bytes. Returns false, with nothing appended, if they have been overwritten.
    #[cfg(all(feature = "recording", not(loom)))]
    pub fn copy(&self, span: Span, into: &mut Vec<u8>) -> bool {
        let before = into.len();
        self.data.region().append_to(self.data.offset(span.start), (span.end - span.start) as usize, into);
        self.is_intact(span.start) || {
            into.truncate(before);
            false
        }
    }

    /// Whether a record from `position` on may have this type.
    pub fn has_type(&self, type_id: i32, position: impl Fn() -> u64) -> bool {
        !matches!(self.data.find_type(type_id, position), Ok((false, _)))
    }

    /// Lets the writer overwrite what lies before `position`.
    pub fn release(&self, recorder: &RecorderHead, position: u64) {
        let before = recorder.head.load(Relaxed).min(position);
        // Release: pairs with `RecorderHead::get`, so the copy is over before any overwriting.
        recorder.head.store(position, Release);
        self.room.head_moved(before, position);
    }
}
