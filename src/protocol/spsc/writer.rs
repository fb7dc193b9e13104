//! The sending end of a ring: making room, and committing records.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use super::bypass::{self, Bypass};
use super::cursor::Room;
use super::data::{Data, Record};
use super::layout::OVERHEAD_BYTES;
use super::stamps::{Stamp, StampList, Stamper};
use super::tap::RecorderHead;
use crate::message::record::{HEADER_BYTES, Header, PADDING, stride};
use crate::segment::Ownership;
use crate::sys::cache::{copy_bypassing, prefetch_for_writing};
use crate::sys::sync::AtomicU64;
use crate::sys::{Origin, Region, clock};
use crate::wait::{Deadline, EventCount, Poll, Waiter, expect_no_notification};
use crate::{Error, Result};

/// Stores complete in order, so a line that the receiver still shares would stall all behind it.
const WRITE_AHEAD_BYTES: usize = 1024;

/// Tells a writer how far it may go, and hears how far it has gone.
///
/// # Safety
/// No receiver has, or can get, a reference into a lap before the position that `free_until` returns.
pub(crate) unsafe trait FlowControl {
    /// How far a writer at `tail` may go, given that it needs to reach `end`. `held` counts as one more head.
    fn free_until(&mut self, tail: u64, end: u64, capacity: u64, held: u64) -> u64;

    /// A message has been committed between these positions.
    fn committed(&mut self, start: u64, end: u64);

    /// The index and the head of the receiver that is furthest behind, if any holds the writer back.
    fn slowest(&self) -> Option<(usize, u64)>;

    /// How many messages that receiver keeps.
    fn kept(&self, receiver: usize) -> u64;
}

/// The right to write a ring, with its memory. A writer shares it with one [detached](super::Detached) claim at most.
pub(super) struct Writable {
    pub data: Data,
    pub origin: Origin,
    /// For staged claims. It is mapped at the first, if it can be.
    pub staging: OnceLock<Option<Region>>,
    _ownership: Ownership,
}

pub(crate) struct Writer<F> {
    pub(super) data: Data,
    pub(super) writable: Arc<Writable>,
    /// Where the next record goes. The header there is never ready.
    pub(super) tail: u64,
    /// The bytes from the tail up to here are ours, and lie within one lap. It is a cached result of
    /// `free_until`, so it may be too low, and is renewed when a record does not fit.
    pub(super) limit: u64,
    /// Every payload's alignment, less one.
    pub(super) align_mask: u64,
    pub(super) origin: Origin,
    flow: F,
    /// Where the receivers sleep.
    event: EventCount,
    room: Room,
    /// The head that makes it worth going on, after a failure to make room.
    wanted: u64,
    /// The least head with which it could go on at all.
    needed: u64,
    bypass: Option<Box<Bypass>>,
    /// A message from this position on takes the slow way to its commit.
    stamp_due: u64,
    stamper: Option<Box<Stamper>>,
    /// What must be free behind each message: room for a footer, if all are stamped.
    footer_bytes: u64,
    recorder: Option<RecorderHead>,
}

impl<F: FlowControl> Writer<F> {
    pub(in crate::protocol) fn new(
        ownership: Ownership,
        origin: Origin,
        data: Data,
        tail: u64,
        flow: F,
        event: EventCount,
        room: Room,
    ) -> Self {
        // A predecessor may have died inside a claim.
        data.header_word(tail).store(0, Relaxed);
        let writable = Arc::new(Writable {
            data: data.clone(),
            origin,
            staging: OnceLock::new(),
            _ownership: ownership,
        });
        Self {
            bypass: Bypass::new(&data, tail),
            data,
            writable,
            tail,
            limit: tail,
            align_mask: 7,
            origin,
            flow,
            event,
            room,
            wanted: 0,
            needed: 0,
            stamp_due: u64::MAX,
            stamper: None,
            footer_bytes: 0,
            recorder: None,
        }
    }

    /// Aligns every payload to at least `align`.
    pub fn aligned(self, align: usize) -> Self {
        Self { align_mask: self.align_mask | (align as u64 - 1), ..self }
    }

    /// Makes it list a sample of its messages' times. With `all`, each message gets its time as a footer too.
    pub fn stamping(self, list: StampList, all: bool) -> Self {
        let (stamper, footer_bytes) =
            (Stamper::new(list, self.tail), if all { super::footer::BYTES } else { 0 });
        Self { stamp_due: 0, stamper: Some(Box::new(stamper)), footer_bytes, limit: self.tail, ..self }
    }

    /// Makes it wait for a recorder too.
    pub fn obeying(self, recorder: Option<RecorderHead>) -> Self {
        Self { recorder, ..self }
    }

