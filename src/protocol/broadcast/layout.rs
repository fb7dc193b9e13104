//! The control of a broadcast ring. Its data is a lane's, and so are its room block and each cursor.
//!
//! ```text
//!  | latest: 128 | tail intent: 128 | room: 128 | a cursor: 128 | ... |
//! ```

use crate::protocol::spsc::layout::BLOCK_BYTES;

/// A [`Latest`].
pub(crate) const LATEST: usize = 0;
/// The sender writes nothing at or past this position without raising it first.
pub(crate) const TAIL_INTENT: usize = 128;
/// How many messages had been sent when the tail intent was last raised.
pub(crate) const SENT: usize = 136;
/// From version 2: a newcomer gets no message before this position, since its type may have another layout by now.
pub(crate) const RETIRED: usize = 144;
/// From version 2: zero until the first end is made, and then for good what it [`Admits`].
pub(crate) const ADMITS: usize = 152;
pub(crate) const ROOM: usize = 256;
pub(crate) const CURSORS: usize = 384;

/// Which receivers a ring can have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admits {
    Any = 1,
    LossyOnly = 2,
}

pub(crate) const fn control_bytes(receivers: usize) -> usize {
    CURSORS + receivers * BLOCK_BYTES
}

/// The latest counter, as Agrona calls it. It names where a newcomer may start: a record that the sender will not
/// overwrite before it moves the counter. It is one word, so the numbers in it are cut short.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Latest {
    pub position: u64,
    /// How many messages lie before the position.
    pub sequence: u64,
    /// Whether the latest message lies there. If not, it is where the next one goes.
    pub is_message: bool,
}

impl Latest {
    /// Bit 0 is the flag, bits 1 to 31 are those from 3 to 33 of the position, and the high half is
    /// the sequence's low half.
    #[inline(always)]
    pub fn pack(self) -> u64 {
        self.sequence << 32 | u64::from((self.position >> 2) as u32) | u64::from(self.is_message)
    }

    /// Restores the lost bits from the tail intent and the count of messages, which are close by.
    pub fn unpack(word: u64, tail_intent: u64, sent: u64) -> Self {
        let nearest =
            |low: u32, near: u64| near.wrapping_add_signed(i64::from(low.wrapping_sub(near as u32) as i32));
        Self {
            position: nearest(word as u32 & !1, tail_intent >> 2) << 2,
            sequence: nearest((word >> 32) as u32, sent),
            is_message: word & 1 == 1,
        }
    }
}

#[cfg(test)]
#[test]
fn the_latest_counter_survives_the_wrap_of_its_short_fields() {
    for position in [0, (1 << 34) - 8, 1 << 34, (1 << 50) + 4096] {
        for sequence in [0, u64::from(u32::MAX), 1 << 32, 1 << 45] {
            let latest = Latest { position, sequence, is_message: sequence != 0 };
            assert_eq!(
                Latest::unpack(latest.pack(), position + (1 << 30), sequence.saturating_sub(1 << 27)),
                latest
            );
        }
    }
}
