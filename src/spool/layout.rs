//! The body of a spool's segment. Its header's one parameter is the most items that may wait.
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
/// These first senders have large buffers. For all, that would be much address space that few ever use.
const LARGE_BUFFERS: usize = 32;
const BUFFER_BYTES: [usize; 2] = [128 << 20, 2 << 20];

/// How many items have been declared done, or written off.
pub(crate) const FINISHED: usize = body_offset(2 * PEERS);
pub(crate) const MESSAGE_EVENT: usize = FINISHED + 128;
pub(crate) const ROOM_EVENT: usize = MESSAGE_EVENT + 128;
pub(crate) const CONTROL: usize = ROOM_EVENT + 128;
pub(crate) const LOGS: usize = (CONTROL + queue::control_bytes(PEERS)).next_multiple_of(PAGE_BYTES);
pub(crate) const SENDER_BYTES: usize = 2 * queue::log::BYTES;
const BUFFERS: usize = (LOGS + PEERS * SENDER_BYTES).next_multiple_of(HUGE_PAGE_BYTES);
pub(crate) const BYTES: usize = buffer(PEERS).0;

const _: () = assert!(2 * PEERS <= 1 << queue::LOG_BITS);

pub(crate) const fn sent_bytes(sender: usize) -> usize {
    LOGS + sender * SENDER_BYTES + queue::log::SENT_BYTES
}

pub(crate) const fn taken_bytes(receiver: usize) -> usize {
    CONTROL + queue::control_bytes(receiver) + queue::consumer::TAKEN_BYTES
}

/// The offset and size of a sender's buffer.
pub(crate) const fn buffer(sender: usize) -> (usize, usize) {
    let [large, small] = BUFFER_BYTES;
    match sender.checked_sub(LARGE_BUFFERS) {
        None => (BUFFERS + sender * large, large),
        Some(beyond) => (BUFFERS + LARGE_BUFFERS * large + beyond * small, small),
    }
}

/// The most items that may wait, if the header fits the file. `u64::MAX` means no bound.
pub(crate) fn bound(header: &Header) -> Option<u64> {
    let fits = (header.slots(), header.bytes) == (2 * PEERS, BYTES as u64);
    Some(header.parameters[0]).filter(|most| fits && *most > 0)
}
