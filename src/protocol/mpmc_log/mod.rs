//! A lock-free multi-producer, multi-consumer FIFO queue. Each producer appends to a log of its own, one shared counter
//! orders all records, and hazard pointers (Michael, 2004) keep a record whole while it is read.
//!
//! A producer writes a record and gives it the next sequence number, then commits it by a compare-and-swap that raises
//! `SENT` to that number and names its log there. A consumer finds the log whose head has the number after `TAKEN`,
//! points its hazard pointer at the record, and takes it by a compare-and-swap that raises `TAKEN`. What others need
//! after either exchange, the log's last number and its head, any peer can bring up to date (helping). So one that is
//! killed or stopped holds nobody up.
//!
//! A producer has two logs: one in a ring buffer, and one in files, which the caller keeps, for what does not fit.
//! Padding may skip most of a lap, so positions in a buffer grow fast, and wrap.
//!
//! | word | written by |
//! |---|---|
//! | `SENT` | any producer, by compare-and-swap |
//! | `TAKEN`, a log's head | any consumer, by compare-and-swap |
//! | a log's last sequence number | anyone, by `fetch_max`, from `SENT` |
//! | a log's records, and its staged end, tail and settled number | its producer |
//! | a hazard pointer | its consumer |
//! | a consumer's count of unfinished records, for Python's `task_done` | raised by that consumer, lowered by anyone |
//!
//! **Invariant.** Each number up to `SENT` is on exactly one record, and each up to `TAKEN` went to exactly one
//! consumer. `SENT` moves on only once the log that it names shows that number as its last. A producer overwrites only
//! what lies before both its log's head and every live consumer's hazard pointer. A consumer that only searches holds
//! nothing back, so a header that it reads may be overwritten: it was not if neither the head nor `TAKEN` has moved by
//! the end.
//!
//! | release | acquire | makes visible |
//! |---|---|---|
//! | `SENT`, in `commit` | `help_commit` | the record |
//! | a log's last number | `search` | all its records up to that |
//! | `TAKEN`, in `take` | `taken` | the winner's hazard pointer, to whoever moves the head for it |
//! | a log's head, in `pass` | `oldest_needed`, `search` | that hazard pointer, to the producer |
//! | a hazard pointer | `oldest_needed` | that the reads of the last record are over |
//! | the fence in `oldest_needed` | the fence in `search` | the moved head, to whoever sees an overwritten header |
//!
//! | killed | leaves |
//! |---|---|
//! | a producer, before its exchange | nothing: its successor writes from the old tail |
//! | a producer, after it | a record that others help to publish; its successor takes the staged end as the tail |
//! | a consumer, before its exchange | a hazard pointer, which counts only while the slot is present |
//! | a consumer, after it | a head that the next consumer moves. The record is lost with the consumer |

#![cfg_attr(loom, allow(dead_code, reason = "the models use a part"))]

pub(crate) mod layout;

#[cfg(any(feature = "binding", loom))]
mod buffer;
#[cfg(any(feature = "binding", loom))]
mod consumer;
#[cfg(all(test, loom))]
mod loom;
#[cfg(any(feature = "binding", loom))]
mod producer;
#[cfg(any(feature = "binding", loom))]
mod queue;

#[cfg(feature = "binding")]
pub(crate) use consumer::Found;
#[cfg(any(feature = "binding", loom))]
pub(crate) use {
    buffer::LogBuffer,
    consumer::{Consumer, Logs},
    producer::Producer,
    queue::MpmcLog,
};
