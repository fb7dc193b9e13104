//! The word on which peers sleep, and through which they are woken.
//!
//! A sleeper arms the bell and then looks for work; a waker makes work and then looks at the bell.
//! For one of them to be sure of seeing the other, both would need a full fence, and on the waker's
//! side that costs several times the send. So the waker has none, and may read the bell while its
//! store is still in the store buffer. The sleeper pays instead: its first sleep after arming is
//! short, and by then the store has landed. A miss delays a message, and never loses it.
//!
//! With sparse traffic that would be a second wake-up for every message. So after a ring that finds
//! a sleeper, the next one is made in full whoever is there, and a sleeper skips its short sleep.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Duration;

use crate::segment::Doorbells;
use crate::sys::Word;
use crate::sys::sync::{futex_wait, futex_wake, light_fence};

/// Someone is asleep, or about to be.
const ARMED: u64 = 1;
/// Someone waits for a knock at their doorbell.
const POLLED: u64 = 2;
/// The last ring found a sleeper.
const SPARSE: u64 = 4;
/// The bits from here up count rings, so that a sleeper cannot miss one between looking and sleeping.
const RING: u64 = 1 << 8;

/// Any number of peers may sleep on a bell, and any may ring it. Each change is one atomic step, so
/// the worst that a kill leaves is one needless wake, or one sleep that runs to its timeout.
#[derive(Clone)]
pub(crate) struct Bell {
    word: Word,
    doorbells: Option<Doorbells>,
}

/// The bell as a sleeper left it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Armed(u64);

impl Armed {
    /// Whether a waker may have read the bell as idle just before it was armed.
    pub fn may_be_missed(self) -> bool {
        self.0 & SPARSE == 0
    }
}

impl Bell {
    pub fn new(word: Word) -> Self {
        Self { word, doorbells: None }
    }

    /// Lets it wake peers that wait in epoll too.
    pub fn knocking(self, doorbells: Option<Doorbells>) -> Self {
        Self { doorbells, ..self }
    }

    pub(super) fn word(&self) -> &Word {
        &self.word
    }

    /// Wakes whoever sleeps here. With nobody asleep it is one load of a line that does not change.
    #[inline(always)]
    pub fn ring(&self) {
        light_fence();
        if self.word.load(Relaxed) & (ARMED | POLLED | SPARSE) != 0 {
            self.ring_in_full();
        }
    }

    #[cold]
    fn ring_in_full(&self) {
        self.wake_marking(|word| if word & ARMED != 0 { word | SPARSE } else { word & !SPARSE });
    }

    /// Rings, with no chance of a miss. Without doorbells it is safe to call in a signal handler.
    #[cold]
    pub fn wake(&self) {
        self.wake_marking(|word| word);
    }

    fn wake_marking(&self, mark: fn(u64) -> u64) {
        let served = if self.doorbells.is_some() { ARMED | POLLED } else { ARMED };
        // Release: pairs with `arm`, so a sleeper that arms after this sees the work.
        let rung =
            self.word.fetch_update(AcqRel, Relaxed, |word| Some(mark(word).wrapping_add(RING) & !served));
        let before = rung.unwrap_or_default();
        if before & ARMED != 0 {
            futex_wake(&self.word);
        }
        if let Some(doorbells) = self.doorbells.as_ref().filter(|_| before & POLLED != 0) {
            doorbells.knock();
        }
    }

    /// The caller must look for work after this, and before it sleeps on the futex or polls.
    pub(super) fn arm(&self, polls: bool) -> Armed {
        let flag = if polls { POLLED } else { ARMED };
        // Acquire: pairs with `wake`.
        let armed = Armed(self.word.fetch_or(flag, AcqRel) | flag);
        light_fence();
        armed
    }

    /// Returns at once if the bell has rung since it was armed.
    pub(super) fn sleep(&self, armed: Armed, timeout: Duration) {
        futex_wait(&self.word, armed.0, timeout);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::sys::Region;

    #[test]
    fn a_sleeper_is_safe_from_a_miss_only_while_each_ring_finds_one() {
        let bell = Bell::new(Region::anonymous(8).unwrap().word(0));
        assert!(bell.arm(false).may_be_missed());
        // Those who call `wake` may have decided to by a load that can miss.
        bell.wake();
        assert!(bell.arm(false).may_be_missed());
        bell.ring();
        assert!(!bell.arm(false).may_be_missed());

        bell.ring();
        bell.ring();
        let idle = bell.word.load(Relaxed);
        bell.ring();
        assert_eq!(bell.word.load(Relaxed), idle, "dense traffic only reads the bell");
        assert!(bell.arm(false).may_be_missed());
    }
}
