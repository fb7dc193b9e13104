//! The messages of a run.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::kernel::Tile;
use crate::message::MessageType;

/// One centre word with its contexts and their shared noise words, or a part of them, as rows. Its
/// fixed size spares the worker a mispredicted branch or two for each.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Window {
    pub rate: f32,
    pub outputs: u8,
    pub inputs: u8,
    /// Bit `j` is the label of output `j`.
    pub positives: u16,
    /// An input of a later window, then the outputs, then the inputs, then anything.
    pub rows: [u32; 1 + Tile::MAX_OUTPUTS + Window::MAX_INPUTS],
}
crate::message!(
    Window { rate, outputs, inputs, positives, rows },
    type_id = MessageType::FIRST_BUILT_IN_ID + 0x100
);

// A worker's windows always fit. The bounds here keep any other bytes from doing worse than nonsense.
impl Window {
    /// More would move the outputs that they share too far in one step.
    pub const MAX_INPUTS: usize = 12;
    /// What it takes in a frame.
    pub const BYTES: usize = 8 + size_of::<Self>().next_multiple_of(8);

    #[inline(always)]
    fn outputs(&self) -> usize {
        usize::from(self.outputs).clamp(1, Tile::MAX_OUTPUTS)
    }

    #[inline(always)]
    pub fn inputs(&self) -> usize {
        usize::from(self.inputs).min(Self::MAX_INPUTS)
    }

    /// The rows that earlier windows are unlikely to have left in the cache.
    #[inline(always)]
    pub fn fresh_rows(&self) -> &[u32; 8] {
        self.rows.first_chunk().expect("there are more")
    }

    #[inline(always)]
    pub fn tile(&self) -> Tile<'_> {
        let (outputs, inputs) = self.rows[1..][..self.outputs() + self.inputs()].split_at(self.outputs());
        Tile::new(inputs, outputs, self.positives as u8, self.rate)
    }
}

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
