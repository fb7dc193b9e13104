//! The only calls into the operating system, each behind a safe function.

#![allow(unsafe_code)]

pub(crate) mod cache;
pub(crate) mod clock;
pub(crate) mod draft;
pub(crate) mod file;
#[cfg(any(feature = "shard", loom))]
mod floats;
mod fork;
pub(crate) mod limits;
pub(crate) mod lock;
mod mapping;
#[cfg(loom)]
pub(crate) mod model;
pub(crate) mod pages;
mod peer_state;
mod poll_descriptor;
pub(crate) mod process;
mod region;
pub(crate) mod robust;
pub(crate) mod sync;
pub(crate) mod thread;

#[cfg(any(feature = "shard", loom))]
pub(crate) use floats::Floats;
pub(crate) use fork::{Origin, PerProcess};
pub(crate) use mapping::HUGE_PAGE_BYTES;
pub use peer_state::PeerState;
pub(crate) use poll_descriptor::PollDescriptor;
pub(crate) use region::{Region, Word};
