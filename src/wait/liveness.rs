//! How waiters hear of a death.
//!
//! A segment's monitor, a thread of this process, marks each death in the peer table and then raises the news here. That
//! ends the waiters' sleeps, and makes their next poll a probe. The monitor's promise to do so is a lease. While there is
//! none, as in a segment of version 1, or when the monitor gets no CPU, each waiter probes on a timer instead.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::EventCount;
use super::cancel::Flag;
use crate::sys::sync::{AtomicU64, Mutex};

#[derive(Default)]
pub(crate) struct Liveness {
    news: AtomicU64,
    /// The end of the lease in milliseconds of the coarse clock, or zero. It orders nothing: a waiter that reads an old
    /// one hears of the change as news.
    lease_end_ms: AtomicU64,
    /// Where the waiters sleep.
    waiters: Mutex<Vec<(Weak<EventCount>, Weak<Flag>)>>,
}

// Each change is one store or one push, and the public handles that hold one are unwind safe.
impl std::panic::RefUnwindSafe for Liveness {}

impl Liveness {
    pub(super) fn subscribe(&self, event: &Arc<EventCount>, flag: &Arc<Flag>) {
        let mut waiters = self.waiters.lock();
        waiters.retain(|(event, _)| event.strong_count() > 0);
        waiters.push((Arc::downgrade(event), Arc::downgrade(flag)));
    }

    /// A count that goes up whenever a probe is worth making.
    #[inline]
    pub(super) fn news(&self) -> u64 {
        // Acquire: pairs with `raise`, so the peer table shows what the monitor found.
        self.news.load(Acquire)
    }

    pub fn raise(&self) {
        self.news.fetch_add(1, Release);
        self.waiters
            .lock()
            .iter()
            .filter_map(|(event, _)| event.upgrade())
            .for_each(|event| event.wake_all());
        self.wake_stranded_pollers();
    }

    /// A waker clears the pollers' flag and then writes to their FIFOs. This covers one that died or stopped in between.
    pub fn wake_stranded_pollers(&self) {
        let waiters = self.waiters.lock();
        for (event, flag) in waiters.iter().filter_map(|(event, flag)| event.upgrade().zip(flag.upgrade())) {
            flag.wake_poller_if_notified(&event);
        }
    }

    /// Whether a death would be raised. `now` is on the coarse clock.
    #[inline]
    pub fn is_monitored(&self, now: Duration) -> bool {
        (now.as_millis() as u64) < self.lease_end_ms.load(Relaxed)
    }

    pub fn renew_lease(&self, end: Duration) {
        self.lease_end_ms.store(end.as_millis() as u64, Relaxed);
    }

    pub fn end_lease(&self) {
        if self.lease_end_ms.load(Relaxed) != 0 {
            self.lease_end_ms.store(0, Relaxed);
            self.raise();
        }
    }
}

thread_local!(static IS_UNANNOUNCED: Cell<bool> = const { Cell::new(false) });

/// For a poll that has found nothing, and knows that this may change with no notification. Its waiter then comes back soon.
pub(crate) fn expect_no_notification() {
    IS_UNANNOUNCED.set(true);
}

/// Whether a poll on this thread has said so since the last call.
pub(super) fn take_unannounced() -> bool {
    IS_UNANNOUNCED.take()
}
