//! The body of a spool's segment. Its header's one parameter is the most items that may wait.
//!
//! ```text
//!  | finished: 128 | message bell: 128 | room bell: 128 | stamps' control | two trails for each sender | shelves |
//! ```
//!
//! The receivers have the first slots. Sender `n` has trail `2n` on its shelf and trail `2n + 1` in files. A shelf
//! is a hole until it is needed, and is allocated from its start as the backlog grows.

use crate::ring::layout::stamps;
use crate::segment::layout::{Header, PAGE_BYTES, body_offset};
use crate::sys::HUGE_PAGE_BYTES;

/// The most senders, and the most receivers.
pub(crate) const PEERS: usize = 512;
/// These first senders have large shelves. For all, that would be much address space that few ever use.
const LARGE_SHELVES: usize = 32;
const SHELF_BYTES: [usize; 2] = [128 << 20, 2 << 20];

/// How many items have been declared done, or written off.
pub(crate) const FINISHED: usize = body_offset(2 * PEERS);
pub(crate) const MESSAGE_BELL: usize = FINISHED + 128;
pub(crate) const ROOM_BELL: usize = MESSAGE_BELL + 128;
pub(crate) const CONTROL: usize = ROOM_BELL + 128;
pub(crate) const TRAILS: usize = (CONTROL + stamps::control_bytes(PEERS)).next_multiple_of(PAGE_BYTES);
pub(crate) const SENDER_BYTES: usize = 2 * stamps::trail::BYTES;
const SHELVES: usize = (TRAILS + PEERS * SENDER_BYTES).next_multiple_of(HUGE_PAGE_BYTES);
pub(crate) const BYTES: usize = shelf(PEERS).0;

const _: () = assert!(2 * PEERS <= 1 << stamps::TRAIL_BITS);

/// The offset and size of a sender's shelf.
pub(crate) const fn shelf(sender: usize) -> (usize, usize) {
    let [large, small] = SHELF_BYTES;
    match sender.checked_sub(LARGE_SHELVES) {
        None => (SHELVES + sender * large, large),
        Some(beyond) => (SHELVES + LARGE_SHELVES * large + beyond * small, small),
    }
}

/// The most items that may wait, if the header fits the file. `u64::MAX` means no bound.
pub(crate) fn bound(header: &Header) -> Option<u64> {
    let fits = (header.slots(), header.bytes) == (2 * PEERS, BYTES as u64);
    Some(header.parameters[0]).filter(|most| fits && *most > 0)
}
