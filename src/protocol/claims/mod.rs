//! Competing consumers on one lane: at-least-once delivery, in which a receiver claims a task by compare-and-swap and
//! acknowledges it later, in any order.
//!
//! The sender is a lane's (see `spsc`), and knows nothing of this: it commits records, and overwrites what lies before
//! the head. Beside each record is a state word.
//!
//! ```text
//!  new ──take──▶ held by (slot, generation) ──acknowledge──▶ done at this position
//!                  ▲ └──drop──▶ given back ─┐
//!                  └────────── take ────────┘   a task whose holder is dead can be taken too
//! ```
//!
//! | word | written by |
//! |---|---|
//! | a task's state | any receiver, by compare-and-swap, to take it; then its holder alone |
//! | the head | any receiver, by compare-and-swap, over padding and tasks that are done |
//! | the count of tasks given back | any receiver, by one addition |
//!
//! The sender never resets a state: "done" at an earlier position means that the task there now is new. A held state
//! carries its lap, so that a receiver that has slept through one cannot take a task that it never saw.
//!
//! **Invariant.** A task has at most one live holder, and the head passes only tasks that are done. So a holder's
//! payload is never overwritten. A receiver that only searches holds nothing back, so a header that it reads may have
//! been: it was not if the head, read afterwards, has not passed it.
//!
//! | release | acquire | makes visible |
//! |---|---|---|
//! | taking, in `TaskReader::take` | `find` | the holder's entry in the peer table |
//! | done or given back, in the drop of a `Hold` | `find`, `advance` | that the holder's reads are over |
//! | the head, in `advance` | `Cursor::head` | the same, to the sender |
//! | the count of tasks given back | `Returns::count` | the state |
//!
//! Receivers that acknowledge at once each pass a full fence, so that the last sees all their states and moves the
//! head.
//!
//! | killed | leaves |
//! |---|---|
//! | a holder | a state that names a generation which the peer table shows to be dead, so the task is free |
//! | a holder, just after "done" | a head that lags; each survivor moves it on hearing of the death |

pub(crate) mod layout;
#[cfg(all(test, loom))]
mod loom;
mod tasks;

pub(crate) use tasks::{Candidate, Returns, TaskGuard, TaskReader, holders};
