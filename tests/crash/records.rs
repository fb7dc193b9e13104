//! What messages and journals hold.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::Duration;

use crate::common::journal::Journal;

// The words of a journal. A receiver's deliveries follow, from `ENTRIES` on.
pub const ATTACHED: usize = 0;
/// Set by the parent.
pub const FINISH: usize = 1;
pub const FINISHED: usize = 2;
/// Messages committed, or deliveries entered.
pub const COUNT: usize = 3;
pub const TORN: usize = 4;
/// A client's replies that came again.
pub const REPEATS: usize = 5;
pub const ENTRIES: usize = 8;

// What became of a delivery. It is zero if a kill came first.
pub const RELEASED: u64 = 1;
pub const GIVEN_BACK: u64 = 2;

impl Journal {
    pub fn get(&self, word: usize) -> u64 {
        self[word].load(Acquire)
    }

    pub fn set(&self, word: usize, value: u64) {
        self[word].store(value, Release);
    }

    pub fn bump(&self, word: usize) {
        self.set(word, self.get(word) + 1);
    }

    pub fn deliveries(&self) -> impl Iterator<Item = Delivery> {
        (0..self.get(COUNT) as usize).map(|index| {
            let [sender, sequence, count, fate] =
                [0, 1, 2, 3].map(|word| self.get(ENTRIES + 4 * index + word));
            Delivery { sender: sender as usize, sequence, count, fate }
        })
    }
}

#[derive(Clone, Copy)]
pub struct Delivery {
    pub sender: usize,
    pub sequence: u64,
    /// The task's deliveries, or the receiver's missed messages so far.
    pub count: u64,
    pub fate: u64,
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.next() % bound
    }

    pub fn pause(&mut self, most_us: u64) {
        thread::sleep(Duration::from_micros(self.below(most_us)));
    }
}

pub fn checksum(words: &[u64]) -> u64 {
    words.iter().fold(words.len() as u64, |sum, word| Random(sum ^ word).next())
}

/// Fills a message with its sender, its sequence number, noise and a checksum.
pub fn compose(message: &mut [u64], [sender, sequence]: [u64; 2], random: &mut Random) {
    let (sum, words) = message.split_last_mut().unwrap();
    words.fill_with(|| random.next());
    words[..2].copy_from_slice(&[sender, sequence]);
    *sum = checksum(words);
}

/// The sender and the sequence number of a message, unless it is torn.
pub fn verify(message: &[u64]) -> Option<[u64; 2]> {
    let (&sum, words) = message.split_last()?;
    words.first_chunk().copied().filter(|_| sum == checksum(words))
}
