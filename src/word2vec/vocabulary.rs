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

    pub fn bytes(&self) -> usize {
        self.bytes.len()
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
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Vocabulary {
    pub words: Words,
    pub counts: Vec<u64>,
}

impl Vocabulary {
    pub fn len(&self) -> usize {
        self.words.len()
    }

    /// Adds a word out of order.
    pub fn push(&mut self, word: &[u8], count: u64) {
        self.words.push(word);
        self.counts.push(count);
    }

    /// Puts the words in order, and keeps the first `most`.
    pub fn rank(&mut self, most: usize) {
        let (Self { words, counts }, mut order) = (&*self, Vec::from_iter(0..self.len()));
        order.sort_unstable_by(|&a, &b| {
            counts[b].cmp(&counts[a]).then_with(|| words.get(a).cmp(words.get(b)))
        });
        order.truncate(most);
        *self = Self {
            words: order.iter().map(|&id| words.get(id)).collect(),
            counts: order.iter().map(|&id| counts[id]).collect(),
        };
    }
}
