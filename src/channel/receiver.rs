//! The receiving handle of a queue or a broadcast.

use std::time::Duration;

use super::Received;
use super::inbox::Inbox;
use super::member::Channel;
use super::select::{Parts, Selectable, sealed::Source};
use super::stall;
#[cfg(doc)]
use crate::Error;
use crate::message::MessageType;
use crate::message::record::Header;
use crate::protocol::spsc::{Reader, Record};
use crate::segment::{Awaited, Kind, Types};
use crate::wait::{Canceller, Deadline, EventCount, Poll, Waiter, expect_no_notification, spin};
use crate::{Message, PeerInfo, Result, Untyped};

/// Receives from a [`Queue`](crate::Queue) or a [`Broadcast`](crate::Broadcast), in place.
///
/// Each call names the type that it expects: a message, a slice such as `[f32]` or `[u8]`, or
/// [`Untyped`] for any. A message of another type is [`Error::WrongType`], and stays in the ring.
///
/// Once all that a sender committed has been received, its death is [`Error::PeerDied`], once. When
/// no sender is left, the calls fail with [`Error::Closed`] until another comes.
///
/// ```
/// use ringshard::{Error, Queue};
///
/// let queue = Queue::named("doc-receiver");
/// let mut receiver = queue.receiver()?;
/// queue.sender()?.send([1.0_f32, 2.0].as_slice())?;
///
/// assert_eq!(*receiver.recv::<[f32]>()?, [1.0, 2.0]);
/// assert!(matches!(receiver.recv::<[f32]>(), Err(Error::Closed)));
/// # Ok::<(), Error>(())
/// ```
pub struct Receiver {
    pub(super) inbox: Inbox,
    types: Types,
    /// The cache of [`Types::has_buffer_handles`].
    carries_buffers: (usize, bool),
    pub(super) waiter: Waiter,
    /// Whether the last batch ended for want of messages.
    has_caught_up: bool,
    pub(super) skips_other_types: bool,
}

/// The next record of `reader`, if it is ready and is a `T`.
#[inline(always)]
fn peek(reader: &Reader, of: &MessageType) -> Option<Record> {
    match of.exact_size {
        Some(bytes) => reader.peek_exact(of.id, bytes),
        None => reader.peek().filter(|record| of.id == Untyped::ID || of.id == record.type_id()),
    }
}

impl Receiver {
    pub(super) fn new(inbox: Inbox, event: EventCount) -> Self {
        Self {
            types: inbox.member.types.clone(),
            carries_buffers: (0, false),
            waiter: inbox.member.waiter(event, Awaited::Message),
            has_caught_up: false,
            skips_other_types: inbox.member.channel.options.skips_other_types,
            inbox,
        }
    }

    /// Attaches the one receiver of all the senders' lanes.
    pub(super) fn of_lanes(channel: Channel) -> Result<Self> {
        let (member, ()) = channel.join_receivers(|_, _| Ok(()))?;
        let event = member.channel.message_event();
        Ok(Self::new(Inbox::of_lanes(member)?, event))
    }

