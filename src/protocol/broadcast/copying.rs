//! The lossy end of a broadcast ring. The sender may overwrite a message at any moment, so each is
//! copied to a private lane, and counts only if the tail intent then shows that it was whole.

use std::sync::atomic::Ordering::Acquire;

use super::BroadcastRing;
use crate::message::record::{HEADER_BYTES, MAX_ALIGN};
use crate::protocol::spsc::cursor::{Cursor, ReadPosition};
use crate::protocol::spsc::layout::lane::TRAILER_BYTES;
use crate::protocol::spsc::{Damage, Lane, LaneFlow, Reader, Record, Writer};
use crate::segment::{Ownership, SlotToken};
use crate::sys::Region;
use crate::sys::sync::fence;

/// How much is copied at a time, beyond one message.
const BATCH_BYTES: u64 = 4096;
/// After being lapped this often in one call, a receiver returns, so that its caller can time out.
const MAX_JUMPS: u32 = 4;

pub(crate) struct CopyingReceiver {
    ring: BroadcastRing,
    /// Only inspectors read it.
    cursor: Cursor,
    _ownership: Ownership,
    next: ReadPosition,
    /// Whether the message at `next` was sent before this copying receiver came, and is unwanted.
    skips: bool,
    missed: u64,
    copies: Writer<LaneFlow>,
}

impl CopyingReceiver {
    /// The size of the private memory that [`new`](Self::new) needs.
    pub fn private_bytes(capacity: usize) -> usize {
        capacity + TRAILER_BYTES
    }

    /// A receiver, and the reader of its copies. It starts with the next message sent or, if `from_latest`,
    /// the last one. `private` comes from [`SlotToken::private`].
    pub fn new(
        ring: BroadcastRing,
        token: &SlotToken,
        from_latest: bool,
        private: (SlotToken, Region),
    ) -> Result<(Self, Reader), Damage> {
        // A dead predecessor may still hold the sender back.
        ring.leave(token);
        let (cursor, ownership) = ring.own_cursor(token);
        let (private_token, memory) = private;
        let lane = Lane::new(&memory, private_token.slot(), private_token.slot());
        let latest = ring.latest()?;
        let receiver = Self {
            ring,
            cursor,
            _ownership: ownership,
            next: ReadPosition { position: latest.position, messages: latest.sequence },
            skips: latest.is_message && !from_latest,
            missed: 0,
            copies: lane.writer(&private_token, lane.room_event())?,
        };
        Ok((receiver, lane.reader(&private_token)?))
    }

    /// How many messages were overwritten before they could be copied.
    pub fn missed(&self) -> u64 {
        self.missed
    }

    /// Copies what is ready, and finds the first copy. `reader` has read all earlier ones.
    pub fn refill(&mut self, reader: &mut Reader) -> Result<Option<Record>, Damage> {
        loop {
            let start = self.copies.position();
            self.copy(BATCH_BYTES)?;
            let found = reader.seek()?;
            // If only padding was written, the message behind it may need the space that it took.
            if found.is_some() || self.copies.position() == start {
                return Ok(found);
            }
        }
    }

    /// As [`refill`](Self::refill), with the smallest batch.
    #[cfg(all(test, loom))]
    pub(super) fn refill_one(&mut self, reader: &mut Reader) -> Result<Option<Record>, Damage> {
        self.copy(1)?;
        reader.seek()
    }

    /// Only before its first copy does it jump a gap, so `missed` changes exactly where the gap is.
    fn copy(&mut self, batch_bytes: u64) -> Result<(), Damage> {
        let start = self.copies.position();
        let mut jumps = 0;
        let mut steps = 0;
        while self.copies.position() - start < batch_bytes && steps < BATCH_BYTES {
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
                self.next = ReadPosition { position: record.end(), messages };
                self.skips &= record.is_padding();
                steps += 1;
            } else if self.copies.position() == start && jumps < MAX_JUMPS {
                let latest = self.ring.latest()?;
                let lost = latest.sequence.wrapping_sub(self.next.messages);
                self.missed = self.missed.wrapping_add(lost.saturating_sub(self.skips.into()));
                self.next = ReadPosition { position: latest.position, messages: latest.sequence };
                self.skips = false;
                jumps += 1;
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
        let Some(mut copy) = self.copies.reserve_in_place(record.type_id(), bytes, align) else {
            return Ok(None);
        };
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
    // Pairs with the release fence in `BroadcastFlow::free_until`.
    fence(Acquire);
    ring.tail_intent() > position + ring.data.capacity()
}
