//! Seeded choices, element types, and ranks that are threads.

use std::hash::{BuildHasher, RandomState};
use std::{env, thread};

use ringshard::group::{Group, GroupBuilder};
use ringshard::{Error, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::common::{self, DEADLINE};

/// The least capacity, with which short inputs take many rounds.
pub const SMALL: usize = 4096;

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, align(64))]
pub struct Aligned {
    words: [u64; 8],
}
ringshard::message!(Aligned { words }, type_id = 1);

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Odd {
    bytes: [u8; 7],
}
ringshard::message!(Odd { bytes }, type_id = 2);

pub fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().expect("a whole number"))
}

/// SplitMix64.
#[derive(Clone, Copy, Debug)]
pub struct Random(pub u64);

impl Random {
    pub fn seeded() -> Self {
        let seed = setting("RINGSHARD_SEED").unwrap_or_else(|| RandomState::new().hash_one(0));
        println!("RINGSHARD_SEED={seed}");
        Self(seed)
    }

    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Elements of any bits.
    pub fn elements<T: FromBytes + IntoBytes>(&mut self, len: usize) -> Vec<T> {
        let mut elements = T::new_vec_zeroed(len).unwrap();
        for chunk in elements.as_mut_bytes().chunks_mut(8) {
            chunk.copy_from_slice(&self.next().to_le_bytes()[..chunk.len()]);
        }
        elements
    }

    /// Counts that add up to `total`, zeros among them.
    pub fn split(&mut self, total: usize, parts: usize) -> Vec<usize> {
        let mut edges: Vec<_> =
            (1..parts).map(|_| if self.below(4) == 0 { 0 } else { self.below(total + 1) }).collect();
        edges.extend([0, total]);
        edges.sort();
        edges.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }
}

/// Runs `rank` on every rank of a new group.
pub fn on_ranks(size: usize, capacity: usize, rank: impl Fn(&mut Group) + Sync) {
    on_ranks_with(size, |builder, _| builder.capacity(capacity), rank);
}

pub fn on_ranks_with(
    size: usize,
    options: impl Fn(GroupBuilder, usize) -> GroupBuilder,
    rank: impl Fn(&mut Group) + Sync,
) {
    let (folder, rank) = (common::folder(), &rank);
    thread::scope(|scope| {
        for index in 0..size {
            let builder = options(Group::named("g").dir(folder.path()).rank(index).timeout(DEADLINE), index);
            scope.spawn(move || rank(&mut builder.join(size).unwrap()));
        }
    });
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}

#[track_caller]
pub fn assert_invalid<T>(outcome: Result<T>, parts: &[&str]) {
    match outcome.map(drop) {
        Err(Error::Invalid(text)) => assert_mentions(&text, parts),
        other => panic!("expected an invalid call, and got {other:?}"),
    }
}

/// Checks that the ranks are in step.
#[track_caller]
pub fn assert_usable(group: &mut Group) {
    let mut ranks = vec![0; group.size()];
    group.all_gather(&[group.rank() as i64], &mut ranks).unwrap();
    assert_eq!(ranks, Vec::from_iter(0..group.size() as i64));
}
