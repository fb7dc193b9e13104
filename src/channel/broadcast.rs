//! The broadcast: one sender, many receivers.

use super::inbox::Inbox;
use super::member::Channel;
use super::options::{Options, option_methods};
use super::{Receiver, Sender};
use crate::ring::Follower;
use crate::segment::Kind;
use crate::sys::Region;
use crate::{Error, Result};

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
    lossy: bool,
}

impl Broadcast {
    /// The broadcast of this name: 1 to 200 bytes, with no slash and no dot at its start.
    pub fn named(name: impl Into<String>) -> Self {
        Self { options: Options::named(name), from_latest: false, lossy: false }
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

    /// Makes this receiver one that never holds the sender up. If it falls a ring behind, it goes on
    /// from the latest message, and [`Receiver::missed`] counts the rest. It copies each message to a
    /// private ring of the same capacity, so none is ever torn.
    pub fn lossy(mut self, yes: bool) -> Self {
        self.lossy = yes;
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
        let (member, (reader, follower)) = channel.join_receivers(|channel, slot| {
            let (ring, origin) = (channel.broadcast_ring(), channel.segment.origin());
            let index = slot - channel.geometry.receiver_slots().start;
            let opened = if self.lossy {
                let private = Region::anonymous(Follower::private_bytes(channel.geometry.capacity));
                let private = private.map_err(|cause| Error::io("map a private ring", cause))?;
                private.prefault();
                Follower::new(ring, index, self.from_latest, &private, origin)
                    .map(|(follower, reader)| (reader, Some(follower)))
            } else {
                ring.reader(index, self.from_latest, origin).map(|reader| (reader, None))
            };
            opened.map_err(|damage| channel.damaged(damage))
        })?;
        let bell = member.channel.message_bell();
        Ok(Receiver::new(Inbox::of_one(member, watch, reader, follower), bell))
    }
}
