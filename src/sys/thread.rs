//! The library's own threads, and how one waits for many futexes.

use std::io;

use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::time::TimeSpec;
use nix::time::ClockId;

/// The kernel's `FUTEX_WAITV_MAX`.
pub(crate) const MAX_FUTEXES: usize = 128;
const STACK_BYTES: usize = 256 << 10;

/// Whether this is the thread with which the process began.
#[cfg(feature = "binding")]
pub fn is_main_thread() -> bool {
    nix::unistd::gettid() == nix::unistd::getpid()
}

/// Starts a thread that never gets a signal, so that the program's own threads get them all.
pub(crate) fn spawn_without_signals<T: Send + 'static>(
    name: &str,
    main: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // A thread starts with its creator's mask.
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(main);
    before.thread_set_mask().and(Ok(spawned))?
}

/// The calling thread's folder in `/proc`. It goes a moment after the thread can be joined.
pub(crate) fn proc_path() -> std::path::PathBuf {
    format!("/proc/self/task/{}", nix::unistd::gettid()).into()
}

/// The kernel's `struct futex_waitv`: a word, and the value with which to sleep on it.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Futex {
    expected: u64,
    address: u64,
    flags: u32,
    reserved: u32,
}

impl Futex {
    /// The 32 bits at the start of `word`. Only its address is kept, and it may be unmapped later.
    pub fn new<T>(word: &T, expected: u32) -> Self {
        const FUTEX2_SIZE_U32: u32 = 2;
        let address = std::ptr::from_ref(word).expose_provenance() as u64;
        Self { expected: expected.into(), address, flags: FUTEX2_SIZE_U32, reserved: 0 }
    }
}

/// Sleeps until one of `futexes` is woken, or the time is up. It returns at once if one has changed or is unmapped.
/// Returns false if the kernel lacks the call, as before Linux 5.16, or a sandbox forbids it.
pub(crate) fn wait_for_any(futexes: &[Futex], timeout: Duration) -> bool {
    let now = ClockId::CLOCK_MONOTONIC.now().expect("Linux has this clock");
    let end = now + TimeSpec::from_duration(timeout);
    // SAFETY: the array and the time are valid for the call. The kernel checks each futex's address, and only reads there.
    let done = Errno::result(unsafe {
        libc::syscall(
            libc::SYS_futex_waitv,
            futexes.as_ptr(),
            futexes.len(),
            0,
            end.as_ref(),
            libc::CLOCK_MONOTONIC,
        )
    });
    matches!(done, Ok(_) | Err(Errno::EAGAIN | Errno::ETIMEDOUT | Errno::EINTR | Errno::EFAULT))
}
