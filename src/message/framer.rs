//! Building frames: stacking messages, and joining equal ones.

use std::hash::BuildHasher;
use std::marker::PhantomData;
use std::ops::{DerefMut, Range};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use super::frame::{ENTRY_HEADER_BYTES, EntryHeader, FRAME_HEADER_BYTES, FrameHeader, next_message};
use super::{Frame, Message};
use crate::{Error, Result};

/// The frame has no room for the message. Finish it, and stack the message on the next.
///
/// ```
/// let mut framer = ringshard::Framer::<[u8]>::new(0);
/// assert!(framer.begin(vec![0; 64])?.stack(&[0; 100]).is_err());
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the frame is full")]
#[non_exhaustive]
pub struct FrameFull;

/// Builds one originator's frames, and numbers them. Keep it from frame to frame: it owns the index
/// that finds equal messages, so that stacking allocates nothing once that has grown.
///
/// ```
/// use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};
///
/// #[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
/// #[repr(C)]
/// struct Visit { page: u32 }
/// ringshard::message!(Visit { page }, type_id = 1, joins);
///
/// let mut framer = ringshard::Framer::<Visit>::new(0);
/// let mut builder = framer.begin(vec![0; 1024])?;
/// for page in [4, 9, 4, 4] {
///     builder.stack(&Visit { page })?;
/// }
/// assert_eq!(builder.frame().len(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Framer<M: ?Sized> {
    originator: u64,
    sequence: u64,
    /// Where each distinct message of the open frame lies. Unused unless `M` joins.
    index: HashTable<Range<u32>>,
    hasher: RandomState,
    message: PhantomData<fn(&M)>,
}

impl<M: Message + ?Sized> Framer<M> {
    /// A framer whose frames carry `originator`, and count up from 0.
    pub fn new(originator: u64) -> Self {
        Self {
            originator,
            sequence: 0,
            index: HashTable::new(),
            hasher: RandomState::default(),
            message: PhantomData,
        }
    }

    /// Starts a frame in `buffer`. [`Sender::claim_frame`](crate::Sender::claim_frame) starts one in
    /// a ring.
    ///
    /// # Errors
    /// If `buffer` is under 24 bytes or 4 GiB or over, or is not aligned for `M`.
    pub fn begin<B: DerefMut<Target = [u8]>>(&mut self, mut buffer: B) -> Result<FrameBuilder<'_, M, B>> {
        let (bytes, align) = (buffer.len(), M::TYPE.align);
        if !(FRAME_HEADER_BYTES..u32::MAX as usize).contains(&bytes)
            || !buffer.as_ptr().addr().is_multiple_of(align)
        {
            let need = format!("from {FRAME_HEADER_BYTES} bytes to 4 GiB, aligned to {align}");
            return Err(Error::Invalid(format!(
                "a frame needs {need}; got {bytes} bytes at {:p}",
                buffer.as_ptr()
            )));
        }
        let (originator, sequence) = (self.originator.into(), self.sequence.into());
        let header = FrameHeader { originator, sequence, entries: 0.into(), zero: 0.into() };
        buffer[..FRAME_HEADER_BYTES].copy_from_slice(header.as_bytes());
        self.index.clear();
        Ok(FrameBuilder { framer: self, buffer, end: FRAME_HEADER_BYTES, entries: 0 })
    }
}

/// A frame that is being built in the buffer `B`. Dropping it abandons the frame.
///
/// ```
/// use ringshard::{Frame, Framer};
/// use zerocopy::FromBytes;
///
/// let mut framer = Framer::<[u16]>::new(0);
/// let mut builder = framer.begin(vec![0; 256])?;
/// builder.stack_slice_with(3, |numbers| numbers.fill(9))?;
/// let (buffer, bytes) = builder.finish();
/// assert_eq!(Frame::<[u16]>::ref_from_bytes(&buffer[..bytes]).unwrap().len(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a frame that is dropped is abandoned"]
pub struct FrameBuilder<'a, M: ?Sized, B> {
    framer: &'a mut Framer<M>,
    buffer: B,
    /// Where the last entry ends.
    end: usize,
    entries: u32,
}

