//! The sending end of a spool, and where it puts each item.

use std::time::Duration;

use super::Spool;
use super::handle::{RECEIVERS, SENDERS};
use super::layout::{self, LOGS, MESSAGE_EVENT, ROOM_EVENT, SENDER_BYTES};
use super::spill::Spill;
use crate::protocol::mpmc_log::Producer;
use crate::protocol::mpmc_log::layout::RecordHeader;
use crate::protocol::spsc::layout::MAX_POSITION;
use crate::segment::{Awaited, Peer, Role, SlotToken};
use crate::sys::HUGE_PAGE_BYTES;
use crate::wait::{Deadline, EventCount, Poll, Waiter};
use crate::{Error, Result};

/// A buffer starts this small, and doubles by steps of at most the second.
const GROWTH_BYTES: [u64; 2] = [64 << 10, 16 << 20];
/// A buffer grows past this only to hold so many large items.
const BACKLOG_BYTES: u64 = 128 << 20;
const LARGE_ITEMS: u64 = 4;

/// Sends on a [`Spool`].
pub struct SpoolSender {
    producer: Producer,
    peer: Peer,
    spool: Spool,
    index: usize,
    /// How much of the buffer is known to have pages.
    allocated: u64,
    spill: Spill,
    event: EventCount,
    waiter: Waiter,
}

impl Spool {
    /// Attaches a sender.
    pub fn sender(&self) -> Result<SpoolSender> {
        let prepare = |token: &SlotToken| {
            let index = token.slot() - SENDERS.start;
            self.segment.allocate(LOGS, (index + 1) * SENDER_BYTES).map(|()| index)
        };
        let (peer, index) = Peer::replace(&self.segment, Role::Sender, SENDERS, SENDERS, None, prepare)?;
        let producer = Producer::new(&self.queue, peer.token(), |index| self.buffer(index));
        let (tail, (_, file_tail)) = (producer.tail(), producer.file_tail());
        if file_tail >= MAX_POSITION || !(tail | file_tail).is_multiple_of(RecordHeader::ALIGN) {
            return Err(self.segment.corrupt("a log ends at an impossible position"));
        }
        // A predecessor has allocated this much at least.
        let allocated = match producer.buffer().offset(tail) {
            0 => 0,
            offset => (offset + 1).next_multiple_of(GROWTH_BYTES[0]),
        };
        Ok(SpoolSender {
            waiter: self.waiter(ROOM_EVENT).reporting(peer.report(Awaited::Room)),
            peer,
            spool: self.clone(),
            index,
            allocated,
            producer,
            spill: Spill::default(),
            event: self.event(MESSAGE_EVENT),
        })
    }
}

impl SpoolSender {
    /// Sends `parts` as one item. It waits only while the spool holds its most, and then fails with [`Error::Full`].
    pub fn send(&mut self, parts: &[&[u8]], timeout: Option<Duration>) -> Result<()> {
        let (deadline, most) = (Deadline::from(timeout), self.spool.most);
        self.waiter.admit(deadline)?;
        // The copy comes before the wait, and so overlaps with the receivers' work.
        if deadline == Deadline::Now && most != u64::MAX && self.spool.waiting() >= most {
            return Err(Error::Full { kept: 0 });
        }
        let mut bytes = parts.iter().map(|part| part.len() as u64).sum();
        match self.place(RecordHeader::stride(bytes))? {
            Some(start) => {
                self.producer.stage(start, parts);
                until_committed(&mut self.waiter, deadline, || self.producer.commit_staged(most))?;
            }
            None => {
                let mut hasher = crc32fast::Hasher::new();
                parts.iter().for_each(|part| hasher.update(part));
                let checksum = &hasher.finalize().to_le_bytes()[..self.spool.scale().checksum_bytes()];
                bytes += checksum.len() as u64;
                self.send_to_file(&[parts, &[checksum]].concat(), bytes, deadline)?;
            }
        }
        self.event.notify();
        self.spool.count(layout::sent_bytes(self.index), bytes);
        Ok(())
    }

    /// [`Spool::join`], which inspectors then see as this sender's wait.
    pub fn join(&mut self) -> Result<u64> {
        self.spool.join_with(self.spool.waiter(ROOM_EVENT).reporting(self.peer.report(Awaited::Tasks)))
    }

