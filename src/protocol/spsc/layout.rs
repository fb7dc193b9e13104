//! The bytes of a lane.
//!
//! ```text
//!  | data: a power of two | Agrona's trailer: 768 | room: 128 |
//!
//!  a record:  | length: i32 | type id: i32 | payload, padded to 8 |
//! ```
//!
//! Words with different writers lie 128 bytes apart, as cores fetch cache lines in pairs.

use crate::message::record::MAX_ALIGN;

pub(crate) const BLOCK_BYTES: usize = 128;

pub(crate) const MIN_CAPACITY: usize = 4096;
/// A record's length is an `i32`.
pub(crate) const MAX_CAPACITY: usize = 1 << 30;
/// A ring is this much larger than its largest message: room for padding and two headers.
pub(crate) const OVERHEAD_BYTES: usize = 2 * MAX_ALIGN;
/// A century at 1.4 GB/s, or a decade at 14. It keeps sums of positions from overflowing.
pub(crate) const MAX_POSITION: u64 = 1 << 62;

/// Offsets from the end of a lane's data. Agrona's correlation counter at 512 and its consumer
/// heartbeat at 640 are left to Agrona's users.
pub(crate) mod lane {
    /// Where the sender will write next. Only a hint: the headers decide.
    pub const TAIL: usize = 128;
    /// A copy of the head that Agrona's writers keep.
    pub const HEAD_CACHE: usize = 256;
    /// A [cursor](super::cursor), which starts with Agrona's head.
    pub const CURSOR: usize = 384;
    /// Our [room](super::room), just past Agrona's trailer.
    pub const ROOM: usize = 768;
    pub const TRAILER_BYTES: usize = ROOM + super::BLOCK_BYTES;
}

/// Offsets in a receiver's cursor.
pub(crate) mod cursor {
    /// Everything before this position is released.
    pub const HEAD: usize = 0;
    /// How many messages lie before the head. Only inspectors read it.
    pub const RELEASED: usize = 8;
    /// How many messages the receiver keeps. Only inspectors read it.
    pub const KEPT: usize = 16;
    /// In a broadcast ring: bit 0 is set while it holds the sender back, and the rest counts joins.
    pub const LOSSLESS: usize = 24;
    /// There too, from version 2: how many messages this slot's lossy receivers have missed. Only inspectors read it.
    pub const MISSED: usize = 32;
    /// And one more than the position from which a lossy receiver may have messages or their copies unread, or zero.
    pub const UNREAD_FROM: usize = 40;
}

/// Offsets in the block where a sender waits for room.
pub(crate) mod room {
    pub const EVENT: usize = 0;
    /// The receiver notifies as its head reaches this position.
    pub const WANTED: usize = 8;
}

/// Offsets in a ring's list of sampled stamps.
pub(crate) mod stamps {
    /// How many have been made.
    pub const COUNT: usize = 0;
    /// One more than the position from which the next is due, or zero.
    pub const DUE: usize = 8;
    /// The last ones, each a message's position and the monotonic nanoseconds of its commit.
    pub const ENTRIES: usize = 64;
    pub const KEPT: u64 = 124;
    pub const BYTES: usize = ENTRIES + 16 * KEPT as usize;

    pub const fn entry(index: u64) -> usize {
        ENTRIES + 16 * (index % KEPT) as usize
    }
}

/// Offsets in a receiver's histogram of latencies. It has two windows, in the two halves of each bucket's word.
pub(crate) mod latency {
    /// When the present window began, in monotonic nanoseconds, with its half in bit 0.
    pub const WINDOW: usize = 0;
    /// The worst latency of each half.
    pub const WORST: usize = 8;
    pub const BUCKETS: usize = 64;
    pub const BUCKET_COUNT: usize = 248;
    pub const BYTES: usize = BUCKETS + 8 * BUCKET_COUNT;

    /// There are eight buckets for each power of two, from 16 ns on.
    pub fn bucket(ns: u64) -> usize {
        let (ns, octave) = (ns.max(16), ns.max(16).ilog2());
        ((8 * (octave - 4)) as usize + (ns >> (octave - 3)) as usize % 8).min(BUCKET_COUNT - 1)
    }

    /// The middle of a bucket.
    #[cfg(feature = "inspect")]
    pub fn middle_ns(bucket: usize) -> u64 {
        (17 + 2 * (bucket as u64 % 8)) << (bucket / 8)
    }
}
