//! Tables of numbers in shared memory, and the loop in which a shard process applies frames to its
//! part of one.

mod exchange;
pub(crate) mod layout;
mod serve;
mod table;

pub use exchange::Exchange;
pub use layout::Split;
pub use serve::{Handler, Shard};
pub use table::{Table, TableBuilder};
