//! Room for a row that is being summed.

/// A row on the stack. A vector that is stored across two cache lines cannot be forwarded to the next load.
#[repr(align(64))]
pub(crate) struct Aligned<const N: usize>(pub [f32; N]);

/// As [`Aligned`], for any length.
pub(crate) fn aligned(room: &mut Vec<f32>, len: usize) -> &mut [f32] {
    room.resize(len + 15, 0.0);
    let start = room.as_ptr().addr().wrapping_neg() % 64 / 4;
    &mut room[start..][..len]
}

/// Has `make` write a whole row. At a common width it gets a local array, so that its loops unroll and the row stays in registers.
#[inline(always)]
pub(crate) fn in_registers(row: &mut [f32], make: impl FnOnce(&mut [f32])) {
    #[inline(always)]
    fn fixed<const N: usize>(row: &mut [f32], make: impl FnOnce(&mut [f32])) {
        let mut local = Aligned([0.0; N]);
        make(&mut local.0);
        row.copy_from_slice(&local.0);
    }
    match row.len() {
        16 => fixed::<16>(row, make),
        32 => fixed::<32>(row, make),
        64 => fixed::<64>(row, make),
        128 => fixed::<128>(row, make),
        _ => make(row),
    }
}
