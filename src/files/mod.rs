//! Writing files whole or not at all. Tables, word vectors, the ledger and the command share this.

mod destination;
#[cfg(feature = "shard")]
pub(crate) mod tensors;

pub use destination::Destination;

/// Cuts `rows` of this many floats each into runs of about 256 KiB, for copying to or from a file.
#[cfg(feature = "shard")]
pub(crate) fn batches(rows: usize, columns: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let step = (1_usize << 16).div_ceil(columns);
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}
