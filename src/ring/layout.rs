//! The bytes of a lane and of a broadcast ring. A position counts the bytes written since the ring
//! was made; its offset in the data is the position modulo the capacity.
//!
//! ```text
//!  a lane:  | data: a power of two | Agrona's trailer: 768 | room: 128 |
//!
//!  a broadcast ring's control:  | mark: 128 | horizon: 128 | room: 128 | a cursor: 128 | ... |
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

/// Offsets in a broadcast ring's control.
pub(crate) mod broadcast {
    /// A [`Mark`](super::Mark).
    pub const MARK: usize = 0;
    /// The sender writes nothing at or past this position without raising it first.
    pub const HORIZON: usize = 128;
    /// How many messages had been sent when the horizon was last raised.
    pub const SENT: usize = 136;
    pub const ROOM: usize = 256;
    pub const CURSORS: usize = 384;

    pub const fn control_bytes(receivers: usize) -> usize {
        CURSORS + receivers * super::BLOCK_BYTES
    }
}

/// Offsets in a receiver's cursor.
pub(crate) mod cursor {
    /// Everything before this position is released.
    pub const HEAD: usize = 0;
    /// How many messages lie before the head. Only for show.
    pub const RELEASED: usize = 8;
    /// How many messages the receiver keeps. Only for show.
    pub const KEPT: usize = 16;
    /// In a broadcast ring: bit 0 is set while it holds the sender back, and the rest counts joins.
    pub const LOSSLESS: usize = 24;
}

/// Offsets in the block where a sender waits for room.
pub(crate) mod room {
    pub const BELL: usize = 0;
    /// The receiver rings as its head reaches this position.
    pub const WANTED: usize = 8;
}

/// The place in a broadcast ring where a newcomer may start: a record that the sender will not
/// overwrite before it moves the mark. It is one word, so the numbers in it are cut short.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    pub position: u64,
    /// How many messages lie before the position.
    pub sequence: u64,
    /// Whether the latest message lies there. If not, it is where the next one goes.
    pub is_message: bool,
}

impl Mark {
    /// Bit 0 is the flag, bits 1 to 31 are those from 3 to 33 of the position, and the high half is
    /// the sequence's low half.
    #[inline(always)]
    pub fn pack(self) -> u64 {
        self.sequence << 32 | u64::from((self.position >> 2) as u32) | u64::from(self.is_message)
    }

    /// Restores the lost bits from the horizon and the count of messages, which are close by.
    pub fn unpack(word: u64, horizon: u64, sent: u64) -> Self {
        let nearest =
            |low: u32, near: u64| near.wrapping_add_signed(i64::from(low.wrapping_sub(near as u32) as i32));
        Self {
            position: nearest(word as u32 & !1, horizon >> 2) << 2,
            sequence: nearest((word >> 32) as u32, sent),
            is_message: word & 1 == 1,
        }
    }
}

/// A work queue has a ticket for every so many bytes of data, and aligns its payloads to as many.
pub(crate) const TICKET_SPAN: usize = 64;

/// A receiver of a work queue: 10 bits of its slot, and above them 24 of its generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Holder(u64);

impl Holder {
    pub fn new(slot: usize, generation: u32) -> Self {
        Self((u64::from(generation) << 10 | slot as u64) & ((1 << 34) - 1))
    }

    pub fn slot(self) -> usize {
        self.0 as usize & 1023
    }
}

/// What has become of a work queue's message. The sender never touches a ticket: one that speaks of
/// an earlier lap means that the message is new.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ticket {
    /// The message at this position is acknowledged. The word is the position.
    Done(u64),
    /// Bit 0 is set. Bit 1 is set unless it was given back. Then come 12 bits of deliveries, 34 of the
    /// holder, and 16 of the lap, which keep a stale receiver's exchange from succeeding.
    Taken { holder: Option<Holder>, deliveries: u16 },
}

impl Ticket {
    pub const MAX_DELIVERIES: u16 = 4095;

    pub fn pack(self, lap: u64) -> u64 {
        match self {
            Self::Done(position) => position,
            Self::Taken { holder, deliveries } => {
                lap << 48 | holder.map_or(0, |holder| holder.0 << 14 | 2) | u64::from(deliveries) << 2 | 1
            }
        }
    }

    pub fn unpack(word: u64) -> Self {
        let holder = (word & 2 != 0).then_some(Holder(word << 16 >> 30));
        let deliveries = (word >> 2) as u16 & Self::MAX_DELIVERIES;
        if word & 1 == 0 { Self::Done(word) } else { Self::Taken { holder, deliveries } }
    }
}

#[cfg(test)]
#[test]
fn a_mark_survives_the_wrap_of_its_short_fields() {
    for position in [0, (1 << 34) - 8, 1 << 34, (1 << 50) + 4096] {
        for sequence in [0, u64::from(u32::MAX), 1 << 32, 1 << 45] {
            let mark = Mark { position, sequence, is_message: sequence != 0 };
            assert_eq!(
                Mark::unpack(mark.pack(), position + (1 << 30), sequence.saturating_sub(1 << 27)),
                mark
            );
        }
    }
}

