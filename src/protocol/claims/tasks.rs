//! Finding, taking and acknowledging tasks.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::layout::{Holder, TASK_SPAN, TaskState};
use crate::message::record::HEADER_BYTES;
use crate::protocol::spsc::Lane;
use crate::protocol::spsc::cursor::{Cursor, Room};
use crate::protocol::spsc::data::{Damage, Data, Record, check_position};
use crate::protocol::spsc::layout::cursor::{HEAD, RELEASED};
use crate::segment::{Ownership, SlotToken};
use crate::sys::sync::{AtomicU64, fence};
use crate::sys::{Origin, Region, Word};
use crate::wait::EventCount;

/// Counts the tasks that have been given back, on all of a work queue's lanes.
#[derive(Clone)]
pub(crate) struct Returns(pub Word);

impl Returns {
    /// When this changes, a receiver must [rewind](TaskReader::rewind).
    pub fn count(&self) -> u64 {
        // Acquire: pairs with the drop of a `Hold`.
        self.0.load(Acquire)
    }
}

struct Shared {
    data: Data,
    cursor: Cursor,
    room: Room,
    task_states: Region,
    returns: Returns,
    /// Where the receivers sleep.
    event: EventCount,
    origin: Origin,
    /// Keeps the slot, without which other receivers would take this one for dead.
    _ownership: Ownership,
}

impl Shared {
    fn state(&self, position: u64) -> &AtomicU64 {
        self.task_states.atomic(self.data.offset(position) / TASK_SPAN * 8)
    }

