//! A frame's bytes, and reading them.
//!
//! ```text
//!  0            8            16        20        24
//!  +------------+------------+---------+---------+---------+---------+- - -
//!  | originator | sequence   | entries | zero    | entry   | entry   |
//!  +------------+------------+---------+---------+---------+---------+- - -
//!
//!  an entry:  +- - - - - -+---------+---------+------------------+
//!             | padding   | bytes   | counter | message          |
//!             +- - - - - -+---------+---------+------------------+
//! ```
//!
//! The padding puts each message at a multiple of 8, or of its own alignment if that is larger.

use std::marker::PhantomData;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Layout, Message, MessageType};
use crate::{Error, Result};

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct FrameHeader {
    pub originator: U64,
    pub sequence: U64,
    pub entries: U32,
    pub zero: U32,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct EntryHeader {
    pub bytes: U32,
    pub counter: U32,
}

pub(super) const FRAME_HEADER_BYTES: usize = size_of::<FrameHeader>();
pub(super) const ENTRY_HEADER_BYTES: usize = size_of::<EntryHeader>();
const _: () = assert!(FRAME_HEADER_BYTES == 24 && ENTRY_HEADER_BYTES == 8);

/// Where the next message starts, in a frame whose last entry ends at `end`.
#[inline(always)]
pub(super) fn next_message(end: usize, align: usize) -> usize {
    (end + ENTRY_HEADER_BYTES + align - 1) & !(align - 1)
}

/// Messages of one type stacked into one record, each with a repeat counter. A
/// [`Framer`](super::Framer) builds them. A frame is itself a [`Message`].
///
/// ```
/// use ringshard::{Frame, Framer, Queue};
///
/// let queue = Queue::named("doc-frame");
/// let (mut sender, mut receiver) = (queue.sender()?, queue.receiver()?);
/// let mut framer = Framer::<u32>::new(7);
///
/// let mut frame = sender.claim_frame(&mut framer, 1024)?; // built in place in the ring
/// frame.stack(&10)?;
/// frame.stack_times(&1, 5)?;
/// frame.commit();
///
/// let frame = receiver.recv::<Frame<u32>>()?;
/// let mut total = 0;
/// frame.process(|number| total += number)?;
/// assert_eq!((frame.originator(), frame.sequence(), frame.len(), total), (7, 0, 2, 15));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub struct Frame<M: ?Sized> {
    header: FrameHeader,
    message: PhantomData<fn(&M)>,
    entries: [u8],
}

impl<M: Message + ?Sized> Message for Frame<M> {
    // Half way round the range of ids from its message's, so that each kind of frame has its own.
    const TYPE: MessageType = MessageType::new(
        ((M::TYPE.id as i64 - 1 + (1 << 30)) % i32::MAX as i64) as i32 + 1,
        M::TYPE.name,
        &Self::FIELDS,
    );
}

impl<M: Message + ?Sized> Frame<M> {
    const FIELDS: Layout = Layout::around("<frame of ", M::TYPE.layout(), ">", FRAME_HEADER_BYTES).aligned(8);

    /// Who built it: the number given to its [`Framer`](super::Framer).
    pub fn originator(&self) -> u64 {
        self.header.originator.get()
    }

    /// How many frames its originator finished before it.
    pub fn sequence(&self) -> u64 {
        self.header.sequence.get()
    }

    /// The number of entries. A message that repeats counts once.
    pub fn len(&self) -> usize {
        self.header.entries.get() as usize
    }

    /// Whether it has no entry.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Each message with its counter, in the order of stacking.
    #[inline]
    pub fn entries(&self) -> Entries<'_, M> {
        self.entries_aligned(Self::TYPE.align)
    }

    /// The entries of a frame whose real message type has this alignment, of 8 or more.
    #[inline(always)]
    pub(crate) fn entries_aligned(&self, align: usize) -> Entries<'_, M> {
        Entries {
            frame: self.as_bytes(),
            end: FRAME_HEADER_BYTES,
            left: self.len(),
            align,
            message: PhantomData,
        }
    }

    /// Runs `handler` on each message, as many times as its counter says.
    ///
    /// # Errors
    /// [`Error::Corrupt`] at the first malformed entry. Those before it have run.
    #[inline]
    pub fn process(&self, mut handler: impl FnMut(&M)) -> Result<()> {
        for entry in self.entries() {
            let (message, counter) = entry?;
            (0..counter).for_each(|_| handler(message));
        }
        Ok(())
    }
}

/// The entries of a [`Frame`]. Each is checked as it is reached, and a malformed one is the last.
///
/// ```
/// let mut framer = ringshard::Framer::<[u8]>::new(0);
/// let mut builder = framer.begin(vec![0; 64])?;
/// builder.stack_times(b"again", 3)?;
/// assert_eq!(builder.frame().entries().next().unwrap()?, (&b"again"[..], 3));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Entries<'a, M: ?Sized> {
    frame: &'a [u8],
    /// Where the previous entry ends.
    end: usize,
    left: usize,
    /// A power of two.
    align: usize,
    message: PhantomData<&'a M>,
}

impl<'a, M: Message + ?Sized> Entries<'a, M> {
    #[inline(always)]
    fn parse(&mut self) -> Option<(&'a M, u32)> {
        let start = next_message(self.end, self.align);
        let (header, rest) =
            EntryHeader::read_from_prefix(self.frame.get(start - ENTRY_HEADER_BYTES..)?).ok()?;
        let bytes = rest.get(..header.bytes.get() as usize)?;
        self.end = start + bytes.len();
        Some((M::ref_from_bytes(bytes).ok()?, header.counter.get()))
    }
}

impl<'a, M: Message + ?Sized> Iterator for Entries<'a, M> {
    type Item = Result<(&'a M, u32)>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        let offset = self.end;
        Some(self.parse().ok_or_else(|| {
            self.left = 0;
            malformed(&M::TYPE, offset, self.frame.len())
        }))
    }
}

#[cold]
fn malformed(message: &MessageType, offset: usize, bytes: usize) -> Error {
    Error::corrupt(format!("a frame of {bytes} bytes has no whole {message} at offset {offset}"))
}

impl<M: Message + ?Sized> std::fmt::Debug for Frame<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Frame")
            .field("originator", &self.originator())
            .field("sequence", &self.sequence())
            .field("len", &self.len())
            .finish()
    }
}

impl<M: ?Sized> std::fmt::Debug for Entries<'_, M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Entries").finish_non_exhaustive()
    }
}
