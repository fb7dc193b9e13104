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

/// Which sleepers a wake-up is for, or which wake-ups a sleeper is open to. The values are the kernel's bitsets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sleepers {
    All = 1,
    /// A sleeper of this kind is one of `All` too.
    Warm = 2,
}

#[cfg(not(loom))]
mod real {
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, fence};
    use std::sync::atomic::{Ordering, compiler_fence};
    use std::time::Duration;

    use nix::errno::Errno;
    use nix::sys::time::TimeSpec;
    use nix::time::ClockId;
    pub(crate) use parking_lot::Mutex;

    use super::{Sleepers, WokenBy};

    /// Keeps a store before a later load in program order, and costs nothing. The store may still
    /// sit in the core's store buffer; the other side allows for that with a short sleep.
    #[inline(always)]
    pub(crate) fn light_fence() {
        compiler_fence(Ordering::SeqCst);
    }

    /// Sleeps while the low half of `word` equals that of `expected`.
    pub(crate) fn futex_wait(word: &AtomicU64, expected: u64, timeout: Duration, among: Sleepers) -> WokenBy {
        let end =
            ClockId::CLOCK_MONOTONIC.now().expect("Linux has this clock") + TimeSpec::from_duration(timeout);
        let bitset = among as u32 | Sleepers::All as u32;
        // SAFETY: both pointers are valid for the call, and the kernel only reads through them.
        // The target is little-endian, so the low half is at the word's address.
        let done = unsafe {
            libc::syscall(
                libc::SYS_futex,
                word.as_ptr(),
                libc::FUTEX_WAIT_BITSET,
                expected as u32,
                end.as_ref(),
                0,
                bitset,
            )
        };
        match Errno::result(done) {
            Err(Errno::ETIMEDOUT) => WokenBy::Timeout,
            Err(Errno::EINTR) => WokenBy::Signal,
            _ => WokenBy::Change,
        }
    }

    /// Wakes the sleeper that has slept longest on `word`, and returns whether there was one.
    pub(crate) fn futex_wake_one(word: &AtomicU64, among: Sleepers) -> bool {
        // SAFETY: the kernel uses the address as a key, and does not access it.
        unsafe {
            libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE_BITSET, 1, 0, 0, among as u32) > 0
        }
    }

    /// Wakes every sleeper on `word`, in any process. Safe to call in a signal handler.
    pub(crate) fn futex_wake(word: &AtomicU64) {
        // SAFETY: the kernel uses the address as a key, and does not access it.
        unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
    }
}
