//! The one way to wait.
//!
//! | what is awaited | how |
//! |---|---|
//! | a change that a peer announces | a [`Waiter`] spins, yields, and then sleeps on an [`EventCount`] |
//! | such a change in any of many segments, or in an event loop | each waiter joins a [`PollSet`], and arms it |
//! | a peer's death | the same sleep, which the segment's monitor ends through [`Liveness`] |
//! | a change that nobody announces, such as a file lock coming free | [`retry`] sleeps for longer and longer |
//!
//! All obey a [`Deadline`], and an interpreter can [`interrupt`] them. The event count is the only lock-free protocol
//! here, and its file states it.

mod cancel;
mod deadline;
mod event_count;
pub(crate) mod interrupt;
mod liveness;
#[cfg(all(test, loom))]
mod loom;
mod pacing;
mod poll_set;
mod polling;
pub(crate) mod report;
mod retry;
mod waiter;

pub use cancel::Canceller;
pub(crate) use deadline::Deadline;
pub(crate) use event_count::{EventCount, WakePollers};
pub(crate) use liveness::{Liveness, expect_no_notification};
pub(crate) use poll_set::{Entry, PollSet};
pub(crate) use polling::WakeFifo;
pub(crate) use retry::{retry, retry_every};
pub use waiter::Wait;
pub(crate) use waiter::{Poll, Waiter, spin};
