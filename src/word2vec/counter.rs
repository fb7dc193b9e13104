//! Numbering words in the order in which they first appear. Many threads can look words up, and one adds the new ones.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::{tokens::SPILLED, vocabulary::Words};

/// Words up to this long are their own keys, so finding one reads a single cache line.
const SHORT_BYTES: usize = 12;
const KEY_BITS: usize = SHORT_BYTES * 8;

/// `MASKS[n]` keeps the first `n` bytes.
const MASKS: [u128; SHORT_BYTES + 1] = {
    let mut masks = [0; SHORT_BYTES + 1];
    let mut bytes = 0;
    while bytes <= SHORT_BYTES {
        masks[bytes] = (1 << (8 * bytes)) - 1;
        bytes += 1;
    }
    masks
};

/// How many bytes must follow the last word of a text, so that any key can be read with one load.
pub(super) const PADDING_BYTES: usize = size_of::<u128>();

/// What a word that has not been added is looked up as.
pub(super) const UNKNOWN: u32 = u32::MAX;

/// How many words are looked up together.
const BATCH: usize = 128;

pub(super) struct Counter {
    words: Words,

    /// Linear probing, a power of two long and at most half full. A slot is zero, or a short word padded
    /// with NUL bytes, which no word holds, below its id.
    short: Vec<u128>,
    /// The ids of the other words.
    long: HashTable<u32>,
    hasher: RandomState,
    /// It takes this many words, or 16 bytes for each of them. Later ones get the id [`SPILLED`].
    most_words: usize,
    /// Their occurrences, one to a line, for the caller to take.
    pub spilled: Vec<u8>,
}

impl Counter {
    pub fn new(most_words: usize) -> Self {
        Self {
            words: Words::default(),

            short: vec![0; 1 << 12],
            long: HashTable::new(),
            hasher: RandomState::default(),
            most_words,
            spilled: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }

    /// Replaces `ids` with those of the words that start and end at `spans` in `text`.
    pub fn look_up(&self, text: &[u8], spans: &[[u32; 2]], ids: &mut Vec<u32>) {
        let (mut keys, mut homes, mut slots) = ([0; BATCH], [0; BATCH], [0; BATCH]);
        ids.clear();
        for batch in spans.chunks(BATCH) {
            for (i, &span) in batch.iter().enumerate() {
                keys[i] = key(text, span);
                homes[i] = self.home(keys[i]);
            }
            // No branch depends on these loads, so their cache misses overlap.
            for (slot, &home) in slots.iter_mut().zip(&homes[..batch.len()]) {
                *slot = self.short[home];
            }
            ids.extend(batch.iter().enumerate().map(|(i, &[start, end])| {
                if (end - start) as usize > SHORT_BYTES {
                    return self.find_long(&text[start as usize..end as usize]).unwrap_or(UNKNOWN);
                }
                let slot = if slots[i] & MASKS[SHORT_BYTES] == keys[i] {
                    slots[i]
                } else {
                    self.short[self.probe(keys[i])]
                };
                if slot == 0 { UNKNOWN } else { (slot >> KEY_BITS) as u32 }
            }));
        }
    }

    /// The id of the word at `span`, which is added unless it is there by now.
    pub fn add(&mut self, text: &[u8], span: [u32; 2]) -> u32 {
        let word = &text[span[0] as usize..span[1] as usize];
        if word.len() > SHORT_BYTES {
            return self.find_long(word).unwrap_or_else(|| self.add_long(word));
        }
        self.reserve();
        self.short_id(key(text, span), word)
    }

    /// The words, by id.
    pub fn finish(self) -> Words {
        self.words
    }

    fn home(&self, key: u128) -> usize {
        self.hasher.hash_one(key) as usize & (self.short.len() - 1)
    }

    /// The slot that holds `key`, or the free one where it belongs.
    fn probe(&self, key: u128) -> usize {
        let mut at = self.home(key);
        while self.short[at] != 0 && self.short[at] & MASKS[SHORT_BYTES] != key {
            at = (at + 1) & (self.short.len() - 1);
        }
        at
    }

    fn short_id(&mut self, key: u128, word: &[u8]) -> u32 {
        let at = self.probe(key);
        if self.short[at] == 0 {
            if self.is_full() {
                return self.spill(word);
            }
            self.short[at] = key | (self.words.len() as u128) << KEY_BITS;
            self.words.push(word);
        }
        (self.short[at] >> KEY_BITS) as u32
    }

    fn find_long(&self, word: &[u8]) -> Option<u32> {
        self.long.find(self.hasher.hash_one(word), |&id| self.words.get(id as usize) == word).copied()
    }

    fn add_long(&mut self, word: &[u8]) -> u32 {
        if self.is_full() {
            return self.spill(word);
        }
        let hash = self.hasher.hash_one(word);
        let Self { words, long, hasher, .. } = self;
        words.push(word);
        *long.insert_unique(hash, words.len() as u32 - 1, |&id| hasher.hash_one(words.get(id as usize))).get()
    }

    fn is_full(&self) -> bool {
        self.words.len() >= self.most_words || self.words.bytes() >= 16 * self.most_words
    }

    fn spill(&mut self, word: &[u8]) -> u32 {
        self.spilled.extend_from_slice(word);
        self.spilled.push(b'\n');
        SPILLED
    }

    /// Makes room for a new word.
    fn reserve(&mut self) {
        let words = self.words.len() + 1;
        if (words - self.long.len()) * 2 > self.short.len() {
            let larger = vec![0; self.short.len() * 2];
            for slot in std::mem::replace(&mut self.short, larger).into_iter().filter(|&slot| slot != 0) {
                let at = self.probe(slot & MASKS[SHORT_BYTES]);
                self.short[at] = slot;
            }
        }
    }
}

/// The first bytes of a word, padded with NUL bytes.
#[inline(always)]
fn key(text: &[u8], [start, end]: [u32; 2]) -> u128 {
    let bytes = text[start as usize..].first_chunk().expect("the text is padded");
    u128::from_le_bytes(*bytes) & MASKS[SHORT_BYTES.min((end - start) as usize)]
}
