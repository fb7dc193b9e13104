//! Atomics, fences, the mutex and the futex. Under `--cfg loom` each is swapped for its model, so
//! that loom checks the code that ships.

#[cfg(loom)]
pub(crate) use super::model::{
    AtomicBool, AtomicU64, Mutex, fence, futex_wait, futex_wake, futex_wake_one, light_fence,
};
#[cfg(not(loom))]
pub(crate) use real::{
    AtomicBool, AtomicU64, Mutex, fence, futex_wait, futex_wake, futex_wake_one, light_fence,
};

/// Why a sleep on a futex ended.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(loom, allow(dead_code, reason = "no model has a clock or signals"))]
pub(crate) enum WokenBy {
    Change,
    Signal,
    Timeout,
}

#[cfg(not(loom))]
mod real {
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, fence};
    use std::sync::atomic::{Ordering, compiler_fence};
    use std::time::Duration;

    use nix::errno::Errno;
    pub(crate) use parking_lot::Mutex;

    use super::WokenBy;

    /// Keeps a store before a later load in program order, and costs nothing. The store may still
    /// sit in the core's store buffer; the other side allows for that with a short sleep.
    #[inline(always)]
    pub(crate) fn light_fence() {
        compiler_fence(Ordering::SeqCst);
    }

    /// Sleeps while the low half of `word` equals that of `expected`.
    pub(crate) fn futex_wait(word: &AtomicU64, expected: u64, timeout: Duration) -> WokenBy {
        let timeout = nix::sys::time::TimeSpec::from_duration(timeout);
        // SAFETY: both pointers are valid for the call, and the kernel only reads through them.
        // The target is little-endian, so the low half is at the word's address.
        let done = unsafe {
            libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected as u32, timeout.as_ref())
        };
        match Errno::result(done) {
            Err(Errno::ETIMEDOUT) => WokenBy::Timeout,
            Err(Errno::EINTR) => WokenBy::Signal,
            _ => WokenBy::Change,
        }
    }

    /// Wakes one sleeper on `word`, and returns whether there was one.
    pub(crate) fn futex_wake_one(word: &AtomicU64) -> bool {
        // SAFETY: the kernel uses the address as a key, and does not access it.
        unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1) > 0 }
    }

    /// Wakes every sleeper on `word`, in any process. Safe to call in a signal handler.
    pub(crate) fn futex_wake(word: &AtomicU64) {
        // SAFETY: the kernel uses the address as a key, and does not access it.
        unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
    }
}
