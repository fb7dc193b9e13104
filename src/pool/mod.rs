//! Shared buffers of any size, which are passed by handle and freed in any order.

mod buffer;
mod chunks;
mod handle;

pub use buffer::PoolBuffer;
pub use handle::{Pool, PoolBuilder};
