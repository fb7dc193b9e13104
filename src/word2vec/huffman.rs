//! The Huffman tree of hierarchical softmax.

use std::cmp::Reverse;

/// A word is a leaf. Inner nodes count from 0 in the order of their making, so the root is the last.
pub(super) struct Tree {
    /// For each word and then each inner node but the root: twice its parent, and one more for the second child.
    links: Vec<u32>,
    words: usize,
    rarest: u32,
}

impl Tree {
    pub fn new(counts: &[u64]) -> Self {
        let words = counts.len();
        let (mut links, mut weights) = (vec![0; 2 * words.saturating_sub(1)], Vec::with_capacity(words));
        // Equally frequent words are in byte order, and neighbours in that make poor siblings.

        let mut order = Vec::from_iter(0..words);
        order.sort_unstable_by_key(|&word| (Reverse(counts[word]), (word as u32).wrapping_mul(0x9e37_79b9)));
        // The leaves from the rarest on, and the inner nodes in order, are two queues that are both sorted.
        let (mut leaves, mut inner) = (words, 0);
        for node in 0..words.saturating_sub(1) {
            let mut weight = 0;
            for side in 0..2 {
                let child = if leaves > 0
                    && weights.get(inner).is_none_or(|other| counts[order[leaves - 1]] <= *other)
                {
                    leaves -= 1;
                    weight += counts[order[leaves]];
                    order[leaves]
                } else {
                    weight += weights[inner];
                    inner += 1;
                    words + inner - 1
                };
                links[child] = 2 * node as u32 + side;
            }
            weights.push(weight);
        }
        Self { links, words, rarest: order.last().map_or(0, |word| *word as u32) }
    }

    /// The inner nodes above a word, from the bottom up, each with its code.
    #[inline]
    pub fn path(&self, word: u32) -> impl Iterator<Item = (u32, u32)> {
        let first = self.links.get(word as usize).copied();
        std::iter::successors(first, |link| self.links.get(self.words + (link / 2) as usize).copied())
            .map(|link| (link / 2, link & 1))
    }

    /// The length of the longest path.
    pub fn depth(&self) -> usize {
        self.path(self.rarest).count()
    }
}

#[cfg(test)]
#[test]
fn codes_are_optimal_and_none_begins_another() {
    let tree = Tree::new(&[45, 16, 13, 12, 9, 5]);
    assert_eq!([0, 1, 2, 3, 4, 5].map(|word| tree.path(word).count()), [1, 3, 3, 3, 4, 4]);
    for words in 1..100 {
        let tree = Tree::new(&Vec::from_iter((1..=words).map(|rank| 1 + 1000 / u64::from(rank * rank))));
        let code =
            |word| Vec::from_iter(tree.path(word).map(|step| step.1)).into_iter().rev().collect::<Vec<_>>();
        let codes = Vec::from_iter((0..words).map(code));
        assert_eq!(codes.iter().map(Vec::len).max(), Some(tree.depth()));
        assert!(codes.iter().all(|code| codes.iter().filter(|other| other.starts_with(code)).count() == 1));
    }
}
