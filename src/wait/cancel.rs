//! Ending a handle's waits from outside.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock};

use crossbeam_utils::CachePadded;

use super::EventCount;
use super::event_count::WaitKey;
use crate::sys::sync::AtomicBool;

/// What a waiter shares with those in its process that wake it: its cancellers, and the monitor.
#[derive(Default)]
pub(super) struct Flag {
    /// A spinning waiter reads it, so it shares its cache line with nothing.
    pub is_cancelled: CachePadded<AtomicBool>,
    /// The waiter's wake-up FIFO and token, once it has joined a poll set.
    route: RwLock<Option<(Arc<File>, u32)>>,
    /// The key with which the waiter last armed its poll sets, or zero. It orders nothing.
    armed_with: AtomicU64,
}

impl Flag {
    pub fn set_route(&self, fifo: &Arc<File>, token: u32) {
        *self.route.write().unwrap_or_else(PoisonError::into_inner) = Some((fifo.clone(), token));
    }

    pub fn set_armed(&self, key: WaitKey) {
        self.armed_with.store(key.word, Relaxed);
    }

    /// Signals the waiter in its poll sets. It never blocks: a waiter that is changing its route polls next anyway.
    pub fn wake_poller(&self) {
        if let Ok(route) = self.route.try_read()
            && let Some((fifo, token)) = &*route
        {
            // If it is full, its reader signals every member.
            let _ = (&**fifo).write(&token.to_le_bytes());
        }
    }

    /// Signals it once if `event` was notified after the arming, in case the waker did not get as far as the FIFO.
    pub fn wake_poller_if_notified(&self, event: &EventCount) {
        let key = self.armed_with.load(Relaxed);
        if key != 0 && event.is_notified_since(key) {
            let _ = self.armed_with.compare_exchange(key, 0, Relaxed, Relaxed);
            self.wake_poller();
        }
    }
}

/// Ends a handle's waits, from another thread or from a signal handler.
///
/// ```
/// use ringshard::{Error, Queue};
///
/// let mut receiver = Queue::named("doc-canceller").receiver()?;
/// let canceller = receiver.canceller();
/// std::thread::spawn(move || canceller.cancel());
/// assert!(matches!(receiver.recv::<[u8]>(), Err(Error::Cancelled)));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Canceller {
    /// Each handle's flag, and the event count on which it sleeps.
    pub(super) waiters: Vec<(Arc<Flag>, EventCount)>,
}

impl Canceller {
    /// Makes the present wait and all later ones fail with [`Error::Cancelled`]. The `try_` calls
    /// go on working. This never blocks, and allocates nothing.
    pub fn cancel(&self) {
        for (flag, event) in &self.waiters {
            // Relaxed: `wake_all` releases it to the `prepare_wait` after which a sleeper checks it.
            flag.is_cancelled.store(true, Relaxed);
            event.wake_all();
            flag.wake_poller();
        }
    }

    /// Wakes the handle, so that it asks whether it is interrupted.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn nudge(&self) {
        self.waiters.iter().for_each(|(_, event)| event.wake_all());
    }

    pub(crate) fn and(mut self, other: Self) -> Self {
        self.waiters.extend(other.waiters);
        self
    }
}

impl std::fmt::Debug for Canceller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}
