//! What the host and this process's control groups allow.

use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sys::resource::{Resource, getrlimit};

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
        _ => String::new(),
    }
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

fn memory_limit(group: &Path) -> Option<u64> {
    number(group.join("memory.max"), "").or_else(|| number(group.join("memory.limit_in_bytes"), ""))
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
