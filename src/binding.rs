//! What the Python package and the C library need beyond the public API. All are released together, so nothing here, and no
//! hidden method that the feature `binding` adds, is kept stable for anyone else.

pub use crate::channel::binding::Found;
pub use crate::group::LivenessProbe;
pub use crate::list::List;
pub use crate::loader::{Arrival, Home, Link};
pub use crate::message::description::Description;
pub use crate::segment::pause_monitors;
pub use crate::spool::{Item, Spool, SpoolReceiver, SpoolSender};
pub use crate::sys::pages::{PrivateCopy, Window};
pub use crate::sys::thread::is_main_thread;
pub use crate::wait::interrupt::interruptible;

#[doc(hidden)]
impl crate::Error {
    pub fn full() -> Self {
        Self::Full { kept: 0 }
    }

    pub fn timed_out(message: &str) -> Self {
        Self::TimedOut { message: message.into(), peer: None }
    }
}

/// Waits until `is_done`, for a change that nobody announces. Returns false after `timeout`, or if it is interrupted.
pub fn retry(timeout: std::time::Duration, mut is_done: impl FnMut() -> bool) -> bool {
    matches!(crate::wait::retry(Some(timeout).into(), || Ok(is_done().then_some(()))), Ok(Some(())))
}

/// When a request that is made now expires.
pub fn expiry(expires_in: std::time::Duration) -> std::time::Duration {
    crate::sys::clock::monotonic().saturating_add(expires_in)
}

/// An empty file that lives in memory, in no folder.
pub fn memory_file(name: &str) -> std::io::Result<std::fs::File> {
    crate::sys::file::in_memory(name)
}