/// Offsets within a sheet of a [`Lockstep`](super::Lockstep).
pub(crate) mod sheet {
    /// The step that the sheet was last posted for.
    pub const STEP: usize = 0;
    /// Three words that say what the step is part of.
    pub const HEADING: usize = 8;
    pub const BODY: usize = 32;
    /// A pair of ranks swaps all that follows this.
    pub const FIRST_LINE: usize = 64;

    /// An epoch's steps follow this one.
    pub const fn step_before(epoch: u64) -> u64 {
        epoch << 48
    }
}

/// The memory of an [`Accord`](super::Accord): the decision, then a record for each slot.
pub(crate) mod accord {
    pub const MAX_SLOTS: usize = 256;
    /// The last epoch decided, and in the low 16 bits the slot whose verdict won.
    pub const DECISION: usize = 0;

    pub const fn pack(epoch: u64, winner: usize) -> u64 {
        epoch << 16 | winner as u64
    }

    pub const fn unpack(decision: u64) -> (u64, usize) {
        (decision >> 16, decision as u16 as usize)
    }

    pub const fn record(slot: usize) -> usize {
        64 + 64 * slot
    }

    /// In a record: the last epoch that its slot has declared for.
    pub const DECLARED: usize = 0;
    /// The collectives that it had completed then.
    pub const COMPLETED: usize = 8;
    /// The fewest that any member had, in its verdict.
    pub const VERDICT: usize = 16;
    /// Four words, with a bit for each slot in its verdict.
    pub const MEMBERS: usize = 24;
}

/// The log of one shard's [`Journal`](super::Journal).
///
/// ```text
///  | commit: 64 | notes of even commits: 64 | of odd ones: 64 | a word for each row's id | records |
/// ```
#[cfg(any(feature = "shard", loom))]
pub(crate) mod journal {
    /// Rows are dealt to the shards in blocks of this many, so that no two write one cache line.
    pub const BLOCK_ROWS: u32 = 16;
    pub const NOTE_WORDS: usize = 6;

    /// Twice the number of the last commit, and one more until it has been copied out.
    pub const COMMIT: usize = 0;
    pub const IDS: usize = 192;

    pub const fn notes(commit: u64) -> usize {
        64 + 64 * (commit & 1) as usize
    }

    /// The number of rows, which follows the notes.
    pub const fn count(commit: u64) -> usize {
        notes(commit) + 8 * NOTE_WORDS
    }

    #[derive(Clone, Copy, Debug)]
    pub struct Shape {
        pub rows: usize,
        pub columns: usize,
        pub state_columns: usize,
        pub shards: usize,
        /// The most rows in one transaction.
        pub log_rows: usize,
    }

    impl Shape {
        /// A record is a row's values, and then its state.
        #[inline(always)]
        pub fn record_floats(&self) -> usize {
            self.columns + self.state_columns
        }

        #[inline(always)]
        pub fn records(&self) -> usize {
            (IDS + 8 * self.log_rows).next_multiple_of(64)
        }

        #[inline(always)]
        pub fn log_bytes(&self) -> usize {
            (self.records() + 4 * self.log_rows * self.record_floats()).next_multiple_of(super::BLOCK_BYTES)
        }
    }
}

/// Offsets in the control of a spool's stamps.
#[cfg(any(feature = "binding", feature = "inspect", loom))]
#[cfg_attr(not(feature = "binding"), allow(dead_code))]
pub(crate) mod stamps {
    /// How many records have been committed, above the index of the last one's trail.
    pub const SENT: usize = 0;
    pub const TRAIL_BITS: u32 = 12;
    pub const TAKEN: usize = 128;
    pub const HANDS: usize = 256;
    pub const HAND_BYTES: usize = 64;

    pub const fn control_bytes(receivers: usize) -> usize {
        HANDS + receivers * HAND_BYTES
    }

    /// Offsets in a receiver's hand.
    pub mod hand {
        /// Zero, or the record that it reads: its position over 64, above a set bit, above the index of its trail.
        pub const HELD: usize = 0;
        /// How many of the records that it took have not been declared done.
        pub const OWED: usize = 8;
    }

    /// Offsets in a trail's control.
    pub mod trail {
        /// The stamp of its last record. It lags only while `SENT` names this trail.
        pub const LAST: usize = 0;
        /// Every record before this position has been taken.
        pub const HEAD: usize = 128;
        /// Where the record that the sender is committing ends.
        pub const STAGED: usize = 256;
        /// Where the record with the stamp `SETTLED` ends.
        pub const TAIL: usize = 264;
        pub const SETTLED: usize = 272;
        pub const BYTES: usize = 384;
    }
}
