//! Facts about processes, and waiting for children.

use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::Pid;

use super::PeerState;

pub(crate) fn user_id() -> u32 {
    nix::unistd::geteuid().as_raw()
}

/// This process's name as `ps` shows it, padded with zeros.
pub(crate) fn own_name() -> [u8; 16] {
    let mut name = [0; 16];
    let comm = fs::read("/proc/self/comm").unwrap_or_default();
    name.iter_mut().zip(comm.trim_ascii_end()).for_each(|(into, byte)| *into = *byte);
    name
}

/// A number that is equal for processes in one PID namespace.
pub(crate) fn pid_namespace() -> u64 {
    namespace("pid")
}

/// The number in a link such as `pid:[4026531836]`, or 0 if it tells nothing. On Linux it is the target's inode, but gVisor
/// makes up an inode at each look, and some of its versions a number for each link.
fn namespace(kind: &str) -> u64 {
    let number = |folder: &str| {
        let link = fs::read_link(format!("{folder}/ns/{kind}")).ok()?;
        link.to_str()?.split(['[', ']']).nth(1)?.parse().ok()
    };
    let main_thread = format!("/proc/self/task/{}", std::process::id());
    number("/proc/self").filter(|own| number(&main_thread).is_none_or(|other| other == *own)).unwrap_or(0)
}

/// Ends the process with no exit handler run, as a thread may while others are busy.
#[cfg(feature = "binding")]
pub(crate) fn exit_at_once(code: i32) -> ! {
    // SAFETY: it takes no pointer, and does not return.
    unsafe { libc::_exit(code) }
}

/// A number that is equal for processes in one network namespace.
pub(crate) fn network_namespace() -> u64 {
    namespace("net")
}

/// The state of a process of this PID namespace that is known to be alive.
pub(crate) fn state(pid: u32) -> PeerState {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The state follows the name, which is in parentheses and may contain any.
    match stat.rsplit(|&byte| byte == b')').next().and_then(|rest| rest.get(1)) {
        Some(b'R') => PeerState::Running,
        Some(b'S' | b'D') => PeerState::Sleeping,
        Some(b'T' | b't') => PeerState::Stopped,
        _ => PeerState::Alive,
    }
}

/// Whether a process of this PID namespace has been killed or has begun to exit, and may not have gone yet.
pub(crate) fn is_dying(pid: u32) -> bool {
    const PF_EXITING: u64 = 0x4;
    const PF_SIGNALED: u64 = 0x400;
    // The kernel takes the signal off before it sets a flag, so they are read in that order.
    let status = read_proc(pid, "status");
    let pending =
        status.lines().filter_map(|line| line.strip_prefix("SigPnd:").or(line.strip_prefix("ShdPnd:")));
    let is_killed = pending
        .filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .any(|mask| mask >> (libc::SIGKILL - 1) & 1 == 1);
    let stat = read_proc(pid, "stat");
    let mut fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    // A main thread that has ended by itself is a zombie, while the others may go on.
    let is_zombie = fields.next() == Some("Z");
    let flags: u64 = fields.nth(5).and_then(|flags| flags.parse().ok()).unwrap_or(0);
    is_killed || flags & PF_SIGNALED != 0 || flags & PF_EXITING != 0 && !is_zombie
}

fn read_proc(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into_owned()
}

/// Whether a process of this PID namespace is there, and no zombie.
pub(crate) fn exists(pid: u32) -> bool {
    state(pid) != PeerState::Alive
}

/// The name of a signal, such as `SIGKILL`.
pub(crate) fn signal_name(number: i32) -> String {
    Signal::try_from(number).map_or_else(|_| format!("signal {number}"), |signal| signal.to_string())
}

/// Whether this is one of the signals with which a user, a terminal or the kernel ends a healthy process.
pub(crate) fn is_termination_request(signal: i32) -> bool {
    matches!(signal, libc::SIGKILL | libc::SIGTERM | libc::SIGHUP)
}

/// Takes a host-wide name until this process ends or calls `exec`. Fails with `AddrInUse` if the name is taken. The
/// name is the address of a socket in Linux's abstract namespace, so it needs no file and leaves none.
pub(crate) fn lock_name_until_exit(name: &str) -> io::Result<()> {
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    // Nothing is ever read from it, so it accepts nothing.
    let _ = socket.shutdown(std::net::Shutdown::Both);
    std::mem::forget(socket);
    Ok(())
}

/// Makes the child deaf to the terminal's Ctrl-C, so that its parent alone decides how it ends.
pub(crate) fn ignore_interrupts(command: &mut Command) {
    // SAFETY: the closure only calls `signal`, which is safe between `fork` and `exec`, and
    // installs no handler code.
    unsafe { command.pre_exec(|| Ok(signal(Signal::SIGINT, SigHandler::SigIgn).map(drop)?)) };
}