    /// Waits for the next message. Its space is freed when the result is dropped.
    #[inline(always)]
    pub fn recv<T: Message + ?Sized>(&mut self) -> Result<Received<'_, T>> {
        self.receive(Deadline::Never)
    }

    /// As [`recv`](Self::recv), but fails with [`Error::Empty`] instead of waiting.
    #[inline(always)]
    pub fn try_recv<T: Message + ?Sized>(&mut self) -> Result<Received<'_, T>> {
        self.receive(Deadline::Now)
    }

    /// As [`recv`](Self::recv), but fails with [`Error::TimedOut`] after `timeout`.
    #[inline(always)]
    pub fn recv_timeout<T: Message + ?Sized>(&mut self, timeout: Duration) -> Result<Received<'_, T>> {
        self.receive(Deadline::After(timeout))
    }

    /// Waits for one message, then calls `handler` on it and on those that are ready, `max` in all.
    /// Returns how many there were. A message of another type ends the batch.
    #[inline]
    pub fn recv_batch<T: Message + ?Sized>(&mut self, max: usize, handler: impl FnMut(&T)) -> Result<usize> {
        self.receive_batch(&T::TYPE, Deadline::Never, max, handler)
    }

    /// As [`recv_batch`](Self::recv_batch), but fails with [`Error::Empty`] instead of waiting.
    #[inline]
    pub fn try_recv_batch<T: Message + ?Sized>(
        &mut self,
        max: usize,
        handler: impl FnMut(&T),
    ) -> Result<usize> {
        self.receive_batch(&T::TYPE, Deadline::Now, max, handler)
    }

    /// As [`recv_batch`](Self::recv_batch), but fails with [`Error::TimedOut`] after `timeout`.
    #[inline]
    pub fn recv_batch_timeout<T: Message + ?Sized>(
        &mut self,
        max: usize,
        timeout: Duration,
        handler: impl FnMut(&T),
    ) -> Result<usize> {
        self.receive_batch(&T::TYPE, Deadline::After(timeout), max, handler)
    }

    /// With [`manual_release`](crate::Queue::manual_release), frees all that has been received and is
    /// not kept. Otherwise there is nothing to free.
    pub fn release(&mut self) {
        if self.inbox.member.channel.options.manual_release {
            self.inbox.readers.iter_mut().for_each(Reader::release_manually);
        }
    }

    /// Drops all that is unread but the newest message of each sender, for a receiver that shows only the present. Returns how
    /// many it dropped, which do not count as [`missed`](Self::missed).
    ///
    /// ```
    /// let prices = ringshard::Broadcast::named("doc-latest").lossy_only(true);
    /// let (mut feed, mut display) = (prices.sender()?, prices.receiver()?);
    /// (1..=100_u64).try_for_each(|price| feed.send(&price))?;
    /// assert_eq!(display.skip_to_latest()?, 99);
    /// assert_eq!(*display.recv::<u64>()?, 100);
    /// # Ok::<(), ringshard::Error>(())
    /// ```
    pub fn skip_to_latest(&mut self) -> Result<u64> {
        self.waiter.admit(Deadline::Now)?;
        if self.types.has_buffer_handles(&mut self.carries_buffers) {
            return Err(crate::Error::Invalid(
                "this queue carries a pool's buffers, which skipping would lose\n  receive and drop them"
                    .into(),
            ));
        }
        self.inbox.skip_to_latest()
    }

    /// How many messages a [lossy](crate::Broadcast::lossy) receiver has missed so far. It goes up just
    /// before the first message after a gap is received.
    pub fn missed(&self) -> u64 {
        self.inbox.missed()
    }

    /// On a broadcast, the sequence of the next message: how many were sent before it. Keep it with the state that the earlier ones
    /// made, to [catch up](crate::recording::Recording::catch_up) from there. A lossy receiver's may yet jump.
    pub fn sequence(&self) -> Option<u64> {
        (self.inbox.member.channel.geometry.kind == Kind::Broadcast).then(|| self.inbox.sequence())
    }

    /// The senders that are alive now.
    pub fn peers(&self) -> Vec<PeerInfo> {
        self.inbox.watch.peers()
    }

    /// A handle that ends this receiver's waits.
    pub fn canceller(&self) -> Canceller {
        self.waiter.canceller()
    }

    #[inline(always)]
    pub(super) fn receive<T: Message + ?Sized>(&mut self, deadline: Deadline) -> Result<Received<'_, T>> {
        let record = self.next::<T>(deadline)?;
        self.take(record)
    }

    /// The current reader's next record, which has `T`'s id.
    #[inline(always)]
    pub(super) fn take<T: Message + ?Sized>(&mut self, record: Record) -> Result<Received<'_, T>> {
        let Inbox { readers, current, member, .. } = &mut self.inbox;
        match readers[*current].take(record) {
            Some(taken) => Ok(Received { taken, member, types: &self.types }),
            None => Err(self.types.wrong_type(&T::TYPE, record.type_id(), record.payload_bytes())),
        }
    }

    #[inline(always)]
    pub(super) fn receive_batch<T: Message + ?Sized>(
        &mut self,
        of: &MessageType,
        deadline: Deadline,
        max: usize,
        mut handler: impl FnMut(&T),
    ) -> Result<usize> {
        let exact = of.exact_size.map(|bytes| Header::committed(of.id, bytes));
        let of_any_size = |header: Header| {
            (header.type_id() > 0 && [Untyped::ID, header.type_id()].contains(&of.id)).then_some(header)
        };
        if max == 0 {
            return Ok(0);
        }
        // Batches from a backlog may never wait, and must still hear of deaths.
        if self.waiter.is_probe_due() || self.inbox.watch.unreported().is_some() {
            self.await_message(of, deadline, false)?;
        }
        let (first, mut count) = (self.next_of(of, deadline)?, 0);
        loop {
            let before = count;
            let (reader, left) = (&mut self.inbox.readers[self.inbox.current], max - count);
            // Two loops, so that even for a type from C the next position does not wait for the header's load.
            count += match exact {
                Some(exact) => {
                    reader.read_turn(left, |header| (header == exact).then_some(exact), &mut handler)
                }
                None => reader.read_turn(left, of_any_size, &mut handler),
            };
            if count == 0 {
                return Err(self.types.wrong_type(of, first.type_id(), first.payload_bytes()));
            }
            if let [only] = &mut self.inbox.readers[..]
                && count < max
                && !only.is_ready()
            {
                only.end_turn();
                self.has_caught_up = true;
                return Ok(count);
            }
            // An error here would hide the count. It comes again with the next call.
            if count == max || count == before || !matches!(self.inbox.next_turn(), Ok(Some(_))) {
                return Ok(count);
            }
        }
    }

    /// The next record of the current reader, which has `T`'s id.
    #[inline(always)]
    pub(super) fn next<T: Message + ?Sized>(&mut self, deadline: Deadline) -> Result<Record> {
        self.next_of(&T::TYPE, deadline)
    }

    #[inline(always)]
    pub(super) fn next_of(&mut self, of: &MessageType, deadline: Deadline) -> Result<Record> {
        if of.id != Untyped::ID {
            self.types.check(of)?;
        }
        loop {
            if let Some(record) =
                self.inbox.readers.get(self.inbox.current).and_then(|reader| peek(reader, of))
            {
                return Ok(record);
            }
            if self.await_message(of, deadline, true)? {
                continue;
            }
            // Every instruction from a message's arrival on adds to its latency, so this spin is in the caller's code.
            let reader = &self.inbox.readers[self.inbox.current];
            match spin(|| reader.poll().then(|| peek(reader, of))) {
                Some(Some(record)) => return Ok(record),
                Some(None) => {}
                None => self.wait(deadline)?,
            }
        }
    }

    /// The next record that `is_wanted`. It gets each with its reader the current one, and those that it refuses are dropped.
    #[inline]
    pub(super) fn next_wanted(
        &mut self,
        deadline: Deadline,
        mut is_wanted: impl FnMut(&Inbox, Record) -> Result<bool>,
    ) -> Result<Record> {
        // A lap of the default ring. Unwanted records may never end.
        const MAX_DROPPED: usize = 1 << 16;
        let mut started = None;
        loop {
            for _ in 0..MAX_DROPPED {
                let record = match self.inbox.readers.get(self.inbox.current).and_then(Reader::peek) {
                    Some(record) => record,
                    None => self.next::<Untyped>(deadline.left(&mut started))?,
                };
                if is_wanted(&self.inbox, record)? {
                    return Ok(record);
                }
                let reader = &mut self.inbox.readers[self.inbox.current];
                reader.pass(record);
                reader.release();
                if !reader.is_ready() && deadline.has_passed(started) {
                    return self.give_up(deadline);
                }
            }
            if deadline.left(&mut started).timeout().is_zero() {
                return self.give_up(deadline);
            }
            self.waiter.admit(deadline)?;
        }
    }

    #[cold]
    fn give_up(&mut self, deadline: Deadline) -> Result<Record> {
        // This arms the descriptor, whose timer brings the caller back.
        self.waiter.until(Deadline::Now, |_| {
            expect_no_notification();
            Ok(None::<()>)
        })?;
        Err(stall::no_message(&self.inbox.member, &self.inbox.watch, 0, deadline))
    }

    #[inline(never)]
    fn skip_to(&mut self, wanted: &MessageType, deadline: Deadline) -> Result<bool> {
        let bytes =
            self.next_wanted(deadline, |_, record| Ok(record.type_id() == wanted.id))?.payload_bytes();
        if wanted.exact_size.is_none_or(|size| size == bytes) {
            Ok(true)
        } else {
            Err(self.types.wrong_type(wanted, wanted.id, bytes))
        }
    }

    /// Returns true once there is a record to peek at. If the caller `can_spin` on the one lane, and should, it returns false.
    #[inline(never)]
    fn await_message(&mut self, wanted: &MessageType, deadline: Deadline, can_spin: bool) -> Result<bool> {
        if self.skips_other_types && wanted.id != Untyped::ID {
            return self.skip_to(wanted, deadline);
        }
        let Self { inbox, waiter, types, has_caught_up, .. } = self;
        waiter.admit(deadline)?;
        if !std::mem::take(has_caught_up)
            && inbox.readers.get(inbox.current).is_some_and(Reader::is_ready)
            && let Some(record) = inbox.poll(waiter.next_poll())?
        {
            let (id, bytes) = (record.type_id(), record.payload_bytes());
            let is_wanted = wanted.id == Untyped::ID
                || wanted.id == id && wanted.exact_size.is_none_or(|size| size == bytes);
            return if is_wanted { Ok(true) } else { Err(types.wrong_type(wanted, id, bytes)) };
        }
        inbox.prepare_to_wait(deadline != Deadline::Now);
        if waiter.should_spin(deadline) {
            if can_spin && inbox.has_one_lane() {
                return Ok(false);
            }
            if let Some(found) = spin(
                #[inline(always)]
                || inbox.has_record(Poll::Quick).map(|has| has.then_some(true)).transpose(),
            ) {
                return found;
            }
        }
        self.wait(deadline).map(|()| true)
    }

    /// What follows a spin that has found nothing.
    #[inline(never)]
    fn wait(&mut self, deadline: Deadline) -> Result<()> {
        let Self { inbox, waiter, .. } = self;
        let found = waiter.wait(
            deadline,
            true,
            #[inline(always)]
            |poll| Ok(inbox.has_record(poll)?.then_some(())),
        );
        if found?.is_some() {
            return Ok(());
        }
        let kept = inbox.readers.iter().map(Reader::kept).fold(0, u64::saturating_add);
        Err(stall::no_message(&inbox.member, &inbox.watch, kept, deadline))
    }
}

impl Selectable for Receiver {}

impl Source for Receiver {
    fn parts(&mut self) -> Parts<'_> {
        Parts { waiter: &mut self.waiter, member: &self.inbox.member }
    }

    fn has_message(&mut self, is_quick: bool) -> Result<bool> {
        let Self { inbox, waiter, .. } = self;
        if inbox.readers.get(inbox.current).and_then(Reader::peek).is_some() {
            return Ok(true);
        }
        // A quick poll of a busy lane would start a new turn, and starve the others.
        let found = if is_quick {
            inbox.poll(Poll::Full)
        } else {
            waiter.until(Deadline::Now, |poll| inbox.poll(poll))
        };
        Ok(found?.is_some())
    }
}

impl std::fmt::Debug for Receiver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Receiver on {}", self.inbox.member.channel.segment.place())
    }
}
