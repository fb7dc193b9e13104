//! The messages of a run.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Model;
use crate::kernel::Tile;
use crate::message::MessageType;

/// One centre word's contexts with up to six of its outputs, as rows. All the windows of a run have one size, which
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
    /// In skip-gram, more would move the outputs that they share too far in one step.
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
    pub fn tile(&self, model: Model) -> Tile<'_> {
        let (outputs, rest) = self.rows[1..].split_at(self.outputs.into());
        let tile = Tile::new(&rest[..self.inputs.into()], outputs, self.positives, self.rate);
        if model == Model::Cbow { tile.pooled() } else { tile }
    }
}

/// An empty frame of these tells a shard to end.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Halt {
    zero: u64,
}
crate::message!(Halt { zero }, type_id = MessageType::FIRST_BUILT_IN_ID + 0x103);

/// A shard's word that it has applied a chunk.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Applied {
    pub chunk: u64,
    pub shard: u64,
    pub pairs: u64,
    /// The sum over the pairs.
    pub loss: f64,
}
crate::message!(Applied { chunk, shard, pairs, loss }, type_id = MessageType::FIRST_BUILT_IN_ID + 0x101);
