//! Groups of processes that scatter, gather and reduce together. Start with [`Group`].

mod buffer;
mod gather;
mod join;
pub(crate) mod layout;
mod mail;
mod meeting;
#[cfg(feature = "binding")]
mod pulse;
mod reduce;
mod regroup;
mod roll;
mod scatter;
mod transfer;

pub use buffer::Buffer;
/// From the crate `half`, version 2.
pub use half::{bf16, f16};
pub use join::GroupBuilder;
pub use meeting::Group;
#[cfg(feature = "binding")]
#[doc(hidden)]
pub use pulse::Pulse;
pub use regroup::Regrouped;
pub use scatter::Deal;

pub use crate::kernel::reduce::{Number, Reduction};