    fn send_to_file(&mut self, parts: &[&[u8]], bytes: u64, deadline: Deadline) -> Result<()> {
        let Self { producer, spool, spill, waiter, .. } = self;
        let (log, start) = producer.file_tail();
        // Usually nobody else is quicker, and this saves a second write.
        let mut written = spool.queue.sent() + 1;
        spill
            .open(&spool.segment, log, start, true)
            .and_then(|()| spill.write(start, RecordHeader { sequence: written, bytes }, parts))
            .map_err(|cause| spool.spill_error(cause))?;
        let mut set_sequence = |sequence| {
            if written != sequence {
                spill.set_sequence(start, sequence).map_err(|cause| spool.spill_error(cause))?;
                written = sequence;
            }
            Ok(())
        };
        let committed = until_committed(waiter, deadline, || {
            producer.commit_in_file(bytes, spool.most, &mut set_sequence)
        });
        match committed {
            Ok(()) => spill.close_after(start, bytes),
            Err(_) => spill.abort(start),
        }
        committed
    }

    /// Where a record can start on the buffer. It goes back to the buffer's start while the backlog is small, and skips
    /// the last lap's records if it catches up with them. So the memory in use follows the backlog.
    fn place(&mut self, stride: u64) -> Result<Option<u64>> {
        let (tail, capacity) = (self.producer.tail(), self.producer.buffer().capacity());
        let offset = self.producer.buffer().offset(tail);
        if offset + stride < self.allocated && self.producer.is_free(tail, stride) {
            return Ok(Some(tail));
        }
        let segment = &self.spool.segment;
        if self.waiter.next_poll() == Poll::Probe {
            segment.probe_unless_monitored(&RECEIVERS)?;
        }
        let backlog = self.producer.reclaim(|slot| segment.state(slot).is_present());
        let lap = tail - offset;
        let mut onward = [offset, self.producer.clear_from()]
            .into_iter()
            .filter(|start| (offset..capacity).contains(start));
        let onward = onward.find(|start| self.producer.is_free(lap + start, stride));
        let next_lap = Some(lap.wrapping_add(capacity))
            .filter(|start| stride < self.allocated && self.producer.is_free(*start, stride));
        Ok(match onward {
            Some(start) if start + stride < self.allocated => Some(lap + start),
            _ if next_lap.is_some() && backlog.saturating_add(stride) <= self.allocated / 2 => next_lap,
            Some(start) if self.grow(start + stride + RecordHeader::ALIGN, stride) => Some(lap + start),
            _ => next_lap,
        })
    }

    /// Allocates at least `needed` bytes of the buffer, unless that would leave little for others.
    fn grow(&mut self, needed: u64, stride: u64) -> bool {
        let [least, largest_step] = GROWTH_BYTES;
        let wanted = needed.max(self.allocated + self.allocated.clamp(least, largest_step));
        let unit = if wanted > HUGE_PAGE_BYTES as u64 { HUGE_PAGE_BYTES as u64 } else { least };
        let wanted = wanted.next_multiple_of(unit).min(self.producer.buffer().capacity());
        let large =
            if self.spool.waiting() < LARGE_ITEMS { stride.saturating_mul(LARGE_ITEMS + 1) } else { 0 };
        let wanted = wanted.min(BACKLOG_BYTES.max(large.next_multiple_of(unit))).max(self.allocated);
        let (segment, from) = (&self.spool.segment, self.allocated - self.allocated % unit);
        let (offset, bytes) =
            (self.spool.scale().buffer(self.index).0 + from as usize, (wanted - from) as usize);
        let has_grown = needed <= wanted
            && segment.can_spare(wanted - self.allocated)
            && segment.allocate(offset, bytes).is_ok();
        if has_grown {
            segment.region().part(offset, bytes).prefault();
            self.allocated = wanted;
        }
        has_grown
    }
}

/// Waits while `commit` finds that the spool holds its most.
#[inline]
fn until_committed(
    waiter: &mut Waiter,
    deadline: Deadline,
    mut commit: impl FnMut() -> Result<bool>,
) -> Result<()> {
    if commit()? {
        return Ok(());
    }
    waiter.until(deadline, |_| Ok(commit()?.then_some(())))?.ok_or(Error::Full { kept: 0 })
}