    /// The recorder's pid, if that is what it waits for.
    pub fn held_by(&self) -> Option<u32> {
        let recorder = self
            .recorder
            .as_ref()
            .filter(|_| self.held() < self.flow.slowest().map_or(self.tail, |one| one.1));
        recorder?.hold.holder()
    }

    fn held(&self) -> u64 {
        self.recorder.as_ref().and_then(RecorderHead::get).unwrap_or(u64::MAX)
    }

    pub fn position(&self) -> u64 {
        self.tail
    }

    pub fn max_payload_bytes(&self) -> usize {
        self.data.capacity() as usize - OVERHEAD_BYTES
    }

    #[cfg(feature = "binding")]
    pub fn memory(&self) -> *const [u8] {
        std::ptr::slice_from_raw_parts(self.data.region().address(0), self.data.region().len())
    }

    pub fn room_event(&self) -> &EventCount {
        &self.room.event
    }

    /// The padding that would align the next payload.
    #[inline(always)]
    fn misalignment(&self, align: usize) -> u64 {
        (self.tail + HEADER_BYTES as u64).wrapping_neg() & (self.align_mask | (align as u64 - 1))
    }

    /// Whether a payload can be written at once. If not, [`make_room`](Self::make_room) may help.
    #[inline(always)]
    pub fn fits(&self, bytes: usize, align: usize) -> bool {
        self.has_room(bytes) && self.misalignment(align) == 0
    }

    #[inline(always)]
    fn has_room(&self, bytes: usize) -> bool {
        bytes <= isize::MAX as usize
            && self.tail + (stride(bytes) + HEADER_BYTES) as u64 <= self.limit
            && self.origin.is_here()
    }

    /// Whether payloads of this alignment never need padding.
    pub fn is_always_aligned(&self, align: usize) -> bool {
        (self.align_mask | (align as u64 - 1)) == 7
    }

    pub fn has_detached_claim(&self) -> bool {
        Arc::strong_count(&self.writable) > 1
    }

    /// Looks at the receivers, and commits what padding is needed. Returns whether the payload fits.
    pub fn make_room(&mut self, bytes: usize, align: usize) -> Result<bool> {
        if !self.origin.is_here() {
            return Err(Error::Forked);
        }
        if self.has_detached_claim() {
            return Err(Error::busy("this sender has an owned claim\n  commit or drop that first".into()));
        }
        // Pairs with the drop of a detached claim's `Arc`, so that its writes are over.
        std::sync::atomic::fence(Acquire);
        if bytes > self.max_payload_bytes() {
            let needed =
                bytes.saturating_add(OVERHEAD_BYTES).checked_next_power_of_two().unwrap_or(usize::MAX);
            return Err(Error::TooLarge { bytes, capacity: self.data.capacity() as usize, needed });
        }
        loop {
            let start = self.tail + self.misalignment(align);
            let end = start + (stride(bytes) + HEADER_BYTES) as u64 + self.footer_bytes;
            let lap_end = self.data.lap_end(self.tail);
            if end <= lap_end {
                if end > self.limit + self.footer_bytes && !self.take_until(end) {
                    return Ok(false);
                }
                if start > self.tail {
                    self.pad_to(start);
                }
                return Ok(true);
            }
            // The padding at a lap's end is committed by itself. A record of over half the capacity
            // may need the very bytes that it takes, once the receiver has passed them.
            if !self.take_until(lap_end + HEADER_BYTES as u64) {
                return Ok(false);
            }
            self.pad_to(lap_end);
            self.event.notify();
        }
    }

    /// Makes the bytes up to `end` ours, or else asks to be woken.
    fn take_until(&mut self, end: u64) -> bool {
        let capacity = self.data.capacity();
        let free_until = self.flow.free_until(self.tail, end, capacity, self.held());
        // The second bound makes `fits` refuse whatever `make_room` would.
        let largest = self.tail + (stride(self.max_payload_bytes()) + HEADER_BYTES) as u64;
        let limit = free_until.min(largest.max(end)).min(self.data.lap_end(self.tail));
        self.limit = limit.saturating_sub(self.footer_bytes);
        if free_until < end {
            // Going on at the first free byte would cost a wake, or a cache miss, for each message.
            self.needed = end - capacity;
            self.wanted = self.needed.max(self.tail.saturating_sub(capacity / 2));
            self.room.want(self.wanted);
        }
        free_until >= end
    }

    /// The position before which every receiver, and the recorder, has released everything.
    pub fn head(&self) -> u64 {
        self.flow.slowest().map_or(self.tail, |(_, head)| head).min(self.held())
    }

