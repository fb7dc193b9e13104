//! The hash index from a keyed table's keys to its rows: open addressing by cache lines, with overflow counts in place
//! of tombstones, as in folly's F14.
//!
//! ```text
//!  a bucket:  | overflow count | 7 entries |        an entry:  | row: 32 bits | tag: 32 bits |, or zero
//! ```
//!
//! A key's hash gives its shard, its home among that shard's buckets, and its tag. Its entry is in the first bucket from
//! there on that had room, and each bucket before that counts it. Only the shard writes its buckets, and no entry moves.
//!
//! **Entries are hints.** Each row holds its own key, which a reader checks in the copy that it took under the seqlock. So all accesses
//! here are relaxed, and no stale entry can give another key's row. A shard changes the index before it commits the rows, so whoever
//! knows of that commit finds the entry.
//!
//! **Kills.** A successor repeats the transaction with the same choices, since those depend on the rows alone. It finds
//! an entry made or removed already, and leaves it so. At worst a count stays too high, which lengthens a search.

use std::sync::atomic::Ordering::Relaxed;

use crate::sys::Region;
use crate::sys::sync::AtomicU64;

pub(crate) const BUCKET_BYTES: usize = 64;
const ENTRIES: usize = 7;

/// SplitMix64's output function: one to one, and each bit depends on all.
#[inline(always)]
pub(crate) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// Maps a hash evenly onto `0..count`.
#[inline(always)]
pub(crate) fn scale(hash: u64, count: usize) -> usize {
    ((u128::from(hash) * count as u128) >> 64) as usize
}

#[derive(Clone, Copy)]
pub(crate) struct Hashed {
    pub shard: usize,
    /// What is left of the hash once the shard is taken from it.
    pub rest: u64,
    /// It is never zero.
    pub tag: u32,
}

impl Hashed {
    #[inline(always)]
    pub fn new(key: u64, shards: usize) -> Self {
        let hash = mix(key);
        Self { shard: scale(hash, shards), rest: hash.wrapping_mul(shards as u64), tag: hash as u32 | 1 }
    }

    fn entry(self, row: u32) -> u64 {
        u64::from(self.tag) << 32 | u64::from(row)
    }
}

#[derive(Clone)]
pub(crate) struct KeyIndex {
    buckets: Region,
    buckets_per_shard: usize,
}

impl KeyIndex {
    /// For a shard with this many rows. When all are taken, four entries in seven are.
    pub fn buckets_for(rows: usize) -> usize {
        rows / 4 + 1
    }

    pub fn new(buckets: Region, shards: usize) -> Self {
        Self { buckets_per_shard: buckets.len() / BUCKET_BYTES / shards, buckets }
    }

    /// The offset of each of the shard's buckets, from the key's home on.
    #[inline(always)]
    fn path(&self, key: Hashed) -> impl Iterator<Item = usize> {
        let (count, home) = (self.buckets_per_shard, scale(key.rest, self.buckets_per_shard));
        (home..home + count).map(move |bucket| {
            (key.shard * count + if bucket < count { bucket } else { bucket - count }) * BUCKET_BYTES
        })
    }

    #[inline(always)]
    fn entries(&self, bucket: usize) -> impl Iterator<Item = &AtomicU64> {
        (1..=ENTRIES).map(move |word| self.buckets.atomic(bucket + 8 * word))
    }

    #[inline(always)]
    pub fn prefetch(&self, key: Hashed) {
        self.path(key).take(1).for_each(|bucket| crate::sys::cache::prefetch(self.buckets.address(bucket)));
    }

    /// The first row that may have this key, and that `is_it` accepts.
    #[inline(always)]
    pub fn find(&self, key: Hashed, mut is_it: impl FnMut(u32) -> bool) -> Option<u32> {
        for bucket in self.path(key) {
            let mut words = [0_u64; 1 + ENTRIES];
            self.buckets.load(bucket, zerocopy::IntoBytes::as_mut_bytes(&mut words));
            // A mask, since a branch for each entry would be mispredicted.
            let mut matches = 0_u32;
            for (place, entry) in words.iter().enumerate().skip(1) {
                matches |= u32::from((entry >> 32) as u32 == key.tag) << place;
            }
            while matches != 0 {
                let row = words[matches.trailing_zeros() as usize % words.len()] as u32;
                if is_it(row) {
                    return Some(row);
                }
                matches &= matches - 1;
            }
            if words[0] == 0 {
                break;
            }
        }
        None
    }

    /// For the key's shard. Returns false if there is no room, which only damage can cause.
    pub fn insert(&self, key: Hashed, row: u32) -> bool {
        self.find(key, |found| found == row).is_some()
            || self.path(key).any(|bucket| {
                let (free, count) = (
                    self.entries(bucket).find(|entry| entry.load(Relaxed) == 0),
                    self.buckets.atomic(bucket),
                );
                match free {
                    Some(entry) => entry.store(key.entry(row), Relaxed),
                    None => count.store(count.load(Relaxed).saturating_add(1), Relaxed),
                }
                free.is_some()
            })
    }

    /// For the key's shard.
    pub fn remove(&self, key: Hashed, row: u32) {
        if self.find(key, |found| found == row).is_none() {
            return;
        }
        let found = self.path(key).enumerate().find_map(|(passed, bucket)| {
            Some((passed, self.entries(bucket).find(|entry| entry.load(Relaxed) == key.entry(row))?))
        });
        let Some((passed, entry)) = found else { return };
        entry.store(0, Relaxed);
        // So that a kill cannot leave a count too low.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        for count in self.path(key).take(passed).map(|bucket| self.buckets.atomic(bucket)) {
            count.store(count.load(Relaxed).saturating_sub(1), Relaxed);
        }
    }
}

#[cfg(test)]
#[test]
fn the_index_agrees_with_a_map_through_removals_and_repeats() {
    const ROWS: u32 = 60;
    let index = KeyIndex::new(Region::anonymous(BUCKET_BYTES * 9).unwrap(), 1);
    let mut keys = [None; ROWS as usize];
    for key in 0..20_000 {
        let row = scale(mix(!key), ROWS as usize);
        let old = keys[row].replace(key);
        for _ in 0..2 {
            old.into_iter().for_each(|old| index.remove(Hashed::new(old, 1), row as u32));
            assert!(index.insert(Hashed::new(key, 1), row as u32));
        }
        assert!(old.is_none_or(|old| index.find(Hashed::new(old, 1), |_| true).is_none()));
        for (row, key) in (0..ROWS).zip(keys).filter_map(|(row, key)| Some((row, key?))) {
            assert_eq!(index.find(Hashed::new(key, 1), |_| true), Some(row));
        }
    }
    (0..ROWS).zip(keys).for_each(|(row, key)| index.remove(Hashed::new(key.unwrap(), 1), row));
    assert!((0..9 * 8).all(|word| index.buckets.atomic(8 * word).load(Relaxed) == 0));
}