/// Gives the child a session of its own. With only a group of its own it would get SIGHUP, if its parent died while it was stopped.
#[cfg(feature = "shard")]
pub(crate) fn detach(command: &mut Command) {
    // SAFETY: the closure only calls `setsid`, which is safe after `fork`. That fails if the caller has chosen a group.
    unsafe { command.pre_exec(|| nix::unistd::setsid().map(drop).or(Ok(()))) };
}

/// Leaves these descriptors open in the child.
pub(crate) fn inherit(command: &mut Command, descriptors: Vec<RawFd>) {
    // SAFETY: `F_SETFD` takes no pointer, and a descriptor that is not open is only an error.
    let keep_open = |descriptor| Errno::result(unsafe { libc::fcntl(descriptor, libc::F_SETFD, 0) });
    // SAFETY: the closure allocates nothing and only calls `fcntl`, which is safe after `fork`.
    unsafe {
        command.pre_exec(move || Ok(descriptors.iter().try_for_each(|&one| keep_open(one).map(drop))?))
    };
}

/// A descriptor that becomes readable when the process `pid` ends.
pub(crate) fn exit_descriptor(pid: u32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    let descriptor = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

/// Whether [`exit_descriptor`] failed because there is no such process. Kernels differ in their answer for a process
/// that is just being reaped, and for a pid that a thread has taken since.
pub(crate) fn is_no_such_process(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::ESRCH | libc::EINVAL | libc::ENOENT))
}

/// Whether the process `pid` is surely gone or a zombie.
pub(crate) fn is_over(pid: u32) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let has = |line: &[u8]| status.split(|byte| *byte == b'\n').any(|found| found.starts_with(line));
    nix::sys::signal::kill(Pid::from_raw(pid as i32), None) == Err(Errno::ESRCH) || has(b"State:\tZ")
}

/// Sleeps until one of `descriptors` is readable, a signal comes, or the time is up. Returns
/// whether one is readable.
pub(crate) fn wait_readable<'a>(
    descriptors: impl Iterator<Item = &'a (impl AsFd + 'a)>,
    timeout: Duration,
) -> io::Result<bool> {
    let watch = |descriptor: BorrowedFd<'a>| PollFd::new(descriptor, PollFlags::POLLIN);
    let mut watched: Vec<PollFd<'_>> = descriptors.map(AsFd::as_fd).map(watch).collect();
    let timeout = timeout.min(Duration::from_secs(3600));
    match nix::poll::ppoll(&mut watched, Some(timeout.into()), None) {
        Ok(ready) => Ok(ready > 0),
        Err(Errno::EINTR) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// The core that this thread is on. It makes no system call.
#[inline]
pub(crate) fn current_core() -> usize {
    sched_getcpu().unwrap_or(0)
}

fn cores_of(pid: u32) -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::from_raw(pid as i32))?;
    Ok((0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect())
}

/// The cores that this thread may run on.
pub(crate) fn allowed_cores() -> io::Result<Vec<usize>> {
    cores_of(0)
}

/// The core that a process is pinned to, if it may run on just one.
#[cfg(feature = "inspect")]
pub(crate) fn only_core(pid: u32) -> Option<usize> {
    cores_of(pid).ok().filter(|cores| cores.len() == 1).map(|cores| cores[0])
}

#[cfg(feature = "inspect")]
fn threads(pid: u32) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten();
    entries.filter_map(|thread| thread.ok()?.file_name().to_str()?.parse().ok())
}

/// Whether any of a process's threads is on a core, or ready to be.
#[cfg(feature = "inspect")]
pub(crate) fn has_running_thread(pid: u32) -> bool {
    threads(pid).any(|thread| state(thread) == PeerState::Running)
}

/// The name of each of a process's threads.
#[cfg(feature = "inspect")]
pub(crate) fn thread_names(pid: u32) -> impl Iterator<Item = String> {
    threads(pid).map(|thread| read_proc(thread, "comm").trim_end().to_owned())
}

/// Has the kernel kill the child when the calling thread ends.
pub(crate) fn end_with_parent(command: &mut Command) {
    let parent = Pid::this();
    let arrange = move || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        if Pid::parent() == parent { Ok(()) } else { Err(Errno::ESRCH.into()) }
    };
    // SAFETY: the closure allocates nothing and makes two system calls.
    unsafe { command.pre_exec(arrange) };
}

/// Keeps the child on these cores.
pub(crate) fn pin(command: &mut Command, cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().try_for_each(|&core| set.set(core))?;
    // SAFETY: the closure allocates nothing and makes one system call.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(Pid::from_raw(0), &set)?)) };
    Ok(())
}
