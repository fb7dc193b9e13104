//! What users open: channels by name, and the handles at their ends.

#[cfg(feature = "tokio")]
mod asynchronous;
pub(crate) mod backlog;
#[cfg(feature = "binding")]
pub(crate) mod binding;
mod broadcast;
mod claim;
mod client;
mod downstream;
mod external;
#[cfg(feature = "recording")]
pub(crate) mod follower;
mod forward;
mod inbox;
pub(crate) mod layout;
mod member;
mod options;
mod queue;
#[cfg(feature = "tokio")]
mod reactor;
mod received;
mod receiver;
mod request;
mod rings;
mod select;
mod selector;
mod sender;
mod server;
mod service;
mod stall;
mod work_queue;
mod work_receiver;

#[cfg(feature = "tokio")]
pub use asynchronous::Async;
pub use broadcast::Broadcast;
pub use claim::{Claim, FrameClaim, OwnedClaim};
pub use client::Client;
pub use external::ExternalLane;
pub use forward::Opaque;
pub use options::Stamps;
pub use queue::Queue;
pub use received::{Kept, Received};
pub use receiver::Receiver;
pub use request::{CallError, RequestId};
pub(crate) use rings::is_worth_keeping;
pub use select::{Selectable, select};
pub use selector::Selector;
pub use sender::Sender;
pub use server::{Caller, Replier, Server};
pub use service::Service;
pub use work_queue::WorkQueue;
pub use work_receiver::{Task, WorkReceiver};
