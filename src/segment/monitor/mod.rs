//! Death as an event. A thread of each process owns its peers' life words, sleeps on those of other processes, and marks
//! each death in the peer table. So no waiter asks the kernel about anyone, and an idle process costs next to nothing.
//!
//! **A life word** is a robust futex in a peer's slot. When the process dies, the kernel marks the word and wakes one
//! monitor that sleeps on it: before the slow unmapping, and across PID namespaces. A stopped process marks nothing, and a
//! forked child owns nothing. The mark is only a hint, since other threads of that process may still run. The slot's file
//! lock stays the proof, so the monitor asks for that until it is free.
//!
//! **Who watches whom.** The processes of a segment form a ring, in the order of their first slots, and each watches the next
//! few. Every monitor also sleeps on the table's count of changes, and so hears what any other has marked. A process's cost
//! does not grow with its peers.
//!
//! **The tick,** once a second, covers the rest: a mark whose watchers are all stopped, a word that the kernel never marked,
//! a deleted file, and a poller whose waker is stopped. It also renews the lease by which waiters rely on the monitor.
//!
//! | where there is | the waiters of that segment |
//! |---|---|
//! | a segment of version 1, an external peer, or a peer whose process could start no thread | probe every 16 ms |
//! | no `futex_waitv`, as before Linux 5.16 | rely on a monitor that reads the words every 16 ms |

mod thread;
mod watched;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

#[cfg(feature = "inspect")]
pub(crate) use self::thread::MONITOR_THREAD;
use self::thread::Monitor;
use super::Segment;
use crate::sys::{Origin, PerProcess};

/// This process's monitors. One serves 42 segments.
static MONITORS: PerProcess<Mutex<Vec<Arc<Monitor>>>> = PerProcess::new();
/// It orders nothing: the monitors' own locks do.
static IS_PAUSED: AtomicBool = AtomicBool::new(false);

/// A peer's place with a monitor. Once this is dropped, the monitor no longer has the segment.
pub(super) struct Registration {
    monitor: Arc<Monitor>,
    key: u64,
    origin: Origin,
}

// A monitor is consistent whenever its lock is free, and the public handles that hold one are unwind safe.
impl std::panic::UnwindSafe for Registration {}
impl std::panic::RefUnwindSafe for Registration {}

impl Registration {
    /// For the holder of the slot's lock, before it attaches.
    pub fn new(segment: &Arc<Segment>, slot: usize) -> Option<Self> {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let key = KEYS.fetch_add(1, Relaxed);
        let file = segment.file_id()?;
        let mut monitors = MONITORS.get().ok()?.lock();
        // One that has the segment comes first.
        let with_room = monitors.iter().filter_map(|monitor| Some((monitor.cost_of(file)?, monitor)));
        let monitor = match with_room.min_by_key(|(cost, _)| *cost) {
            Some((_, monitor)) => monitor.clone(),
            None => {
                monitors.push(Arc::default());
                monitors.last()?.clone()
            }
        };
        monitor.add(key, file, segment, slot);
        Some(Self { monitor, key, origin: segment.origin })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.origin.is_here() {
            self.monitor.remove(self.key);
        }
    }
}

/// Ends the monitors' threads until a waiter next needs them. Meanwhile this process's peers are probed, as in version 1.
#[cfg(feature = "binding")]
pub fn pause_monitors() {
    if let Ok(monitors) = MONITORS.get() {
        monitors.lock().iter().for_each(|monitor| monitor.stop());
        IS_PAUSED.store(true, Relaxed);
    }
}

pub(super) fn resume_if_paused() {
    if IS_PAUSED.load(Relaxed)
        && IS_PAUSED.swap(false, Relaxed)
        && let Ok(monitors) = MONITORS.get()
    {
        monitors.lock().iter().for_each(Monitor::resume);
    }
}
