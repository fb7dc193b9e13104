//! What a [binding](crate::binding) needs of channels: types that are known only at run time.

use std::time::Duration;

use super::{Claim, Client, Received, Replier, RequestId, Sender, Task};
use crate::message::MessageType;
use crate::{Error, Result, Untyped};

#[doc(hidden)]
impl Sender {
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
impl Received<'_, Untyped> {
    /// Fails if the channel knows this type's id with other fields.
    pub fn check(&self, of: &MessageType) -> Result<()> {
        self.types.check(of)
    }

    pub fn type_name(&self) -> String {
        self.types.text_of_id(self.type_id())
    }
}

#[doc(hidden)]
impl Task<Untyped> {
    /// As [`Received::check`].
    pub fn check(&self, of: &MessageType) -> Result<()> {
        self.member.types.check(of)
    }

    pub fn type_name(&self) -> String {
        self.member.types.text_of_id(self.type_id())
    }
}

#[doc(hidden)]
impl Client {
    pub fn sender(&mut self) -> &mut Sender {
        &mut self.requests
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
