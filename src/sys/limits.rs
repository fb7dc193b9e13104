//! What the host and this process's control groups allow.

use std::path::{Path, PathBuf};
use std::{fs, io};

use bytesize::ByteSize;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// If `cause` says that this process has no descriptor left: a line on the limit, and how far to raise it.
pub(crate) fn remedy(cause: &io::Error) -> String {
    /// A handle's first wait on a tokio runtime takes the most: a poll set, its FIFO, and a copy for the runtime.
    const MOST_FOR_A_CALL: u64 = 4;
    match (cause.raw_os_error(), getrlimit(Resource::RLIMIT_NOFILE)) {
        (Some(libc::EMFILE), Ok((limit, _))) => format!(
            "\n  `ulimit -n` is {limit}, and this call needs up to {}; raise it by one for each further channel, \
             and by three for each further `pollable`",
            limit.saturating_add(MOST_FOR_A_CALL)
        ),
        (Some(libc::EAGAIN), _) => "\n  a limit on threads or memory has been reached: see `ulimit -u`, `ulimit -v` and the cgroup's pids.max".into(),
        (Some(libc::EFBIG), _) => file_size().map_or(String::new(), |most| format!("\n  `ulimit -f` allows {}", ByteSize(most))),
        _ => String::new(),
    }
}

fn limit(resource: Resource) -> Option<u64> {
    getrlimit(resource).ok().map(|limits| limits.0).filter(|limit| *limit != RLIM_INFINITY)
}

/// The longest file that `ulimit -f` allows, if it is set.
pub(crate) fn file_size() -> Option<u64> {
    limit(Resource::RLIMIT_FSIZE)
}

/// The address space that `ulimit -v` leaves, if it is set.
pub(crate) fn address_space_left() -> Option<u64> {
    Some(
        limit(Resource::RLIMIT_AS)?.saturating_sub(number("/proc/self/status", "VmSize:").unwrap_or(0) << 10),
    )
}

/// Going past the limit would raise SIGXFSZ, which is the host program's to handle.
pub(crate) fn check_file_size(bytes: u64) -> io::Result<()> {
    let Some(most) = file_size().filter(|most| *most < bytes) else { return Ok(()) };
    let why = format!(
        "it needs a file of {}, and `ulimit -f` allows {}\n  raise that",
        ByteSize(bytes),
        ByteSize(most)
    );
    Err(io::Error::new(io::ErrorKind::FileTooLarge, why))
}

/// Names the limit, if that is why `bytes` could not be mapped.
pub(super) fn explain_mapping(cause: io::Error, bytes: usize) -> io::Error {
    let Some(left) = address_space_left().filter(|_| cause.raw_os_error() == Some(libc::ENOMEM)) else {
        return cause;
    };
    let (needed, left) = (ByteSize(bytes as u64), ByteSize(left));
    io::Error::new(
        cause.kind(),
        format!("it needs {needed} of address space, and `ulimit -v` leaves {left}\n  raise that"),
    )
}

/// The folders of this process's control group and its ancestors, under either version.
fn groups(controller: &str) -> Vec<PathBuf> {
    let (root, mut folders) = (Path::new("/sys/fs/cgroup"), Vec::new());
    for line in fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        if controllers.is_empty() || controllers.split(',').any(|one| one == controller) {
            folders.extend(
                Path::new(path.trim_start_matches('/'))
                    .ancestors()
                    .map(|path| root.join(controllers).join(path)),
            );
        }
    }
    folders
}

/// The number after `key` in a file of such lines. With an empty key, the first number.
fn number(path: impl AsRef<Path>, key: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.split_whitespace()
        .skip_while(|word| !key.is_empty() && *word != key)
        .nth(usize::from(!key.is_empty()))?
        .parse()
        .ok()
}

/// Past `memory.high` nothing is killed, but shared memory cannot be given back, so the group would be throttled for good.
fn memory_limit(group: &Path) -> Option<u64> {
    ["memory.max", "memory.high", "memory.limit_in_bytes"]
        .iter()
        .filter_map(|file| number(group.join(file), ""))
        .min()
}

/// The bytes that this process can still take before the kernel kills something.
pub(crate) fn available_memory() -> u64 {
    let kilobytes = |key| number("/proc/meminfo", key);
    let host = kilobytes("MemAvailable:")
        .map_or(u64::MAX, |free| (free + kilobytes("SwapFree:").unwrap_or(0)) << 10);
    let left = |group: &PathBuf| {
        // The page cache can be given back.
        let stat = |key| number(group.join("memory.stat"), key);
        // Version 1 has the names with `total_` for a group together with its descendants.
        let used = [("total_rss", "anon"), ("total_shmem", "shmem")]
            .map(|keys| stat(keys.0).or(stat(keys.1)).unwrap_or(0));
        Some(memory_limit(group)?.saturating_sub(used.iter().sum()))
    };
    groups("memory").iter().filter_map(left).fold(host, u64::min)
}

/// The host's bytes of memory, or the cgroup's limit if that is less.
pub(crate) fn total_memory() -> u64 {
    let host = number("/proc/meminfo", "MemTotal:").map_or(1 << 50, |kilobytes| kilobytes << 10);
    groups("memory").iter().filter_map(|group| memory_limit(group)).fold(host, u64::min)
}

/// The cgroup's share of the processors, in thousandths of one.
pub(crate) fn cpu_quota() -> u64 {
    let quota = |group: &PathBuf| {
        let read = |file| fs::read_to_string(group.join(file)).ok();
        let text =
            read("cpu.max").or_else(|| Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?))?;
        let mut numbers = text.split_whitespace().map(|number| number.parse::<u64>().ok());
        numbers.next()??.saturating_mul(1000).checked_div(numbers.next()??)
    };
    groups("cpu").iter().filter_map(quota).min().unwrap_or(u64::MAX)
}

#[cfg(all(test, not(loom)))]
#[test]
fn the_lower_of_a_groups_memory_limits_counts() {
    let group = tempfile::tempdir().unwrap();
    for (max, high, limit) in
        [("max", "max", None), ("max", "5", Some(5)), ("9", "5", Some(5)), ("4", "5", Some(4))]
    {
        fs::write(group.path().join("memory.max"), max)
            .and(fs::write(group.path().join("memory.high"), high))
            .unwrap();
        assert_eq!(memory_limit(group.path()), limit);
    }
}
