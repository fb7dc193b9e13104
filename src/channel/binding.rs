//! What a [binding](crate::binding) needs of channels: types that are known only at run time.

use std::io;
use std::time::Duration;

use super::{
    Caller, Claim, Client, Opaque, Received, Receiver, Replier, RequestId, Sender, Server, Task, WorkReceiver,
};
use crate::message::MessageType;
use crate::message::description::Description;
use crate::message::record::Header;
use crate::protocol::spsc::Record;
use crate::sys::pages::Window;
use crate::{Error, Message, Result, Untyped};

/// A message that has been waited for or sent, without a borrow. It is of use only to the handle that gave it.
#[derive(Clone, Copy, Debug)]
pub struct Found(Record);

impl Found {
    /// Its id, if it is a request.
    pub fn id(self) -> u64 {
        self.0.end()
    }
}

#[doc(hidden)]
impl Sender {
    /// Whether this type needs no more check or padding, until another is sent.
    pub fn is_plain(&self, of: &MessageType) -> bool {
        self.plain_type == of.key()
    }

    /// Sends `N` words of the type that [is plain](Self::is_plain), if that needs no stamp or wait. Returns whether `wake_for_last` must follow.
    #[inline(always)]
    pub fn send_words<const N: usize>(&mut self, id: i32, word: impl Fn(usize) -> u64) -> Option<bool> {
        self.writer.write_words::<N>(id, word)
    }

    pub fn wake_for_last(&mut self, bytes: usize) {
        self.writer.wake_for_last(bytes);
    }

    pub fn send_as(&mut self, of: &MessageType, payload: &[u8], timeout: Option<Duration>) -> Result<()> {
        self.write_as(of, payload, timeout.into())
    }

    pub fn check_type(&self, of: &MessageType) -> Result<()> {
        self.types.check(of)
    }

    #[inline]
    pub fn claim_as(
        &mut self,
        of: &MessageType,
        bytes: usize,
        timeout: Option<Duration>,
    ) -> Result<Claim<'_, [u8]>> {
        self.reserve(of, bytes, timeout.into()).map(Claim)
    }

    /// As `claim_as`, always within [`memory`](Self::memory).
    pub fn claim_in_place(
        &mut self,
        of: &MessageType,
        bytes: usize,
        timeout: Option<Duration>,
    ) -> Result<Claim<'_, [u8]>> {
        self.make_room(of, bytes, timeout.into())?;
        self.writer.reserve_in_place(of.id, bytes, of.align).map(Claim).ok_or(Error::Forked)
    }

    /// Maps an open claim of [`claim_in_place`](Self::claim_in_place) again, shared.
    pub fn window(&self, claim: *const [u8]) -> io::Result<Window> {
        self.types.segment().window(claim, true).expect("it is in the ring")
    }

    /// As [`forward`](Self::forward), for a copy of a message.
    pub fn forward_copy(
        &mut self,
        id: i32,
        of: Option<&Description>,
        payload: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()> {
        let align = self.adopt_described(id, of)?;
        self.write_forwarded(id, payload, align, timeout.into())
    }

    /// How many bytes the ring has had.
    pub fn position(&self) -> u64 {
        self.writer.position()
    }

    /// The ring. It starts on a page.
    pub fn memory(&self) -> *const [u8] {
        self.writer.memory()
    }
}

#[doc(hidden)]
impl<'a> Opaque<'a> {
    #[inline]
    pub fn id(&self) -> i32 {
        self.id
    }

    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// Fails if the channel knows this type's id with other fields.
    #[inline]
    pub fn check(&self, of: &MessageType) -> Result<()> {
        self.types.check(of)
    }

    pub fn is_not(&self, of: &MessageType) -> Error {
        self.types.wrong_type(of, self.id, self.payload.len())
    }

    /// The error for a type that the receiver does not know.
    pub fn unknown(&self, remedy: &str) -> Error {
        let (id, text) = (self.id, self.types.text_of_id(self.id));
        Error::wrong_type(format!("the next message has the type {id} ({})\n  {remedy}", text.escape_debug()))
    }

    pub fn key(&self) -> Option<u64> {
        self.types.key_of(self.id)
    }

    pub fn describe(&self) -> Option<Description> {
        self.types.describe(self.id)
    }

    /// Maps a part of the payload again, so that writes stay in this process. Nothing, if it is a lossy receiver's copy.
    pub fn window(&self, part: &[u8]) -> Option<io::Result<Window>> {
        self.types.segment().window(part, false)
    }
}

#[doc(hidden)]
impl Receiver {
    /// Waits for a message, and drops those before it whose type `is_skipped`.
    #[inline]
    pub fn find(&mut self, timeout: Option<Duration>, is_skipped: impl Fn(i32) -> bool) -> Result<Found> {
        self.next_wanted(timeout.into(), |_, record| Ok(!is_skipped(record.type_id()))).map(Found)
    }

    /// Waits for a message of this type, or of any.
    #[inline(always)]
    pub fn find_as(&mut self, of: Option<&MessageType>, timeout: Option<Duration>) -> Result<Found> {
        self.next_of(of.unwrap_or(&Untyped::TYPE), timeout.into()).map(Found)
    }

    /// The next message of this turn.
    #[inline]
    pub fn find_ready(&mut self) -> Option<Found> {
        self.inbox.readers.get(self.inbox.current)?.peek().map(Found)
    }

