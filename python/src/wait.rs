//! Waiting without the GIL, so that other threads run, and in reach of Ctrl-C.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::unistd::{getpid, gettid};
use pyo3::prelude::*;
use ringshard::binding::interruptible;
use ringshard::{Error, Result};

use crate::error::invalid;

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

/// Runs Python's signal handlers, if this is the main thread. What they raise is left for [`Error::Cancelled`].
pub fn is_signalled() -> bool {
    gettid() == getpid()
        && Python::attach(|py| py.check_signals().map_err(|error| error.restore(py)).is_err())
}

/// Runs `call` without the GIL. A signal's exception, or `is_closed`, ends its waits.
pub fn blocking<T: Send>(py: Python<'_>, is_closed: &Arc<AtomicBool>, call: impl FnOnce() -> T + Send) -> T {
    let is_closed = is_closed.clone();
    py.detach(|| interruptible(move || is_signalled() || is_closed.load(Relaxed), call))
}

/// Makes a call that takes a timeout. If it `is_quick`, it keeps the GIL unless it has to wait.
#[inline]
pub fn patiently<T: Send>(
    py: Python<'_>,
    is_closed: &Arc<AtomicBool>,
    is_quick: bool,
    timeout: Option<Duration>,
    mut call: impl FnMut(Option<Duration>) -> Result<T> + Send,
) -> Result<T> {
    match is_quick.then(|| call(AT_ONCE)) {
        Some(done) if timeout == AT_ONCE || !matches!(done, Err(Error::Empty | Error::Full { .. })) => done,
        _ => blocking(py, is_closed, || call(timeout)),
    }
}
