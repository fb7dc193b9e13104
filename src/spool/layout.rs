//! The body of a spool's segment. Its header's parameters are the most items that may wait, and the [`Scale`].
//!
//! ```text
//!  | finished: 128 | two event counts: 128 each | the queue's control | two logs for each sender | buffers |
//! ```
//!
//! The receivers have the first slots. Sender `n` has log `2n` on its buffer and log `2n + 1` in files. A buffer
//! is a hole until it is needed, and is allocated from its start as the backlog grows.

use crate::protocol::mpmc_log::layout as queue;
use crate::segment::layout::{Header, PAGE_BYTES, body_offset};
use crate::sys::HUGE_PAGE_BYTES;

/// The most senders, and the most receivers.
pub(crate) const PEERS: usize = 512;

/// How many items have been declared done, or written off.
pub(crate) const FINISHED: usize = body_offset(2 * PEERS);
pub(crate) const MESSAGE_EVENT: usize = FINISHED + 128;
pub(crate) const ROOM_EVENT: usize = MESSAGE_EVENT + 128;
pub(crate) const CONTROL: usize = ROOM_EVENT + 128;
pub(crate) const LOGS: usize = (CONTROL + queue::control_bytes(PEERS)).next_multiple_of(PAGE_BYTES);
pub(crate) const SENDER_BYTES: usize = 2 * queue::log::BYTES;
const BUFFERS: usize = (LOGS + PEERS * SENDER_BYTES).next_multiple_of(HUGE_PAGE_BYTES);

const _: () = assert!(2 * PEERS <= 1 << queue::LOG_BITS);

pub(crate) const fn sent_bytes(sender: usize) -> usize {
    LOGS + sender * SENDER_BYTES + queue::log::SENT_BYTES
}

pub(crate) const fn taken_bytes(receiver: usize) -> usize {
    CONTROL + queue::control_bytes(receiver) + queue::consumer::TAKEN_BYTES
}

#[cfg(feature = "inspect")]
pub(crate) const fn unfinished(receiver: usize) -> usize {
    CONTROL + queue::control_bytes(receiver) + queue::consumer::UNFINISHED
}

/// The sizes of the buffers. Zero is version 1's; each step from 1 on halves them.
#[derive(Clone, Copy)]
pub(crate) struct Scale(pub u64);

impl Scale {
    const SMALLEST: u64 = 14;

    /// An item in a file ends with the CRC-32 of the rest, but not in version 1.
    pub fn checksum_bytes(self) -> usize {
        if self.0 > 0 { 4 } else { 0 }
    }

    /// The largest whose file is no longer than this, or else the smallest.
    pub fn within(bytes: u64) -> Self {
        (1..Self::SMALLEST)
            .map(Self)
            .find(|scale| scale.bytes() as u64 <= bytes)
            .unwrap_or(Self(Self::SMALLEST))
    }

    /// Only the first senders have large buffers. For all, that would be much address space that few ever use.
    fn buffer_bytes(self, sender: usize) -> usize {
        let bytes: usize = match sender {
            0..8 if self.0 > 0 => 512 << 20,
            0..32 => 128 << 20,
            _ => 2 << 20,
        };
        (bytes >> self.0.saturating_sub(1)).max(64 << 10)
    }

    /// The offset and size of a sender's buffer.
    pub fn buffer(self, sender: usize) -> (usize, usize) {
        (
            BUFFERS + (0..sender).map(|earlier| self.buffer_bytes(earlier)).sum::<usize>(),
            self.buffer_bytes(sender),
        )
    }

    /// The file's length.
    pub fn bytes(self) -> usize {
        self.buffer(PEERS).0
    }
}

/// The most items that may wait, if the header fits the file. `u64::MAX` means no bound.
pub(crate) fn bound(header: &Header) -> Option<u64> {
    let scale = Some(Scale(header.parameters[1])).filter(|scale| scale.0 <= Scale::SMALLEST)?;
    let fits = (header.slots(), header.bytes) == (2 * PEERS, scale.bytes() as u64);
    Some(header.parameters[0]).filter(|most| fits && *most > 0)
}
