//! Tells a value whether it has been carried into a child by `fork`, and keeps a descriptor from being.

use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use super::mapping::Mapping;

/// The process in which a value was made.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    /// On a page that the kernel zeroes in a child.
    current: &'static AtomicU64,
    epoch: u64,
}

impl Origin {
    pub fn here() -> io::Result<Self> {
        /// A child inherits this count, so its epoch differs from those of all its ancestors.
        static EPOCHS: AtomicU64 = AtomicU64::new(1);
        let current = wiped_on_fork()?;
        let fresh = EPOCHS.fetch_add(1, Relaxed);
        let epoch = current.compare_exchange(0, fresh, Relaxed, Relaxed).err().unwrap_or(fresh);
        Ok(Self { current, epoch })
    }

    #[inline(always)]
    pub fn is_here(self) -> bool {
        self.current.load(Relaxed) == self.epoch
    }
}

/// Made without a lock, which a `fork` in another thread could leave held for ever.
fn wiped_on_fork() -> io::Result<&'static AtomicU64> {
    static PAGE: AtomicPtr<AtomicU64> = AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn wipe() {
        // SAFETY: it is null, or points to a page that is never unmapped. A child has one thread.
        unsafe { PAGE.load(Relaxed).as_ref() }.into_iter().for_each(|epoch| epoch.store(0, Relaxed));
    }
    // Acquire: pairs with the exchange below, in whichever thread won it.
    if PAGE.load(Acquire).is_null() {
        let page = Mapping::anonymous(8)?;
        if page.wipe_on_fork(8).is_err() {
            // gVisor and kernels before 4.14 lack that. The hook misses only a fork that goes around the C library.
            // SAFETY: it only stores to an atomic.
            unsafe { libc::pthread_atfork(None, None, Some(wipe)) };
        }
        if PAGE.compare_exchange(std::ptr::null_mut(), page.start().cast().as_ptr(), AcqRel, Acquire).is_ok()
        {
            std::mem::forget(page);
        }
    }
    // SAFETY: it now points to a zero-initialised page that is never unmapped.
    Ok(unsafe { &*PAGE.load(Acquire) })
}

/// A static value of which a forked child gets a new one. The parent's may have been locked by another thread.
pub(crate) struct PerProcess<T>(AtomicPtr<(Origin, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&'static self) -> io::Result<&'static T> {
        loop {
            // Acquire: pairs with the exchange below, in whichever thread won it.
            let current = self.0.load(Acquire);
            // SAFETY: it is null, or points to a value that is never freed.
            if let Some((origin, value)) = unsafe { current.as_ref() }
                && origin.is_here()
            {
                return Ok(value);
            }
            let fresh = Box::leak(Box::new((Origin::here()?, T::default())));
            let _ = self.0.compare_exchange(current, fresh, Release, Relaxed);
        }
    }
}

// SeqCst: each side raises its own count and then reads the other's, so at least one of them waits.
static FORKS: AtomicUsize = AtomicUsize::new(0);
static DELAYS: AtomicUsize = AtomicUsize::new(0);
/// After this a fork goes ahead, so that one in a signal handler cannot wait for its own thread.
const MAX_DELAY: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(50);

/// While one lives, a `fork` in another thread waits. Both sides sleep by themselves, and not through `wait`: a fork
/// handler may neither fail nor call into an interpreter.
pub(super) struct ForkDelay(());

impl ForkDelay {
    pub fn new() -> Self {
        static IS_HOOKED: AtomicBool = AtomicBool::new(false);
        extern "C" fn before() {
            FORKS.fetch_add(1, SeqCst);
            let started = Instant::now();
            while DELAYS.load(SeqCst) != 0 && started.elapsed() < MAX_DELAY {
                std::thread::sleep(POLL);
            }
        }
        extern "C" fn in_parent() {
            FORKS.fetch_sub(1, SeqCst);
        }
        extern "C" fn in_child() {
            FORKS.store(0, SeqCst);
            DELAYS.store(0, SeqCst);
        }
        if !IS_HOOKED.swap(true, Relaxed) {
            // SAFETY: the hooks use only atomics, the clock and sleep, which may all be used around a fork.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        }
        loop {
            DELAYS.fetch_add(1, SeqCst);
            let delay = Self(());
            if FORKS.load(SeqCst) == 0 {
                return delay;
            }
            drop(delay);
            std::thread::sleep(POLL);
        }
    }
}

impl Drop for ForkDelay {
    fn drop(&mut self) {
        // A child starts again from zero.
        let _ = DELAYS.fetch_update(SeqCst, SeqCst, |delays| delays.checked_sub(1));
    }
}
