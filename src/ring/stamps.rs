//! One order for the records of many trails, each with one sender, which many receivers take.
//!
//! A sender commits a record by raising the count of those sent, whose new value is the record's stamp. A receiver
//! takes it by raising the count of those taken to that stamp. Each is one compare-and-swap, and whatever follows
//! it can be done by anyone, so a peer that is killed or stopped holds nobody up.
//!
//! Padding may skip most of a lap, so positions grow fast, and wrap.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::layout::stamps::{HAND_BYTES, HANDS, SENT, TAKEN, TRAIL_BITS, hand, trail};
use crate::Result;
use crate::sys::Region;
use crate::sys::sync::{AtomicU64, fence};

const TRAIL_MASK: u64 = (1 << TRAIL_BITS) - 1;
const HOLDING: u64 = 1 << TRAIL_BITS;
/// Puts a position, which is a multiple of 64, just above `HOLDING`.
const HELD_SHIFT: u32 = TRAIL_BITS + 1 - Stamped::ALIGN.ilog2();

/// A record's header. Padding has the stamp 0.
#[derive(Clone, Copy)]
pub(crate) struct Stamped {
    pub stamp: u64,
    pub bytes: u64,
}

impl Stamped {
    pub const BYTES: u64 = 16;
    pub const ALIGN: u64 = 64;

    /// The room that a record takes.
    pub fn stride(bytes: u64) -> u64 {
        (bytes + Self::BYTES).next_multiple_of(Self::ALIGN)
    }
}

/// Where the records are kept.
pub(crate) trait Trails {
    /// The header at `position`. It may have been overwritten, and then a failure is ignored.
    fn header(&mut self, trail: usize, position: u64) -> Result<Stamped>;
    /// This receiver has moved the head of `trail`.
    fn passed(&mut self, trail: usize, from: u64, to: u64);
    /// No trail has the record with this stamp.
    fn missing(&self, stamp: u64) -> crate::Error;
}

/// A receiver's place, and what it remembers.
pub(crate) struct Hand {
    index: usize,
    /// It may be stale, and so too low.
    sent: u64,
    /// The trail of the last record.
    trail: usize,
}

/// A record that a receiver has taken. It is not overwritten before [`Stamps::release`].
#[derive(Clone, Copy)]
pub(crate) struct Found {
    pub trail: usize,
    pub position: u64,
    pub bytes: u64,
}

#[derive(Clone)]
pub(crate) struct Stamps {
    control: Region,
    trails: Region,
}

impl Stamps {
    pub fn new(control: Region, trails: Region) -> Self {
        Self { control, trails }
    }

    fn word(&self, index: usize, field: usize) -> &AtomicU64 {
        self.trails.atomic(index % (self.trails.len() / trail::BYTES) * trail::BYTES + field)
    }

    fn hand_word(&self, index: usize, field: usize) -> &AtomicU64 {
        self.control.atomic(HANDS + index * HAND_BYTES + field)
    }

    /// The word `SENT`, once the trail that it names shows that stamp too.
    fn settled(&self) -> u64 {
        // Acquire: pairs with `commit`.
        let sent = self.control.atomic(SENT).load(Acquire);
        let last = self.word((sent & TRAIL_MASK) as usize, trail::LAST);
        if last.load(Acquire) < sent >> TRAIL_BITS {
            // Release: hands the sender's record on to `take`.
            last.fetch_max(sent >> TRAIL_BITS, AcqRel);
        }
        sent
    }

    /// How many records have been committed.
    pub fn sent(&self) -> u64 {
        self.settled() >> TRAIL_BITS
    }

    /// How many records have been taken.
    pub fn taken(&self) -> u64 {
        // Acquire: pairs with `take`.
        self.control.atomic(TAKEN).load(Acquire)
    }

    /// Where the next record of `index` goes. For a sender whose predecessor may have died at any point.
    pub fn resume(&self, index: usize) -> u64 {
        self.settled();
        let last = self.word(index, trail::LAST).load(Acquire);
        if self.word(index, trail::SETTLED).load(Relaxed) != last {
            self.settle(index, self.word(index, trail::STAGED).load(Relaxed), last);
        }
        self.word(index, trail::TAIL).load(Relaxed)
    }

    // The release stores here and in `commit` only keep their order for a successor, who has taken the slot's lock.
    fn settle(&self, index: usize, tail: u64, stamp: u64) {
        self.word(index, trail::TAIL).store(tail, Relaxed);
        self.word(index, trail::SETTLED).store(stamp, Release);
    }

    /// Commits the record that ends at `end`, unless `most` are waiting. `stamp` writes its stamp.
    pub fn commit(
        &self,
        index: usize,
        end: u64,
        most: u64,
        mut stamp: impl FnMut(u64) -> Result<()>,
    ) -> Result<bool> {
        self.word(index, trail::STAGED).store(end, Release);
        loop {
            let before = self.settled();
            let sent = before >> TRAIL_BITS;
            if most != u64::MAX && sent.saturating_sub(self.taken()) >= most {
                return Ok(false);
            }
            stamp(sent + 1)?;
            let after = (sent + 1) << TRAIL_BITS | index as u64;
            // Release: pairs with `settled`. This is the commit.
            if self.control.atomic(SENT).compare_exchange(before, after, AcqRel, Relaxed).is_ok() {
                // Release: pairs with `take`.
                self.word(index, trail::LAST).fetch_max(sent + 1, Release);
                self.settle(index, end, sent + 1);
                return Ok(true);
            }
        }
    }

