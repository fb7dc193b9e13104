//! Writing files whole or not at all. Tables, word vectors and the command share this.

mod destination;
pub(crate) mod tensors;

use std::ops::Range;

pub use destination::Destination;

/// Cuts `rows` of this many floats each into runs of about 256 KiB, for copying to or from a file.
pub(crate) fn batches(rows: usize, columns: usize) -> impl Iterator<Item = Range<usize>> {
    let step = (1_usize << 16).div_ceil(columns);
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}
