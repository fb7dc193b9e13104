//! Fixed-layout messages, the records that carry them, and frames that stack them.

mod frame;
mod framer;
mod layout;
mod pod;
pub(crate) mod record;
mod types;

pub use frame::{Entries, Frame};
pub use framer::{FrameBuilder, FrameFull, Framer};
pub use layout::{Field, Layout};
pub use pod::PodAs;
pub use types::{Message, MessageType, Untyped};
