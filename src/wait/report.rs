//! What a waiter shows to inspectors: what it is blocked on, and for how long it has been. It orders nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::sys::Word;

/// The bits that go with the code of what is awaited, from version 2 of a segment.
pub(crate) mod flag {
    /// The wait has a timeout.
    pub const TIMED: u64 = 16;
    /// It is in an event loop or in `select`, which may wait for other things too, or have gone on since.
    pub const POLLING: u64 = 32;
    /// A client's last request has had no reply.
    pub const OWED: u64 = 64;
    #[cfg(feature = "inspect")]
    pub const ALL: u64 = TIMED | POLLING | OWED;
}

pub(crate) struct Report {
    pub awaited: Word,
    pub code: u64,
    /// The nanoseconds that this slot's peers have waited. Version 1 has neither this nor the flags.
    pub blocked_ns: Option<Word>,
}

impl Report {
    pub(super) fn begin(&self, flags: u64) {
        if self.blocked_ns.is_some() {
            self.awaited.store(self.code | flags, Relaxed);
        } else if flags & flag::POLLING == 0 {
            self.awaited.store(self.code, Relaxed);
        }
    }

    pub(super) fn add(&self, time: Duration) {
        if let Some(total) = &self.blocked_ns {
            total.store(total.load(Relaxed).wrapping_add(time.as_nanos() as u64), Relaxed);
        }
    }

    pub(super) fn end(&self) {
        self.awaited.store(0, Relaxed);
    }
}
