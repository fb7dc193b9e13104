//! What the Python package needs beyond the public API. The two are released together, so nothing here, and no
//! hidden method that the feature `binding` adds, is kept stable for anyone else.

pub use crate::group::Pulse;
pub use crate::ring::interrupt::interruptible;
pub use crate::spool::{Item, Spool, SpoolReceiver, SpoolSender};

#[doc(hidden)]
impl crate::Error {
    pub fn full() -> Self {
        Self::Full { kept: 0 }
    }

    pub fn timed_out(message: &str) -> Self {
        Self::TimedOut { message: message.into(), peer: None }
    }
}
