//! How a reply names its request.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::message::MessageType;

/// Tells a client's requests apart. Later ones are greater. [`Client`](crate::Client) has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// In a lane of replies: what follows answers the request whose record ends at this position.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct ReplyTo {
    pub request: u64,
}
crate::message!(ReplyTo { request }, type_id = MessageType::FIRST_BUILT_IN_ID + 0x20);
