//! The requesting end of a service.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::inbox::Inbox;
use super::member::Channel;
use super::request::ReplyTo;
use super::select::{Parts, Selectable, sealed::Source};
use super::{CallError, Received, Receiver, RequestId, Sender};
use crate::message::MessageType;
use crate::protocol::requests::Gate;
use crate::protocol::spsc::{Record, with_footer};
use crate::sys::clock;
use crate::wait::{Canceller, Deadline};
use crate::{Error, Message, PeerInfo, Result, Untyped};

/// Sends requests to a [`Service`](crate::Service), and receives the replies in place.
///
/// Once the server has died or closed, and its replies are read, every wait fails with
/// [`Error::PeerDied`] or [`Error::Closed`] until another server comes. A call that fails is withdrawn, and no server takes
/// it afterwards. A request that was only [sent](Self::send) waits for the next server, which may serve it a second time.
///
/// Read replies as you go: a client that only sends fills both its lanes, and the server then waits too.
///
/// ```
/// let service = ringshard::Service::named("doc-client");
/// let (mut client, mut server) = (service.client()?, service.server()?);
/// let ids = [client.send(&1_u32)?, client.send(&2_u32)?];
/// for _ in ids {
///     let (number, reply) = server.recv::<u32>()?;
///     reply.send(&(*number + 10))?;
/// }
/// let (id, sum) = client.recv::<u32>()?;
/// assert_eq!((id, *sum), (ids[0], 11));
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Client {
    pub(super) requests: Sender,
    replies: Receiver,
    /// What the replies that come next answer.
    pub(super) answered: RequestId,
    /// Replies to earlier requests are dropped.
    first_wanted: RequestId,
    /// The latest request that has been answered or given up.
    settled: RequestId,
    gate: Option<Gate>,
    /// Where the last footer lies. It is no part of its request.
    footer: Range<u64>,
}

impl Client {
    pub(super) fn new(channel: Channel) -> Result<Self> {
        let server = channel.watch_receivers()?;
        let requests = Sender::on_lane(channel)?;
        let member = requests.downstream.member.clone();
        let (channel, slot) = (&member.channel, member.peer.slot());
        let first_wanted = RequestId(requests.writer.position() + 1);
        // Relaxed: a server that misses it only sends a reply that is dropped.
        channel.first_request(slot).store(first_wanted.0, Relaxed);
        let mut reader = channel
            .rings()
            .reply_lane(slot)
            .reader(member.peer.token())
            .map_err(|damage| channel.damaged(damage))?;
        // The server may be waiting for the room that a predecessor's replies take.
        reader.skip_all_but(0).map_err(|damage| channel.damaged(damage))?;
        let reader = reader.sampling(member.sampler(channel.geometry.rings_of(slot).start + 1));
        let (event, gate) = (channel.reply_event(slot), channel.gate(slot));
        let mut replies = Receiver::new(Inbox::of_replies(member, server, reader), event);
        replies.skips_other_types = false;
        Ok(Self {
            requests,
            replies,
            answered: RequestId(0),
            first_wanted,
            settled: first_wanted,
            gate,
            footer: 0..0,
        })
    }

