//! The messages of a run.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::kernel::Tile;
use crate::message::MessageType;
use crate::{Error, Result};

/// One centre word with its contexts and their shared noise words, or a part of them, as rows.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Window {
    pub rate: f32,
    pub inputs: u16,
    /// Bit `j` is the label of output `j`.
    pub positives: u16,
    /// The inputs, then the outputs.
    pub rows: [u32],
}
crate::message!(Window { rate, inputs, positives, ..rows }, type_id = MessageType::FIRST_BUILT_IN_ID + 0x100);

impl Window {
    /// More would move the outputs that they share too far in one step.
    pub const MAX_INPUTS: usize = 12;
    /// What the largest takes in a frame.
    pub const MAX_BYTES: usize = 16 + 4 * (Self::MAX_INPUTS + Tile::MAX_OUTPUTS);

    #[inline(always)]
    pub fn tile(&self) -> Result<Tile<'_>> {
        match self.rows.split_at_checked(self.inputs.into()) {
            Some((inputs, outputs)) if (1..=Tile::MAX_OUTPUTS).contains(&outputs.len()) => {
                Ok(Tile::new(inputs, outputs, self.positives as u8, self.rate))
            }
            _ => Err(Error::Corrupt(format!(
                "a window of {} rows has {} inputs",
                self.rows.len(),
                self.inputs
            ))),
        }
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
