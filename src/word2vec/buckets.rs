//! One shard's buckets of a round, and the training of one bucket.

use std::ops::Range;

use rand::Rng;

use super::blocks::Blocks;
use super::chunk::stream;
use super::huffman::Tree;
use super::messages::{Applied, Batch, Examples};
use super::noise::Noise;
use super::plan::Plan;
use crate::kernel::{Kernels, Loss, Matrix};
use crate::{Error, Result};

/// A block's loss is rounded to a multiple of this, so that any order of adding gives the same sum.
const LOSS_UNIT: f64 = 1.0 / 1024.0;

pub(super) struct Round {
    pub chunks: Range<u64>,
    owned: Range<usize>,
    /// For each owned input block and each output block, pairs of an input's row and an output's, in the chunks' order.
    buckets: Vec<Vec<[u32; 2]>>,
    /// By owned block.
    losses: Vec<Loss>,
}

impl Round {
    pub fn new(owned: Range<usize>, blocks: usize) -> Self {
        let (buckets, losses) = (vec![Vec::new(); owned.len() * blocks], vec![Loss::default(); owned.len()]);
        Self { chunks: 0..0, owned, buckets, losses }
    }

    /// Adds this shard's pairs of the next chunk.
    pub fn add(&mut self, blocks: &Blocks, batch: &Batch, shard: usize) -> Result<()> {
        let (words, count) = (blocks.codes.len() as u32, blocks.count());
        let mut add = || {
            let (tokens, centres) = batch.part(shard)?;
            for centre in centres {
                let (index, before) = (centre.index as usize, usize::from(centre.before));
                let (block, input) = blocks.decode(*tokens.get(index)?);
                let buckets =
                    self.buckets.get_mut(block.checked_sub(self.owned.start)? * count..)?.get_mut(..count)?;
                let window = tokens.get(index.checked_sub(before)?..=index + usize::from(centre.after))?;
                // One loop that steps over the centre is mispredicted once, and two would be twice.
                for other in 0..window.len() - 1 {
                    let (block, output) = blocks.decode(window[other + usize::from(other >= before)]);
                    buckets[block].push([input, output.wrapping_add(words)]);
                }
            }
            Some(())
        };
        add().ok_or_else(|| Error::corrupt("a batch names words that it does not hold".into()))
    }

    /// Empties it, once all its buckets are trained.
    pub fn finish(&mut self) -> Applied {
        self.buckets.iter_mut().for_each(Vec::clear);
        let pairs = self.losses.iter().map(Loss::pairs).sum();
        let loss = self.losses.iter().map(|loss| (loss.sum() / LOSS_UNIT).round() * LOSS_UNIT).sum();
        self.losses.fill(Loss::default());
        let Range { start, end } = std::mem::take(&mut self.chunks);
        Applied { chunk: start, chunks: end - start, pairs, loss }
    }
}

/// What an input is trained against. Each output block has noise words and a Huffman tree of its own.
pub(super) struct Outputs<'a> {
    plan: &'a Plan,
    pub blocks: Blocks,
    kernels: Kernels,
    noise: Vec<Noise>,
    trees: Vec<Tree>,
    /// Room for a bucket's paths, or its noise rows.
    rows: Vec<u32>,
}

impl<'a> Outputs<'a> {
    pub fn new(plan: &'a Plan) -> Result<Self> {
        let (counts, settings) = (plan.counts()?, &plan.settings);
        let blocks = plan.blocks(&counts);
        let mut noise = Vec::new();
        if settings.negative > 0 {
            noise.extend(
                blocks.split(&blocks.by_row(&counts)).map(|counts| Noise::new(counts, settings.ns_exponent)),
            );
        }
        let trees = if settings.hs { blocks.trees(&counts) } else { Vec::new() };
        Ok(Self { plan, blocks, kernels: Kernels::new()?, noise, trees, rows: Vec::new() })
    }

    /// Trains the bucket that `input` has in this step of `round`.
    pub fn train(&mut self, matrix: Matrix<'_>, round: &mut Round, input: usize, step: usize) -> Result<()> {
        let (plan, count) = (self.plan, self.blocks.count());
        let (output, own) = ((input + step) % count, input - round.owned.start);
        let (pairs, loss) = (&round.buckets[own * count + output], &mut round.losses[own]);
        let Range { start, end } = round.chunks;
        let rate = plan.rate(start as f64 + (end - start) as f64 * (step as f64 + 0.5) / count as f64);
        if plan.settings.hs {
            let first_node = plan.first_node() as u32;
            self.rows.clear();
            for pair in pairs {
                let path = self.blocks.path(&self.trees, output, pair[1].wrapping_sub(plan.words as u32));
                Examples::push(
                    &mut self.rows,
                    [&pair[..1], &[]],
                    path.map(|(node, label)| (first_node + node, label)),
                );
            }
            Examples::train(self.kernels, matrix, &self.rows, rate, loss)?;
        }
        if let Some(noise) = self.noise.get(output) {
            // The chunks have the streams from 0 up.
            let mut random = stream(
                plan.settings.seed,
                (1 << 63) + (start * count as u64 + input as u64) * count as u64 + output as u64,
            );
            let first_output = plan.words as u32 + self.blocks.rows(output).start;
            let draws = pairs.len().div_ceil(Kernels::PAIR_GROUP) * plan.settings.negative;
            self.rows.resize(draws, 0);
            for row in &mut self.rows {
                *row = first_output + noise.draw(random.next_u64());
            }
            self.kernels.train_pairs(matrix, pairs, &self.rows, rate, loss);
        }
        Ok(())
    }
}
