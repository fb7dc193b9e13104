//! The lossy end of a broadcast ring. The sender may overwrite a message at any moment, so each is
//! copied to a private lane, and counts only if the tail intent then shows that it was whole.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::layout::Latest;
use super::{BroadcastRing, Joined};
use crate::message::record::{HEADER_BYTES, MAX_ALIGN};
use crate::protocol::spsc::cursor::{Cursor, ReadPosition};
use crate::protocol::spsc::layout::cursor::{MISSED, UNREAD_FROM};
use crate::protocol::spsc::layout::lane::TRAILER_BYTES;
use crate::protocol::spsc::{Damage, Lane, LaneFlow, Reader, Record, Sampler, Stamp, Writer, with_footer};
use crate::segment::{Ownership, SlotToken};
use crate::sys::Region;

/// How much is copied at a time, beyond one message.
const BATCH_BYTES: u64 = 4096;
/// After being lapped this often in one call, a receiver returns, so that its caller can time out.
const MAX_JUMPS: u32 = 4;

pub(crate) struct CopyingReceiver {
    ring: BroadcastRing,
    /// It holds nobody back.
    cursor: Cursor,
    _ownership: Ownership,
    next: ReadPosition,
    /// Messages that start before this were sent before it came, and are unwanted.
    skip_until: u64,
    missed: u64,
    copies: Writer<LaneFlow>,
    /// How many messages it has put there.
    copied: u64,
    sampler: Option<Sampler>,
    /// The last that was sampled, at its copy's position.
    stamp: Option<Stamp>,
}

impl CopyingReceiver {
    /// The size of the private memory that [`new`](Self::new) needs.
    pub fn private_bytes(capacity: usize) -> usize {
        capacity + TRAILER_BYTES
    }

    /// A receiver, and the reader of its copies. `private` comes from [`SlotToken::private`].
    pub fn new(
        ring: BroadcastRing,
        joined: Joined,
        private: (SlotToken, Region),
    ) -> Result<(Self, Reader), Damage> {
        let (private_token, memory) = private;
        let lane = Lane::new(&memory, private_token.slot(), private_token.slot());
        let mut receiver = Self {
            ring,
            cursor: joined.cursor,
            _ownership: joined.ownership,
            next: joined.start,
            skip_until: joined.skip_until,
            missed: 0,
            copied: 0,
            sampler: None,
            stamp: None,
            copies: lane.writer(&private_token, lane.room_event())?,
        };
        receiver.copy(0)?;
        Ok((receiver, lane.reader(&private_token)?))
    }

    /// A message counts as received when it is copied.
    pub fn sample(&mut self, sampler: Option<Sampler>) {
        self.sampler = sampler;
    }

    /// What turns the count of messages that its reader has passed into a sequence.
    pub fn sequence_offset(&self) -> u64 {
        self.next.messages.wrapping_sub(self.copied)
    }

    fn skips(&self) -> bool {
        self.next.position < self.skip_until
    }

    /// Goes on from the latest counter. Returns how many wanted messages that leaves out.
    fn jump(&mut self, latest: Latest) -> u64 {
        let unwanted = u64::from(self.skips());
        let next = ReadPosition { position: latest.position, messages: latest.sequence };
        next.messages.wrapping_sub(std::mem::replace(&mut self.next, next).messages).saturating_sub(unwanted)
    }

    /// Drops all that is unread but the newest message. Returns how many that was.
    pub fn skip_to_latest(&mut self, reader: &mut Reader) -> Result<u64, Damage> {
        let latest = self.ring.control.latest()?;
        if latest.position + u64::from(latest.is_message) <= self.next.position {
            return reader.skip_all_but(1);
        }
        Ok(reader.skip_all_but(0)?.wrapping_add(self.jump(latest)))
    }

    fn publish_unread(&self) {
        // Release: pairs with `Control::oldest_unread`.
        self.cursor.word::<UNREAD_FROM>().store(self.next.position + 1, Release);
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
            reader.copied_stamp = self.stamp;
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
        while (self.copies.position() - start < batch_bytes || self.skips()) && steps < BATCH_BYTES {
            if self.copies.position() == start {
                self.publish_unread();
            }
            let record = self.ring.data.record(self.next.position);
            let is_whole = match record {
                Ok(Some(record)) if !record.is_padding() && !self.skips() => match self.copy_one(record)? {
                    Some(is_whole) => is_whole,
                    None => break,
                },
                _ => !self.ring.is_lapped(self.next.position),
            };
            if is_whole {
                let Some(record) = record? else { break };
                let messages = self.next.messages.wrapping_add(u64::from(!record.is_padding()));
                self.next = ReadPosition { position: record.end(), messages };

                steps += 1;
            } else if self.copies.position() == start && jumps < MAX_JUMPS {
                let lost = self.jump(self.ring.control.latest()?);
                self.missed = self.missed.wrapping_add(lost);
                self.cursor.word::<MISSED>().fetch_add(lost, Relaxed);
                jumps += 1;
            } else {
                break;
            }
        }
        if steps > 0 {
            self.cursor.publish(self.next);
            if self.copies.position() == start {
                self.publish_unread();
            }
        }
        Ok(())
    }

    /// Returns whether the copy was whole, and so committed; or nothing, if there is no room for it.
    fn copy_one(&mut self, record: Record) -> Result<Option<bool>, Damage> {
        let (offset, bytes) = (self.ring.data.offset(record.position) + HEADER_BYTES, record.payload_bytes());
        let align = 1 << (offset | MAX_ALIGN).trailing_zeros();
        if self.ring.is_lapped(record.position) {
            return Ok(Some(false));
        }
        let too_large = |_| Damage::Record { position: record.position, header: record.header };
        let sampled = self.sampler.as_mut().and_then(|sampler| {
            sampler.observe(record.position);
            sampler.stamp_at(record.position)
        });
        let stamp =
            self.ring.data.footer(record).filter(|_| with_footer(bytes) <= self.copies.max_payload_bytes());
        let room = if stamp.is_some() { with_footer(bytes) } else { bytes };
        if !self.copies.fits(room, align) && !self.copies.make_room(room, align).map_err(too_large)? {
            return Ok(None);
        }
        self.stamp =
            sampled.map(|time_ns| Stamp { position: self.copies.position(), time_ns }).or(self.stamp);
        let Some(mut copy) = self.copies.reserve_in_place(record.type_id(), room, align) else {
            return Ok(None);
        };
        self.ring.data.region().load(offset, &mut copy[..bytes]);
        let is_whole = !self.ring.is_lapped(record.position);
        self.copied = self.copied.wrapping_add(is_whole.into());
        match stamp {
            _ if !is_whole => {}
            None => copy.commit(bytes),
            Some(stamp) => {
                drop(copy);
                // The claim has left the payload where it is.
                self.copies.write_with_footer(record.type_id(), (bytes, align), stamp, |_| {});
            }
        }
        Ok(Some(is_whole))
    }
}
