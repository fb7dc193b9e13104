//! The receiving end of a ring: read in place, then release.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::cursor::{Cursor, ReadPosition, Room};
use super::data::{Damage, Data, Record, check_position};
use super::eviction::Eviction;
use super::pins::{Pinned, Pins};
use super::stamps::{Sampler, Stamp};
use crate::message::record::{HEADER_BYTES, Header};
use crate::segment::Ownership;
use crate::sys::Origin;
use crate::sys::cache::prefetch;

/// How much a reader hands out between two calls of `seek`. Its owner uses the break to give other
/// lanes their turn.
const TURN_BYTES: u64 = 4096;

/// The shortest and the longest back-off, in pauses of 10 to 40 ns.
const BACK_OFF: std::ops::RangeInclusive<u64> = 16..=256;

pub(crate) struct Reader {
    data: Data,
    /// The next record to read.
    next: ReadPosition,
    /// Where this turn ends. It is within the lap of every position from `next` up to it, so one
    /// comparison checks both.
    stop: u64,
    origin: Origin,
    cursor: Cursor,
    room: Room,
    /// The head as last published, unless `pinned`.
    head: u64,
    /// Whether a kept message may be holding the head back. If so, only `pins` publishes.
    pinned: bool,
    pins: Arc<Pins>,
    /// If releasing is manual, how many messages have been. `pinned` then stays set.
    manually_released: Option<u64>,
    /// The last back-off, in pauses.
    last_back_off: u64,
    /// How many messages had been read then.
    messages_at_back_off: u64,
    eviction: Eviction,
    sampler: Option<Box<Sampler>>,
    /// A turn pauses here, so that `seek` meets the next stamped message.
    stamp_due: u64,
    /// Where it would have ended.
    turn_end: u64,
    /// For a ring of copies: the stamp of an original, at its copy's position.
    pub(in crate::protocol) copied_stamp: Option<Stamp>,
}

impl Reader {
    /// A reader that goes on from what `cursor` has released.
    pub(in crate::protocol) fn new(
        ownership: Ownership,
        origin: Origin,
        data: Data,
        cursor: Cursor,
        room: Room,
    ) -> Result<Self, Damage> {
        let next = cursor.read_position();
        let head = check_position(next.position)?;
        cursor.set_kept(0);
        let pins = Arc::new(Pins::new(ownership, origin, data.clone(), cursor.clone(), room.clone()));
        Ok(Self {
            data,
            next,
            stop: head,
            origin,
            cursor,
            room,
            head,
            pinned: false,
            pins,
            manually_released: None,
            last_back_off: 0,
            messages_at_back_off: next.messages,
            eviction: Eviction::never(),
            sampler: None,
            stamp_due: u64::MAX,
            turn_end: 0,
            copied_stamp: None,
        })
    }

    /// Lets it flush what it has read, if that makes a stream faster. Not for a ring that others read too.
    pub(super) fn evicting(mut self) -> Self {
        self.eviction = Eviction::new(&self.data, self.head);
        self
    }

    /// Where the next record starts.
    #[cfg(feature = "shard")]
    pub fn position(&self) -> u64 {
        self.next.position
    }

    /// Makes it time the messages that are stamped.
    pub fn sampling(self, sampler: Option<Sampler>) -> Self {
        let stamp_due = if sampler.is_some() { 0 } else { u64::MAX };
        Self { sampler: sampler.map(Box::new), stamp_due, stop: self.next.position, ..self }
    }

    /// How many messages lie before the next.
    pub fn passed(&self) -> u64 {
        self.next.messages
    }

    pub fn kept(&self) -> u64 {
        self.cursor.kept()
    }

    /// The next record, if it is ready, lies within this turn, and has exactly this type and size.
    /// Where the one after it starts then depends on no load, so the core can run ahead.
    #[inline(always)]
    pub fn peek_exact(&self, type_id: i32, bytes: usize) -> Option<Record> {
        let record = Record { position: self.next.position, header: Header::committed(type_id, bytes) };
        let found = bytes <= i32::MAX as usize
            && record.end() <= self.stop
            && self.origin.is_here()
            && self.data.header(record.position) == record.header;
        found.then_some(record)
    }

    /// The next record, if it is a message, is ready, and lies within this turn.
    #[inline(always)]
    pub fn peek(&self) -> Option<Record> {
        let record = Record { position: self.next.position, header: self.data.header(self.next.position) };
        // The length of a header that is not ready makes it end far past any turn.
        (record.end() <= self.stop && record.type_id() > 0 && self.origin.is_here()).then_some(record)
    }

