//! The receiving handle of a work queue.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use std::time::Duration;

use super::member::{Channel, Member};
use super::select::{Parts, Selectable, sealed::Source};
use super::stall;
use crate::message::MessageType;
use crate::protocol::claims::layout::Holder;
use crate::protocol::claims::{Candidate, Returns, TaskGuard, TaskReader};
use crate::protocol::spsc::Sampler;
use crate::segment::{Awaited, Since, Types, Watch};
use crate::wait::{Canceller, Deadline, EventCount, Poll, Waiter, expect_no_notification};

use crate::{Error, Message, PeerInfo, Result, Untyped};

/// Takes messages from a [`WorkQueue`](crate::WorkQueue), in place. It may hold several at once.
///
/// The calls fail as those of a [`Receiver`](crate::Receiver) do, except that [`Error::Closed`] waits
/// until no other receiver holds a message, since that one may yet die.
///
/// ```
/// let work = ringshard::WorkQueue::named("doc-work-receiver");
/// let (mut first, mut second) = (work.receiver()?, work.receiver()?);
/// work.sender()?.send(b"job".as_slice())?;
///
/// drop(first.recv::<[u8]>()?); // not acknowledged, as if the process had died
/// let task = second.recv::<[u8]>()?;
/// assert_eq!(task.deliveries(), 2);
/// task.ack();
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct WorkReceiver {
    search: Search,
    types: Types,
    waiter: Waiter,
    /// The type that was last asked for, if messages of others have been left behind.
    left_for: Option<i32>,
    event: EventCount,
}

struct Search {
    /// For each sender's slot that has been used, in order of discovery.
    readers: Vec<(usize, TaskReader)>,
    /// One for each of those.
    samplers: Vec<Option<Sampler>>,
    /// The reader that had the last message.
    current: usize,
    senders: Watch,
    receivers: Watch,
    returns: Returns,
    returns_seen: u64,
    member: Arc<Member>,
}

impl Search {
    fn open_new_lanes(&mut self) -> Result<()> {
        let Member { channel, peer, .. } = &*self.member;

        for (slot, _) in self.senders.states() {
            if self.readers.iter().all(|(known, _)| *known != slot) {
                channel.prepare_rings(slot)?;
                self.readers.push((slot, channel.task_reader(slot, peer)));
                self.samplers.push(self.member.sampler(channel.geometry.rings_of(slot).start));
            }
        }
        Ok(())
    }

    fn find(&mut self, index: usize) -> Result<Option<Candidate>> {
        let channel = &self.member.channel;
        let is_alive = |holder: Holder| {
            let state = channel
                .geometry
                .receiver_slots()
                .contains(&holder.slot())
                .then(|| channel.segment.state(holder.slot()));
            state.is_some_and(|state| {
                state.is_present() && Holder::new(holder.slot(), state.generation()) == holder
            })
        };
        self.readers[index].1.find(is_alive).map_err(|damage| channel.damaged(damage))
    }

    /// Finds a message on the next lane that has one, and makes that the current one.
    fn poll(&mut self, poll: Poll) -> Result<Option<Candidate>> {
        if poll == Poll::Probe {
            self.senders.update(poll)?;
            self.receivers.update(poll)?;
        }
        if self.senders.refresh() || poll == Poll::Probe {
            self.open_new_lanes()?;
        }
        let returns = self.returns.count();
        let have_receivers_changed = self.receivers.refresh();
        if have_receivers_changed || returns != self.returns_seen || poll == Poll::Probe {
            self.returns_seen = returns;
            self.readers.iter_mut().for_each(|(_, reader)| reader.rewind());
        }
        // The other lanes may never run dry, so a death waits only for its own.
        if let Some(dead) = self.senders.unreported()
            && let Some(index) = self.readers.iter().position(|(slot, _)| *slot == dead)
            && self.find(index)?.is_none()
        {
            self.senders.report()?;
        }
        let after = (self.current + 1).min(self.readers.len());
        for index in (after..self.readers.len()).chain(0..after) {
            if let Some(candidate) = self.find(index)? {
                self.current = index;
                return Ok(Some(candidate));
            }
        }
        self.senders.report()?;
        if !self.senders.is_deserted() || self.member.channel.options.keep_open {
            return Ok(None);
        }
        if self.readers.iter().any(|(_, reader)| reader.may_get_more()) {
            // An acknowledgement wakes no receiver.
            expect_no_notification();
            return Ok(None);
        }
        Err(Error::Closed)
    }
}

