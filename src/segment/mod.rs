//! A segment is a named, mapped file with a header, a table of message types and a table of peers.
//! It appears whole, the kernel says which peers are alive, and the last one out removes it.

#![allow(unsafe_code)]

#[cfg(feature = "shard")]
mod cells;

pub(crate) mod descriptions;
mod folder;
mod handle;
pub(crate) mod layout;
mod lifecycle;
mod monitor;
mod peer;
mod peer_table;
pub(crate) mod sidecar;
mod space;
mod token;
mod type_users;
mod types;
mod vacancy;
mod wake_fifo;
mod watch;

#[cfg(feature = "shard")]
pub(crate) use cells::Cells;
pub(crate) use folder::Place;
pub(crate) use handle::{Segment, WorthKeeping};
pub(crate) use layout::{Kind, Role};
#[cfg(feature = "shard")]
pub(crate) use lifecycle::Initialise;
pub(crate) use lifecycle::Spec;
#[cfg(feature = "inspect")]
pub(crate) use monitor::MONITOR_THREAD;
#[cfg(feature = "binding")]
pub use monitor::pause_monitors;
pub(crate) use peer::Peer;
#[cfg(any(feature = "shard", all(test, loom)))]
pub(crate) use peer_table::PeerTable;
pub(crate) use peer_table::Since;
pub(crate) use token::{Ownership, SlotToken};
pub(crate) use types::Types;
pub(crate) use wake_fifo::{Awaited, wake_fifo, wake_pollers};
pub(crate) use watch::Watch;
