//! Groups of processes that scatter, gather and reduce together. Start with [`Group`].

mod buffer;
mod bypass;
mod gather;
mod handle;
mod join;
mod lanes;
pub(crate) mod layout;
mod mail;
mod membership;
mod point_to_point;
#[cfg(feature = "binding")]
mod probe;
mod reduce;
mod regroup;
mod scatter;
mod transfer;
mod zero_copy;

pub use buffer::Buffer;
/// From the crate `half`, version 2.
pub use half::{bf16, f16};
pub use handle::Group;
pub use join::GroupBuilder;
pub use mail::{Arrival, Mailbox};
#[cfg(feature = "binding")]
#[doc(hidden)]
pub use probe::LivenessProbe;
pub use regroup::Regrouped;
pub use scatter::Deal;

pub use crate::kernel::reduce::{Number, Reduction};
