//! Finding the words in text, 64 bytes at a time.

/// The longest word that a corpus or a binary vector file may hold.
pub(super) const WORD_BYTES_MAX: usize = 64 << 10;

/// ASCII white space as C and Python define it, which includes the vertical tab.
pub(super) fn is_space(byte: u8) -> bool {
    (byte == b' ') | (byte.wrapping_sub(b'\t') < 5)
}

/// Replaces `edges` with the start and the end of each word in `text`, which is shorter than 4 GiB.
pub(super) fn find_edges(text: &[u8], edges: &mut Vec<u32>) {
    let (blocks, rest) = text.as_chunks::<64>();
    let mut last = [b' '; 64];
    last[..rest.len()].copy_from_slice(rest);

    edges.clear();
    let mut after_space = 1;
    for (block, offset) in blocks.iter().chain([&last]).zip((0..).step_by(64)) {
        let spaces = space_bits(block);
        let mut changes = spaces ^ (spaces << 1 | after_space);
        after_space = spaces >> 63;
        edges.extend((0..changes.count_ones()).map(|_| {
            let edge = offset + changes.trailing_zeros();
            changes &= changes - 1;
            edge
        }));
    }
}

/// Bit `i` is set if byte `i` is white space.
fn space_bits(block: &[u8; 64]) -> u64 {
    // The compiler vectorizes this loop, and one product gathers eight flags into its top byte.
    let mut flags = [0; 64];
    for (flag, &byte) in flags.iter_mut().zip(block) {
        *flag = u8::from(is_space(byte));
    }
    let gather = |eight| u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks().0.iter().rev().fold(0, |bits, &eight| bits << 8 | gather(eight))
}
