//! The control words of the queue, and a record's header.
//!
//! ```text
//!  the queue:  | sent: 128 | taken: 128 | a block for each consumer: 64 |
//!
//!  a log:      | last: 128 | head: 128 | staged, tail, settled: 128 |
//!
//!  a record:   | sequence number: 8 | length: 8 | payload, padded to 64 |
//! ```

#![cfg_attr(not(feature = "binding"), allow(dead_code, reason = "the inspector reads a part"))]

/// How many records have been committed, above the index of the last one's log.
pub(crate) const SENT: usize = 0;
pub(crate) const LOG_BITS: u32 = 12;
pub(crate) const TAKEN: usize = 128;
pub(crate) const CONSUMERS: usize = 256;
pub(crate) const CONSUMER_BYTES: usize = 64;

pub(crate) const fn control_bytes(consumers: usize) -> usize {
    CONSUMERS + consumers * CONSUMER_BYTES
}

/// Offsets in a consumer's block.
pub(crate) mod consumer {
    /// Zero, or the record that it reads: its position over 64, above a set bit, above the index of its log.
    pub const HAZARD: usize = 0;
    /// How many of the records that it took have not been declared done.
    pub const UNFINISHED: usize = 8;
    /// From version 2 of a segment: the bytes that it has taken. Only inspectors read it.
    pub const TAKEN_BYTES: usize = 16;
}

/// Offsets in a log's control.
pub(crate) mod log {
    /// The sequence number of its last record. It lags only while `SENT` names this log.
    pub const LAST: usize = 0;
    /// Every record before this position has been taken.
    pub const HEAD: usize = 128;
    /// Where the record that the producer is committing ends.
    pub const STAGED: usize = 256;
    /// Where the record with the sequence number `SETTLED` ends.
    pub const TAIL: usize = 264;
    pub const SETTLED: usize = 272;
    /// From version 2 of a segment, in the first of a producer's logs: the bytes that it has sent. Only inspectors read it.
    pub const SENT_BYTES: usize = 280;
    pub const BYTES: usize = 384;
}

/// A record's header. Sequence numbers count from 1, and padding has 0.
#[derive(Clone, Copy)]
pub(crate) struct RecordHeader {
    pub sequence: u64,
    pub bytes: u64,
}

impl RecordHeader {
    pub const BYTES: u64 = 16;
    pub const ALIGN: u64 = 64;

    /// The room that a record takes.
    pub fn stride(bytes: u64) -> u64 {
        (bytes + Self::BYTES).next_multiple_of(Self::ALIGN)
    }
}
