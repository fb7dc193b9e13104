//! Ending a handle's waits from outside.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use super::EventCount;
use crate::sys::sync::AtomicBool;

/// What a waiter shares with its cancellers.
#[derive(Default)]
pub(super) struct Flag {
    /// A spinning waiter reads it, so it shares its cache line with nothing.
    pub is_cancelled: CachePadded<AtomicBool>,
    /// The waiter's own wake-up FIFO, once it is pollable.
    pub fifo: OnceLock<Arc<File>>,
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
    /// go on working. This takes no lock and allocates nothing.
    pub fn cancel(&self) {
        for (flag, event) in &self.waiters {
            // Relaxed: `wake_all` releases it to the `prepare_wait` after which a sleeper checks it.
            flag.is_cancelled.store(true, Relaxed);
            event.wake_all();
            if let Some(mut fifo) = flag.fifo.get().map(Arc::as_ref) {
                // If it is full, it is readable.
                let _ = fifo.write(&[0]);
            }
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
