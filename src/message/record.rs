//! The header in front of every message in a ring. It is Agrona's:
//!
//! ```text
//!  0               4               8
//!  +---------------+---------------+------------------+- - - - - - - +
//!  | length, i32   | type id, i32  | payload          | to 8 bytes   |
//!  +---------------+---------------+------------------+- - - - - - - +
//! ```
//!
//! The length includes the header. Zero or less means that the record is not ready. We load and
//! store the header as one little-endian word.

/// The header's size, which is also the alignment of records.
pub(crate) const HEADER_BYTES: usize = 8;
/// The type id of a record that only takes up space.
pub(crate) const PADDING: i32 = -1;
/// The largest alignment that a payload can ask for.
pub(crate) const MAX_ALIGN: usize = 64;

/// The space that a record with this payload takes.
#[inline(always)]
pub(crate) const fn stride(payload_bytes: usize) -> usize {
    (payload_bytes + 2 * HEADER_BYTES - 1) & !(HEADER_BYTES - 1)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header(pub u64);

impl Header {
    #[inline(always)]
    pub const fn committed(type_id: i32, payload_bytes: usize) -> Self {
        Self((type_id as u32 as u64) << 32 | (payload_bytes + HEADER_BYTES) as u64)
    }

    /// Not ready, like zero, but it shows an inspector that a claim is open.
    #[inline(always)]
    pub const fn claimed(type_id: i32, payload_bytes: usize) -> Self {
        Self((type_id as u32 as u64) << 32 | ((payload_bytes + HEADER_BYTES) as u32).wrapping_neg() as u64)
    }

    #[inline(always)]
    pub const fn length(self) -> i32 {
        self.0 as i32
    }

    #[inline(always)]
    pub const fn type_id(self) -> i32 {
        (self.0 >> 32) as i32
    }

    #[inline(always)]
    pub const fn is_ready(self) -> bool {
        self.length() > 0
    }

    /// The payload's size. It is over 2 GiB, and so fits no ring, unless the length is 8 or more.
    #[inline(always)]
    pub const fn payload_bytes(self) -> usize {
        (self.0 as u32).wrapping_sub(HEADER_BYTES as u32) as usize
    }

    #[inline(always)]
    pub const fn stride(self) -> usize {
        stride(self.payload_bytes())
    }

    /// Whether this is a message or padding that ends within `room_bytes`, at most 1 GiB.
    #[inline(always)]
    pub const fn is_valid(self, room_bytes: usize) -> bool {
        self.stride() <= room_bytes && (self.type_id() > 0 || self.type_id() == PADDING)
    }
}
