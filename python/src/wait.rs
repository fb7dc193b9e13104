//! Waiting without the GIL, so that other threads run, and in reach of Ctrl-C.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use pyo3::prelude::*;
use ringshard::binding::{interruptible, is_main_thread};
use ringshard::{Error, Result, Wait};

use crate::error::{choose, invalid};

/// Work on fewer bytes takes less time than handing the GIL to another thread.
pub const LARGE_BYTES: usize = 64 << 10;
/// The timeout of a call that must not wait.
pub const AT_ONCE: Option<Duration> = Some(Duration::ZERO);

/// A timeout in seconds. One that is negative does not wait, and one that is infinite has no end.
pub fn seconds(timeout: Option<f64>) -> PyResult<Option<Duration>> {
    match timeout {
        Some(seconds) if seconds.is_nan() => invalid("a timeout cannot be NaN"),
        timeout => Ok(timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok())),
    }
}

pub fn mode(name: &Bound<'_, PyAny>) -> PyResult<Wait> {
    choose("wait", name.extract()?, &[("adaptive", Wait::Adaptive), ("spin", Wait::Spin)])
}

/// Runs Python's signal handlers, if this is the main thread. What they raise is left for [`Error::Cancelled`].
pub fn is_signalled() -> bool {
    // No handler may run while an exception is pending.
    is_main_thread()
        && Python::attach(|py| {
            PyErr::occurred(py) || py.check_signals().map_err(|error| error.restore(py)).is_err()
        })
}

/// What ends a wait from within this process. All are hints for a waiter that is woken anyway, so all are relaxed.
#[derive(Default)]
pub struct Flags {
    pub is_closed: AtomicBool,
    /// The threads that wait for the handle, and those of them that have not had a turn yet.
    pub waiting: AtomicUsize,
    pub newcomers: AtomicUsize,
}

/// Runs `call` without the GIL. A signal's exception ends its waits, and so does closing. If it `yields`, so does
/// another thread that wants the handle: a newcomer at once, and others within 16 ms.
pub fn blocking<T: Send>(
    py: Python<'_>,
    flags: &Arc<Flags>,
    yields: bool,
    call: impl FnOnce() -> T + Send,
) -> T {
    let flags = flags.clone();
    let is_interrupted = move |is_probe| {
        let rivals = if is_probe { &flags.waiting } else { &flags.newcomers };
        is_probe && is_signalled() || flags.is_closed.load(Relaxed) || yields && rivals.load(Relaxed) > 0
    };
    py.detach(|| interruptible(is_interrupted, call))
}

/// Makes a call that takes a timeout. If it `is_quick`, it keeps the GIL unless it has to wait.
#[inline]
pub fn call_or_wait<T: Send>(
    py: Python<'_>,
    flags: &Arc<Flags>,
    yields: bool,
    is_quick: bool,
    timeout: Option<Duration>,
    mut call: impl FnMut(Option<Duration>) -> Result<T> + Send,
) -> Result<T> {
    match is_quick.then(|| call(AT_ONCE)) {
        Some(done) if timeout == AT_ONCE || !matches!(done, Err(Error::Empty | Error::Full { .. })) => done,
        _ => blocking(py, flags, yields, || call(timeout)),
    }
}
