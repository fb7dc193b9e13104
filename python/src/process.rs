//! What this process has open, across `fork` and at its exit.
//!
//! A `fork` happens under the GIL, so a mutex that is only locked under the GIL is never inherited locked.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use pyo3::prelude::*;

use crate::error::IS_EXITING;

/// How long closing waits for a thread that is inside a call. Its wait is ended at once.
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

static FORKS: AtomicU64 = AtomicU64::new(0);
static OPEN: Register<dyn Close> = Register::new();

pub trait Close: Send + Sync {
    fn close(&self, py: Python<'_>);
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A list that keeps nothing alive. Only used under the GIL.
pub struct Register<T: ?Sized>(Mutex<Vec<Weak<T>>>);

impl<T: ?Sized> Register<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn add(&self, one: Weak<T>) {
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|one| one.strong_count() > 0);
            let alive = all.len();
            all.reserve(alive);
        }
        all.push(one);
    }

    pub fn alive(&self) -> Vec<Arc<T>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// Differs between a process and its ancestors.
pub fn forks() -> u64 {
    FORKS.load(Relaxed)
}

pub fn forked() {
    FORKS.fetch_add(1, Relaxed);
    IS_EXITING.store(false, Relaxed);
    OPEN.clear();
}

pub fn close_at_exit(one: Weak<dyn Close>) {
    OPEN.add(one);
}

/// Closes all that this process has opened, last first, so that its peers do not take its exit for a death.
pub fn close_all(py: Python<'_>) {
    IS_EXITING.store(true, Relaxed);
    OPEN.alive().iter().rev().for_each(|one| one.close(py));
}