    /// The position in `index` before which no record is waiting, or is being read by one of `hands`.
    pub fn free(&self, index: usize, hands: impl Iterator<Item = usize>) -> u64 {
        // Acquire: pairs with `pass`, so the hand of whoever took a record before the head is visible.
        let head = self.word(index, trail::HEAD).load(Acquire);
        // Acquire: pairs with `release`, so that receiver's reads are over.
        let held = hands.map(|hand| self.hand_word(hand, hand::HELD).load(Acquire));
        let here = held.filter(|held| held & (HOLDING | TRAIL_MASK) == HOLDING | index as u64);
        let behind = |held: u64| (head << HELD_SHIFT).wrapping_sub(held & !(HOLDING | TRAIL_MASK)) as i64;
        let free = head.wrapping_sub(here.map(behind).fold(0, i64::max) as u64 >> HELD_SHIFT);
        // Pairs with the fence in `look`: whoever reads what is written next sees that the head has moved.
        fence(Release);
        free
    }

    /// Takes over a place. The tasks of a predecessor that died are written off.
    pub fn hand(&self, index: usize, has_died: bool) -> Hand {
        let hand = Hand { index, sent: 0, trail: 0 };
        self.release(&hand);
        if has_died {
            self.owed(index).store(0, Relaxed);
        }
        hand
    }

    /// How many of the records that this hand has taken are unfinished.
    pub fn owed(&self, index: usize) -> &AtomicU64 {
        self.hand_word(index, hand::OWED)
    }

    /// Whether this hand has an unfinished record, or may be taking one.
    pub fn is_in_debt(&self, index: usize) -> bool {
        // Acquire: these pair with `release` and `repay`.
        self.hand_word(index, hand::HELD).load(Acquire) != 0 || self.owed(index).load(Acquire) > 0
    }

    /// Lowers [`owed`](Self::owed), unless it is zero.
    pub fn repay(&self, index: usize) -> bool {
        // Release: pairs with `is_in_debt`.
        self.owed(index).fetch_update(Release, Relaxed, |owed| owed.checked_sub(1)).is_ok()
    }

    /// Takes the oldest record. `count` says how many trails there are.
    pub fn take(
        &self,
        hand: &mut Hand,
        count: impl Fn() -> usize,
        trails: &mut impl Trails,
    ) -> Result<Option<Found>> {
        loop {
            let taken = self.taken();
            if hand.sent <= taken {
                hand.sent = self.sent();
                if hand.sent <= taken {
                    return Ok(None);
                }
            }
            let mut found = self.look(hand.trail, taken, trails)?;
            if found.is_none() {
                let (count, first) = (count(), hand.trail);
                let mut looks = (1..=count).map(|step| self.look((first + step) % count, taken, trails));
                found = looks.find_map(Result::transpose).transpose()?;
            }
            let Some(found) = found else {
                if self.taken() == taken { return Err(trails.missing(taken + 1)) } else { continue }
            };
            let held = found.position << HELD_SHIFT | HOLDING | found.trail as u64;
            // Release: as in `release`. The exchange below publishes it.
            self.hand_word(hand.index, hand::HELD).store(held, Release);
            // Release: pairs with `taken`.
            if self.control.atomic(TAKEN).compare_exchange(taken, taken + 1, AcqRel, Relaxed).is_ok() {
                // Relaxed: `release` publishes it, and until then the hand shows the debt.
                self.owed(hand.index).fetch_add(1, Relaxed);
                hand.trail = found.trail;
                self.pass(found.trail, found.position, found.bytes, trails);
                return Ok(Some(found));
            }
            self.release(hand);
        }
    }

    /// The record after the first `taken`, if it is in this trail and nobody has been quicker.
    fn look(&self, index: usize, taken: u64, trails: &mut impl Trails) -> Result<Option<Found>> {
        // Acquire: pairs with `commit` and `settled`, so every record up to this stamp is whole.
        if self.word(index, trail::LAST).load(Acquire) <= taken {
            return Ok(None);
        }
        let head = self.word(index, trail::HEAD);
        // Before the record that is wanted lie at most one that was taken and one of padding.
        for _ in 0..4 {
            // Acquire: pairs with `pass`.
            let position = head.load(Acquire);
            let header = trails.header(index, position);
            // Pairs with the fence in `free`.
            fence(Acquire);
            // If neither has moved, the trail still has a record that nobody has taken, so the header was real.
            if self.taken() != taken {
                break;
            } else if head.load(Relaxed) == position {
                let Stamped { stamp, bytes } = header?;
                if stamp > taken {
                    return Ok((stamp == taken + 1).then_some(Found { trail: index, position, bytes }));
                }
                self.pass(index, position, bytes, trails);
            }
        }
        Ok(None)
    }

    fn pass(&self, index: usize, position: u64, bytes: u64, trails: &mut impl Trails) {
        let end = position.wrapping_add(Stamped::stride(bytes));
        // Release: pairs with `free` and `look`.
        if self.word(index, trail::HEAD).compare_exchange(position, end, AcqRel, Acquire).is_ok() {
            trails.passed(index, position, end);
        }
    }

    /// Lets the sender overwrite the record that `hand` took last.
    pub fn release(&self, hand: &Hand) {
        // Release: pairs with `free`.
        self.hand_word(hand.index, hand::HELD).store(0, Release);
    }
}
