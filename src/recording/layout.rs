//! The bytes of a recording's files. Each is a row of blocks, at multiples of 64 bytes, of which the first is a head.
//!
//! ```text
//!  a block:     | header: 64 | body, padded to 64, whose last byte is 0xff |
//!  of messages: | run | run | ...        a run:  | header: 48 | stamps: 16 each | padding | the ring's own records |
//! ```
//!
//! Nothing is ever rewritten, and there is no index: a header can be recognised wherever a search lands, and the headers are in
//! order of sequence and of time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::message::description::Description;

pub(super) const MAGIC: [u8; 8] = *b"RINGSREC";
pub(super) const VERSION: u16 = 1;
pub(super) const ALIGN: usize = 64;
/// It tells a whole block from one whose end is zeros.
pub(super) const LAST_BYTE: u8 = 0xff;

/// The kinds of block.
pub(super) const HEAD: u16 = 1;
pub(super) const MESSAGES: u16 = 2;
pub(super) const GAP: u16 = 3;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct BlockHeader {
    pub magic: [u8; 8],
    pub version: u16,
    pub kind: u16,
    pub body_bytes: u32,
    /// That of its first message, or of the next block's.
    pub sequence: u64,
    /// The sequences that it takes up.
    pub count: u64,
    /// No message in it is earlier than the first, or later than the second. Both are in nanoseconds since 1970.
    pub times_ns: [u64; 2],
    /// Where in the file the last head is.
    pub head_offset: u64,
    pub body_crc: u32,
    pub crc: u32,
}

const _: () = assert!(size_of::<BlockHeader>() == ALIGN && size_of::<RunHeader>() == 48);

impl BlockHeader {
    /// It covers the header's own offset, so that a copy of one within a message cannot pass for one.
    pub fn checksum(&self, offset: u64) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&self.as_bytes()[..ALIGN - 4]);
        hasher.update(offset.as_bytes());
        hasher.finalize()
    }

    pub fn is_valid(&self, offset: u64) -> bool {
        self.magic == MAGIC
            && self.crc == self.checksum(offset)
            && (self.body_bytes as usize).is_multiple_of(ALIGN)
    }

    /// With the header.
    pub fn bytes(&self) -> u64 {
        ALIGN as u64 + u64::from(self.body_bytes)
    }

    pub fn next_sequence(&self) -> u64 {
        self.sequence.wrapping_add(self.count)
    }
}

/// Records that were copied from one ring at one time. They keep their alignment.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct RunHeader {
    /// Those of the records. Zero ends the block.
    pub bytes: u32,
    pub messages: u32,
    pub sender: u16,
    /// How many sampled stamps follow: each a position, and a time by the monotonic clock.
    pub stamps: u16,
    pub sender_pid: u32,
    /// That of the first record, in its ring.
    pub position: u64,
    /// When they were copied.
    pub time_ns: u64,
    /// What turns the monotonic clock into the time since 1970.
    pub clock_offset_ns: u64,
    pub padding_bytes: u32,
    pub zero: u32,
}

/// The body of a gap. Its header's count is the messages that were missed, where that is known.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct GapBody {
    pub sender: u32,
    pub is_counted: u32,
    /// Those of the ring, or zero if even that is not known.
    pub bytes: u64,
}

/// The body of a head, as JSON: what the later blocks are of, and where a successor goes on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Head {
    pub channel: String,
    /// `queue` or `broadcast`.
    pub kind: String,
    pub capacity: usize,
    /// The segment's id.
    pub segment: u64,
    /// By how much the sequences exceed that broadcast's own.
    pub base: u64,
    /// For each ring, the position up to which it is in the earlier blocks.
    pub positions: BTreeMap<u16, u64>,
    /// Whether the senders had closed, and nothing was left.
    pub is_complete: bool,
    pub types: Vec<StoredType>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredType {
    pub id: i32,
    pub fingerprint: u32,
    pub size: usize,
    pub align: usize,
    pub layout: String,
}

impl StoredType {
    pub fn key(&self) -> u64 {
        u64::from(self.id as u32) << 32 | u64::from(self.fingerprint)
    }

    pub fn of(description: Description) -> Self {
        let Description { key, size, align, text: layout } = description;
        Self { id: (key >> 32) as i32, fingerprint: key as u32, size, align, layout }
    }
}
