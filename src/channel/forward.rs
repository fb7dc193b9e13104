//! Sending a message on, whatever its type.

use std::time::Duration;

use super::{Received, Sender, Task};
use crate::message::description::Description;
use crate::segment::Types;
use crate::wait::Deadline;
use crate::{Error, Result, Untyped};

/// A message of any type with its channel's record of that type. [`Sender::forward`] makes one from a reference to a
/// [`Received`] or a [`Task`].
#[derive(Clone, Copy)]
pub struct Opaque<'a> {
    pub(super) types: &'a Types,
    pub(super) id: i32,
    pub(super) payload: &'a [u8],
}

impl<'a> From<&'a Received<'_, Untyped>> for Opaque<'a> {
    #[inline]
    fn from(message: &'a Received<'_, Untyped>) -> Self {
        Self { types: message.types, id: message.type_id(), payload: message.bytes() }
    }
}

impl<'a> From<&'a Task<Untyped>> for Opaque<'a> {
    fn from(task: &'a Task<Untyped>) -> Self {
        Self { types: &task.member.types, id: task.type_id(), payload: task.bytes() }
    }
}

impl std::fmt::Debug for Opaque<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes of type {}", self.payload.len(), self.id)
    }
}

impl Sender {
    /// Sends a copy of a message from another channel, as it is, and records its layout on this one. If that layout changes,
    /// this fails with [`Error::Mismatch`] until the old one is out of use here too.
    ///
    /// ```
    /// use ringshard::{Queue, Untyped};
    ///
    /// let (near, far) = (Queue::named("doc-forward-near"), Queue::named("doc-forward-far"));
    /// near.sender()?.send(&9.5_f64)?;
    /// far.sender()?.forward(&near.receiver()?.recv::<Untyped>()?)?;
    /// assert_eq!(*far.receiver()?.recv::<f64>()?, 9.5);
    /// # Ok::<(), ringshard::Error>(())
    /// ```
    pub fn forward<'a>(&mut self, message: impl Into<Opaque<'a>>) -> Result<()> {
        self.forward_opaque(message.into(), Deadline::Never)
    }

    /// As [`forward`](Self::forward), but fails with [`Error::Full`] instead of waiting.
    pub fn try_forward<'a>(&mut self, message: impl Into<Opaque<'a>>) -> Result<()> {
        self.forward_opaque(message.into(), Deadline::Now)
    }

    /// As [`forward`](Self::forward), but fails with [`Error::TimedOut`] after `timeout`.
    pub fn forward_timeout<'a>(&mut self, message: impl Into<Opaque<'a>>, timeout: Duration) -> Result<()> {
        self.forward_opaque(message.into(), Deadline::After(timeout))
    }

    fn forward_opaque(&mut self, message: Opaque<'_>, deadline: Deadline) -> Result<()> {
        let Opaque { types, id, payload } = message;
        let align = match types.key_of(id) {
            Some(key) => self.adopt_forwarded(key, || types.describe(id))?,
            // An external sender records no type.
            None => 1,
        };
        self.write_forwarded(id, payload, align, deadline)
    }

    /// Registers a type that this program knows only by its description, if by anything. Returns its alignment.
    #[cfg(any(feature = "binding", feature = "recording"))]
    #[inline]
    pub(crate) fn adopt_described(&mut self, id: i32, of: Option<&Description>) -> Result<usize> {
        if id < 1 || of.is_some_and(|of| of.id() != id || !of.align.is_power_of_two() || of.align > 64) {
            return Err(Error::Invalid(format!("no message has the type {id} with this layout")));
        }
        of.map_or(Ok(1), |of| self.adopt_forwarded(of.key, || Some(of.clone())))
    }

    #[inline(always)]
    pub(crate) fn write_forwarded(
        &mut self,
        id: i32,
        payload: &[u8],
        align: usize,
        deadline: Deadline,
    ) -> Result<()> {
        while !self.writer.fits(payload.len(), align) {
            self.await_room(payload.len(), align, deadline)?;
        }
        self.writer.write_here(id, payload).then_some(()).ok_or(Error::Forked)
    }

    /// Registers a type that this program does not know, in place of any that it has forwarded under that id. Returns its
    /// alignment.
    pub(super) fn adopt_forwarded(
        &mut self,
        key: u64,
        describe: impl FnOnce() -> Option<Description>,
    ) -> Result<usize> {
        let id = (key >> 32) as i32;
        match self.forwarded.iter().find(|known| known.0 == key) {
            // A server's senders share what they use.
            Some((_, align)) if self.types.is_using(key) => return Ok(*align),
            _ => self.forwarded.retain(|known| known.0 >> 32 != key >> 32),
        }
        self.plain_type = 0;
        let description = describe().filter(|description| description.key == key);
        let description =
            description.ok_or_else(|| Error::corrupt(format!("the layout of type {id} cannot be read")))?;
        self.types.register_forwarded(&description)?;
        self.forwarded.push((key, description.align));
        Ok(description.align)
    }
}