impl WorkReceiver {
    pub(super) fn new(channel: Channel) -> Result<Self> {
        let (member, ()) = channel.join_receivers(|_, _| Ok(()))?;
        let (channel, event) = (&member.channel, member.channel.message_event());
        let (types, waiter) = (member.types.clone(), member.waiter(event.clone(), Awaited::Message));
        let mut search = Search {
            readers: Vec::new(),
            samplers: Vec::new(),
            current: 0,
            senders: channel.watch_senders()?,
            receivers: Watch::new(&channel.segment, channel.geometry.receiver_slots(), Since::Now)?,
            returns: channel.returns(),
            returns_seen: 0,
            member,
        };
        search.open_new_lanes()?;
        search.readers.iter_mut().for_each(|(_, reader)| reader.rewind());
        Ok(Self { search, types, waiter, left_for: None, event })
    }

    /// Waits for a message that no live receiver holds.
    pub fn recv<T: Message + ?Sized>(&mut self) -> Result<Task<T>> {
        self.receive(Deadline::Never)
    }

    /// As [`recv`](Self::recv), but fails with [`Error::Empty`] instead of waiting.
    pub fn try_recv<T: Message + ?Sized>(&mut self) -> Result<Task<T>> {
        self.receive(Deadline::Now)
    }

    /// As [`recv`](Self::recv), but fails with [`Error::TimedOut`] after `timeout`.
    pub fn recv_timeout<T: Message + ?Sized>(&mut self, timeout: Duration) -> Result<Task<T>> {
        self.receive(Deadline::After(timeout))
    }

    /// Waits for one message, then hands it and those that are ready to `handler`, `max` in all.
    /// Returns how many there were.
    pub fn recv_batch<T: Message + ?Sized>(
        &mut self,
        max: usize,
        mut handler: impl FnMut(Task<T>),
    ) -> Result<usize> {
        for count in 0..max {
            match self.receive(if count == 0 { Deadline::Never } else { Deadline::Now }) {
                Ok(task) => handler(task),
                Err(error) if count == 0 => return Err(error),
                Err(error) => {
                    self.waiter.defer(error);
                    return Ok(count);
                }
            }
        }
        Ok(max)
    }

    /// The senders that are alive now.
    pub fn peers(&self) -> Vec<PeerInfo> {
        self.search.senders.peers()
    }

    /// A handle that ends this receiver's waits.
    pub fn canceller(&self) -> Canceller {
        self.waiter.canceller()
    }

    fn receive<T: Message + ?Sized>(&mut self, deadline: Deadline) -> Result<Task<T>> {
        let skips = self.search.member.channel.options.skips_other_types && T::TYPE.id != Untyped::ID;
        self.receive_unless(&T::TYPE, deadline, |id| skips && id != T::TYPE.id)
    }

