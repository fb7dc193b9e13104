//! The messages of a run.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::kernel::Tile;
use crate::message::MessageType;

/// In CBOW, one centre word's contexts with up to six of its outputs, as rows. All the windows of a run have one size, which
/// spares the worker a mispredicted branch or two for each.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Window {
    pub rate: f32,
    pub outputs: u8,
    /// Bit `j` is the label of output `j`, and there may be [`Window::GOES_ON`].
    pub positives: u8,
    pub inputs: u16,
    /// An input of a later window, then the outputs, then the inputs, then anything.
    pub rows: [u32],
}
crate::message!(
    Window { rate, outputs, positives, inputs, ..rows },
    type_id = MessageType::FIRST_BUILT_IN_ID + 0x100
);

impl Window {
    /// How many inputs are copied at a time, and the least that a window has room for.
    pub const MAX_INPUTS: usize = 12;

    /// The next window has the same inputs, and more of their outputs.
    pub const GOES_ON: u8 = 0x80;

    /// The rows of one with room for this many inputs.
    pub const fn len(inputs: usize) -> usize {
        1 + Tile::MAX_OUTPUTS + inputs
    }

    /// What that takes in a frame.
    pub const fn bytes(inputs: usize) -> usize {
        16 + (4 * Self::len(inputs)).next_multiple_of(8)
    }

    /// Whether the methods below can be called. A worker's windows always can.
    #[inline(always)]
    pub fn is_whole(&self) -> bool {
        (1..=Tile::MAX_OUTPUTS).contains(&self.outputs.into())
            && Self::len(usize::from(self.inputs).max(1)) <= self.rows.len()
    }

    /// The rows that earlier windows are unlikely to have left in the cache.
    #[inline(always)]
    pub fn fresh_rows(&self) -> &[u32; 8] {
        self.rows.first_chunk().expect("it is whole")
    }

    #[inline(always)]
    pub fn tile(&self) -> Tile<'_> {
        let (outputs, rest) = self.rows[1..].split_at(self.outputs.into());
        Tile::new(&rest[..self.inputs.into()], outputs, self.positives, self.rate).pooled()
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
