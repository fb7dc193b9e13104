//! The answering end of a service.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::inbox::Inbox;
use super::layout::AT_MOST_ONCE;
use super::member::{Channel, Member};
use super::request::ReplyTo;
use super::select::{Parts, Selectable, sealed::Source};
use super::{Received, Receiver, Sender};
use crate::protocol::requests::Gate;
use crate::protocol::spsc::Record;
use crate::segment::{Since, Watch};
use crate::sys::{Word, clock};
use crate::wait::{Canceller, Deadline};
use crate::{Error, Message, PeerInfo, Result, Untyped};

/// Receives the requests of a [`Service`](crate::Service) in place, fairly between clients.
///
/// A client's death is [`Error::PeerDied`] from `recv`, once. Replies to a client that has gone are dropped.
///
/// ```
/// let service = ringshard::Service::named("doc-server");
/// let (mut client, mut server) = (service.client()?, service.server()?);
/// client.send(b"echo".as_slice())?;
///
/// let (request, reply) = server.recv::<[u8]>()?;
/// reply.send(&*request)?;
/// assert_eq!(&*client.recv::<[u8]>()?.1, b"echo");
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Server {
    requests: Receiver,
    replies: Replies,
    /// For each slot, once it has had a request: its gate, and the last request that an earlier server took.
    gates: Vec<Option<(Option<Gate>, u64)>>,
    at_most_once: Word,
}

struct Replies {
    /// For each slot, once it has been answered: its sender, and its present client's first request.
    lanes: Vec<Option<(Sender, Word)>>,
    /// Shared by all the senders.
    canceller: Canceller,
    member: Arc<Member>,
}

impl Replies {
    #[cold]
    fn open(&self, slot: usize) -> Result<(Sender, Word)> {
        let channel = &self.member.channel;
        let writer =
            channel.rings().reply_lane(slot).writer(self.member.peer.token(), channel.reply_event(slot));
        let client = Watch::new(&channel.segment, slot..slot + 1, Since::Now)?;
        let (writer, ring) =
            (writer.map_err(|damage| channel.damaged(damage))?, channel.geometry.rings_of(slot).start + 1);
        let mut sender = Sender::assemble(self.member.clone(), client, writer, ring);
        sender.waiter.obey(&self.canceller);
        Ok((sender, channel.first_request(slot)))
    }
}

impl Server {
    pub(super) fn new(channel: Channel) -> Result<Self> {
        let requests = Receiver::of_lanes(channel)?;
        let member = requests.inbox.member.clone();
        let (slots, at_most_once) =
            (0..member.channel.geometry.slots(), member.channel.control_word(AT_MOST_ONCE));
        let (lanes, gates) = slots.map(|_| (None, None)).unzip();
        Ok(Self {
            replies: Replies { lanes, canceller: requests.canceller(), member },
            requests,
            gates,
            at_most_once,
        })
    }

    /// Waits for the next request that has not expired or been withdrawn. Its space is freed when it is dropped; if this process
    /// dies first, the next server gets it [again](Caller::is_redelivered).
    #[inline]
    pub fn recv<T: Message + ?Sized>(&mut self) -> Result<(Received<'_, T>, Replier<'_>)> {
        self.receive(Deadline::Never)
    }

    /// As [`recv`](Self::recv), but fails with [`Error::Empty`] instead of waiting.
    #[inline]
    pub fn try_recv<T: Message + ?Sized>(&mut self) -> Result<(Received<'_, T>, Replier<'_>)> {
        self.receive(Deadline::Now)
    }

    /// As [`recv`](Self::recv), but fails with [`Error::TimedOut`] after `timeout`.
    #[inline]
    pub fn recv_timeout<T: Message + ?Sized>(
        &mut self,
        timeout: Duration,
    ) -> Result<(Received<'_, T>, Replier<'_>)> {
        self.receive(Deadline::After(timeout))
    }

    /// Answers a request later, in any order, or again.
    pub fn replier(&mut self, caller: Caller) -> Replier<'_> {
        Replier { replies: &mut self.replies, caller }
    }

    /// The clients that are alive now.
    pub fn peers(&self) -> Vec<PeerInfo> {
        self.requests.peers()
    }

    /// A handle that ends this server's waits.
    pub fn canceller(&self) -> Canceller {
        self.requests.canceller()
    }

    #[inline]
    fn receive<T: Message + ?Sized>(&mut self, deadline: Deadline) -> Result<(Received<'_, T>, Replier<'_>)> {
        let next = self.next::<T>(deadline)?;
        self.take(next)
    }

    /// Hands out what [`next`](Self::next) has just given.
    #[inline]
    pub(super) fn take<T: Message + ?Sized>(
        &mut self,
        (request, caller): (Record, Caller),
    ) -> Result<(Received<'_, T>, Replier<'_>)> {
        Ok((self.requests.take(request)?, Replier { replies: &mut self.replies, caller }))
    }

    /// Wins the next request from its client.
    #[inline]
    pub(super) fn next<T: Message + ?Sized>(&mut self, deadline: Deadline) -> Result<(Record, Caller)> {
        self.next_unless::<T>(deadline, |_, _| Ok(false))
    }

    /// The requests of a type that `is_skipped` are dropped, and count as not served. If it fails, the request stays.
    #[inline]
    pub(super) fn next_unless<T: Message + ?Sized>(
        &mut self,
        deadline: Deadline,
        is_skipped: impl Fn(&Inbox, Record) -> Result<bool>,
    ) -> Result<(Record, Caller)> {
        let Self { requests, replies, gates, at_most_once } = self;
        if T::TYPE.id != Untyped::ID {
            replies.member.types.check(&T::TYPE)?;
        }
        let (skips_other_types, mut is_redelivered) = (requests.skips_other_types, false);
        let request = requests.next_wanted(deadline, |inbox, request| {
            let slot = inbox.current_slot();
            let (gate, inherited) = gates[slot].get_or_insert_with(|| {
                let gate = inbox.member.channel.gate(slot);
                let inherited = gate.as_ref().map_or(0, Gate::last_taken);
                (gate, inherited)
            });
            is_redelivered = request.end() <= *inherited;
            let has_expired = |expiry_ns| clock::monotonic().as_nanos() >= u128::from(expiry_ns);
            if is_redelivered && at_most_once.load(Relaxed) != 0
                || gate
                    .as_ref()
                    .and_then(|gate| gate.footer(inbox.reader(), request))
                    .is_some_and(has_expired)
                || skips_other_types && ![Untyped::ID, request.type_id()].contains(&T::TYPE.id)
                || is_skipped(inbox, request)?
            {
                return Ok(false);
            }
            inbox.check_type::<T>(request).and_then(|()| inbox.view::<T>(request))?;
            Ok(gate.as_ref().is_none_or(|gate| gate.take(inbox.reader(), request)))
        })?;
        let (service, slot) = (replies.member.channel.segment.header().id, requests.inbox.current_slot());
        Ok((request, Caller { service, slot, request: request.end(), is_redelivered }))
    }
}

