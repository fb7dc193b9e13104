//! The sending end of a spool, and where it puts each item.

use std::time::Duration;

use super::Spool;
use super::handle::{RECEIVERS, SENDERS};
use super::layout::{self, MESSAGE_BELL, ROOM_BELL, SENDER_BYTES, TRAILS};
use super::spill::Spill;
use crate::ring::layout::MAX_POSITION;
use crate::ring::{Bell, Look, Patience, Shelf, Stamped, Waiter};
use crate::segment::{Awaited, Peer, Role};
use crate::sys::HUGE_PAGE_BYTES;
use crate::{Error, Result};

/// A shelf starts this small, and doubles by steps of at most the second.
const GROWTH_BYTES: [u64; 2] = [64 << 10, 16 << 20];

/// Sends on a [`Spool`].
pub struct SpoolSender {
    _peer: Peer,
    spool: Spool,
    index: usize,
    shelf: Shelf,
    /// How much of the shelf has pages. The tail's offset is below it, unless both are zero.
    allocated: u64,
    /// Of the shelf's trail, and of the files'.
    tails: [u64; 2],
    /// On the shelf, nothing before this is needed. It may be stale, and so too low.
    free: u64,
    spill: Spill,
    bell: Bell,
    waiter: Waiter,
}

impl Spool {
    /// Attaches a sender.
    pub fn sender(&self) -> Result<SpoolSender> {
        let prepare = |slot: usize| {
            let index = slot - SENDERS.start;
            self.segment.allocate(TRAILS, (index + 1) * SENDER_BYTES).map(|()| index)
        };
        let (peer, index) = Peer::join(&self.segment, Role::Sender, SENDERS, prepare)?;
        let (tails, shelf) = ([0, 1].map(|kind| self.stamps.resume(2 * index + kind)), self.shelf(index));
        if tails.iter().any(|tail| *tail >= MAX_POSITION || !tail.is_multiple_of(Stamped::ALIGN)) {
            return Err(self.segment.corrupt("a trail ends at an impossible position"));
        }
        // A predecessor has allocated this much at least.
        let allocated = if tails[0] == 0 { 0 } else { shelf.offset(tails[0]) + Stamped::ALIGN };
        Ok(SpoolSender {
            waiter: self.waiter(ROOM_BELL).signing(peer.sign(), Awaited::Room as u64),
            _peer: peer,
            spool: self.clone(),
            index,
            shelf,
            allocated,
            tails,
            free: 0,
            spill: Spill::default(),
            bell: self.bell(MESSAGE_BELL),
        })
    }
}

impl SpoolSender {
    /// Sends `parts` as one item. It waits only while the spool holds its most, and then fails with [`Error::Full`].
    pub fn send(&mut self, parts: &[&[u8]], timeout: Option<Duration>) -> Result<()> {
        let (patience, most) = (Patience::from(timeout), self.spool.most);
        self.waiter.admit(patience)?;
        // The copy comes before the wait, and so overlaps with the receivers' work.
        if patience == Patience::None && most != u64::MAX && self.spool.waiting() >= most {
            return Err(Error::Full { kept: 0 });
        }
        let bytes = parts.iter().map(|part| part.len() as u64).sum();
        let (stride, place) = (Stamped::stride(bytes), self.place(Stamped::stride(bytes))?);
        let Self { spool, index, shelf, tails, spill, bell, waiter, .. } = self;
        let (kind, start) = place.map_or((1, tails[1]), |start| (0, start));
        let (trail, mut written) = (2 * *index + kind, 0);
        if kind == 1 {
            written = spool.stamps.sent() + 1;
            let opened = spill.open(&spool.segment, trail, start, true);
            let spilled = opened.and_then(|()| spill.write(start, Stamped { stamp: written, bytes }, parts));
            spilled.map_err(|cause| spool.spill_error(cause))?;
        } else {
            if start != tails[0] {
                shelf.pad(tails[0]);
            }
            shelf.write(start, parts);
        }
        let mut stamp = |stamp| {
            if kind == 0 {
                shelf.stamp(start, stamp);
            } else if written != stamp {
                spill.stamp(start, stamp).map_err(|cause| spool.spill_error(cause))?;
            }
            written = stamp;
            Ok(())
        };
        let mut commit = |_| Ok(spool.stamps.commit(trail, start + stride, most, &mut stamp)?.then_some(()));
        if commit(Look::Glance)?.is_none() {
            waiter.until(patience, commit)?.ok_or(Error::Full { kept: 0 })?;
        }
        tails[kind] = start + stride;
        bell.ring();
        if kind == 1 {
            spill.close_after(start, bytes);
        }
        Ok(())
    }

    /// Where a record can start on the shelf. It goes back to the shelf's start while the backlog is small, so the
    /// memory in use follows the backlog.
    fn place(&mut self, stride: u64) -> Result<Option<u64>> {
        let (tail, capacity) = (self.tails[0], self.shelf.capacity());
        let end = self.shelf.offset(tail) + stride;
        if end < self.allocated && tail + stride <= self.free + capacity {
            return Ok(Some(tail));
        }
        let Spool { segment, stamps, .. } = &self.spool;
        if self.waiter.next_look() == Look::Probe {
            segment.probe(&RECEIVERS)?;
        }
        let hands = segment.used(&RECEIVERS).filter(|&slot| segment.state(slot).is_present());
        self.free = stamps.free(2 * self.index, hands).min(tail);
        let is_free = |start: u64| start + stride <= self.free + capacity;
        let next_lap = tail - self.shelf.offset(tail) + capacity;
        let (can_stay, can_wrap) = (is_free(tail), is_free(next_lap) && stride < self.allocated);
        Ok(if end < self.allocated {
            can_stay.then_some(tail)
        } else if can_wrap && tail - self.free + stride <= self.allocated / 2 {
            Some(next_lap)
        } else if can_stay && self.grow(end + Stamped::ALIGN) {
            Some(tail)
        } else {
            can_wrap.then_some(next_lap)
        })
    }

    /// Allocates at least `needed` bytes of the shelf, unless that would leave little for others.
    fn grow(&mut self, needed: u64) -> bool {
        let [least, largest_step] = GROWTH_BYTES;
        let wanted = needed.max(self.allocated + self.allocated.clamp(least, largest_step));
        let unit = if wanted > HUGE_PAGE_BYTES as u64 { HUGE_PAGE_BYTES as u64 } else { least };
        let wanted = wanted.next_multiple_of(unit).min(self.shelf.capacity());
        let (segment, from) = (&self.spool.segment, self.allocated - self.allocated % unit);
        let (offset, bytes) = (layout::shelf(self.index).0 + from as usize, (wanted - from) as usize);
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
