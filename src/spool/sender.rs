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
    /// How much of the shelf is known to have pages.
    allocated: u64,
    /// Of the shelf's trail, and of the files'.
    tails: [u64; 2],
    /// On the shelf, nothing before this is needed. It may be stale, and so too low.
    free: u64,
    /// The last lap had no record from this offset on.
    clear_from: u64,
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
        if tails[1] >= MAX_POSITION || tails.iter().any(|tail| !tail.is_multiple_of(Stamped::ALIGN)) {
            return Err(self.segment.corrupt("a trail ends at an impossible position"));
        }
        // A predecessor has allocated this much at least.
        let allocated = Some(shelf.offset(tails[0]))
            .filter(|offset| *offset > 0)
            .map_or(0, |offset| (offset + 1).next_multiple_of(GROWTH_BYTES[0]));
        Ok(SpoolSender {
            waiter: self.waiter(ROOM_BELL).signing(peer.sign(), Awaited::Room as u64),
            _peer: peer,
            spool: self.clone(),
            index,
            allocated,
            free: tails[0].wrapping_sub(shelf.capacity()),
            clear_from: shelf.capacity(),
            shelf,
            tails,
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
        let Self { spool, index, shelf, tails, clear_from, spill, bell, waiter, .. } = self;
        let (kind, start) = place.map_or((1, tails[1]), |start| (0, start));
        let (trail, mut written) = (2 * *index + kind, 0);
        if kind == 1 {
            written = spool.stamps.sent() + 1;
            let opened = spill.open(&spool.segment, trail, start, true);
            let spilled = opened.and_then(|()| spill.write(start, Stamped { stamp: written, bytes }, parts));
            spilled.map_err(|cause| spool.spill_error(cause))?;
        } else {
            if start != tails[0] {
                shelf.pad(tails[0], start);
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
        let end = start.wrapping_add(stride);
        let mut commit = |_| Ok(spool.stamps.commit(trail, end, most, &mut stamp)?.then_some(()));
        let committed = match commit(Look::Glance) {
            Ok(None) => waiter.until(patience, commit),
            committed => committed,
        };
        if kind == 1 && !matches!(committed, Ok(Some(()))) {
            spill.abort(start);
        }
        committed?.ok_or(Error::Full { kept: 0 })?;
        if kind == 0 && shelf.offset(start) < shelf.offset(tails[0]) {
            *clear_from = shelf.offset(tails[0]) + Stamped::ALIGN;
        }
        tails[kind] = end;
        bell.ring();
        if kind == 1 {
            spill.close_after(start, bytes);
        }
        Ok(())
    }

    /// Whether a record may start here, in the tail's lap or at the start of the next. Room for the header of
    /// padding is left after it.
    fn is_free(&self, start: u64, stride: u64) -> bool {
        start.wrapping_sub(self.free).saturating_add(stride) < self.shelf.capacity()
            || self.shelf.offset(start) >= self.clear_from
    }

    /// Where a record can start on the shelf. It goes back to the shelf's start while the backlog is small, and skips
    /// the last lap's records if it catches up with them. So the memory in use follows the backlog.
    fn place(&mut self, stride: u64) -> Result<Option<u64>> {
        let (tail, capacity) = (self.tails[0], self.shelf.capacity());
        let offset = self.shelf.offset(tail);
        if offset + stride < self.allocated && self.is_free(tail, stride) {
            return Ok(Some(tail));
        }
        let Spool { segment, stamps, .. } = &self.spool;
        if self.waiter.next_look() == Look::Probe {
            segment.probe(&RECEIVERS)?;
        }
        self.free = stamps.free(2 * self.index, RECEIVERS.filter(|&slot| segment.state(slot).is_present()));
        let (lap, backlog) = (tail - offset, tail.wrapping_sub(self.free));
        let mut onward =
            [offset, self.clear_from].into_iter().filter(|start| (offset..capacity).contains(start));
        let onward = onward.find(|start| self.is_free(lap + start, stride));
        let next_lap = Some(lap.wrapping_add(capacity))
            .filter(|start| stride < self.allocated && self.is_free(*start, stride));
        Ok(match onward {
            Some(start) if start + stride < self.allocated => Some(lap + start),
            _ if next_lap.is_some() && backlog.saturating_add(stride) <= self.allocated / 2 => next_lap,
            Some(start) if self.grow(start + stride + Stamped::ALIGN) => Some(lap + start),
            _ => next_lap,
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