    /// Sends a request and waits for its reply. Replies to earlier requests are dropped. To learn whether a call that
    /// fails was served, use [`request`](Self::request).
    #[inline]
    pub fn call<Q: Message + ?Sized, R: Message + ?Sized>(&mut self, request: &Q) -> Result<Received<'_, R>> {
        Ok(self.call_with(request, Deadline::Never)?)
    }

    /// As [`call`](Self::call), but fails with [`Error::TimedOut`] if either wait outlasts `timeout`.
    #[inline]
    pub fn call_timeout<Q: Message + ?Sized, R: Message + ?Sized>(
        &mut self,
        request: &Q,
        timeout: Duration,
    ) -> Result<Received<'_, R>> {
        Ok(self.call_with(request, Deadline::After(timeout))?)
    }

    /// As [`call`](Self::call), with an error that says whether the request may have been served. Once `expires_in` has
    /// passed, the call times out, and no server takes the request, even if this process is stopped or dead.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let orders = ringshard::Service::named("doc-request");
    /// let mut client = orders.client()?;
    /// let error = client.request::<u64, u64>(&100, Some(Duration::from_millis(1))).unwrap_err();
    /// assert!(!error.may_be_served);
    /// assert!(orders.server()?.try_recv::<u64>().is_err());
    /// # Ok::<(), ringshard::Error>(())
    /// ```
    pub fn request<Q: Message + ?Sized, R: Message + ?Sized>(
        &mut self,
        request: &Q,
        expires_in: Option<Duration>,
    ) -> Result<Received<'_, R>, CallError> {
        let Some(expires_in) = expires_in else { return self.call_with(request, Deadline::Never) };
        let expiry = clock::monotonic().saturating_add(expires_in);
        let sent = self.prepare_call::<R>().and_then(|()| self.write_expiring(request, expiry, expires_in));
        self.finish_call(
            sent.map_err(CallError::not_served)?,
            Deadline::After(expiry.saturating_sub(clock::monotonic())),
        )
    }

    /// As [`send`](Self::send), for a request that no server takes once `expires_in` has passed. It waits for room until then.
    pub fn send_expiring<T: Message + ?Sized>(
        &mut self,
        request: &T,
        expires_in: Duration,
    ) -> Result<RequestId> {
        let expiry = clock::monotonic().saturating_add(expires_in);
        self.write_expiring(request, expiry, expires_in).map(|sent| RequestId(sent.end()))
    }

    /// Sends a request, and waits only for room.
    #[inline]
    pub fn send<T: Message + ?Sized>(&mut self, request: &T) -> Result<RequestId> {
        self.send_with(|sender| sender.send(request))
    }

    /// As [`send`](Self::send), but fails with [`Error::Full`] instead of waiting.
    #[inline]
    pub fn try_send<T: Message + ?Sized>(&mut self, request: &T) -> Result<RequestId> {
        self.send_with(|sender| sender.try_send(request))
    }

    /// As [`send`](Self::send), but fails with [`Error::TimedOut`] after `timeout`.
    #[inline]
    pub fn send_timeout<T: Message + ?Sized>(&mut self, request: &T, timeout: Duration) -> Result<RequestId> {
        self.send_with(|sender| sender.send_timeout(request, timeout))
    }

    /// Lends the [`Sender`] of requests, such as to write one in place. Returns the id of the last one.
    #[inline]
    pub fn send_with(&mut self, send: impl FnOnce(&mut Sender) -> Result<()>) -> Result<RequestId> {
        send(&mut self.requests).map(|()| self.last_request())
    }

    #[inline]
    pub(super) fn last_request(&self) -> RequestId {
        let tail = self.requests.writer.position();
        RequestId(if tail == self.footer.end { self.footer.start } else { tail })
    }

    /// Waits for the next reply, in the order in which the server sent them.
    #[inline]
    pub fn recv<T: Message + ?Sized>(&mut self) -> Result<(RequestId, Received<'_, T>)> {
        self.receive(Deadline::Never)
    }

    /// As [`recv`](Self::recv), but fails with [`Error::Empty`] instead of waiting.
    #[inline]
    pub fn try_recv<T: Message + ?Sized>(&mut self) -> Result<(RequestId, Received<'_, T>)> {
        self.receive(Deadline::Now)
    }

    /// As [`recv`](Self::recv), but fails with [`Error::TimedOut`] after `timeout`.
    #[inline]
    pub fn recv_timeout<T: Message + ?Sized>(
        &mut self,
        timeout: Duration,
    ) -> Result<(RequestId, Received<'_, T>)> {
        self.receive(Deadline::After(timeout))
    }

    /// The server, if it is alive now.
    pub fn peers(&self) -> Vec<PeerInfo> {
        self.requests.peers()
    }

    /// A handle that ends this client's waits.
    pub fn canceller(&self) -> Canceller {
        self.requests.canceller().and(self.replies.canceller())
    }

    fn write_expiring<T: Message + ?Sized>(
        &mut self,
        request: &T,
        expiry: Duration,
        timeout: Duration,
    ) -> Result<Record> {
        const { assert!(T::TYPE.id != Untyped::ID, "`Untyped` cannot be sent") };
        let fill = |payload: &mut [u8]| payload.copy_from_slice(request.as_bytes());
        self.fill_expiring(&T::TYPE, size_of_val(request), expiry, Deadline::After(timeout), fill)
    }

    /// The request's footer is its `expiry`, on the monotonic clock.
    pub(super) fn fill_expiring(
        &mut self,
        of: &MessageType,
        bytes: usize,
        expiry: Duration,
        deadline: Deadline,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Record> {
        if self.footer.is_empty() {
            self.requests.downstream.member.channel.segment.require_version_2("requests that expire")?;
            self.gate.iter().for_each(Gate::announce_footers);
        }
        self.requests.make_room(of, with_footer(bytes), deadline)?;
        let expiry_ns = u64::try_from(expiry.as_nanos()).unwrap_or(u64::MAX);
        let sent = self.requests.writer.write_with_footer(of.id, (bytes, of.align), expiry_ns, fill);
        let sent = sent.ok_or(Error::Forked)?;
        self.footer = sent.end()..self.requests.writer.position();
        Ok(sent)
    }

    /// Fails for what would otherwise end the call after a server has taken its request.
    #[inline]
    pub(super) fn prepare_call<R: Message + ?Sized>(&mut self) -> Result<()> {
        let Inbox { watch, member, .. } = &mut self.replies.inbox;
        if R::TYPE.id != Untyped::ID {
            member.types.check(&R::TYPE)?;
        }
        watch.refresh();
        if watch.unreported().is_some() { watch.report() } else { Ok(()) }
    }

    #[inline]
    fn call_with<Q: Message + ?Sized, R: Message + ?Sized>(
        &mut self,
        request: &Q,
        deadline: Deadline,
    ) -> Result<Received<'_, R>, CallError> {
        self.prepare_call::<R>()
            .and_then(|()| self.requests.write(request, deadline))
            .map_err(CallError::not_served)?;
        self.finish_call(self.requests.writer.last_record(Q::TYPE.id, size_of_val(request)), deadline)
    }

    #[inline]
    pub(super) fn finish_call<R: Message + ?Sized>(
        &mut self,
        sent: Record,
        deadline: Deadline,
    ) -> Result<Received<'_, R>, CallError> {
        self.want_only(sent);
        match self.next_reply(deadline) {
            Ok(reply) => self.take(reply).map_err(|cause| CallError { cause, may_be_served: true }),
            Err(cause) => Err(CallError { cause, may_be_served: !self.withdraw(sent) }),
        }
    }

    #[inline]
    pub(super) fn want_only(&mut self, sent: Record) {
        self.first_wanted = RequestId(sent.end());
    }

    /// Returns whether no server has taken the request, or ever will.
    #[cold]
    pub(super) fn withdraw(&mut self, sent: Record) -> bool {
        self.settled = self.settled.max(RequestId(sent.end()));
        let is_here = self.requests.downstream.member.channel.segment.origin().is_here();
        is_here && self.gate.as_ref().is_some_and(|gate| gate.withdraw(&mut self.requests.writer, sent))
    }

    #[inline]
    fn receive<T: Message + ?Sized>(&mut self, deadline: Deadline) -> Result<(RequestId, Received<'_, T>)> {
        let reply = self.next_reply(deadline)?;
        Ok((self.answered, self.take(reply)?))
    }

    #[inline]
    pub(super) fn take<T: Message + ?Sized>(&mut self, reply: Record) -> Result<Received<'_, T>> {
        self.replies.inbox.check_type::<T>(reply)?;
        self.replies.take(reply)
    }

    /// Waits for a reply that is wanted, and consumes the records before it.
    #[inline]
    pub(super) fn next_reply(&mut self, deadline: Deadline) -> Result<Record> {
        self.replies.waiter.is_owed = self.settled < self.last_request();
        let Self { replies, answered, first_wanted, settled, .. } = self;
        replies.next_wanted(deadline, |inbox, record| {
            if record.type_id() != ReplyTo::TYPE.id {
                *settled = (*settled).max(*answered);
                return Ok(answered >= first_wanted);
            }
            *answered = RequestId(inbox.view::<ReplyTo>(record)?.request);
            Ok(false)
        })
    }
}

impl Selectable for Client {}

impl Source for Client {
    fn parts(&mut self) -> Parts<'_> {
        self.replies.parts()
    }

    fn has_message(&mut self, is_quick: bool) -> Result<bool> {
        self.replies.waiter.is_owed = self.settled < self.last_request();
        if !self.replies.has_message(is_quick)? {
            return Ok(false);
        }
        match self.next_reply(Deadline::Now) {
            Err(Error::Empty) => Ok(false),
            found => found.map(|_| true),
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client of {}", self.requests.downstream.member.channel.segment.place())
    }
}
