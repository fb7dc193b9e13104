//! Sampled time stamps, from which a receiver learns how late its messages are.
//!
//! They lie beside the ring and not in it, so its bytes and its room are the same with and without. The sender lists the position and the
//! time of a message just before it commits it, and says from which position the next is due. A reader ends its turn there, and so
//! needs no test for each message. A message that must wake a sleeper is stamped too, just after its commit.
//!
//! Only the sender writes the list. Its count is a release, and the readers' load the acquire. A sender reuses no entry whose message is
//! unread, so a stall keeps the stamps that measure it. A kill leaves at worst a stamp whose message never came.

#![cfg_attr(loom, allow(dead_code, reason = "the models use a part"))]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::latency;
use super::layout::stamps::{COUNT, DUE, KEPT, entry};
use crate::sys::sync::fence;
use crate::sys::{Region, clock};

/// About one message in this long is stamped.
const INTERVAL_NS: u64 = 10_000_000;
/// A stream that slows down all at once is stamped again within this many bytes.
const MAX_STRIDE_BYTES: u64 = 1 << 20;
/// A reader whose sender has broken its word looks again after this many bytes.
const RETRY_BYTES: u64 = 64 << 10;
const WINDOW_NS: u64 = 30_000_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stamp {
    pub position: u64,
    pub time_ns: u64,
}

#[derive(Clone)]
pub(crate) struct StampList(pub Region);

impl StampList {
    #[inline(always)]
    fn count(&self) -> u64 {
        // Acquire: pairs with `Stamper::stamp`.
        self.0.atomic(COUNT).load(Acquire)
    }

    /// Nothing, if it may have been reused.
    fn get(&self, index: u64) -> Option<Stamp> {
        let [position, time_ns] = [0, 8].map(|offset| self.0.atomic(entry(index) + offset).load(Relaxed));
        // Pairs with the fence in `Stamper::stamp`.
        fence(Acquire);
        (self.count().wrapping_sub(index) < KEPT).then_some(Stamp { position, time_ns })
    }

    /// The first stamp at `position` or later, with the search from the `next`th on, where it leaves `next`.
    pub fn find(&self, next: &mut u64, position: u64) -> Option<Stamp> {
        let count = self.count();
        *next = (*next).clamp(count.saturating_sub(KEPT), count);
        while *next < count {
            match self.get(*next) {
                Some(stamp) if stamp.position >= position => return Some(stamp),
                _ => *next += 1,
            }
        }
        None
    }

    /// For a sender that stamps nothing.
    pub fn promise_none(&self) {
        self.0.atomic(DUE).store(0, Relaxed);
    }
}

/// The sender's side.
pub(super) struct Stamper {
    list: StampList,
    count: u64,
    last: Stamp,
    /// The position from which the next is due.
    pub due: u64,
}

impl Stamper {
    pub fn new(list: StampList, tail: u64) -> Self {
        list.0.atomic(DUE).store(tail + 1, Relaxed);
        // A dead predecessor may have stamped a message that it never committed.
        let count = list.count();
        let is_void = list.get(count.wrapping_sub(1)).is_some_and(|last| count > 0 && last.position >= tail);
        let count = count - u64::from(is_void);
        list.0.atomic(COUNT).store(count, Relaxed);
        Self { list, count, last: Stamp { position: u64::MAX, time_ns: 0 }, due: tail }
    }

    pub fn has_stamped(&self, position: u64) -> bool {
        self.last.position == position
    }

