//! Which cores to give out together.

use std::collections::BTreeMap;
use std::fs;
use std::sync::OnceLock;

/// Where a core is. Each is named by the lowest core that shares it.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub physical: usize,
    pub cache: usize,
}

impl Site {
    pub fn of(core: usize) -> Self {
        static KNOWN: [OnceLock<Site>; 1024] = [const { OnceLock::new() }; _];
        KNOWN.get(core).map_or_else(|| Self::read(core), |site| *site.get_or_init(|| Self::read(core)))
    }

    fn read(core: usize) -> Self {
        let first = |file: &str| {
            let list = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/{file}")).ok()?;
            list.trim().split([',', '-']).next()?.parse().ok()
        };
        let cache = first("cache/index3/shared_cpu_list").or_else(|| first("topology/core_siblings_list"));
        Self { physical: first("topology/thread_siblings_list").unwrap_or(core), cache: cache.unwrap_or(0) }
    }
}

/// `count` of the `free` cores, or all. First it keeps off physical cores that are `busy` or already chosen, and then
/// within one cache. Among equals the earlier wins.
pub(super) fn choose(
    free: &[usize],
    busy: &[usize],
    count: usize,
    site: impl Fn(usize) -> Site,
) -> Vec<usize> {
    let (mut users, mut idle_in) = (BTreeMap::<usize, usize>::new(), BTreeMap::<usize, usize>::new());
    busy.iter().for_each(|core| *users.entry(site(*core).physical).or_default() += 1);
    let rank = |&core: &usize| {
        let Site { physical, cache } = site(core);
        let before = users.insert(physical, users.get(&physical).map_or(1, |users| users + 1)).unwrap_or(0);
        *idle_in.entry(cache).or_default() += usize::from(before == 0);
        (before, cache, core)
    };
    let mut ranked: Vec<_> = free.iter().map(rank).collect();
    // The smallest cache that is large enough, or else the largest ones.
    ranked.sort_by_key(|&(before, cache, _)| {
        (before, idle_in[&cache] < count, idle_in[&cache].abs_diff(count), cache)
    });
    ranked.into_iter().take(count).map(|ranked| ranked.2).collect()
}

#[cfg(test)]
#[test]
fn separate_physical_cores_come_first_and_then_one_cache() {
    // Two caches of four physical cores; core `n + 8` is the twin of `n`.
    let site = |core: usize| Site { physical: core % 8, cache: core % 8 / 4 };
    let without = |busy: &[usize], count| {
        choose(&Vec::from_iter((0..16).filter(|core| !busy.contains(core))), busy, count, site)
    };
    assert_eq!(without(&[], 2), [0, 1]);
    assert_eq!(without(&[0, 1], 2), [2, 3]);
    assert_eq!(without(&[0, 1], 3), [4, 5, 6]);
    assert_eq!(without(&[0, 1], 7), [4, 5, 6, 7, 2, 3, 12]);
}
