//! A single-producer ring in which every consumer reads every record. Lossless receivers gate the sender, each with a
//! cursor, as in the LMAX Disruptor. Lossy ones copy and then validate, as Agrona's `CopyBroadcastReceiver` does.
//!
//! The records are a lane's (see `spsc`): the sender commits each by a release store of its header, and a receiver
//! polls that header, reads in place, and then stores its head. A position counts the bytes ever written.
//!
//! | word | written by | meaning |
//! |---|---|---|
//! | the records | the sender | |
//! | the latest counter | the sender | the last message, or else the tail: where a newcomer starts |
//! | the tail intent | the sender | raised before it writes there, so all a lap behind may be torn |
//! | a cursor's head | its receiver | |
//! | a cursor's lossless bit | its receiver; the sender clears a dead one's by compare-and-swap | whether the head gates the sender |
//! | what the ring admits | whoever first makes an end, by compare-and-swap | if only lossy receivers, no reader is made and no head gates |
//! | the retired position | whoever replaces a type's layout, by one maximum | a newcomer skips what lies before it |
//!
//! **Invariant.** The sender overwrites nothing from the latest counter on, nor from any lossless head on, nor anything
//! within a lap of the tail intent that it has published.
//!
//! **Joining** is Dekker's pattern. A newcomer sets its bit and then reads the latest counter; the sender stores that
//! counter and then reads the bits; each has a full fence in between. So either the sender sees the newcomer, or the
//! newcomer starts no earlier than the counter from which the sender took its limit.
//!
//! **A lossy read** is a seqlock's. The receiver copies a record to a private lane, and commits the copy only if the
//! tail intent, read afterwards, is at most a lap ahead. Otherwise it jumps to the latest counter, and counts what it
//! missed.
//!
//! | release | acquire | makes visible |
//! |---|---|---|
//! | the latest counter, in `set_latest` | `Control::latest` | the header there |
//! | the lossless bit, in `join` and `leave` | `slowest` | the first head; that the last reads are over |
//! | the full fence in `free_until` | `tail_intent` | a latest counter that is no older |
//! | the fence after the tail intent | the fence in `is_lapped`; `latest` | that intent, to whoever sees an overwritten byte |
//!
//! | killed | leaves |
//! |---|---|
//! | the sender | committed records, which its successor walks from the latest counter |
//! | a lossless receiver | its bit, which the sender clears once the slot's lock is free; a count of joins in the same word keeps it from clearing a successor's |
//! | a lossy receiver | nothing |

mod control;
mod copying;
mod flow;
pub(crate) mod layout;
#[cfg(all(test, loom))]
mod loom;
mod ring;

pub(crate) use control::{Control, Joined};
pub(crate) use copying::CopyingReceiver;
pub(crate) use flow::AnyFlow;
pub(crate) use ring::BroadcastRing;
