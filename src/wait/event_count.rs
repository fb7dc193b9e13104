//! An event count (Reed and Kanodia; folly's `EventCount`) on one futex word: a condition variable without a lock.
//!
//! ```text
//!  a sleeper                         a waker
//!  key = prepare_wait()              make work
//!  poll for work; return if found    notify()
//!  wait(key)
//! ```
//!
//! Any peer may be either. `prepare_wait` sets a flag. A notification clears the flag and raises a count in one step,
//! so the kernel refuses to sleep on a key from before it. That step is a release, and `prepare_wait` its acquire.
//!
//! **The missing fence.** For one side to be sure of seeing the other, both would need a full fence, which on the
//! waker's side costs several times a send. So `notify` has none, and may read the flag while its work is still in the
//! store buffer. The sleeper pays instead: its first sleep on a key is short, and by then the store has landed. A miss
//! delays a message, and never loses it.
//!
//! With sparse traffic that would be a second wake-up for every message. So a notification that finds a sleeper sets
//! `SPARSE`, which makes the next one take the atomic step whoever is there, and lets a sleeper skip its short sleep.
//!
//! **Waking one.** Where each piece of work goes to one sleeper, a notification raises the count, leaves the flag, and wakes
//! one. Only if the kernel finds none does it clear the flag, and then wakes any that have come since. The kernel would pick the one
//! that has slept longest, whose caches are the coldest. So the first to sleep after a notification, as a rule the one
//! that took the last piece, is marked `WARM` and is tried first.
//!
//! **Kills.** Each change is one atomic step, so a kill leaves at worst one needless wake-up, or one sleep that runs to
//! its timeout.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Duration;

use crate::sys::Word;
use crate::sys::sync::{Sleepers, WokenBy, futex_wait, futex_wake, futex_wake_one, light_fence};

/// Someone sleeps on the futex, or is about to.
const SLEEPING: u64 = 1;
/// Someone waits in epoll, for a write to its wake-up FIFO.
const POLLING: u64 = 2;
/// The last notification found a sleeper.
const SPARSE: u64 = 4;
/// A sleeper has prepared since the last notification. It is only a hint.
const WARM: u64 = 8;
/// The bits from here up count notifications.
const COUNT_UNIT: u64 = 1 << 8;

/// Writes to the wake-up FIFO of every peer that may be waiting in epoll for one event count.
#[derive(Clone)]
pub(crate) struct WakePollers(pub Arc<dyn Fn() + Send + Sync>);

// A panic in it leaves nothing half done, and the public handles that hold one are unwind safe.
impl std::panic::UnwindSafe for WakePollers {}
impl std::panic::RefUnwindSafe for WakePollers {}

#[derive(Clone)]
pub(crate) struct EventCount {
    word: Word,
    wake_pollers: Option<WakePollers>,
    wakes_one: bool,
}

/// The word as a sleeper left it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct WaitKey {
    pub word: u64,
    among: Sleepers,
}

impl WaitKey {
    /// Whether a waker may have found no flag just before this one was set.
    pub fn may_be_missed(self) -> bool {
        self.word & SPARSE == 0
    }
}

impl EventCount {
    pub fn new(word: Word) -> Self {
        Self { word, wake_pollers: None, wakes_one: false }
    }

    /// Lets it wake peers that wait in epoll too.
    pub fn waking_pollers(self, wake_pollers: Option<WakePollers>) -> Self {
        Self { wake_pollers, ..self }
    }

    /// Makes each [`notify`](Self::notify) wake one sleeper, for work that only one can have.
    pub fn waking_one(self, wakes_one: bool) -> Self {
        Self { wakes_one, ..self }
    }

    pub(super) fn wakes_one(&self) -> bool {
        self.wakes_one
    }

    /// For a sleeper that was woken, and leaves without taking the work.
    pub(super) fn pass_on(&self) {
        if self.wakes_one {
            self.wake_all();
        }
    }

    /// A handle that wakes only the futex, and so may be used in a signal handler.
    pub(super) fn without_pollers(&self) -> Self {
        Self::new(self.word.clone())
    }

