//! Words by id, and how often each occurs.

/// A list of words in one arena.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Words {
    bytes: Vec<u8>,
    /// Where each word ends in `bytes`, which is where the next starts.
    ends: Vec<usize>,
}

impl Words {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, id: usize) -> &[u8] {
        let start = if id == 0 { 0 } else { self.ends[id - 1] };
        &self.bytes[start..self.ends[id]]
    }

    pub fn push(&mut self, word: &[u8]) {
        self.bytes.extend_from_slice(word);
        self.ends.push(self.bytes.len());
    }
}

impl<W: AsRef<[u8]>> FromIterator<W> for Words {
    fn from_iter<I: IntoIterator<Item = W>>(words: I) -> Self {
        let mut all = Self::default();
        words.into_iter().for_each(|word| all.push(word.as_ref()));
        all
    }
}

/// The words that are trained: the most frequent first, and equally frequent ones in byte order.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Vocabulary {
    words: Words,
    counts: Vec<u64>,
}

impl Vocabulary {
    /// Keeps the words that occur `min_count` times or more. Also gives each one's index in `words`.
    pub fn select(words: &Words, counts: &[u64], min_count: u64) -> (Self, Vec<usize>) {
        let mut kept: Vec<_> = (0..words.len()).filter(|&id| counts[id] >= min_count).collect();
        kept.sort_unstable_by(|&a, &b| {
            counts[b].cmp(&counts[a]).then_with(|| words.get(a).cmp(words.get(b)))
        });
        let words = kept.iter().map(|&id| words.get(id)).collect();
        let counts = kept.iter().map(|&id| counts[id]).collect();
        (Self { words, counts }, kept)
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }

    #[cfg(test)]
    pub fn word(&self, id: usize) -> &[u8] {
        self.words.get(id)
    }

    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    pub fn into_words(self) -> Words {
        self.words
    }
}
