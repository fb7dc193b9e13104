//! Skip-gram's grid: the words are dealt into `P` blocks, and a round's pairs into `P × P` buckets.
//!
//! Buckets that differ in both their input block and their output block share no row, so they can be trained at once, in any
//! order, to the same result (Gemulla and others' stratified SGD). The grid follows from the counts, and never from the
//! number of shards.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::huffman::Tree;
use super::{Model, Settings, noise};

pub(super) const MAX_BLOCKS: usize = 64;
/// Hierarchical softmax has a tree for each block, in skip-gram and in CBOW. The top of a single tree only tells frequent words
/// from rare ones: leaving it out helps analogies, and leaving out more than this hurts the similarity of pairs.
const MAX_TREES: [usize; 2] = [16, 8];
/// A pair's noise comes from its output's block. So a block needs enough words to stand for all, and none that outweighs
/// the rest.
const MIN_BLOCK_WORDS: usize = 64;
const MAX_WORD_SHARE: f64 = 0.5;
/// A bucket should have this many pairs, and must have the second on average, for its start to cost little.
const BUCKET_PAIRS: [f64; 2] = [1024.0, 128.0];
/// A round's pairs should stay in the last cache.
const ROUND_PAIRS: f64 = 1_500_000.0;
/// A round trains its pairs out of their order, which does harm once it is much of an epoch.
const MIN_EPOCH_ROUNDS: f64 = 8.0;

/// With the chunks, this decides the order of all updates.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Grid {
    /// A power of two.
    pub blocks: usize,
    /// How many rounds an epoch has. A plan lowers it to one for each chunk.
    pub rounds: u64,
}

impl Grid {
    /// `most_trees` bounds the blocks of hierarchical softmax.
    pub fn new(settings: &Settings, counts: &[u64], most_trees: usize) -> Self {
        let is_cbow = settings.model == Model::Cbow;
        let most_blocks = match settings.hs {
            true => MAX_TREES[usize::from(is_cbow)].min(most_trees),
            false if is_cbow => 1,
            false => MAX_BLOCKS,
        };
        let pairs = noise::kept(counts, settings.sample).sum::<f64>() * (settings.window + 1) as f64;
        let most_pairs = ROUND_PAIRS.min(pairs / MIN_EPOCH_ROUNDS);
        let exponent = if settings.negative > 0 { settings.ns_exponent } else { 0.0 };

        let limits = [
            most_blocks,
            counts.len() / MIN_BLOCK_WORDS,
            (MAX_WORD_SHARE / noise::hottest_share(counts, settings.sample, exponent)) as usize,
            (most_pairs / BUCKET_PAIRS[1]).sqrt() as usize,
            // For every code to fit.
            i32::MAX as usize / counts.len(),
        ];
        let blocks = 1 << limits.into_iter().fold(usize::MAX, usize::min).max(1).ilog2();
        let round_pairs = most_pairs.min(BUCKET_PAIRS[0] * (blocks * blocks) as f64);
        Self { blocks, rounds: if is_cbow { u64::MAX } else { (pairs / round_pairs) as u64 } }
    }
}

/// Each block's words have adjacent rows, the commonest first.
pub(super) struct Blocks {
    /// For each word, its *code*: its place in its block times the number of blocks, plus its block.
    pub codes: Vec<u32>,
    /// Where each block's rows start, and the last ends.
    starts: Vec<u32>,
}

impl Blocks {
    /// Gives each word in turn to the block that has the least work so far.
    pub fn deal(counts: &[u64], sample: f64, blocks: usize) -> Self {
        let mut lightest = BinaryHeap::from_iter((0..blocks as u32).map(|block| Reverse((0_u64, block))));
        let mut starts = vec![0; blocks + 1];
        let code = |kept: f64| {
            let Reverse((work, block)) = &mut *lightest.peek_mut().expect("there is a block");
            *work += 1 + (16.0 * kept) as u64;
            starts[*block as usize + 1] += 1;
            (starts[*block as usize + 1] - 1) * blocks as u32 + *block
        };
        let codes = noise::kept(counts, sample).map(code).collect();
        (0..blocks).for_each(|block| starts[block + 1] += starts[block]);
        Self { codes, starts }
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn rows(&self, block: usize) -> Range<u32> {
        self.starts[block]..self.starts[block + 1]
    }

    /// The block and the row that a code stands for.
    #[inline(always)]
    pub fn decode(&self, code: u32) -> (usize, u32) {
        let block = code as usize & (self.count() - 1);
        (block, self.starts[block].wrapping_add(code >> self.count().trailing_zeros()))
    }

    /// The inner nodes above the word of this block and row, counted through all blocks' `trees`, each with its label.
    #[inline(always)]
    pub fn path(&self, trees: &[Tree], block: usize, row: u32) -> impl Iterator<Item = (u32, bool)> {
        let first_row = self.starts[block];
        let path = trees[block].path(row.wrapping_sub(first_row));
        path.map(move |(node, code)| (first_row - block as u32 + node, code == 0))
    }

    /// Each block's Huffman tree. `counts` are by word.
    pub fn trees(&self, counts: &[u64]) -> Vec<Tree> {
        self.split(&self.by_row(counts)).map(Tree::new).collect()
    }

    pub fn row_of(&self, word: usize) -> u32 {
        self.decode(self.codes[word]).1
    }

    /// Each block's part of something that is in the order of the rows.
    pub fn split<'a, T>(&self, by_row: &'a [T]) -> impl Iterator<Item = &'a [T]> {
        self.starts.windows(2).map(|ends| &by_row[ends[0] as usize..ends[1] as usize])
    }

    /// `counts` in the order of the rows.
    pub fn by_row(&self, counts: &[u64]) -> Vec<u64> {
        let mut by_row = vec![0; counts.len()];
        counts.iter().enumerate().for_each(|(word, count)| by_row[self.row_of(word) as usize] = *count);
        by_row
    }
}

#[cfg(test)]
#[test]
fn every_word_has_a_row_of_its_own_and_every_block_a_fair_share() {
    for (words, sample, expected) in [(20, 0.0, 1), (5000, 0.0, 4), (50_000, 1e-3, 16)] {
        let counts = Vec::from_iter((1..=words).map(|rank| 5 + 1_000_000 / rank));
        let grid = Grid::new(&Settings { sample, ..Settings::default() }, &counts, usize::MAX);
        assert_eq!(grid.blocks, expected);
        let blocks = Blocks::deal(&counts, sample, grid.blocks);
        let mut rows = Vec::from_iter((0..counts.len()).map(|word| u64::from(blocks.row_of(word))));
        rows.sort_unstable();
        assert!(rows.into_iter().eq(0..words));
        let kept = Vec::from_iter(noise::kept(&blocks.by_row(&counts), sample));
        for block in 0..grid.blocks {
            let share =
                blocks.rows(block).map(|row| kept[row as usize]).sum::<f64>() / kept.iter().sum::<f64>();
            assert!((share * grid.blocks as f64 - 1.0).abs() < 0.01, "{share}");
        }
    }
}
