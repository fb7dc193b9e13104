//! The work queue: many senders, many receivers.

use super::member::Channel;
use super::options::{Options, option_methods};
use super::{Sender, WorkReceiver};
use crate::Result;
use crate::protocol::claims::layout::TASK_SPAN;
use crate::segment::Kind;

/// A channel on which each message goes to one of many receivers. If that one dies before it
/// acknowledges, another gets the message. Messages that are not acknowledged outlive every peer.
///
/// This is a builder: whoever first asks it for a handle creates the channel.
///
/// ```
/// let work = ringshard::WorkQueue::named("doc-work-queue");
/// work.sender()?.send(&6_u64)?;
///
/// let task = work.receiver()?.recv::<u64>()?;
/// assert_eq!((*task, task.deliveries()), (6, 1));
/// task.ack();
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkQueue {
    options: Options,
}

impl WorkQueue {
    /// The work queue of this name: 1 to 200 bytes, with no slash and no dot at its start.
    pub fn named(name: impl Into<String>) -> Self {
        Self { options: Options::named(name) }
    }

    option_methods!();

    /// How many senders it can have at once, up to 1,024. The default is the existing channel's, or
    /// 128. Only lanes that have been used take memory.
    pub fn max_senders(mut self, count: usize) -> Self {
        self.options.senders = Some(count);
        self
    }

    /// How many receivers it can have at once, up to 1,024. The default is the existing channel's, or 128.
    pub fn max_receivers(mut self, count: usize) -> Self {
        self.options.receivers = Some(count);
        self
    }

    /// Attaches a sender. Each of its messages takes a multiple of 64 bytes, and is aligned to 64.
    pub fn sender(&self) -> Result<Sender> {
        let mut channel = Channel::open(&self.options, Kind::WorkQueue)?;
        channel.options.align = Some(TASK_SPAN);
        Sender::on_lane(channel)
    }

    /// Attaches a receiver.
    pub fn receiver(&self) -> Result<WorkReceiver> {
        WorkReceiver::new(Channel::open_to_receive(&self.options, Kind::WorkQueue)?)
    }
}