    /// `is_left` says which types to leave to the other receivers.
    pub(super) fn receive_unless<T: Message + ?Sized>(
        &mut self,
        of: &MessageType,
        deadline: Deadline,
        is_left: impl Fn(i32) -> bool,
    ) -> Result<Task<T>> {
        /// While other receivers take them, messages to leave may never end.
        const MAX_LEFT: usize = 1 << 16;
        let Self { search, types, waiter, left_for, event } = self;
        waiter.admit(deadline)?;
        if of.id != Untyped::ID {
            types.check(of)?;
        }
        if left_for.take_if(|id| *id != of.id).is_some() {
            search.readers.iter_mut().for_each(|(_, reader)| reader.rewind());
        }
        let mut take = |poll| {
            let mut left = 0;
            while let Some(candidate) = search.poll(if left == 0 { poll } else { Poll::Full })? {
                let (id, bytes) = (candidate.record.type_id(), candidate.record.payload_bytes());
                if is_left(id) {
                    search.readers[search.current].1.leave(candidate);
                    *left_for = Some(of.id);
                    left += 1;
                    if left == 1 {
                        // This receiver may have had its wake-up.
                        event.wake_all();
                    } else if left == MAX_LEFT {
                        expect_no_notification();
                        break;
                    }
                } else if of.id != Untyped::ID
                    && (of.id != id || of.exact_size.is_some_and(|size| size != bytes))
                {
                    // The lane keeps its turn, so that the next call gets this message.
                    search.current = search.current.checked_sub(1).unwrap_or(search.readers.len());
                    return Err(types.wrong_type(of, id, bytes));
                } else if let Some(guard) = search.readers[search.current].1.take(candidate) {
                    search.samplers[search.current]
                        .iter_mut()
                        .for_each(|one| one.observe(guard.record().position()));
                    return guard.cast().map(Some).ok_or_else(|| types.wrong_type(of, id, bytes));
                }
            }
            Ok(None)
        };
        // A receiver that never has to wait must still hear of deaths.
        let guard = match take(waiter.next_poll())? {
            None => waiter.until(deadline, take)?,
            guard => guard,
        };
        let guard = guard.ok_or_else(|| stall::no_message(&search.member, &search.senders, 0, deadline))?;
        Ok(Task { guard, member: search.member.clone() })
    }
}

impl Selectable for WorkReceiver {}

impl Source for WorkReceiver {
    fn parts(&mut self) -> Parts<'_> {
        Parts { waiter: &mut self.waiter, member: &self.search.member }
    }

    fn has_message(&mut self, is_quick: bool) -> Result<bool> {
        let Self { search, waiter, .. } = self;
        let current = search.current;
        let found = if is_quick {
            search.poll(Poll::Quick)
        } else {
            waiter.until(Deadline::Now, |poll| search.poll(poll))
        };
        search.current = current;
        Ok(found?.is_some())
    }
}

impl fmt::Debug for WorkReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WorkReceiver on {}", self.search.member.channel.segment.place())
    }
}

/// A message of a work queue that this process holds, in the ring. [Acknowledge](Self::ack) it when
/// its work is done. If it is dropped instead, or the process dies, it is delivered again.
///
/// A lane reuses nothing past its oldest task, so a long task needs a ring that holds all that its
/// sender sends meanwhile, or that sender waits.
///
/// ```
/// let work = ringshard::WorkQueue::named("doc-task");
/// work.sender()?.send(&1_u8)?;
///
/// let task = work.receiver()?.recv::<u8>()?;
/// if task.deliveries() > 3 {
///     eprintln!("setting {} aside: it has killed three receivers", *task);
/// }
/// task.ack();
/// # Ok::<(), ringshard::Error>(())
/// ```
#[must_use = "a task that is not acknowledged is delivered again"]
pub struct Task<T: ?Sized> {
    /// Dropped before the slot is given up.
    guard: TaskGuard<T>,
    pub(super) member: Arc<Member>,
}

impl<T: ?Sized> Task<T> {
    /// Says that the work is done, and frees the message's space.
    pub fn ack(self) {
        self.guard.ack();
    }

    /// How often the message has been delivered, this time included. It stops at 4,095.
    pub fn deliveries(&self) -> u32 {
        self.guard.deliveries().into()
    }
}

impl Task<Untyped> {
    /// The id of the message's type.
    pub fn type_id(&self) -> i32 {
        self.guard.record().type_id()
    }

    /// Whether the message has `T`'s id.
    pub fn is<T: Message + ?Sized>(&self) -> bool {
        self.type_id() == T::TYPE.id
    }

    /// The message as a `T`, if it is one.
    pub fn get<T: Message + ?Sized>(&self) -> Result<&T> {
        self.member.types.view(self.type_id(), self.bytes())
    }
}

impl<T: ?Sized> Deref for Task<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
