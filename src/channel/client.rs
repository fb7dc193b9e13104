//! The requesting end of a service.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::member::Channel;
use super::request::ReplyTo;
use super::select::{Parts, Selectable, sealed::Source};
use super::{Received, Receiver, RequestId, Sender, stall};
use crate::message::record::HEADER_BYTES;
use crate::wait::{Canceller, Deadline, expect_no_notification};
use crate::{Error, Message, PeerInfo, Result, Untyped};

/// Sends requests to a [`Service`](crate::Service), and receives the replies in place.
///
/// Once the server has died or closed, and its replies are read, every wait fails with
/// [`Error::PeerDied`] or [`Error::Closed`] until another server comes. That one may still answer
/// the requests that were in flight, and may answer one of them a second time.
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
    answered: RequestId,
    /// Replies to earlier requests are dropped.
    first_wanted: RequestId,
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
        let mut reader =
            channel.reply_lane(slot).reader(member.peer.token()).map_err(|damage| channel.damaged(damage))?;
        // The server may be waiting for the room that a predecessor's replies take.
        reader.skip_all().map_err(|damage| channel.damaged(damage))?;
        let event = channel.reply_event(slot);
        let replies = Receiver::new(Inbox::of_one(member, server, reader, None), event);
        Ok(Self { requests, replies, answered: RequestId(0), first_wanted })
    }

    /// Sends a request and waits for its reply. Replies to earlier requests are dropped.
    #[inline]
    pub fn call<Q: Message + ?Sized, R: Message + ?Sized>(&mut self, request: &Q) -> Result<Received<'_, R>> {
        self.call_with(request, Deadline::Never)
    }

    /// As [`call`](Self::call), but fails with [`Error::TimedOut`] if either wait outlasts `timeout`.
    #[inline]
    pub fn call_timeout<Q: Message + ?Sized, R: Message + ?Sized>(
        &mut self,
        request: &Q,
        timeout: Duration,
    ) -> Result<Received<'_, R>> {
        self.call_with(request, Deadline::After(timeout))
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

    pub(super) fn last_request(&self) -> RequestId {
        RequestId(self.requests.writer.position())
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

    #[cfg(feature = "tokio")]
    pub(super) fn want_only(&mut self, request: RequestId) {
        self.first_wanted = request;
    }

    #[inline]
    fn call_with<Q: Message + ?Sized, R: Message + ?Sized>(
        &mut self,
        request: &Q,
        deadline: Deadline,
    ) -> Result<Received<'_, R>> {
        self.first_wanted = self.send_with(|sender| sender.write(request, deadline))?;
        Ok(self.receive(deadline)?.1)
    }

    #[inline]
    fn receive<T: Message + ?Sized>(&mut self, deadline: Deadline) -> Result<(RequestId, Received<'_, T>)> {
        self.skip_to_reply(deadline)?;
        Ok((self.answered, self.replies.receive(deadline)?))
    }

    /// Unwanted records may never end, so the deadline is checked after each ring's worth.
    #[inline]
    fn skip_to_reply(&mut self, deadline: Deadline) -> Result<()> {
        let mut started = None;
        loop {
            for _ in 0..=self.replies.inbox.member.channel.geometry.capacity / HEADER_BYTES {
                if self.is_at_reply(deadline)? {
                    return Ok(());
                }
            }
            match deadline {
                Deadline::Never => {}
                Deadline::After(timeout) if started.get_or_insert_with(Instant::now).elapsed() < timeout => {}
                _ => break,
            }
        }
        let Receiver { waiter, inbox, .. } = &mut self.replies;
        // This arms the descriptor, whose timer brings the caller back.
        waiter.until(Deadline::Now, |_| {
            expect_no_notification();
            Ok(None::<()>)
        })?;
        Err(stall::no_message(&inbox.member, &inbox.watch, 0, deadline))
    }

    /// Waits for a record, and consumes it unless it is a wanted reply.
    #[inline]
    fn is_at_reply(&mut self, deadline: Deadline) -> Result<bool> {
        if self.replies.next::<Untyped>(deadline)?.type_id() == ReplyTo::TYPE.id {
            self.answered = RequestId(self.replies.receive::<ReplyTo>(deadline)?.request);
        } else if self.answered >= self.first_wanted {
            return Ok(true);
        } else {
            self.replies.receive::<Untyped>(deadline)?;
        }
        Ok(false)
    }
}

impl Selectable for Client {}

impl Source for Client {
    fn parts(&mut self) -> Parts<'_> {
        self.replies.parts()
    }

    fn has_message(&mut self, is_quick: bool) -> Result<bool> {
        if !self.replies.has_message(is_quick)? {
            return Ok(false);
        }
        match self.skip_to_reply(Deadline::Now) {
            Err(Error::Empty) => Ok(false),
            found => found.map(|()| true),
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client of {}", self.requests.downstream.member.channel.segment.place())
    }
}
