//! The lane: a bounded single-producer, single-consumer ring of records of any length. It is Lamport's queue as
//! FastForward changes it, with the consumer polling the next record's header and not the tail, so that a small message
//! moves one cache line. Its bytes are those of Agrona's `OneToOneRingBuffer`.
//!
//! A position counts the bytes written since the ring was made; its offset is the position modulo the capacity. No
//! record wraps: padding fills the end of a lap.
//!
//! | word | written by | meaning |
//! |---|---|---|
//! | a record's header | the [`Writer`] | zero, or negative while claimed; then its length, and above that its type |
//! | a payload | the writer | |
//! | the head | the [`Reader`] | all before it may be overwritten |
//! | the tail | the writer | a hint for Agrona and for inspectors |
//! | the cache of the head | the writer | it overwrites nothing from there on; an inspector trusts that much |
//! | the wanted head | the writer | the reader wakes the writer as the head passes it |
//!
//! To send, the writer checks that the record and the next header end within a lap of the head, writes the payload,
//! zeroes the next header, and stores its own. That store is the commit. To receive, the reader loads the header at its
//! position, reads the payload in place, and stores the head. Messages that it keeps, or has yet to release by hand, hold
//! the head back (`pins`). A claim is the same send in two calls, and the writer does nothing else in between (`claim`).
//! Between far cores either end may change how the lines move (`bypass`, `eviction`), which no peer can tell.
//! A number may follow a message (`footer`). Some messages are timed (`stamps`), and a recorder may copy them all (`tap`).
//!
//! **Invariant.** The committed records from the head on are the reader's, and all other bytes are the writer's. The
//! header after the last committed record is never ready, so the reader cannot take stale bytes for a record.
//!
//! | release | acquire | makes visible |
//! |---|---|---|
//! | the header, in `writer::publish` | `Data::header` | the payload, and the zero after it |
//! | the head, in `Cursor::publish` | `Cursor::head` | that the reads are over |
//! | the tail, in `LaneFlow::committed` | Agrona's `producerPosition` | the header |
//! | the fence in `LaneFlow::free_until` | an inspector's fence, and `Data::header` in a work queue | the head, to whoever sees a byte overwritten |
//!
//! Each side sleeps on an event count, which the other notifies after its store.
//!
//! | killed | leaves |
//! |---|---|
//! | the writer, before the commit | nothing: its successor walks the headers from the head, and clears the claim |
//! | the writer, after the commit | a whole record; the tail may lag, which is why no successor trusts it |
//! | the reader, before it stores the head | the record, which its successor reads again |
//!
//! Whatever is loaded is checked or clamped once, and then used from a private copy. `broadcast` and
//! `claims` reuse these records; the writer learns what it may overwrite through [`FlowControl`].

mod bypass;
mod claim;
pub(super) mod cursor;
pub(super) mod data;
mod eviction;
mod footer;
mod lane;
pub(crate) mod layout;
#[cfg(all(test, loom))]
mod loom;
#[cfg(all(test, loom))]
pub(super) mod model_ends;
mod pins;
mod reader;
mod stamps;
mod tap;
mod window;
mod writer;

pub(crate) use claim::{Detached, Reserved};
pub(crate) use data::{Damage, Record};
#[cfg(feature = "recording")]
pub(crate) use footer::footer_in;
pub(crate) use footer::with_footer;
pub(crate) use lane::{Lane, LaneFlow};
pub(crate) use pins::Pinned;
pub(crate) use reader::{Reader, Taken};
pub(crate) use stamps::{Histogram, Sampler, Stamp, StampList};
#[cfg(feature = "recording")]
pub(crate) use tap::Span;
pub(crate) use tap::{Hold, RecorderHead, Tap};
pub(crate) use writer::{FlowControl, Writer};