    /// Waits until the payload fits. Returns false once the deadline has passed. `check_peers` is called on
    /// every poll but a quick one, and ends the wait by failing.
    pub fn await_room(
        &mut self,
        waiter: &mut Waiter,
        bytes: usize,
        align: usize,
        deadline: Deadline,
        mut check_peers: impl FnMut(Poll) -> Result<()>,
    ) -> Result<bool> {
        if self.make_room(bytes, align)? {
            return Ok(true);
        }
        // Once a wait has lasted until a probe, any room will do, in case the receiver has stopped short of `wanted`.
        let mut takes_any_room = false;
        let found = waiter.until(deadline, |poll| {
            if poll != Poll::Quick {
                check_peers(poll)?;
            }
            takes_any_room |= poll == Poll::Probe;
            // A try that fails may change `wanted`. The head is then read again, since a receiver that got there first
            // did not notify.
            loop {
                if takes_any_room && self.wanted != self.needed {
                    self.wanted = self.needed;
                    self.room.want(self.wanted);
                }
                if self.head() < self.wanted {
                    // A call that does not wait ends with a try that asks for much room again.
                    if !takes_any_room || deadline == Deadline::Now {
                        expect_no_notification();
                    }
                    return Ok(None);
                }
                if self.make_room(bytes, align)? {
                    return Ok(Some(()));
                }
            }
        })?;

        Ok(found.is_some() || self.make_room(bytes, align)?)
    }

    /// The receiver that is furthest behind: its index, and how many messages it keeps.
    pub fn slowest(&self) -> Option<(usize, u64)> {
        self.flow.slowest().map(|(index, _)| (index, self.flow.kept(index)))
    }

    fn pad_to(&mut self, end: u64) {
        let padding = Header::committed(PADDING, (end - self.tail) as usize - HEADER_BYTES);
        publish(self.data.header_word(self.tail), padding, self.data.header_word(end));
        self.tail = end;
    }

    /// Commits the record at the tail, after `write` has had its payload's offset. Whatever is needed is
    /// loaded first: the compiler must assume that a store to the ring changes `self`.
    ///
    /// # Safety
    /// There is [room](Self::has_room) for the payload.
    #[inline(always)]
    pub(super) unsafe fn commit(&mut self, type_id: i32, bytes: usize, write: impl FnOnce(&Region, usize)) {
        let (region, start, stride) = (self.data.region(), self.tail, stride(bytes));
        let (offset, end) = (self.data.offset(start), start + stride as u64);
        // SAFETY: the record and the header after it end by the limit, which is within this lap.
        let (header, next) =
            unsafe { (region.atomic_unchecked(offset), region.atomic_unchecked(offset + stride)) };
        let (ahead, is_stamped) =
            (region.address(offset + stride + WRITE_AHEAD_BYTES), start >= self.stamp_due);
        write(region, offset + HEADER_BYTES);
        if is_stamped {
            return self.commit_stamped(type_id, bytes);
        }
        publish(header, Header::committed(type_id, bytes), next);
        self.tail = end;
        self.flow.committed(start, end);
        if self.event.is_awaited() {
            self.stamp_and_wake(start);
        }
        prefetch_for_writing(ahead);
    }

    /// As [`write_here`](Self::write_here), with no call, so that a function that only does this saves no registers. It does nothing
    /// if a stamp is due. Otherwise it says whether [`wake_for_last`](Self::wake_for_last) must follow.
    #[cfg(feature = "binding")]
    #[inline(always)]
    pub fn write_words<const N: usize>(&mut self, type_id: i32, word: impl Fn(usize) -> u64) -> Option<bool> {
        let (start, stride) = (self.tail, stride(8 * N));
        if !self.has_room(8 * N) || start >= self.stamp_due {
            return None;
        }
        let (region, offset) = (self.data.region(), self.data.offset(start));
        // SAFETY: the record and the header after it end by the limit, which is within this lap.
        let at = |index: usize| unsafe { region.atomic_unchecked(offset + 8 * index) };
        let words: [&AtomicU64; N] = std::array::from_fn(|index| at(1 + index));
        let (header, next, ahead) = (at(0), at(1 + N), region.address(offset + stride + WRITE_AHEAD_BYTES));
        words.iter().enumerate().for_each(|(index, to)| to.store(word(index), Relaxed));
        publish(header, Header::committed(type_id, 8 * N), next);
        prefetch_for_writing(ahead);
        self.tail = start + stride as u64;
        self.flow.committed(start, start + stride as u64);
        Some(self.event.is_awaited())
    }

    #[cfg(feature = "binding")]
    pub fn wake_for_last(&mut self, bytes: usize) {
        self.stamp_and_wake(self.tail - stride(bytes) as u64);
    }

    /// The payload is written, and there was room for it.
    #[cold]
    #[inline(never)]
    fn commit_stamped(&mut self, type_id: i32, bytes: usize) {
        let (start, time_ns) = (self.tail, clock::monotonic_ns());
        if self.stamper.as_ref().is_some_and(|stamper| start >= stamper.due) {
            self.stamp(Stamp { position: start, time_ns });
        }
        if self.footer_bytes > 0 {
            self.commit_with_footer(type_id, bytes, time_ns);
        } else {
            let end = start + stride(bytes) as u64;
            publish(
                self.data.header_word(start),
                Header::committed(type_id, bytes),
                self.data.header_word(end),
            );
            self.advance(end);
        }
    }

