//! The lossy end of a broadcast ring. The sender may overwrite a message at any moment, so each is
//! copied to a private lane, and counts only if the horizon then shows that it was whole.

use std::sync::atomic::Ordering::Acquire;

use super::cursor::{Cursor, Progress};
use super::data::{Damage, Record};
use super::layout::lane::TRAILER_BYTES;
use super::{BroadcastRing, Lane, Reader, Writer};
use crate::message::record::{HEADER_BYTES, MAX_ALIGN};
use crate::sys::sync::fence;
use crate::sys::{Origin, Region};

/// How much is copied at a time, beyond one message.
const BATCH_BYTES: u64 = 4096;

pub(crate) struct Follower {
    ring: BroadcastRing,
    /// Only for show.
    cursor: Cursor,
    next: Progress,
    /// Whether the message at `next` was sent before this follower came, and is unwanted.
    skips: bool,
    missed: u64,
    copies: Writer,
}

impl Follower {
    /// The size of the zeroed private memory that [`new`](Self::new) needs.
    pub fn private_bytes(capacity: usize) -> usize {
        capacity + TRAILER_BYTES
    }

    /// A follower, and the reader of its copies. It starts with the next message sent or, if `latest`,
    /// the last one.
    pub fn new(
        ring: BroadcastRing,
        index: usize,
        latest: bool,
        private: &Region,
        origin: Origin,
    ) -> Result<(Self, Reader), Damage> {
        // A dead predecessor may still hold the sender back.
        ring.leave(index);
        let (lane, mark) = (Lane::new(private), ring.mark()?);
        let copies = lane.writer(lane.room_bell(), origin)?;
        let next = Progress { position: mark.position, messages: mark.sequence };
        let skips = mark.is_message && !latest;
        Ok((Self { cursor: ring.cursor(index), ring, next, skips, missed: 0, copies }, lane.reader(origin)?))
    }

    /// How many messages were overwritten before they could be copied.
    pub fn missed(&self) -> u64 {
        self.missed
    }

    /// Copies what is ready, and finds the first copy. `reader` has read all earlier ones.
    pub fn refill(&mut self, reader: &mut Reader) -> Result<Option<Record>, Damage> {
        loop {
            let start = self.copies.position();
            self.copy()?;
            let found = reader.seek()?;
            // If only padding was written, the message behind it may need the space that it took.
            if found.is_some() || self.copies.position() == start {
                return Ok(found);
            }
        }
    }

    /// Only before its first copy does it jump a gap, so `missed` changes exactly where the gap is.
    fn copy(&mut self) -> Result<(), Damage> {
        let (start, mut jumps, mut steps) = (self.copies.position(), 0, 0);
        while self.copies.position() - start < BATCH_BYTES && steps < BATCH_BYTES {
            let record = self.ring.data.record(self.next.position);
            let is_whole = match record {
                Ok(Some(record)) if !record.is_padding() && !self.skips => match self.copy_one(record)? {
                    Some(is_whole) => is_whole,
                    None => break,
                },
                _ => !is_lapped(&self.ring, self.next.position),
            };
            if is_whole {
                let Some(record) = record? else { break };
                let messages = self.next.messages.wrapping_add(u64::from(!record.is_padding()));
                self.next = Progress { position: record.end(), messages };
                self.skips &= record.is_padding();
                steps += 1;
            } else if self.copies.position() == start && jumps < 4 {
                let mark = self.ring.mark()?;
                let lost = mark.sequence.wrapping_sub(self.next.messages);
                self.missed = self.missed.wrapping_add(lost.saturating_sub(self.skips.into()));
                self.next = Progress { position: mark.position, messages: mark.sequence };
                (self.skips, jumps) = (false, jumps + 1);
            } else {
                break;
            }
        }
        if steps > 0 {
            self.cursor.publish(self.next);
        }
        Ok(())
    }

    /// Returns whether the copy was whole, and so committed; or nothing, if there is no room for it.
    fn copy_one(&mut self, record: Record) -> Result<Option<bool>, Damage> {
        let (offset, bytes) = (self.ring.data.offset(record.position) + HEADER_BYTES, record.payload_bytes());
        let align = 1 << (offset | MAX_ALIGN).trailing_zeros();
        if is_lapped(&self.ring, record.position) {
            return Ok(Some(false));
        }
        let too_large = |_| Damage::Record { position: record.position, header: record.header };
        if !self.copies.fits(bytes, align) && !self.copies.make_room(bytes, align).map_err(too_large)? {
            return Ok(None);
        }
        let Some(mut copy) = self.copies.reserve(record.type_id(), bytes, align) else { return Ok(None) };
        self.ring.data.region().load(offset, &mut copy);
        let is_whole = !is_lapped(&self.ring, record.position);
        if is_whole {
            copy.commit(bytes);
        }
        Ok(Some(is_whole))
    }
}

/// Whether what has just been read at `position` may have been overwritten.
fn is_lapped(ring: &BroadcastRing, position: u64) -> bool {
    // Pairs with the release fence in `BroadcastGate::free_until`.
    fence(Acquire);
    ring.horizon() > position + ring.data.capacity()
}
