//! Messages that are read in place.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::member::Member;
use crate::protocol::spsc::{Pinned, Taken};
use crate::segment::{Kind, Types};
use crate::sys::clock;
use crate::{Message, Result, Untyped};

/// A message in the ring. It borrows its receiver, and frees its space when dropped. If the process
/// dies first, a queue's next receiver gets the message again.
///
/// ```
/// let queue = ringshard::Queue::named("doc-received");
/// queue.sender()?.send(&3_u64)?;
/// assert_eq!(*queue.receiver()?.recv::<u64>()? + 1, 4);
/// # Ok::<(), ringshard::Error>(())
/// ```
///
/// A reference cannot outlive it:
///
/// ```compile_fail,E0505
/// # let mut receiver = ringshard::Queue::named("doc-received").receiver().unwrap();
/// let message = receiver.recv::<u64>().unwrap();
/// let number: &u64 = &message;
/// drop(message);
/// println!("{number}");
/// ```
pub struct Received<'a, T: ?Sized> {
    pub(super) taken: Taken<'a, T>,
    pub(super) member: &'a Arc<Member>,
    pub(super) types: &'a Types,
}

impl<T: ?Sized> Received<'_, T> {
    /// When it was committed, by the host's `CLOCK_MONOTONIC`, if its sender [stamped](crate::Stamps) it. Call it as
    /// `Received::stamp(&message)`: a method would hide one of `T`'s.
    pub fn stamp(message: &Self) -> Option<Duration> {
        // A request's footer is its expiry.
        message.taken.stamp(message.member.channel.geometry.kind != Kind::Service).map(Duration::from_nanos)
    }

    /// How long ago that was.
    pub fn age(message: &Self) -> Option<Duration> {
        Self::stamp(message).map(|stamp| clock::monotonic().saturating_sub(stamp))
    }

    /// Lets the receiver go on while this message stays in the ring, with no copy.
    pub fn keep(self) -> Kept<T> {
        Kept { pinned: self.taken.pin(), _member: self.member.clone() }
    }
}

impl Received<'_, Untyped> {
    #[cfg(feature = "shard")]
    pub(crate) fn types(&self) -> &Types {
        self.types
    }

    /// The id of the message's type.
    #[inline]
    pub fn type_id(&self) -> i32 {
        self.taken.record().type_id()
    }

    /// Whether the message has `T`'s id.
    #[inline]
    pub fn is<T: Message + ?Sized>(&self) -> bool {
        self.type_id() == T::TYPE.id
    }

    /// The message as a `T`, if it is one.
    #[inline]
    pub fn get<T: Message + ?Sized>(&self) -> Result<&T> {
        self.types.view(self.type_id(), self.bytes())
    }
}

impl<T: ?Sized> Deref for Received<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.taken
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Received<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

/// A message that stays in the ring until this is dropped, in any order and on any thread. It may
/// outlive its receiver, whose place it then holds. A ring reuses nothing past its oldest kept
/// message, so keep few, or copy.
///
/// ```
/// let queue = ringshard::Queue::named("doc-kept");
/// let (mut sender, mut receiver) = (queue.sender()?, queue.receiver()?);
/// sender.send(&1_u32)?;
/// sender.send(&2_u32)?;
///
/// let first = receiver.recv::<u32>()?.keep();
/// let second = receiver.recv::<u32>()?.keep();
/// assert_eq!(*first + *second, 3);
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Kept<T: ?Sized> {
    /// Dropped before the slot is given up.
    pinned: Pinned<T>,
    _member: Arc<Member>,
}

impl<T: ?Sized> Deref for Kept<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.pinned
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Kept<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
