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
