//! A header followed by any number of items.
//!
//! A `#[repr(C)]` struct that ends in a slice is padded to its alignment, so it cannot hold five bytes after a `u64`, and
//! zerocopy refuses it. [`Headed`] is packed instead, and relies on every payload being aligned to 8.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Field, Message, MessageType};

const ALIGNED: &str = "a `Headed` lies at a multiple of 8";

/// A struct that [`message!`](crate::message!) has given a tail.
#[diagnostic::on_unimplemented(
    note = "give it a tail: `message!({Self} {{ a, b, ..items: [u8] }}, type_id = 1)`"
)]
pub trait Header: FromBytes + IntoBytes + KnownLayout + Immutable + Sync + Sized {
    /// What the tail is a slice of.
    type Item: Field + Sync;
    #[doc(hidden)]
    const TYPE: MessageType;
}

/// The message that is an `H` and then its tail, such as a camera's frame. It dereferences to `H`.
///
/// ```
/// use ringshard::message::Headed;
/// use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};
///
/// #[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
/// #[repr(C)]
/// struct Shot { time_ns: u64, width: u32, height: u32 }
/// ringshard::message!(Shot { time_ns, width, height, ..jpeg: [u8] }, type_id = 3);
///
/// let queue = ringshard::Queue::named("doc-headed");
/// let mut sender = queue.sender()?;
/// let mut shot = sender.claim_slice::<Headed<Shot>>(100_000)?; // at its largest
/// **shot = Shot { time_ns: 7, width: 640, height: 480 };
/// shot.tail_mut()[..3].copy_from_slice(b"abc");
/// shot.commit_first(3);
///
/// let mut receiver = queue.receiver()?;
/// let shot = receiver.recv::<Headed<Shot>>()?;
/// assert_eq!((shot.width, shot.tail()), (640, b"abc".as_slice()));
/// # Ok::<(), ringshard::Error>(())
/// ```
///
/// # Panics
/// If it is made with zerocopy from bytes that are not aligned for it. No channel does that.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub struct Headed<H: Header> {
    header: H,
    tail: ManuallyDrop<[H::Item]>,
}

impl<H: Header> Headed<H> {
    /// The items after the header.
    #[inline]
    pub fn tail(&self) -> &[H::Item] {
        FromBytes::ref_from_bytes(&self.as_bytes()[size_of::<H>()..]).expect(ALIGNED)
    }

    /// The same, to write.
    #[inline]
    pub fn tail_mut(&mut self) -> &mut [H::Item] {
        FromBytes::mut_from_bytes(&mut self.as_mut_bytes()[size_of::<H>()..]).expect(ALIGNED)
    }
}

impl<H: Header> Deref for Headed<H> {
    type Target = H;

    #[inline]
    fn deref(&self) -> &H {
        H::ref_from_prefix(self.as_bytes()).expect(ALIGNED).0
    }
}

impl<H: Header> DerefMut for Headed<H> {
    #[inline]
    fn deref_mut(&mut self) -> &mut H {
        H::mut_from_prefix(self.as_mut_bytes()).expect(ALIGNED).0
    }
}

impl<H: Header> Message for Headed<H> {
    const TYPE: MessageType = {
        assert!(H::TYPE.align <= 8, "a header and its tail may be aligned to 8 at most");
        H::TYPE
    };
}

impl<H: Header + fmt::Debug> fmt::Debug for Headed<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} and {} items", **self, self.tail().len())
    }
}