impl<M: Message + ?Sized, B: DerefMut<Target = [u8]>> FrameBuilder<'_, M, B> {
    /// Adds `message`. If its type joins and an equal one is in the frame, that one's counter goes
    /// up instead, even when the frame is full.
    #[inline]
    pub fn stack(&mut self, message: &M) -> Result<(), FrameFull> {
        self.stack_times(message, 1)
    }

    /// Adds `message`, to be processed `times` times.
    #[inline]
    pub fn stack_times(&mut self, message: &M, times: u32) -> Result<(), FrameFull> {
        let message = message.as_bytes();
        if M::JOINS && self.framer.join(&mut self.buffer, message, times) {
            return Ok(());
        }
        let place = self.place(message.len())?;
        self.buffer[place.clone()].copy_from_slice(message);
        self.append(place, times);
        Ok(())
    }

    /// Adds a message whose trailing slice has `len` elements. `fill` writes it in place, over
    /// whatever the buffer held.
    #[inline]
    pub fn stack_slice_with(&mut self, len: usize, fill: impl FnOnce(&mut M)) -> Result<(), FrameFull>
    where
        M: KnownLayout<PointerMetadata = usize>,
    {
        self.stack_bytes(M::size_for_metadata(len).ok_or(FrameFull)?, fill)
    }

    /// Adds a message of a fixed size. `fill` writes it in place, over whatever the buffer held.
    #[inline]
    pub fn stack_with(&mut self, fill: impl FnOnce(&mut M)) -> Result<(), FrameFull>
    where
        M: Sized,
    {
        self.stack_bytes(size_of::<M>(), fill)
    }

    #[inline(always)]
    fn stack_bytes(&mut self, bytes: usize, fill: impl FnOnce(&mut M)) -> Result<(), FrameFull> {
        let place = self.place(bytes)?;
        fill(M::mut_from_bytes(&mut self.buffer[place.clone()]).map_err(|_| FrameFull)?);
        let (stacked, rest) = self.buffer.split_at_mut(place.start);
        if !(M::JOINS && self.framer.join(stacked, &rest[..place.len()], 1)) {
            self.append(place, 1);
        }
        Ok(())
    }

    #[inline(always)]
    fn place(&self, bytes: usize) -> Result<Range<usize>, FrameFull> {
        let start = next_message(self.end, Frame::<M>::TYPE.align);
        if start + bytes <= self.buffer.len() { Ok(start..start + bytes) } else { Err(FrameFull) }
    }

    #[inline(always)]
    fn append(&mut self, place: Range<usize>, counter: u32) {
        let header = EntryHeader { bytes: (place.len() as u32).into(), counter: counter.into() };
        self.buffer[place.start - ENTRY_HEADER_BYTES..place.start].copy_from_slice(header.as_bytes());
        (self.end, self.entries) = (place.end, self.entries + 1);
        if M::JOINS {
            let Framer { index, hasher, .. } = &mut *self.framer;
            let hash = |place: &Range<u32>| hasher.hash_one(bytes_at(&self.buffer, place));
            let place = place.start as u32..place.end as u32;
            index.insert_unique(hash(&place), place, hash);
        }
    }

    /// The frame as it stands.
    pub fn frame(&mut self) -> &Frame<M> {
        let (header, _) = FrameHeader::mut_from_prefix(&mut self.buffer).expect("`begin` checked the size");
        header.entries.set(self.entries);
        Frame::ref_from_bytes(&self.buffer[..self.end]).expect("any bytes after a header are a frame")
    }

    /// Ends the frame. Returns the buffer, and how many of its bytes the frame takes.
    pub fn finish(mut self) -> (B, usize) {
        self.frame();
        self.framer.sequence += 1;
        (self.buffer, self.end)
    }
}

fn bytes_at<'a>(frame: &'a [u8], place: &Range<u32>) -> &'a [u8] {
    &frame[place.start as usize..place.end as usize]
}

impl<M: ?Sized> Framer<M> {
    /// Raises the counter of the entry that equals `message`, if there is one and it can count on.
    #[inline]
    fn join(&mut self, frame: &mut [u8], message: &[u8], times: u32) -> bool {
        let hash = self.hasher.hash_one(message);
        let Ok(found) = self.index.find_entry(hash, |place| bytes_at(frame, place) == message) else {
            return false;
        };
        let start = found.get().start as usize;
        let header =
            EntryHeader::mut_from_bytes(&mut frame[start - ENTRY_HEADER_BYTES..start]).expect("sized to fit");
        let Some(counter) = header.counter.get().checked_add(times) else {
            found.remove();
            return false;
        };
        header.counter.set(counter);
        true
    }
}

impl<M: ?Sized> std::fmt::Debug for Framer<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Framer").finish_non_exhaustive()
    }
}

impl<M: ?Sized, B> std::fmt::Debug for FrameBuilder<'_, M, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FrameBuilder").finish_non_exhaustive()
    }
}
