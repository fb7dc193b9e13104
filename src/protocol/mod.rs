//! The lock-free protocols on shared memory. Each folder's `mod.rs` states one whole: who writes which word, the
//! invariant, each release with its acquire, and what a kill leaves. Its `layout.rs` has the bytes, and its `loom.rs`
//! the models, which drive the code that ships.
//!
//! | protocol | invariant | user | model |
//! |---|---|---|---|
//! | [`spsc`] | the bytes from the head to the tail are the receiver's, and all others the sender's | queues, services, tables, messages between ranks | wrapping, aborted claims, kept messages, Agrona's tail, stamps, a recorder |
//! | [`broadcast`] | the sender passes no lossless receiver, and announces what it overwrites | broadcasts | joining, leaving, torn copies |
//! | [`claims`] | a task has one live holder, and the head passes only tasks that are done | work queues | races for a task, dead holders |
//! | [`requests`] | a request is withdrawn or taken, and never both | services | the race, with a death on either side |
//! | `mpmc_log` | each sequence number is given once, and taken once | Python's `Queue` | order, hazard pointers, a death at each step |
//! | [`pool`] | a buffer is free, or has one holder, or belongs to one handle | pools, and so the loader | reuse, a repeated handle, a dead holder |
//! | [`barrier`] | no buffer is read and written in the same step | a group's collectives | step, pair and zero-copy buffers |
//! | [`consensus`] | an epoch has one decision | regrouping | deaths before, during and after |
//! | `redo_log` | a commit is applied whole or not at all, and a reader sees whole rows | served tables | torn rows, recovery, the checkpoint gate |
//!
//! Two more lie below this module: the event count in `wait`, and the peer table in `segment`.
//!
//! Each end that writes is made from a [`SlotToken`](crate::segment::SlotToken), so the callers need no `unsafe`. They
//! are trusted for one thing only, as any other process is: to follow the format in saying which slot owns which part.

#![allow(unsafe_code)]

pub(crate) mod barrier;
pub(crate) mod broadcast;
pub(crate) mod claims;
pub(crate) mod consensus;
#[cfg(any(feature = "binding", feature = "inspect", all(test, loom)))]
pub(crate) mod mpmc_log;
pub(crate) mod pool;
#[cfg(any(feature = "shard", all(test, loom)))]
pub(crate) mod redo_log;
pub(crate) mod requests;
pub(crate) mod spsc;
