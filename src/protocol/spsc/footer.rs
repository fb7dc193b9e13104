//! A footer is a number that travels behind a message, in a padding record that every reader skips.
//!
//! ```text
//!  | the message | padding's header: 8 | tag: 8 | the number: 8 |
//! ```
//!
//! It is written before the message's header, so one store commits both, and it lies past the head for as long as the
//! message does. Ordinary padding holds stale bytes, so the tag is made from the position.

use std::sync::atomic::Ordering::Relaxed;

use super::data::{Data, Record};
use crate::message::record::{HEADER_BYTES, Header, PADDING};

const HEADER: Header = Header::committed(PADDING, 16);
pub(super) const BYTES: u64 = HEADER.stride() as u64;
const TAG: u64 = u64::from_le_bytes(*b"rsfooter");

/// How much to claim for a payload and its footer.
pub(crate) fn with_footer(payload_bytes: usize) -> usize {
    payload_bytes.saturating_add(HEADER.stride() + 7) & !7
}

/// The number, if a copy of the ring from `position` on starts with a footer.
#[cfg(feature = "recording")]
#[inline(always)]
pub(crate) fn footer_in(copy: &[u8], position: u64) -> Option<u64> {
    let ([header, tag, number], _) = <[u64; 3] as zerocopy::FromBytes>::read_from_prefix(copy).ok()?;
    (header == HEADER.0 && tag == position ^ TAG).then_some(number)
}

impl Data {
    /// The footer of a message that has not been released.
    #[inline]
    pub fn footer(&self, record: Record) -> Option<u64> {
        let start = record.end();
        let word = |index: u64| self.header_word(start + 8 * index).load(Relaxed);
        (self.header(start) == HEADER && word(1) == start ^ TAG).then(|| word(2))
    }

    /// Writes a footer at `start`, and a zero header after it. Returns where that lies.
    pub(super) fn write_footer(&self, start: u64, footer: u64) -> u64 {
        for (index, word) in [HEADER.0, start ^ TAG, footer, 0].into_iter().enumerate() {
            self.header_word(start + (index * HEADER_BYTES) as u64).store(word, Relaxed);
        }
        start + BYTES
    }
}
