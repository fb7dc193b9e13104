//! Room for a row that is being worked on. It starts on a cache line, since a vector that is stored across two cannot be forwarded to
//! the next load.

use super::matrix::LINE_FLOATS;

/// `len` zeros, or what `room` held before.
pub(crate) fn aligned(room: &mut Vec<f32>, len: usize) -> &mut [f32] {
    room.resize(len + LINE_FLOATS - 1, 0.0);
    let start = room.as_ptr().addr().wrapping_neg() / size_of::<f32>() % LINE_FLOATS;
    &mut room[start..][..len]
}

/// Lends `work` a row of this width. A common width gets a copy of `work` to itself, and a local array: its loops unroll, its copies
/// are not calls, and the row stays in registers. Other widths get a part of `room`.
#[cfg(feature = "shard")]
#[inline(always)]
pub(crate) fn with_row<R>(columns: usize, room: &mut Vec<f32>, work: impl FnOnce(&mut [f32]) -> R) -> R {
    #[repr(align(64))]
    struct Local<const N: usize>([f32; N]);

    match columns {
        16 => work(&mut Local([0.0; 16]).0),
        32 => work(&mut Local([0.0; 32]).0),
        64 => work(&mut Local([0.0; 64]).0),
        128 => work(&mut Local([0.0; 128]).0),
        _ => work(aligned(room, columns)),
    }
}
