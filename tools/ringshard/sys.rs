//! The command's calls into the operating system that the standard library lacks. The comparison in
//! `tools/peers/messaging` includes this file too. Signals are numbers, as in `signal_hook`.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::stat::Mode;
use nix::time::ClockId;
use nix::unistd::{Pid, getpgid, mkfifo};

fn to_pid(pid: u32) -> Pid {
    Pid::from_raw(pid as i32)
}

/// Sets the name that `ps` shows for this process.
pub fn set_process_name(name: &std::ffi::CStr) -> io::Result<()> {
    Ok(nix::sys::prctl::set_name(name)?)
}

pub fn signal_process(pid: u32, signal: i32) -> io::Result<()> {
    Ok(signal::kill(to_pid(pid), Signal::try_from(signal)?)?)
}

/// Signals every process in the process group that `leader` made.
pub fn signal_group(leader: u32, signal: i32) -> io::Result<()> {
    Ok(signal::killpg(to_pid(leader), Signal::try_from(signal)?)?)
}

pub fn is_group_leader(pid: u32) -> bool {
    getpgid(Some(to_pid(pid))) == Ok(to_pid(pid))
}

/// Stops this process, and returns once it has been continued.
pub fn suspend_self() -> io::Result<()> {
    Ok(signal::raise(Signal::SIGSTOP)?)
}

/// Keeps from this thread every signal that can be blocked.
pub fn block_signals() -> io::Result<()> {
    Ok(SigSet::all().thread_block()?)
}

/// Whether a signal is ignored, as the parent may have arranged.
pub fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = |line: &str| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok();
    status.lines().find_map(mask).is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Sleeps until a read would not block, or the time is up. Returns whether a read would not block.
pub fn wait_readable(input: impl AsFd, timeout_ms: u8) -> io::Result<bool> {
    Ok(poll(&mut [PollFd::new(input.as_fd(), PollFlags::POLLIN)], timeout_ms)? > 0)
}

/// Whether the other end of a pipe, a socket or a terminal has gone.
pub fn is_hung_up(output: impl AsFd) -> bool {
    // Asked for no event, `poll` still reports errors and hang-ups.
    poll(&mut [PollFd::new(output.as_fd(), PollFlags::empty())], 0_u8).is_ok_and(|ready| ready > 0)
}

pub fn set_nonblocking(file: &File) -> io::Result<()> {
    fcntl(file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(())
}

/// Makes a named pipe that only this user can open.
pub fn make_fifo(path: &Path) -> io::Result<()> {
    Ok(mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?)
}

/// The cores that this thread may run on.
pub fn allowed_cores() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(to_pid(0))?;
    Ok((0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect())
}

/// Keeps this thread on one core.
pub fn pin(core: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(core)?;
    Ok(sched_setaffinity(to_pid(0), &set)?)
}

/// The monotonic clock, which is the same in every process.
#[inline]
pub fn now_ns() -> u64 {
    let now = ClockId::CLOCK_MONOTONIC.now().expect("Linux has this clock");
    now.tv_sec() as u64 * 1_000_000_000 + now.tv_nsec() as u64
}

/// The CPU time of all this process's threads.
pub fn cpu_time() -> io::Result<std::time::Duration> {
    Ok(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?.into())
}
