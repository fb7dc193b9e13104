//! What makes a type a message.

use std::fmt;

use half::{bf16, f16};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::record::MAX_ALIGN;
use super::{Field, Layout};

/// A type that can cross between processes as its own bytes. Declare one with
/// [`message!`](crate::message!). Numbers are messages already, and so is a slice of any
/// fixed-size message: `[u8]` is plain bytes.
///
/// ```
/// use ringshard::Message;
///
/// assert_eq!(<[f32]>::TYPE.id(), f32::TYPE.id());
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a message",
    note = "declare a struct with `message!(Name {{ fields }}, type_id = 1)`; one that has a tail is a `Headed<Name>`"
)]
pub trait Message: FromBytes + IntoBytes + KnownLayout + Immutable + Sync {
    /// Its id and layout.
    const TYPE: MessageType;
    /// Whether a [`Frame`](super::Frame) joins copies with equal bytes into one entry.
    const JOINS: bool = false;
}

/// The id and the layout of a [`Message`].
///
/// ```
/// use ringshard::Message;
///
/// assert_eq!(u64::TYPE.to_string(), "u64");
/// ```
#[derive(Clone, Copy)]
pub struct MessageType {
    pub(crate) id: i32,
    pub(crate) fingerprint: u32,
    /// The size of every value, unless that varies.
    pub(crate) exact_size: Option<usize>,
    pub(crate) align: usize,
    pub(crate) name: &'static str,
    layout: &'static Layout,
}

impl MessageType {
    /// The 65,536 ids from here on are kept for ringshard's own types, also those of later releases.
    pub const FIRST_BUILT_IN_ID: i32 = 0x7253_0000;

    #[doc(hidden)]
    pub const fn new(id: i32, name: &'static str, layout: &'static Layout) -> Self {
        assert!(id >= 1, "type ids run from 1 to i32::MAX");
        assert!(layout.align <= MAX_ALIGN, "a message may be aligned to 64 bytes at most");
        let exact_size = if layout.open { None } else { Some(layout.size) };
        Self {
            id,
            fingerprint: fingerprint(layout.as_str(), layout.align),
            exact_size,
            align: layout.align,
            name,
            layout,
        }
    }

    /// A type that is described at run time, by its [text](Layout::as_str). The description is never freed.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn leak(id: i32, fields: &str, size: usize, align: usize, has_tail: bool) -> Option<Self> {
        let is_possible = id >= 1 && (size > 0 || has_tail) && align.is_power_of_two() && align <= MAX_ALIGN;
        let layout = Layout::described(fields, size, align, has_tail).filter(|_| is_possible)?;
        Some(Self::new(id, "", Box::leak(Box::new(layout))))
    }

    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    #[cfg(feature = "binding")]
    #[doc(hidden)]
    #[inline(always)]
    pub fn binding_key(&self) -> u64 {
        self.key()
    }

    #[cfg(feature = "binding")]
    #[doc(hidden)]
    #[inline(always)]
    pub fn binding_align(&self) -> usize {
        self.align
    }

    /// The number that tells this type from the others on a channel.
    #[inline]
    pub const fn id(&self) -> i32 {
        self.id
    }

    /// The id and the fingerprint in one word, which is never zero.
    #[inline(always)]
    pub(crate) const fn key(&self) -> u64 {
        (self.id as u64) << 32 | self.fingerprint as u64
    }

    pub(crate) const fn layout(&self) -> &'static Layout {
        self.layout
    }

    /// The size of its fixed part.
    pub(crate) const fn size(&self) -> usize {
        self.layout.size
    }
}

impl fmt::Display for MessageType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, self.layout.as_str())
    }
}

impl fmt::Debug for MessageType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} (type {})", self.id)
    }
}

/// 32-bit FNV-1a of a layout's text, followed by its alignment as one byte. `[char;` counts as `[u8;`.
pub(super) const fn fingerprint(text: &str, align: usize) -> u32 {
    const fn add(mut hash: u32, mut bytes: &[u8]) -> u32 {
        while let [byte, rest @ ..] = bytes {
            (hash, bytes) = ((hash ^ *byte as u32).wrapping_mul(0x0100_0193), rest);
        }
        hash
    }
    let (mut hash, mut text) = (0x811c_9dc5, text.as_bytes());
    loop {
        (hash, text) = match text {
            [b'[', b'c', b'h', b'a', b'r', b';', rest @ ..] => (add(hash, b"[u8;"), rest),
            [byte, rest @ ..] => (add(hash, &[*byte]), rest),
            [] => return add(hash, &[align as u8]),
        };
    }
}

macro_rules! scalars {
    ($($scalar:ident = $number:literal),*) => {$(
        impl Message for $scalar {
            const TYPE: MessageType = MessageType::new(MessageType::FIRST_BUILT_IN_ID + $number, "", &Self::FIELDS);
        }
    )*};
}
scalars!(
    u8 = 1,
    i8 = 2,
    u16 = 3,
    i16 = 4,
    u32 = 5,
    i32 = 6,
    u64 = 7,
    i64 = 8,
    f32 = 9,
    f64 = 10,
    f16 = 11,
    bf16 = 12
);

/// A slice has its element's id, so one value can be received as a slice of one.
impl<T: Message> Message for [T] {
    const TYPE: MessageType = MessageType { exact_size: None, ..T::TYPE };
    const JOINS: bool = T::JOINS;
}

/// Receive this to take the next message whatever its type. It cannot be sent.
///
/// ```
/// use ringshard::{Queue, Untyped};
///
/// let queue = Queue::named("doc-untyped");
/// queue.sender()?.send(&7_u32)?;
///
/// let mut receiver = queue.receiver()?;
/// let message = receiver.recv::<Untyped>()?;
/// assert!(!message.is::<f64>());
/// assert_eq!(*message.get::<u32>()?, 7);
/// assert_eq!(message.bytes(), [7, 0, 0, 0]);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Untyped([u8]);

impl Untyped {
    /// No message has this id.
    pub(crate) const ID: i32 = 0;

    /// The payload.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Message for Untyped {
    const TYPE: MessageType = MessageType { id: Self::ID, ..<[u8]>::TYPE };
}