    /// Wakes whoever sleeps here. With nobody asleep it is one load of a line that does not change.
    #[inline(always)]
    pub fn notify(&self) {
        if self.is_awaited() {
            self.notify_slowly();
        }
    }

    /// Whether [`notify`](Self::notify) has anything to do.
    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        light_fence();
        self.word.load(Relaxed) & (SLEEPING | POLLING | SPARSE) != 0
    }

    #[cold]
    fn notify_slowly(&self) {
        let mark_sparse =
            |word| if word & (SLEEPING | POLLING) != 0 { word | SPARSE } else { word & !SPARSE };
        if !self.wakes_one {
            return self.wake_all_after(mark_sparse);
        }
        let before = self.advance(mark_sparse);
        let wake_one = |among| futex_wake_one(&self.word, among);
        if before & SLEEPING != 0
            && !(before & WARM != 0 && wake_one(Sleepers::Warm) || wake_one(Sleepers::All))
        {
            self.wake_all();
        }
    }

    /// As [`notify`](Self::notify), with no chance of a miss, at the cost of an atomic step each time.
    #[cold]
    pub fn wake_all(&self) {
        self.wake_all_after(|word| word);
    }

    fn wake_all_after(&self, update: impl Fn(u64) -> u64) {
        if self.advance(|word| update(word) & !SLEEPING) & SLEEPING != 0 {
            futex_wake(&self.word);
        }
    }

    /// Raises the count, and wakes the pollers. Returns the word as it was.
    fn advance(&self, update: impl Fn(u64) -> u64) -> u64 {
        let served = if self.wake_pollers.is_some() { POLLING } else { 0 };
        let next = |word| Some(update(word).wrapping_add(COUNT_UNIT) & !(served | WARM));
        // Release: pairs with `set_flag`, so a sleeper that prepares after this sees the work.
        // Acquire: pairs with `set_flag` too, so the poller's FIFO is seen to exist.
        let before = self.word.fetch_update(AcqRel, Relaxed, next).unwrap_or_default();
        if before & POLLING != 0
            && let Some(WakePollers(wake_pollers)) = &self.wake_pollers
        {
            wake_pollers();
        }
        before
    }

    /// The caller must poll for work after this, and before [`wait`](Self::wait).
    pub(super) fn prepare_wait(&self) -> WaitKey {
        self.set_flag(if self.wakes_one { SLEEPING | WARM } else { SLEEPING })
    }

    /// As [`prepare_wait`](Self::prepare_wait), for a caller that will wait in epoll.
    pub(super) fn prepare_poll(&self) -> WaitKey {
        self.set_flag(POLLING)
    }

    fn set_flag(&self, flag: u64) -> WaitKey {
        // Both halves pair with `advance`.
        let before = self.word.fetch_or(flag, AcqRel);
        light_fence();
        WaitKey {
            word: before | flag,
            among: if flag & !before & WARM != 0 { Sleepers::Warm } else { Sleepers::All },
        }
    }

    /// `word` is a key's. It is only a hint, and orders nothing.
    pub(super) fn is_notified_since(&self, word: u64) -> bool {
        self.word.load(Relaxed) / COUNT_UNIT != word / COUNT_UNIT
    }

    /// Returns at once if there has been a notification since `key` was made.
    pub(super) fn wait(&self, key: WaitKey, timeout: Duration) -> WokenBy {
        futex_wait(&self.word, key.word, timeout, key.among)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::sys::Region;

    #[test]
    fn a_sleeper_is_safe_from_a_miss_only_while_each_notification_finds_one() {
        let event = EventCount::new(Region::anonymous(8).unwrap().word(0));
        assert!(event.prepare_wait().may_be_missed());
        // Those who call `wake_all` may have decided to by a load that can miss.
        event.wake_all();
        assert!(event.prepare_wait().may_be_missed());
        event.notify();
        assert!(!event.prepare_wait().may_be_missed());

        event.notify();
        event.notify();
        let idle = event.word.load(Relaxed);
        event.notify();
        assert_eq!(event.word.load(Relaxed), idle, "dense traffic only reads the word");
        assert!(event.prepare_wait().may_be_missed());
    }
}