    /// Whether [`seek`](Self::seek) has anything to do.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.data.header(self.next.position).is_ready()
    }

    /// As [`is_ready`](Self::is_ready), for a loop that spins. A small record often ends in the next
    /// cache line, which this fetches alongside.
    #[inline(always)]
    pub fn poll(&self) -> bool {
        prefetch(self.data.region().address(self.data.offset(self.next.position) + 56));
        self.is_ready()
    }

    /// Lets the peeks find what comes next, if it is small.
    #[inline]
    pub fn begin_turn(&mut self) {
        self.eviction.follow(&self.data, self.next.position);
        self.turn_end = (self.next.position + TURN_BYTES).min(self.data.lap_end(self.next.position));
        self.stop = self.turn_end.min(self.stamp_due);
    }

    /// Whether its turn has stopped only for a stamp, which must not change the order among senders.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.stop < self.turn_end && self.next.position < self.turn_end
    }

    /// Makes the peeks find nothing.
    #[inline]
    pub fn end_turn(&mut self) {
        (self.stop, self.turn_end) = (self.next.position, 0);
    }

    /// How often to pause after catching up with a fast stream: reading at the sender's heels takes each cache line
    /// from it several times. The pause grows only while a message comes for every two of its steps, so
    /// request and reply, or any slower traffic, is never delayed.
    #[inline]
    pub fn back_off(&mut self) -> u64 {
        let (least, most) = BACK_OFF.into_inner();
        let last = self.last_back_off;
        let messages = self.next.messages.wrapping_sub(self.messages_at_back_off);
        let is_dense = 2 * messages.min(most) >= last.max(least);
        self.messages_at_back_off = self.next.messages;
        self.last_back_off = if is_dense {
            (2 * last).clamp(least, most)
        } else if last > least {
            last / 2
        } else {
            0
        };
        self.last_back_off
    }

    /// The next message, after any padding. It begins a new turn. Not for a forked child.
    #[inline]
    pub fn seek(&mut self) -> Result<Option<Record>, Damage> {
        let start = self.next.position;
        self.eviction.follow(&self.data, start);
        while let Some(record) = self.data.record(self.next.position)? {
            if !record.is_padding() {
                if let Some(sampler) = &mut self.sampler {
                    sampler.observe(record.position);
                    self.stamp_due = sampler.due;
                }
                let end = if self.is_paused() { self.turn_end } else { record.position + TURN_BYTES };
                self.turn_end = end.clamp(record.end(), self.data.lap_end(record.position));
                self.stop = self.turn_end.min(self.stamp_due).max(record.end());
                return Ok(Some(record));
            }
            self.next.position = record.end();
            if self.next.position - start > self.data.capacity() {
                return Err(Damage::Endless(start));
            }
        }
        // The sender may be waiting for the very space that the padding takes.
        if self.next.position != start {
            self.release();
        }
        Ok(None)
    }

    /// The payload of the next record as a `T`, if its size and alignment are right.
    #[inline(always)]
    pub fn view<T: FromBytes + KnownLayout + Immutable + ?Sized>(&self, record: Record) -> Option<&T> {
        assert!(record.position == self.next.position && record.end() <= self.stop);
        let offset = self.data.offset(record.position) + HEADER_BYTES;
        // SAFETY: the record ends within the turn, so within the data. It is committed, and the
        // sender leaves it alone until the head passes it, which needs `&mut self`.
        T::ref_from_bytes(unsafe { self.data.region().for_reading(offset, record.payload_bytes()).as_ref() })
            .ok()
    }

    /// Hands out up to `max` messages of this turn, and releases them, even if `handler` panics. `accept`
    /// gives back a header that it wants: as a constant if it can, so that the core can run ahead.
    #[inline(always)]
    pub fn read_turn<T: FromBytes + KnownLayout + Immutable + ?Sized>(
        &mut self,
        max: usize,
        accept: impl Fn(Header) -> Option<Header>,
        mut handler: impl FnMut(&T),
    ) -> usize {
        /// The position and the count are kept apart from the reader until the end, so that they stay in registers.
        struct Turn<'a> {
            reader: &'a mut Reader,
            position: u64,
            count: usize,
        }
        impl Drop for Turn<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                let messages = self.reader.next.messages.wrapping_add(self.count as u64);
                self.reader.next = ReadPosition { position: self.position, messages };
                self.reader.release();
            }
        }

        let stop = if self.origin.is_here() { self.stop } else { 0 };
        let mut turn = Turn { position: self.next.position, count: 0, reader: self };
        while turn.count < max
            && let Some(header) = accept(turn.reader.data.header(turn.position))
        {
            let record = Record { position: turn.position, header };
            if record.end() > stop {
                break;
            }
            let data = &turn.reader.data;
            let offset = data.offset(turn.position) + HEADER_BYTES;
            // SAFETY: as in `view`.
            let payload = unsafe { data.region().for_reading(offset, record.payload_bytes()).as_ref() };
            let Ok(message) = T::ref_from_bytes(payload) else { break };
            handler(message);
            turn.position = record.end();
            turn.count += 1;
        }
        turn.count
    }

    /// As [`view`](Self::view), with a guard that releases the record.
    #[inline(always)]
    pub fn take<T: FromBytes + KnownLayout + Immutable + ?Sized>(
        &mut self,
        record: Record,
    ) -> Option<Taken<'_, T>> {
        let value = NonNull::from(self.view(record)?);
        Some(Taken { reader: self, value, record })
    }

    /// Moves past the next record. Its space is given back by the next [`release`](Self::release).
    #[inline(always)]
    pub fn pass(&mut self, record: Record) {
        self.next = ReadPosition { position: record.end(), messages: self.next.messages.wrapping_add(1) };
    }

    /// Releases the messages that are ready, unread, except for the last `spared`. Returns how many that was.
    pub fn skip_all_but(&mut self, spared: u64) -> Result<u64, Damage> {
        let mut ready = 0_u64;
        self.data.walk(self.next.position, |record| ready += u64::from(!record.is_padding()))?;
        let mut skipped = 0;
        while skipped + spared < ready
            && let Some(record) = self.seek()?
        {
            self.pass(record);
            skipped += 1;
        }
        // Padding goes too.
        self.seek()?;
        self.release();
        Ok(skipped)
    }

    /// The footer of the next record.
    #[inline]
    pub(in crate::protocol) fn footer(&self, record: Record) -> Option<u64> {
        self.data.footer(record)
    }

    /// Whether the next record has been turned into padding since it was found.
    #[inline]
    pub(in crate::protocol) fn is_erased(&self, record: Record) -> bool {
        self.data.header(record.position) != record.header
    }

    /// Gives back all that has been passed and is not kept. In a forked child it does nothing.
    #[inline(always)]
    pub fn release(&mut self) {
        if !self.origin.is_here() {
            return;
        }
        if self.pinned {
            self.release_through_pins();
        } else {
            self.cursor.publish(self.next);
            self.room.head_moved(self.head, self.next.position);
        }
        self.head = self.next.position;
    }

    #[cold]
    fn release_through_pins(&mut self) {
        // With manual release, the head may still pass padding: no message has been passed since the last release.
        if self.manually_released.is_none_or(|messages| messages == self.next.messages) {
            self.pinned = self.pins.read_up_to(self.next) || self.manually_released.is_some();
        }
    }

    /// Releases what has been passed. From now on, only this call does.
    pub fn release_manually(&mut self) {
        self.pinned = true;
        self.manually_released = Some(self.next.messages);
        self.release();
    }
}

