//! Tagged messages that never wait for their receiver, as with MPI's eager protocol.
//!
//! Between two slots runs one stream of numbered parts. A part goes on the pair's mail lane if there is room, and
//! otherwise the rest of its message goes to a file, as one part. After either the sender stores the pair's count of parts,
//! with release. A receiver that acquires a count above `n` finds part `n` at the head of the lane, or else in its file.
//! A sender that is killed before it stores the count leaves a part that nobody looks for.

mod mailbox;
mod sorting;
mod stream;

pub use mailbox::{Arrival, Mailbox};
