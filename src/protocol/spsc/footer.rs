//! A footer is a number that travels behind a message, in a padding record that every reader skips.
//!
//! ```text
//!  | the message | padding's header: 8 | tag: 8 | the number: 8 |
//! ```
//!
//! It is written before the message's header, so one store commits both, and it lies past the head for as long as the
//! message does. Ordinary padding holds stale bytes, so the tag is made from the position.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::data::Data;
use super::{FlowControl, Record, Writer};
use crate::message::record::{HEADER_BYTES, Header, PADDING};

const HEADER: Header = Header::committed(PADDING, 16);
const TAG: u64 = u64::from_le_bytes(*b"rsfooter");

/// How much to claim for a payload and its footer.
pub(crate) fn with_footer(payload_bytes: usize) -> usize {
    payload_bytes.saturating_add(HEADER.stride() + 7) & !7
}

impl Data {
    /// The footer of a message that has not been released.
    #[inline]
    pub fn footer(&self, record: Record) -> Option<u64> {
        let start = record.end();
        let word = |index: u64| self.header_word(start + 8 * index).load(Relaxed);
        (self.header(start) == HEADER && word(1) == start ^ TAG).then(|| word(2))
    }
}

impl<F: FlowControl> Writer<F> {
    /// Sends a payload that `fill` writes, and a footer, if they [fit](with_footer).
    pub fn write_with_footer(
        &mut self,
        type_id: i32,
        (bytes, align): (usize, usize),
        footer: u64,
        fill: impl FnOnce(&mut [u8]),
    ) -> Option<Record> {
        fill(&mut self.reserve_in_place(type_id, with_footer(bytes), align)?[..bytes]);
        let record = Record { position: self.tail, header: Header::committed(type_id, bytes) };
        let start = record.end();
        for (index, word) in [HEADER.0, start ^ TAG, footer, 0].into_iter().enumerate() {
            self.data.header_word(start + (index * HEADER_BYTES) as u64).store(word, Relaxed);
        }
        // Release: pairs with `Data::header`. This store is the commit.
        self.data.header_word(record.position).store(record.header.0, Release);
        self.advance(start + HEADER.stride() as u64);
        Some(record)
    }
}