    /// As `recv_batch`, for a type of one size. A payload is aligned to 8 bytes, or as its sender knows the type.
    #[inline(always)]
    pub fn recv_batch_as(
        &mut self,
        of: &MessageType,
        max: usize,
        timeout: Option<Duration>,
        handler: impl FnMut(&[u8]),
    ) -> Result<usize> {
        self.receive_batch(&{ *of }, timeout.into(), max, handler)
    }

    #[inline(always)]
    pub fn take_found(&mut self, found: Found) -> Result<Received<'_, Untyped>> {
        self.take(found.0)
    }

    /// Appends the payload of `first`, and of those after it that are ready, have its type and are whole items.
    pub fn read_run(&mut self, first: Found, item_bytes: usize, max: usize, into: &mut Vec<u8>) {
        /// A sender may refill the ring as fast as it is read.
        const ENOUGH_BYTES: usize = 16 << 20;
        let (inbox, id) = (&mut self.inbox, first.0.type_id());
        let accept = |header: Header| {
            let bytes = header.payload_bytes();
            (header.type_id() == id && (bytes == item_bytes || bytes.is_multiple_of(item_bytes)))
                .then_some(header)
        };
        let (key, mut left) = (inbox.member.types.key_of(id), max);
        loop {
            let reader = &mut inbox.readers[inbox.current];
            let count = reader.read_turn(left, accept, |payload: &[u8]| into.extend_from_slice(payload));
            left -= count;
            // Once all of a type has been read, it may get another layout. An error comes again with the next call.
            if left == 0
                || into.len() >= ENOUGH_BYTES
                || count == 0
                || !matches!(inbox.next_turn(), Ok(Some(_)))
                || inbox.member.types.key_of(id) != key
            {
                // The next call then hears of deaths.
                return inbox.readers[inbox.current].end_turn();
            }
        }
    }
}

#[doc(hidden)]
impl WorkReceiver {
    pub fn recv_unless(
        &mut self,
        timeout: Option<Duration>,
        is_left: impl Fn(i32) -> bool,
    ) -> Result<Task<Untyped>> {
        self.receive_unless(&Untyped::TYPE, timeout.into(), is_left)
    }

    /// A task with the id of `of`, or any.
    pub fn recv_as(&mut self, of: Option<&MessageType>, timeout: Option<Duration>) -> Result<Task<Untyped>> {
        self.receive_unless(of.unwrap_or(&Untyped::TYPE), timeout.into(), |_| false)
    }
}

#[doc(hidden)]
impl Server {
    #[inline]
    pub fn find(
        &mut self,
        timeout: Option<Duration>,
        is_skipped: impl Fn(&Opaque<'_>) -> Result<bool>,
    ) -> Result<(Found, Caller)> {
        self.next_unless::<Untyped>(timeout.into(), |inbox, request| {
            is_skipped(&Opaque { types: &inbox.member.types, id: request.type_id(), payload: &[] })
        })
        .map(|(request, caller)| (Found(request), caller))
    }

    /// A request that fails `check` has not been taken.
    #[inline]
    pub fn find_checked(
        &mut self,
        timeout: Option<Duration>,
        check: impl Fn(Opaque<'_>) -> Result<()>,
    ) -> Result<(Found, Caller)> {
        let found = self.next_unless::<Untyped>(timeout.into(), |inbox, request| {
            let (types, payload) = (&inbox.member.types, inbox.view::<Untyped>(request)?.bytes());
            check(Opaque { types, id: request.type_id(), payload }).map(|()| false)
        });
        found.map(|(request, caller)| (Found(request), caller))
    }

    #[inline]
    pub fn take_found(&mut self, found: Found, caller: Caller) -> Result<Received<'_, Untyped>> {
        Ok(self.take((found.0, caller))?.0)
    }
}

#[doc(hidden)]
impl Client {
    pub fn sender(&mut self) -> &mut Sender {
        &mut self.requests
    }

    /// The request that has just been sent through [`sender`](Self::sender).
    pub fn sent(&self, id: i32, bytes: usize) -> Found {
        Found(self.requests.writer.last_record(id, bytes))
    }

    pub fn send_until(
        &mut self,
        of: &MessageType,
        bytes: usize,
        expiry: Duration,
        timeout: Option<Duration>,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Found> {
        self.fill_expiring(of, bytes, expiry, timeout.into(), fill).map(Found)
    }

    /// Fails if a server's death has yet to be reported.
    pub fn begin_call(&mut self) -> Result<()> {
        self.prepare_call::<Untyped>()
    }

    /// Drops the replies to earlier requests from now on.
    pub fn await_only(&mut self, request: Found) {
        self.want_only(request.0);
    }

    /// Returns whether it was not served.
    pub fn withdraw_found(&mut self, request: Found) -> bool {
        self.withdraw(request.0)
    }

    #[inline]
    pub fn find(&mut self, timeout: Option<Duration>) -> Result<Found> {
        self.next_reply(timeout.into()).map(Found)
    }

    #[inline]
    pub fn take_found(&mut self, found: Found) -> Result<(RequestId, Received<'_, Untyped>)> {
        Ok((self.answered, self.take(found.0)?))
    }
}

#[doc(hidden)]
impl Replier<'_> {
    pub fn send_within(
        self,
        timeout: Option<Duration>,
        send: impl FnOnce(&mut Sender) -> Result<()>,
    ) -> Result<()> {
        self.answer(timeout.into(), send)
    }
}

#[doc(hidden)]
impl RequestId {
    pub fn number(self) -> u64 {
        self.0
    }
}
