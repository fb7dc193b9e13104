//! A run's table: where it lives, what it starts with, and the vectors that come out of it.

use foldhash::HashMap;
use rand::RngExt;
use zerocopy::IntoBytes;

use super::blocks::Blocks;
use super::chunk::stream;
use super::monitor::diverged;
use super::plan::Plan;
use super::vocabulary::Words;
use super::{Vectors, parallel};
use crate::launch::Job;
use crate::shard::Table;
use crate::{Error, Result};

/// About this many first values come from each random stream.
const PIECE_FLOATS: usize = 1 << 16;

/// Vectors from an earlier run, with each word's first index.
pub(super) struct Earlier<'a> {
    vectors: &'a Vectors,
    index: HashMap<&'a [u8], usize>,
}

impl<'a> Earlier<'a> {
    pub fn new(vectors: &'a Vectors, dim: usize) -> Result<Self> {
        if vectors.dim() != dim {
            return Err(Error::Invalid(format!(
                "the vectors to start from have {} dimensions, and --dim is {dim}",
                vectors.dim()
            )));
        }
        Ok(Self {
            vectors,
            index: (0..vectors.len()).rev().map(|index| (vectors.word(index), index)).collect(),
        })
    }

    pub fn vector(&self, word: &[u8]) -> Option<&'a [f32]> {
        self.index.get(word).map(|index| self.vectors.vector(*index))
    }

    pub fn crc(&self) -> u32 {
        let mut crc = flate2::Crc::new();
        for index in 0..self.vectors.len() {
            crc.update(self.vectors.word(index));
            crc.update(self.vectors.vector(index).as_bytes());
        }
        crc.sum()
    }
}

/// Makes the table in the segment folder or, if that is too small for it and the rings, in a file in memory that the
/// job's processes inherit. The folder must exist.
pub(super) fn create_table(plan: &mut Plan, job: &mut Job) -> Result<Table> {
    plan.table_file = job.share_memory_if_short_of(plan.most_shared_bytes())?;
    plan.table(job.scope()).create(plan.rows(), plan.settings.dim)
}

/// The table's rows as a checkpoint has them: inputs and outputs in the order of their words, and then the nodes.
pub(super) fn saved_rows(plan: &Plan, blocks: &Blocks) -> Vec<u32> {
    let row = |saved: usize| match saved < plan.first_node() {
        true => (saved - saved % plan.words) as u32 + blocks.row_of(saved % plan.words),
        false => saved as u32,
    };
    (0..plan.rows()).map(row).collect()
}

/// Gives the inputs small random values, or their earlier ones. With `clears`, it zeroes the outputs too.
pub(super) fn initialise(
    plan: &Plan,
    blocks: &Blocks,
    table: &Table,
    words: &Words,
    earlier: Option<&Earlier<'_>>,
    clears: bool,
) -> Result<()> {
    let (dim, scale) = (plan.settings.dim, 2.0 / plan.settings.dim as f32);
    let piece_words = PIECE_FLOATS.div_ceil(dim);
    let words_of = |piece: usize| piece * piece_words..plan.words.min((piece + 1) * piece_words);
    let draw = |piece: usize, values: &mut Vec<f32>| {
        // The chunks and the buckets have their streams from below.
        let mut random = stream(plan.settings.seed, u64::MAX - piece as u64);
        values.resize(words_of(piece).len() * dim, 0.0);
        for value in values {
            *value = (random.random::<f32>() - 0.5) * scale;
        }
    };
    let write = |piece: usize, values: &[f32]| {
        words_of(piece).zip(values.chunks(dim)).try_for_each(|(word, row)| {
            let earlier = earlier.and_then(|earlier| earlier.vector(words.get(word)));
            table.write_rows(blocks.row_of(word), earlier.unwrap_or(row))
        })
    };
    parallel::in_order(plan.words.div_ceil(piece_words), draw, write)?;
    let row = vec![0.0; dim];
    if clears {
        for id in plan.words..plan.rows() {
            table.write_rows(id as u32, &row)?;
        }
    }
    Ok(())
}

/// The trained words, and after them the earlier ones that were not trained.
pub(super) fn collect_vectors(
    plan: &Plan,
    blocks: &Blocks,
    table: Table,
    mut words: Words,
    earlier: Option<Earlier<'_>>,
) -> Result<Vectors> {
    let mut values = vec![0.0; plan.words * plan.settings.dim];
    table.pull(&Vec::from_iter((0..plan.words).map(|word| blocks.row_of(word))), &mut values)?;
    drop(table);
    if !values.iter().fold(true, |all, value| all & value.is_finite()) {
        return Err(diverged(plan, "some values are not finite"));
    }
    if let Some(Earlier { vectors, mut index }) = earlier {
        for id in 0..plan.words {
            index.remove(words.get(id));
        }
        for old in (0..vectors.len()).filter(|old| index.get(vectors.word(*old)) == Some(old)) {
            words.push(vectors.word(old));
            values.extend_from_slice(vectors.vector(old));
        }
    }
    Ok(Vectors::new(words, plan.settings.dim, values))
}
