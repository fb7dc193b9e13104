//! The broadcast: one sender, many receivers.

use super::inbox::Inbox;
use super::member::Channel;
use super::options::{Options, option_methods};
use super::{Receiver, Sender};
use crate::protocol::broadcast::CopyingReceiver;
use crate::segment::{Kind, SlotToken};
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
        Sender::new(channel, |channel, token| channel.broadcast_ring().writer(token, channel.message_event()))
    }

    /// Attaches a receiver.
    pub fn receiver(&self) -> Result<Receiver> {
        let channel = Channel::open(&self.options, Kind::Broadcast)?;
        // Before the sender can know of this receiver, or one that came and went would be missed.
        let watch = channel.watch_senders()?;
        let (member, (reader, copier)) = channel.join_receivers(|channel, token| {
            let ring = channel.broadcast_ring();
            let opened = if self.lossy {
                let private = SlotToken::private(CopyingReceiver::private_bytes(channel.geometry.capacity));
                let private = private.map_err(|cause| Error::io("map a private ring", cause))?;
                private.1.prefault();
                CopyingReceiver::new(ring, token, self.from_latest, private)
                    .map(|(copier, reader)| (reader, Some(copier)))
            } else {
                ring.reader(token, self.from_latest).map(|reader| (reader, None))
            };
            opened.map_err(|damage| channel.damaged(damage))
        })?;
        let event = member.channel.message_event();
        Ok(Receiver::new(Inbox::of_one(member, watch, reader, copier), event))
    }
}