/// A message that is being read in place. Dropping it releases the record. If it is leaked, the
/// reader stays where it is, and hands out the same message again.
pub(crate) struct Taken<'a, T: ?Sized> {
    reader: &'a mut Reader,
    /// Within the record's payload.
    value: NonNull<T>,
    record: Record,
}

// SAFETY: it acts as a `&T` and a `&mut Reader`.
unsafe impl<T: ?Sized + Sync> Send for Taken<'_, T> {}
// SAFETY: as for `Send`.
unsafe impl<T: ?Sized + Sync> Sync for Taken<'_, T> {}

impl<T: ?Sized> Taken<'_, T> {
    pub fn record(&self) -> Record {
        self.record
    }

    /// When it was committed, if that was sampled or, with `has_footer`, follows it.
    pub fn stamp(&self, has_footer: bool) -> Option<u64> {
        let sampled = self.reader.sampler.as_ref().and_then(|sampler| sampler.stamp_at(self.record.position));
        let copied = self.reader.copied_stamp.filter(|stamp| stamp.position == self.record.position);
        sampled
            .or(copied.map(|stamp| stamp.time_ns))
            .or_else(|| self.reader.footer(self.record).filter(|_| has_footer))
    }

    /// Lets the reader move on while this message stays where it is.
    pub fn pin(self) -> Pinned<T> {
        if !std::mem::replace(&mut self.reader.pinned, true) && self.reader.origin.is_here() {
            self.reader.pins.read_up_to(self.reader.next);
        }
        // SAFETY: `value` lies in the record at `next`, which the head has not passed, and with
        // `pinned` set the reader leaves the head to `pins`.
        unsafe { self.reader.pins.pin(self.reader.next, self.value) }
    }
}

impl<T: ?Sized> Deref for Taken<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: it came from `view`, and the reader cannot move while this guard borrows it.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized> Drop for Taken<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.reader.pass(self.record);
        self.reader.release();
    }
}
