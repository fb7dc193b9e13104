//! How a reply names its request, and what has become of one that got none.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Error;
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

/// Why a [request](crate::Client::request) got no reply, and what has become of it. No server takes it from now on.
#[derive(Debug, thiserror::Error)]
#[error("{cause}\n  {}", self.outcome())]
#[non_exhaustive]
pub struct CallError {
    /// What [`Client::call`](crate::Client::call) fails with.
    pub cause: Error,
    /// Whether a server had taken it, and so may have carried it out, or still be doing so. If not, it is safe to ask again.
    pub may_be_served: bool,
}

impl CallError {
    pub(super) fn not_served(cause: Error) -> Self {
        Self { cause, may_be_served: false }
    }

    fn outcome(&self) -> &'static str {
        if self.may_be_served {
            "the request was perhaps served"
        } else {
            "the request was not served, and will not be"
        }
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        let text = error.to_string();
        match error.cause {
            Error::TimedOut { peer, .. } => Error::TimedOut { message: text, peer },
            cause => cause,
        }
    }
}
