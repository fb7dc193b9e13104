//! A buffer that this process holds.

use std::ops::{Deref, DerefMut};
use std::sync::Weak;

use crate::protocol::pool::Held;

/// Bytes in a [`Pool`](super::Pool), which start on a page. Dropping it gives them back. It may outlive its pool's handle.
pub struct PoolBuffer {
    /// Nothing only while it is being given.
    pub(super) held: Option<Held>,
    pub(super) class: usize,
    pub(super) len: usize,
    /// Dead once this process has let go of the pool.
    pub(super) pool: Weak<()>,
}

impl PoolBuffer {
    /// What keeps its addresses mapped, even after it has been given.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn mapping(&self) -> impl Send + Sync + use<> {
        self.held.as_ref().map(|held| held.memory().clone())
    }
}

impl Deref for PoolBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.held.as_ref().map_or(&[], |held| held.bytes(self.len))
    }
}

impl DerefMut for PoolBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.held.as_mut().map_or(&mut [], |held| held.bytes_mut(self.len))
    }
}

impl Drop for PoolBuffer {
    fn drop(&mut self) {
        // Perhaps nobody is left to reuse the pages, and any other buffer's mapping would keep them all.
        self.held.iter_mut().filter(|_| self.pool.strong_count() == 0).for_each(Held::discard);
    }
}

impl std::fmt::Debug for PoolBuffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PoolBuffer of {} bytes", self.len)
    }
}
