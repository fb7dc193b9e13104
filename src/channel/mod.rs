//! What users open: channels by name, and the handles at their ends.

mod broadcast;
mod claim;
mod inbox;
pub(crate) mod layout;
mod member;
mod options;
mod queue;
mod received;
mod receiver;
mod sender;
mod stall;

pub use broadcast::Broadcast;
pub use claim::{Claim, FrameClaim};
pub use queue::Queue;
pub use received::{Kept, Received};
pub use receiver::Receiver;
pub use sender::Sender;