    /// Moves the head over padding and acknowledged messages.
    fn advance(&self) {
        // Pairs with itself in the other receivers: of any who acknowledge at once, the last to pass
        // here sees all their task states.
        fence(SeqCst);
        let mut start = self.cursor.head();
        while check_position(start).is_ok() {
            let mut end = start;
            let mut messages = 0;
            // Acquire: pairs with the drop of a `Hold`, so that receiver's reads are over.
            while end - start < self.data.capacity()
                && let Ok(Some(record)) = self.data.record(end)
                && (record.is_padding()
                    || TaskState::unpack(self.state(end).load(Acquire)) == TaskState::Done(end))
            {
                end = record.end();
                messages += u64::from(!record.is_padding());
            }
            // If the head has not moved meanwhile, the headers were real.
            let head = if end == start {
                self.cursor.head()
            } else {
                // Release: pairs with `Cursor::head`. Acquire: as there.
                let exchanged = self.cursor.word::<HEAD>().compare_exchange(start, end, AcqRel, Acquire);
                exchanged.unwrap_or_else(|head| head)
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

/// Who holds each task near the head, oldest first. It may be stale, so it is only for errors.
pub(crate) fn holders<'a>(lane: &'a Lane, task_states: &'a Region) -> impl Iterator<Item = Holder> + 'a {
    let record = |position| lane.data.record(check_position(position).ok()?).ok()?;
    let records = std::iter::successors(record(lane.cursor().head()), move |last| record(last.end()));
    records.take(1024).filter(|record| !record.is_padding()).filter_map(|record| {
        let state = task_states.atomic(lane.data.offset(record.position) / TASK_SPAN * 8);
        match TaskState::unpack(state.load(Relaxed)) {
            TaskState::Taken { holder, .. } => holder,
            TaskState::Done(_) => None,
        }
    })
}

/// A message that nobody alive holds, as it was seen.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub record: Record,
    state: u64,
    /// How often it has been taken.
    deliveries: u16,
}

/// One receiver's search for work in a lane whose payloads are aligned to [`TASK_SPAN`].
pub(crate) struct TaskReader {
    lane: Arc<Shared>,
    me: Holder,
    /// Every message before this was done or held when it was passed.
    next: u64,
    /// Whether one of those was held by another receiver.
    has_passed_another: bool,
}

impl TaskReader {
    /// `generation` is that of the token's slot.
    pub fn new(
        token: &SlotToken,
        generation: u32,
        lane: &Lane,
        task_states: Region,
        returns: Returns,
        event: EventCount,
    ) -> Self {
        let me = Holder::new(token.slot(), generation);
        let lane = Arc::new(Shared {
            data: lane.data.clone(),
            cursor: lane.cursor(),
            room: lane.room(),
            _ownership: token.own(token.slot(), &task_states, 0),
            task_states,
            returns,
            event,
            origin: token.origin(),
        });
        Self { lane, me, next: 0, has_passed_another: false }
    }

    /// Starts again from the head, after a message was given back or a receiver died.
    pub fn rewind(&mut self) {
        // The dead one may have acknowledged, and got no further.
        self.lane.advance();
        self.next = 0;
        self.has_passed_another = false;
    }

    /// Whether a message that was passed over could yet come back.
    pub fn may_get_more(&self) -> bool {
        self.has_passed_another
    }

    /// The first message from here on that is free, or whose holder is not alive.
    pub fn find(&mut self, is_alive: impl Fn(Holder) -> bool) -> Result<Option<Candidate>, Damage> {
        let lane = &*self.lane;
        let mut has_passed_padding = false;
        loop {
            let position = self.next;
            let record = lane.data.record(position);
            // Acquire: pairs with `take` and with the drop of a `Hold`.
            let state = if matches!(record, Ok(None)) { 0 } else { lane.state(position).load(Acquire) };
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
            let candidate = |deliveries| Ok(Some(Candidate { record, state, deliveries }));
            has_passed_padding = record.is_padding();
            match TaskState::unpack(state) {
                _ if position - head >= lane.data.capacity() => return Err(Damage::Endless(head)),
                _ if record.is_padding() => {}
                _ if !(position as usize + HEADER_BYTES).is_multiple_of(TASK_SPAN) => {
                    return Err(Damage::Position(position));
                }
                TaskState::Done(done) if done == position => {}
                TaskState::Done(_) => return candidate(0),
                TaskState::Taken { holder: Some(holder), .. } if is_alive(holder) => {
                    self.has_passed_another |= holder != self.me
                }
                TaskState::Taken { deliveries, .. } => return candidate(deliveries),
            }
            self.next = record.end();
        }
    }

    /// Leaves the message to other receivers, until the next [`rewind`](Self::rewind).
    pub fn leave(&mut self, candidate: Candidate) {
        self.next = candidate.record.end();
    }

    /// Takes the message, unless another receiver was quicker.
    pub fn take(&mut self, candidate: Candidate) -> Option<TaskGuard<[u8]>> {
        let (lane, Candidate { record, state, deliveries }) = (&self.lane, candidate);
        let deliveries = (deliveries + 1).min(TaskState::MAX_DELIVERIES);
        let ours = TaskState::Taken { holder: Some(self.me), deliveries }
            .pack(record.position / lane.data.capacity());
        // Release: pairs with `find`, which then sees this receiver in the peer table.

        lane.state(record.position).compare_exchange(state, ours, Release, Relaxed).ok()?;
        self.next = record.end();
        // SAFETY: `Data::record` checked that it lies within the data.
        let value = unsafe {
            lane.data
                .region()
                .for_reading(lane.data.offset(record.position) + HEADER_BYTES, record.payload_bytes())
        };
        Some(TaskGuard { hold: Hold { lane: lane.clone(), record, deliveries, is_done: false }, value })
    }
}

/// Gives its message back when dropped, unless it is done.
struct Hold {
    lane: Arc<Shared>,
    record: Record,
    deliveries: u16,
    is_done: bool,
}

impl Drop for Hold {
    fn drop(&mut self) {
        let (lane, position) = (&*self.lane, self.record.position);
        if !lane.origin.is_here() {
            return;
        }
        let state = if self.is_done {
            TaskState::Done(position)
        } else {
            TaskState::Taken { holder: None, deliveries: self.deliveries }
        };
        // Release: pairs with `TaskReader::find` and `Shared::advance`.
        lane.state(position).store(state.pack(position / lane.data.capacity()), Release);
        if self.is_done {
            lane.advance();
        } else {
            // Release: pairs with `Returns::count`.
            lane.returns.0.fetch_add(1, Release);
            lane.event.wake_all();
        }
    }
}

/// A message that this receiver holds. Dropping it gives it back.
pub(crate) struct TaskGuard<T: ?Sized> {
    hold: Hold,
    /// Within the record's payload.
    value: NonNull<T>,
}

// SAFETY: it acts as an `Arc<T>` whose `T` needs no drop.
unsafe impl<T: ?Sized + Sync> Send for TaskGuard<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: ?Sized + Sync> Sync for TaskGuard<T> {}

impl TaskGuard<[u8]> {
    /// Views it as a `T`. If its size or alignment is wrong, it is given back as never delivered.
    pub fn cast<T: FromBytes + KnownLayout + Immutable + ?Sized>(mut self) -> Option<TaskGuard<T>> {
        let Ok(value) = T::ref_from_bytes(&self).map(NonNull::from) else {
            self.hold.deliveries -= 1;
            return None;
        };
        Some(TaskGuard { hold: self.hold, value })
    }
}

impl<T: ?Sized> TaskGuard<T> {
    pub fn record(&self) -> Record {
        self.hold.record
    }

    pub fn deliveries(&self) -> u16 {
        self.hold.deliveries
    }

    pub fn ack(mut self) {
        self.hold.is_done = true;
    }
}

impl<T: ?Sized> Deref for TaskGuard<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the hold keeps it mapped, and its task state keeps the head from passing it.
        unsafe { self.value.as_ref() }
    }
}
