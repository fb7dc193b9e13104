//! The queue: many senders, one receiver.

use super::member::Channel;
use super::options::{Options, option_methods};
use super::{ExternalLane, Receiver, Sender};
use crate::Result;
use crate::segment::Kind;

/// A channel from many senders to one receiver. It is lossless, ordered for each sender, and fair
/// between senders. Each sender has a lane of its own, so one that is dead or stopped holds up no
/// other. Unread messages outlive their senders, and the receiver.
///
/// This is a builder: whoever first asks it for a handle creates the channel.
///
/// ```
/// use ringshard::Queue;
///
/// let queue = Queue::named("doc-queue").capacity(64 << 10);
/// queue.sender()?.send(b"hello".as_slice())?;
/// assert_eq!(&*queue.receiver()?.recv::<[u8]>()?, b"hello");
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Queue {
    pub(super) options: Options,
}

impl Queue {
    /// The queue of this name: 1 to 200 bytes, with no slash and no dot at its start.
    pub fn named(name: impl Into<String>) -> Self {
        Self { options: Options::named(name) }
    }

    option_methods!();

    /// How many senders it can have at once, up to 1,024. The default is the existing queue's, or
    /// 128. Only lanes that have been used take memory.
    pub fn max_senders(mut self, count: usize) -> Self {
        self.options.senders = Some(count);
        self
    }

    /// Makes the receiver's messages stay on the queue until [`Receiver::release`], and not only until
    /// they are dropped. If it ends first, the next receiver gets them again. Release before a long
    /// wait: the senders may need the room.
    pub fn manual_release(mut self, yes: bool) -> Self {
        self.options.manual_release = yes;
        self
    }

    /// Attaches a sender.
    pub fn sender(&self) -> Result<Sender> {
        Sender::on_lane(Channel::open(&self.options, Kind::Queue)?)
    }

    /// Attaches the receiver. It goes on from the first message that no earlier one released.
    pub fn receiver(&self) -> Result<Receiver> {
        Receiver::of_lanes(Channel::open_to_receive(&self.options, Kind::Queue)?)
    }

    /// Keeps a sender's place and lane for a Java or C program.
    pub fn external_sender(&self) -> Result<ExternalLane> {
        Ok(ExternalLane::new(self.sender()?.downstream.member))
    }

    /// Keeps the receiver's place for a Java or C program. That reads one lane, so the queue has one sender.
    pub fn external_receiver(&self) -> Result<ExternalLane> {
        let member = Receiver::of_lanes(Channel::open(&self.clone().max_senders(1).options, Kind::Queue)?)?
            .inbox
            .member;
        Ok(ExternalLane::new(member))
    }

    /// The places that are kept for such programs, whichever process has made them.
    pub fn external_lanes(&self) -> Result<Vec<ExternalLane>> {
        ExternalLane::all(&Channel::open_to_receive(&self.options, Kind::Queue)?)
    }
}
