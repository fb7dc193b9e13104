//! A lane that many receivers share. Each takes a message by changing its ticket, and whoever
//! acknowledges one moves the head over all that are done.
//!
//! A receiver holds nothing back while it looks for a message, so a header that it reads may have been
//! overwritten. It was not if the head, read afterwards, has not passed it.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::cursor::{Cursor, Room};
use super::data::{Damage, Data, Record, check_position};
use super::layout::cursor::{HEAD, RELEASED};
use super::layout::{Holder, TICKET_SPAN, Ticket};
use super::{Bell, Lane};
use crate::message::record::HEADER_BYTES;
use crate::sys::sync::{AtomicU64, fence};
use crate::sys::{Origin, Region, Word};

struct Shared {
    data: Data,
    cursor: Cursor,
    room: Room,
    tickets: Region,
    /// Goes up whenever a message is given back, on any lane.
    returns: Word,
    /// Where the receivers sleep.
    bell: Bell,
    origin: Origin,
}

impl Shared {
    fn ticket(&self, position: u64) -> &AtomicU64 {
        self.tickets.atomic(self.data.offset(position) / TICKET_SPAN * 8)
    }

    /// Moves the head over padding and acknowledged messages.
    fn advance(&self) {
        // Pairs with itself in the other receivers: of any who acknowledge at once, the last to pass
        // here sees all their tickets.
        fence(SeqCst);
        let mut start = self.cursor.head();
        while check_position(start).is_ok() {
            let (mut end, mut messages) = (start, 0);
            // Acquire: pairs with the drop of a `Claim`, so that receiver's reads are over.
            while end - start < self.data.capacity()
                && let Ok(Some(record)) = self.data.record(end)
                && (record.is_padding()
                    || Ticket::unpack(self.ticket(end).load(Acquire)) == Ticket::Done(end))
            {
                (end, messages) = (record.end(), messages + u64::from(!record.is_padding()));
            }
            // Release: pairs with `Cursor::head`. If the head has not moved, the headers were real.
            let head = match end == start {
                true => self.cursor.head(),
                false => self
                    .cursor
                    .word::<HEAD>()
                    .compare_exchange(start, end, AcqRel, Acquire)
                    .unwrap_or_else(|head| head),
            };
            if head == start {
                if end != start {
                    self.cursor.word::<RELEASED>().fetch_add(messages, Relaxed);
                    self.room.head_moved(start, end);
                }
                return;
            }
            start = head;
        }
    }
}

impl Lane {
    /// Who holds each task near the head, oldest first. It may be stale, so it is only for errors.
    pub fn holders(&self, tickets: &Region) -> impl Iterator<Item = Holder> {
        let record = |position| self.data.record(check_position(position).ok()?).ok()?;
        let records = std::iter::successors(record(self.cursor().head()), move |last| record(last.end()));
        records.take(1024).filter(|record| !record.is_padding()).filter_map(|record| {
            let ticket = tickets.atomic(self.data.offset(record.position) / TICKET_SPAN * 8);
            match Ticket::unpack(ticket.load(Relaxed)) {
                Ticket::Taken { holder, .. } => holder,
                Ticket::Done(_) => None,
            }
        })
    }
}

/// A message that nobody alive holds, as it was seen.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub record: Record,
    ticket: u64,
    /// How often it has been taken.
    deliveries: u16,
}

/// One receiver's search for work in a lane whose payloads are aligned to [`TICKET_SPAN`].
pub(crate) struct Seeker {
    lane: Arc<Shared>,
    me: Holder,
    /// Every message before this was done or held when it was passed.
    next: u64,
    /// Whether one of those was held by another receiver.
    has_passed_another: bool,
}

impl Seeker {
    pub fn new(lane: &Lane, tickets: Region, returns: Word, bell: Bell, me: Holder, origin: Origin) -> Self {
        let (data, cursor, room) = (lane.data.clone(), lane.cursor(), lane.room());
        let lane = Arc::new(Shared { data, cursor, room, tickets, returns, bell, origin });
        Self { lane, me, next: 0, has_passed_another: false }
    }

    /// Starts again from the head, after a message was given back or a receiver died.
    pub fn rewind(&mut self) {
        // The dead one may have acknowledged, and got no further.
        self.lane.advance();
        (self.next, self.has_passed_another) = (0, false);
    }

    /// Whether a message that was passed over could yet come back.
    pub fn may_get_more(&self) -> bool {
        self.has_passed_another
    }

