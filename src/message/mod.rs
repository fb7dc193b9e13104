//! Fixed-layout messages, the records that carry them, and frames that stack them.

mod buffer_handle;
mod checked;
mod declare;
pub(crate) mod description;
mod frame;
mod framer;
mod headed;
pub(crate) mod layout;
mod pod;
pub(crate) mod record;
mod types;

pub use buffer_handle::BufferHandle;
pub use checked::{Checked, Enum, Text};
pub use frame::{Entries, Frame};
pub use framer::{FrameBuilder, FrameFull, Framer};
pub use headed::{Headed, Header};
pub use layout::{Field, Layout};
pub use pod::PodAs;
pub use types::{Message, MessageType, Untyped};
