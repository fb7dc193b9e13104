//! The links between a trainer and the workers of its data loader. Each is a pair of lanes that carry a pool's buffers: tasks one
//! way, and batches the other. The trainer has slot 0, and worker `n` slot `n + 1`, where its successors go on.

pub(crate) mod layout;
#[cfg(feature = "binding")]
mod link;

#[cfg(feature = "binding")]
pub use link::{Arrival, Home, Link};