    /// The first message from here on that is free, or whose holder `is_alive` disowns.
    pub fn find(&mut self, is_alive: impl Fn(Holder) -> bool) -> Result<Option<Offer>, Damage> {
        let (lane, mut has_passed_padding) = (&*self.lane, false);
        loop {
            let (position, record) = (self.next, lane.data.record(self.next));
            // Acquire: pairs with `take` and with the drop of a `Claim`.
            let ticket = if matches!(record, Ok(None)) { 0 } else { lane.ticket(position).load(Acquire) };
            let head = check_position(lane.cursor.head())?;
            if head > position {
                self.next = head;
                continue;
            }
            let Some(record) = record? else {
                // The sender may be waiting for the very space that the padding takes.
                if has_passed_padding {
                    lane.advance();
                }
                return Ok(None);
            };
            let offer = |deliveries| Ok(Some(Offer { record, ticket, deliveries }));
            has_passed_padding = record.is_padding();
            match Ticket::unpack(ticket) {
                _ if position - head >= lane.data.capacity() => return Err(Damage::Endless(head)),
                _ if record.is_padding() => {}
                _ if !(position as usize + HEADER_BYTES).is_multiple_of(TICKET_SPAN) => {
                    return Err(Damage::Position(position));
                }
                Ticket::Done(done) if done == position => {}
                Ticket::Done(_) => return offer(0),
                Ticket::Taken { holder: Some(holder), .. } if is_alive(holder) => {
                    self.has_passed_another |= holder != self.me
                }
                Ticket::Taken { deliveries, .. } => return offer(deliveries),
            }
            self.next = record.end();
        }
    }

    /// Takes the message, unless another receiver was quicker.
    pub fn take(&mut self, offer: Offer) -> Option<Held<[u8]>> {
        let (lane, Offer { record, ticket, deliveries }) = (&self.lane, offer);
        let deliveries = (deliveries + 1).min(Ticket::MAX_DELIVERIES);
        let ours =
            Ticket::Taken { holder: Some(self.me), deliveries }.pack(record.position / lane.data.capacity());
        // Release: pairs with `find`, which then sees this receiver in the peer table.
        lane.ticket(record.position).compare_exchange(ticket, ours, AcqRel, Relaxed).ok()?;
        self.next = record.end();
        // SAFETY: `Data::record` checked that it lies within the data.
        let value = unsafe {
            lane.data
                .region()
                .for_reading(lane.data.offset(record.position) + HEADER_BYTES, record.payload_bytes())
        };
        Some(Held { claim: Claim { lane: lane.clone(), record, deliveries, is_done: false }, value })
    }
}

/// Gives its message back when dropped, unless it is done.
struct Claim {
    lane: Arc<Shared>,
    record: Record,
    deliveries: u16,
    is_done: bool,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (lane, position) = (&*self.lane, self.record.position);
        if !lane.origin.is_here() {
            return;
        }
        let ticket = if self.is_done {
            Ticket::Done(position)
        } else {
            Ticket::Taken { holder: None, deliveries: self.deliveries }
        };
        // Release: pairs with `Seeker::find` and `Shared::advance`.
        lane.ticket(position).store(ticket.pack(position / lane.data.capacity()), Release);
        if self.is_done {
            lane.advance();
        } else {
            // Release: pairs with the load after which a receiver rewinds.
            lane.returns.fetch_add(1, Release);
            lane.bell.wake();
        }
    }
}

/// A message that this receiver holds. Dropping it gives it back.
pub(crate) struct Held<T: ?Sized> {
    claim: Claim,
    /// Within the record's payload.
    value: NonNull<T>,
}

// SAFETY: it acts as an `Arc<T>` whose `T` needs no drop.
unsafe impl<T: ?Sized + Sync> Send for Held<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: ?Sized + Sync> Sync for Held<T> {}

impl Held<[u8]> {
    /// Views it as a `T`. If its size or alignment is wrong, it is given back as never delivered.
    pub fn cast<T: FromBytes + KnownLayout + Immutable + ?Sized>(mut self) -> Option<Held<T>> {
        let Ok(value) = T::ref_from_bytes(&self).map(NonNull::from) else {
            self.claim.deliveries -= 1;
            return None;
        };
        Some(Held { claim: self.claim, value })
    }
}

impl<T: ?Sized> Held<T> {
    pub fn record(&self) -> Record {
        self.claim.record
    }

    pub fn deliveries(&self) -> u16 {
        self.claim.deliveries
    }

    pub fn ack(mut self) {
        self.claim.is_done = true;
    }
}

impl<T: ?Sized> Deref for Held<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the claim keeps it mapped, and its ticket keeps the head from passing it.
        unsafe { self.value.as_ref() }
    }
}
