//! Zero-copy shared-memory IPC between processes on one Linux host.

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("ringshard runs on Linux, on x86-64 and little-endian aarch64");

mod channel;
mod error;
#[cfg(feature = "binding")]
#[allow(missing_debug_implementations)]
mod list;
#[cfg(any(feature = "binding", feature = "inspect"))]
#[allow(missing_debug_implementations)]
mod loader;
mod pool;
mod protocol;
mod segment;
#[cfg(any(feature = "binding", feature = "inspect"))]
#[allow(missing_debug_implementations)]
mod spool;
mod sys;
mod wait;

#[cfg(feature = "binding")]
#[doc(hidden)]
pub mod binding;
#[cfg(feature = "files")]
pub mod files;
pub mod group;
#[cfg(feature = "inspect")]
pub mod inspect;
pub mod kernel;
pub mod launch;
pub mod message;
#[cfg(feature = "recording")]
pub mod recording;
pub mod resources;
#[cfg(feature = "shard")]
pub mod shard;
#[cfg(feature = "word2vec")]
pub mod word2vec;

#[cfg(feature = "tokio")]
pub use channel::Async;
pub use channel::{
    Broadcast, CallError, Caller, Claim, Client, ExternalLane, FrameClaim, Kept, Opaque, OwnedClaim, Queue,
    Received, Receiver, Replier, RequestId, Selectable, Selector, Sender, Server, Service, Stamps, Task,
    WorkQueue, WorkReceiver, select,
};
pub use error::{Error, PeerInfo, Result};
pub use message::{BufferHandle, Frame, Framer, Message, Untyped};
pub use pool::{Pool, PoolBuffer, PoolBuilder};
pub use sys::PeerState;
pub use wait::{Canceller, Wait};
/// The version whose traits a [`Message`] needs. To derive them, depend on `zerocopy@0.8` with its feature `derive`.
pub use zerocopy;

/// Runs the examples in the documents as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/channels.md")]
#[doc = include_str!("../docs/groups.md")]
#[doc = include_str!("../docs/resources.md")]
#[cfg_attr(feature = "recording", doc = include_str!("../docs/recordings.md"))]
#[cfg_attr(feature = "shard", doc = include_str!("../docs/tables.md"))]
struct Documents;
