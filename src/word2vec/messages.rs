//! The messages of a run.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::kernel::{Example, Kernels, Loss, Matrix};
use crate::message::MessageType;
use crate::{Error, Result};

/// Inputs with their outputs, as rows. In CBOW it is a whole chunk, with an example for each window.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Examples {
    pub rate: f32,
    /// For each example: its number of inputs and, in the high half, of outputs; two words of labels; the inputs; the outputs.
    pub words: [u32],
}
crate::message!(Examples { rate, ..words }, type_id = MessageType::FIRST_BUILT_IN_ID + 0x100);

impl Examples {
    const HEADER_WORDS: usize = 3;

    /// The most words that [`push`](Self::push) adds.
    pub fn len(inputs: usize, outputs: usize) -> usize {
        outputs.div_ceil(Example::MAX_OUTPUTS) * (Self::HEADER_WORDS + inputs) + outputs
    }

    /// Adds as many examples as the outputs need. Each output is a row and its label.
    #[inline(always)]
    pub fn push(words: &mut Vec<u32>, inputs: [&[u32]; 2], mut outputs: impl Iterator<Item = (u32, bool)>) {
        loop {
            let start = words.len();
            words.extend([0; Self::HEADER_WORDS]);
            inputs.iter().for_each(|some| words.extend_from_slice(some));
            let (mut count, mut positives) = (0, 0_u64);
            for (row, is_positive) in outputs.by_ref().take(Example::MAX_OUTPUTS) {
                words.push(row);
                positives |= u64::from(is_positive) << count;
                count += 1;
            }
            let header = [
                (inputs[0].len() + inputs[1].len()) as u32 | count << 16,
                positives as u32,
                (positives >> 32) as u32,
            ];
            words[start..][..Self::HEADER_WORDS].copy_from_slice(&header);
            if count == 0 {
                words.truncate(start);
            }
            if count < Example::MAX_OUTPUTS as u32 {
                return;
            }
        }
    }

    pub fn train(
        kernels: Kernels,
        matrix: Matrix<'_>,
        mut words: &[u32],
        rate: f32,
        loss: &mut Loss,
    ) -> Result<()> {
        let mut examples = Vec::with_capacity(words.len() / 8);
        while let Some((&[counts, low, high], rest)) = words.split_first_chunk() {
            let mut parse = || {
                let (inputs, rest) = rest.split_at_checked(counts as usize & 0xffff)?;
                let (outputs, rest) = rest.split_at_checked(counts as usize >> 16)?;
                words = rest;
                Example::new(inputs, outputs, u64::from(high) << 32 | u64::from(low))
            };
            examples.push(
                parse().ok_or_else(|| Error::corrupt("an example names more rows than it holds".into()))?,
            );
        }
        kernels.train_examples(matrix, &examples, rate, loss);
        Ok(())
    }
}

/// In skip-gram, a whole chunk. Each of its own words is an input, and is paired with the others of its window as outputs.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Batch {
    pub tokens: u32,
    pub shards: u32,
    /// The tokens as [codes](super::blocks::Blocks::codes); where each shard's [`Centre`]s end; and those.
    pub words: [u32],
}
crate::message!(Batch { tokens, shards, ..words }, type_id = MessageType::FIRST_BUILT_IN_ID + 0x103);

/// A word's index among a batch's tokens, and how many of its neighbours count on each side.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Centre {
    pub index: u32,
    pub before: u16,
    pub after: u16,
}

impl Batch {
    /// The length of its `words`.
    pub const fn len(tokens: usize, shards: usize, centres: usize) -> usize {
        tokens + shards + 2 * centres
    }

    /// The tokens, and the centres whose rows this shard owns. A worker's batches always have them.
    pub fn part(&self, shard: usize) -> Option<(&[u32], &[Centre])> {
        let (tokens, rest) = self.words.split_at_checked(self.tokens as usize)?;
        let (ends, centres) = rest.split_at_checked(self.shards as usize)?;
        let (end, start) = (*ends.get(shard)?, shard.checked_sub(1).map_or(0, |last| ends[last]));
        Some((
            tokens,
            <[Centre]>::ref_from_bytes(centres.as_bytes()).ok()?.get(start as usize..end as usize)?,
        ))
    }
}

/// A shard's word that it has applied its part of a round, which in CBOW is one chunk.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Applied {
    /// The first, and how many.
    pub chunk: u64,
    pub chunks: u64,
    pub pairs: u64,
    /// The sum over the pairs.
    pub loss: f64,
}
crate::message!(Applied { chunk, chunks, pairs, loss }, type_id = MessageType::FIRST_BUILT_IN_ID + 0x101);
