//! The message that stands for a pool's buffer.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::MessageType;

/// A buffer of a [`Pool`](crate::Pool) on its way to another process. It can be taken once. Until then it keeps the buffer,
/// and the pool, in being.
///
/// Send it on a [`Queue`](crate::Queue), by itself or as a field. The other kinds of channel may drop or repeat a
/// message, and so refuse it.
#[derive(Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
#[must_use = "its buffer is lost unless it is taken"]
pub struct BufferHandle {
    pub(crate) pool_id: u64,
    /// Its size class in the high half, and its index there in the low.
    pub(crate) pool_buffer: u64,
    pub(crate) generation: u64,
    pub(crate) bytes: u64,
}
crate::message!(
    BufferHandle { pool_id, pool_buffer, generation, bytes },
    type_id = MessageType::FIRST_BUILT_IN_ID + 0x40
);

impl BufferHandle {
    /// Whether a layout with this text is a handle, or has one in it.
    pub(crate) fn is_in(layout: &str) -> bool {
        layout.contains("{pool_id:u64,pool_buffer:u64,generation:u64,bytes:u64}")
    }
}