impl Selectable for Server {}

impl Source for Server {
    fn parts(&mut self) -> Parts<'_> {
        self.requests.parts()
    }

    fn has_message(&mut self, is_quick: bool) -> Result<bool> {
        self.requests.has_message(is_quick)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Server of {}", self.replies.member.channel.segment.place())
    }
}

/// Whom a reply is for. [`Replier`] has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Caller {
    service: u64,
    slot: usize,
    request: u64,
    is_redelivered: bool,
}

impl Caller {
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn to_words(self) -> [u64; 3] {
        [self.service, self.slot as u64, self.request]
    }

    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn from_words([service, slot, request]: [u64; 3]) -> Self {
        Self { service, slot: slot as usize, request, is_redelivered: false }
    }

    /// Whether an earlier server took this request, and so may have carried it out. A segment of version 1 cannot tell.
    pub fn is_redelivered(&self) -> bool {
        self.is_redelivered
    }
}

/// Answers one request. To answer later, keep its [`Caller`].
///
/// ```
/// let service = ringshard::Service::named("doc-replier");
/// let (mut client, mut server) = (service.client()?, service.server()?);
/// let id = client.send(&1_u8)?;
///
/// let caller = server.recv::<u8>()?.1.caller();
/// server.replier(caller).send_with(|sender| {
///     let mut numbers = sender.claim_slice::<[u64]>(1000)?;
///     numbers.fill(7);
///     Ok(numbers.commit())
/// })?;
/// assert_eq!(client.recv::<[u64]>()?.0, id);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[must_use = "the client waits for a reply"]
pub struct Replier<'a> {
    replies: &'a mut Replies,
    caller: Caller,
}

impl Replier<'_> {
    /// Whom the reply is for.
    pub fn caller(&self) -> Caller {
        self.caller
    }

    /// Sends a copy of `reply`, and waits for room if the client is behind.
    #[inline]
    pub fn send<T: Message + ?Sized>(self, reply: &T) -> Result<()> {
        self.send_with(|sender| sender.send(reply))
    }

    /// As [`send`](Self::send), but fails with [`Error::Full`] instead of waiting.
    #[inline]
    pub fn try_send<T: Message + ?Sized>(self, reply: &T) -> Result<()> {
        self.answer(Deadline::Now, |sender| sender.try_send(reply))
    }

    /// As [`send`](Self::send), but fails with [`Error::TimedOut`] after `timeout`.
    #[inline]
    pub fn send_timeout<T: Message + ?Sized>(self, reply: &T, timeout: Duration) -> Result<()> {
        self.answer(Deadline::After(timeout), |sender| sender.send_timeout(reply, timeout))
    }

    /// Lends the [`Sender`] to this client, such as to write in place. All that it sends answers the request.
    #[inline]
    pub fn send_with(self, send: impl FnOnce(&mut Sender) -> Result<()>) -> Result<()> {
        self.answer(Deadline::Never, send)
    }

    #[inline]
    pub(super) fn answer(
        self,
        deadline: Deadline,
        send: impl FnOnce(&mut Sender) -> Result<()>,
    ) -> Result<()> {
        let Self { replies, caller: Caller { service, slot, request, .. } } = self;
        if service != replies.member.channel.segment.header().id || slot >= replies.lanes.len() {
            return Err(Error::Invalid("this caller belongs to another service".into()));
        }
        if replies.lanes[slot].is_none() {
            replies.lanes[slot] = Some(replies.open(slot)?);
        }
        let (sender, first_request) = replies.lanes[slot].as_mut().expect("just opened");
        if request < first_request.load(Relaxed) {
            return Ok(());
        }
        let was_answering = sender.downstream.answering.replace((slot, request));
        // An owned claim lies after the record that names its request, and `send` may be about to resume it.
        let named = if was_answering == Some((slot, request)) && sender.writer.has_detached_claim() {
            Ok(())
        } else {
            sender
                .write(&ReplyTo { request }, deadline)
                .inspect_err(|_| sender.downstream.answering = was_answering)
        };
        match named.and_then(|()| send(sender)) {
            Err(Error::Closed | Error::PeerDied(_)) => Ok(()),
            sent => sent,
        }
    }
}

impl fmt::Debug for Replier<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replier").field(&self.caller).finish()
    }
}