    /// Commits the payload at the tail, for which there is room with a footer.
    pub(super) fn commit_with_footer(&mut self, type_id: i32, bytes: usize, footer: u64) -> Record {
        let record = Record { position: self.tail, header: Header::committed(type_id, bytes) };
        let end = self.data.write_footer(record.end(), footer);
        // Release: pairs with `Data::header`. This store is the commit.
        self.data.header_word(record.position).store(record.header.0, Release);
        self.advance(end);
        record
    }

    /// A wake-up costs far more than a stamp, and says that messages are few.
    #[cold]
    #[inline(never)]
    fn stamp_and_wake(&mut self, start: u64) {
        if self.stamper.as_ref().is_some_and(|stamper| !stamper.has_stamped(start)) {
            self.stamp(Stamp { position: start, time_ns: clock::monotonic_ns() });
        }
        self.event.notify();
    }

    fn stamp(&mut self, stamp: Stamp) {
        let Some(mut stamper) = self.stamper.take() else { return };
        stamper.stamp(stamp, |old| old.saturating_add(self.data.capacity()) < self.tail || old < self.head());
        self.stamp_due = if self.footer_bytes > 0 { 0 } else { stamper.due };
        self.stamper = Some(stamper);
    }

    /// Tells the receivers of what has been committed up to `end`.
    pub(super) fn advance(&mut self, end: u64) {
        self.flow.committed(std::mem::replace(&mut self.tail, end), end);
        self.event.notify();
    }

    /// The last record, given its type and size.
    #[inline]
    pub fn last_record(&self, type_id: i32, bytes: usize) -> Record {
        Record { position: self.tail - stride(bytes) as u64, header: Header::committed(type_id, bytes) }
    }

    /// Turns a message of this writer's into padding, unless it has been released. A reader that has it already keeps it.
    pub(in crate::protocol) fn erase(&mut self, record: Record) {
        if self.origin.is_here()
            && record.position >= self.head()
            && self.data.header(record.position) == record.header
        {
            // Release: pairs with `Data::header`, as the commit that it replaces did.
            self.data
                .header_word(record.position)
                .store(Header::committed(PADDING, record.payload_bytes()).0, Release);
        }
    }

    /// Sends a copy of `payload`, if it [fits](Self::fits).
    #[cfg(all(test, loom))]
    pub fn write(&mut self, type_id: i32, payload: &[u8], align: usize) -> bool {
        self.misalignment(align) == 0 && self.write_here(type_id, payload)
    }

    /// Sends a copy of `payload` if there is room, wherever the tail is.
    #[inline(always)]
    pub fn write_here(&mut self, type_id: i32, payload: &[u8]) -> bool {
        let fits = self.has_room(payload.len());
        if fits && payload.len() >= bypass::MIN_BYTES && self.bypasses() {
            // SAFETY: there is room.
            unsafe { self.commit_bypassing(type_id, payload) };
        } else if fits {
            // SAFETY: it ends before the limit, so it is in bounds, and no receiver is reading it.
            unsafe { self.commit(type_id, payload.len(), |region, offset| region.write(offset, payload)) };
        }
        fits
    }

    /// Whether the next payload, a large one, should bypass the caches.
    #[inline(never)]
    pub(super) fn bypasses(&mut self) -> bool {
        self.bypass.as_mut().is_some_and(|bypass| bypass.pays(self.tail))
    }

    /// Makes it bypass the caches, for a window or two.
    #[cfg(all(test, not(loom), target_arch = "x86_64"))]
    pub fn start_bypassing(&mut self) {
        self.bypass.iter_mut().for_each(|bypass| bypass.switch());
    }

    /// Commits a copy of `payload`, made with non-temporal stores.
    ///
    /// # Safety
    /// There is [room](Self::has_room) for it.
    #[inline(never)]
    pub(super) unsafe fn commit_bypassing(&mut self, type_id: i32, payload: &[u8]) {
        let bytes = payload.len();
        // SAFETY: it ends before the limit, so it is in bounds, and no receiver is reading it.
        unsafe {
            self.commit(type_id, bytes, |region, offset| {
                copy_bypassing(region.for_writing(offset, bytes).as_mut(), payload);
            });
        }
    }
}

/// Commits a record. `next` is the header of the one after it.
#[inline(always)]
fn publish(word: &AtomicU64, header: Header, next: &AtomicU64) {
    next.store(0, Relaxed);
    // Release: pairs with `Data::header`. This store is the commit.
    word.store(header.0, Release);
}
