//! What a recording gives.

use std::fmt;
use std::path::PathBuf;

use super::layout::StoredType;
use crate::message::description::Description;
use crate::message::record::MAX_ALIGN;
use crate::{Error, Message, Result, Untyped};

/// The next thing in a [`Recording`](super::Recording). The [module](super) has an example.
#[derive(Debug)]
#[non_exhaustive]
pub enum Entry<'a> {
    /// A message.
    Message(Recorded<'a>),
    /// Messages that the recorder missed.
    Gap(Gap),
    /// Bytes that cannot be read. The rest can.
    Damage(Damage),
}

/// A message type, as its channel knew it.
#[derive(Clone, Debug)]
pub struct RecordedType(pub(crate) Description);

/// Two are equal if they have the same id and the same fields.
impl PartialEq for RecordedType {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0.key == other.0.key
    }
}

impl RecordedType {
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn binding_key(&self) -> u64 {
        self.0.key
    }

    pub(super) fn of(stored: &StoredType) -> Self {
        let align = stored.align.min(MAX_ALIGN).next_power_of_two();
        Self(Description { key: stored.key(), size: stored.size, align, text: stored.layout.clone() })
    }

    /// Its type id.
    #[inline]
    pub fn id(&self) -> i32 {
        self.0.id()
    }

    /// Its name and fields, such as `Tick{id:u64,price:f64}`.
    pub fn layout(&self) -> &str {
        &self.0.text
    }

    /// The size of its fixed part.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// Its alignment.
    pub fn align(&self) -> usize {
        self.0.align
    }
}

/// A message in a recording.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Recorded<'a> {
    /// Its place among all. For a broadcast this is the receivers' [sequence](crate::Receiver::sequence).
    pub sequence: u64,
    /// In nanoseconds since 1970: its stamp, or else the recorder's time. It is moved as far as it must be to keep the times in order.
    pub time_ns: u64,
    /// When it was committed, if its sender [stamped](crate::Stamps) it.
    pub stamp_ns: Option<u64>,
    /// The number of its sender's ring.
    pub sender: usize,
    /// The process that had that ring when it was recorded.
    pub sender_pid: u32,
    /// Its type id.
    pub type_id: i32,
    /// Its bytes, aligned for its type.
    pub payload: &'a [u8],
    pub(super) types: &'a [RecordedType],
}

impl<'a> Recorded<'a> {
    /// Its type. An external sender records none.
    #[inline]
    pub fn of_type(&self) -> Option<&'a RecordedType> {
        self.types.iter().find(|known| known.id() == self.type_id)
    }

    /// Whether it has `T`'s id.
    pub fn is<T: Message + ?Sized>(&self) -> bool {
        self.type_id == T::TYPE.id
    }

    /// The message as a `T`, if it was recorded as one with these fields.
    #[inline]
    pub fn get<T: Message + ?Sized>(&self) -> Result<&'a T> {
        let is_one = T::TYPE.id == Untyped::ID
            || self.is::<T>() && self.of_type().is_none_or(|known| known.0.key == T::TYPE.key());
        T::ref_from_bytes(self.payload).ok().filter(|_| is_one).ok_or_else(|| {
            let (layout, bytes) =
                (self.of_type().map_or("unregistered", RecordedType::layout), self.payload.len());
            Error::wrong_type(format!(
                "message {} has type {} ({}) and {bytes} bytes, and is not the {:?} that was asked for",
                self.sequence,
                self.type_id,
                layout.escape_debug(),
                T::TYPE,
            ))
        })
    }
}

/// Messages that a recorder missed, because it was lossy or was not running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// That of the first.
    pub sequence: u64,
    /// How many they were. That is not known for a queue, or across a new segment of the same name; they then take up no sequence.
    pub messages: Option<u64>,
    /// The bytes that they took in their ring, or zero if that is not known.
    pub bytes: u64,
    /// The number of that ring.
    pub sender: usize,
    /// The time of the message before them, in nanoseconds since 1970.
    pub time_ns: u64,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.messages, self.bytes) {
            (Some(messages), _) => write!(f, "{messages} message(s) were missed")?,
            (None, 0) => write!(f, "messages may have been missed")?,
            (None, bytes) => write!(f, "{bytes} bytes from sender {} were missed", self.sender)?,
        }
        write!(f, " at sequence {}", self.sequence)
    }
}

/// A place where a recording cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Damage {
    /// The file.
    pub path: PathBuf,
    /// Where in it the damage starts.
    pub offset: u64,
    /// How many bytes were passed over. It is zero if blocks are missing before this place.
    pub bytes: u64,
    /// That of the first message that may be lost.
    pub sequence: u64,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, offset, bytes, sequence } = self;
        match bytes {
            0 => write!(
                f,
                "the messages from sequence {sequence} on are missing before offset {offset} of {path:?}"
            ),
            _ => write!(
                f,
                "{bytes} bytes at offset {offset} of {path:?} are damaged, from sequence {sequence} on"
            ),
        }
    }
}