    /// `is_read` says whether every receiver is past a position.
    pub fn stamp(&mut self, stamp: Stamp, is_read: impl FnOnce(u64) -> bool) {
        let bytes = stamp.position.saturating_sub(self.last.position).min(MAX_STRIDE_BYTES);
        let elapsed_ns = stamp.time_ns.saturating_sub(self.last.time_ns).max(INTERVAL_NS / 8);
        (self.due, self.last) =
            (stamp.position + (bytes * INTERVAL_NS / elapsed_ns).clamp(1, MAX_STRIDE_BYTES), stamp);
        let word = |offset| self.list.0.atomic(offset);
        word(DUE).store(self.due + 1, Relaxed);
        // Readers trust one entry fewer than there are.
        if self.count < KEPT - 1 || is_read(word(entry(self.count.wrapping_add(1))).load(Relaxed)) {
            // Pairs with the fence in `StampList::get`: whoever sees the new entry sees the last count.
            fence(Release);
            word(entry(self.count)).store(stamp.position, Relaxed);
            word(entry(self.count) + 8).store(stamp.time_ns, Relaxed);
            self.count = self.count.wrapping_add(1);
            // Release: pairs with `StampList::count`.
            word(COUNT).store(self.count, Release);
        }
    }
}

/// One receiver's latencies, in its last two windows of activity. Only inspectors read it, so all is relaxed.
#[derive(Clone)]
pub(crate) struct Histogram(pub Region);

impl Histogram {
    pub fn clear(&self) {
        self.0.store(0, &[0; latency::BYTES]);
    }

    fn add(&self, now_ns: u64, latency_ns: u64) {
        let change = |offset, to: &dyn Fn(u64) -> u64| {
            self.0.atomic(offset).store(to(self.0.atomic(offset).load(Relaxed)), Relaxed)
        };
        let window = self.0.atomic(latency::WINDOW).load(Relaxed);
        let is_over = now_ns.saturating_sub(window) >= WINDOW_NS;
        let half = (window ^ u64::from(is_over)) & 1;
        let worst = latency::WORST + 8 * half as usize;
        if is_over {
            let other_half = u64::from(u32::MAX) << (32 - 32 * half);
            (latency::BUCKETS..latency::BYTES)
                .step_by(8)
                .for_each(|offset| change(offset, &|counts| counts & other_half));
            change(worst, &|_| 0);
            change(latency::WINDOW, &|_| now_ns & !1 | half);
        }
        change(worst, &|worst_ns| worst_ns.max(latency_ns));
        change(latency::BUCKETS + 8 * latency::bucket(latency_ns), &|counts| {
            counts.wrapping_add(1 << (32 * half))
        });
    }
}

/// A receiver's side, for one ring.
pub(crate) struct Sampler {
    list: StampList,
    histogram: Histogram,
    /// The list's count when it was last searched, and the first entry that was not passed then.
    count: u64,
    next: u64,
    /// No message before this position has a stamp that it has yet to see, while the count stays.
    pub(super) due: u64,
    last: Option<Stamp>,
}

impl Sampler {
    pub fn new(list: StampList, histogram: Histogram) -> Self {
        Self { list, histogram, count: 0, next: 0, due: 0, last: None }
    }

    /// The message at `position` is being received.
    #[inline(always)]
    pub fn observe(&mut self, position: u64) {
        if position >= self.due || self.list.count() != self.count {
            self.search(position);
        }
    }

    #[cold]
    fn search(&mut self, position: u64) {
        self.count = self.list.count();
        let mut found = self.list.find(&mut self.next, position);
        if let Some(stamp) = found.filter(|stamp| stamp.position == position) {
            let now_ns = clock::monotonic_ns();
            self.histogram.add(now_ns, now_ns.saturating_sub(stamp.time_ns));
            (self.last, found) = (found, self.list.find(&mut self.next, position + 1));
        }
        self.due = match (found, self.list.0.atomic(DUE).load(Relaxed).wrapping_sub(1)) {
            (Some(later), _) => later.position,
            (None, due) if due > position => due,
            _ => position + RETRY_BYTES,
        };
    }

    /// The stamp of the message that was last observed, if that is at `position` and has one.
    pub fn stamp_at(&self, position: u64) -> Option<u64> {
        self.last.filter(|stamp| stamp.position == position).map(|stamp| stamp.time_ns)
    }
}
