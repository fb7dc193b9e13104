//! The broadcast: one sender, many receivers.

use super::inbox::Inbox;
use super::member::Channel;
use super::options::{Options, option_methods};
use super::{Receiver, Sender};
use crate::Result;
use crate::segment::Kind;

/// A channel on which every receiver gets every message that is sent after it attaches. The slowest
/// live receiver sets the pace, and a dead one is dropped.
///
/// This is a builder: whoever first asks it for a handle creates the channel.
///
/// ```
/// use ringshard::Broadcast;
///
/// let prices = Broadcast::named("doc-broadcast");
/// let mut receivers = [prices.receiver()?, prices.receiver()?];
/// prices.sender()?.send(&9.5_f64)?;
/// for receiver in &mut receivers {
///     assert_eq!(*receiver.recv::<f64>()?, 9.5);
/// }
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Broadcast {
    options: Options,
    from_latest: bool,
}

impl Broadcast {
    /// The broadcast of this name: 1 to 200 bytes, with no slash and no dot at its start.
    pub fn named(name: impl Into<String>) -> Self {
        Self { options: Options { name: name.into(), ..Options::default() }, from_latest: false }
    }

    option_methods!();

    /// How many receivers it can have at once, up to 1,024. The default is the existing
    /// broadcast's, or 128.
    pub fn max_receivers(mut self, count: usize) -> Self {
        self.options.receivers = Some(count);
        self
    }

    /// Makes this receiver start with the last message sent before it came, if there is one.
    pub fn from_latest(mut self, yes: bool) -> Self {
        self.from_latest = yes;
        self
    }

    /// Attaches the sender. To lose nothing at the start, call [`Sender::wait_for_receivers`].
    pub fn sender(&self) -> Result<Sender> {
        let channel = Channel::open(&self.options, Kind::Broadcast)?;
        Sender::new(channel, |channel, _| {
            channel.broadcast_ring().writer(channel.message_bell(), channel.segment.origin())
        })
    }

    /// Attaches a receiver.
    pub fn receiver(&self) -> Result<Receiver> {
        let channel = Channel::open(&self.options, Kind::Broadcast)?;
        // Before the sender can know of this receiver, or one that came and went would be missed.
        let watch = channel.watch_senders()?;
        let (member, reader) = channel.join_receivers(|channel, slot| {
            let index = slot - channel.geometry.receiver_slots().start;
            let reader = channel.broadcast_ring().reader(index, self.from_latest, channel.segment.origin());
            reader.map_err(|damage| channel.damaged(damage))
        })?;
        Ok(Receiver::new(Inbox::of_broadcast(member, watch, reader)))
    }
}
