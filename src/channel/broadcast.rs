//! The broadcast: one sender, many receivers.

use super::inbox::Inbox;
use super::member::Channel;
use super::options::{Options, option_methods};
use super::{Receiver, Sender};
#[cfg(doc)]
use crate::Error;
use crate::Result;
use crate::protocol::broadcast::layout::Admits;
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
    pub(super) options: Options,
    from_latest: bool,
    lossy: bool,
    lossy_only: bool,
}

impl Broadcast {
    /// The broadcast of this name: 1 to 200 bytes, with no slash and no dot at its start.
    pub fn named(name: impl Into<String>) -> Self {
        Self { options: Options::named(name), from_latest: false, lossy: false, lossy_only: false }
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

    /// Makes the sender admit only lossy receivers, so that none can hold it up. The others fail with [`Error::Mismatch`],
    /// even if they came first. The broadcast's first sender decides this for all later ones. A receiver that is made with
    /// this option is lossy.
    pub fn lossy_only(mut self, yes: bool) -> Self {
        self.lossy_only = yes;
        self
    }

    /// Attaches the sender. To lose nothing at the start, call [`Sender::wait_for_receivers`].
    pub fn sender(&self) -> Result<Sender> {
        Sender::new(Channel::open(&self.options, Kind::Broadcast)?, |channel, token| {
            let ring = channel.broadcast_ring();
            if self.lossy_only {
                channel.segment.require_version_2("`lossy_only`")?;
                if ring.control.settle(Admits::LossyOnly) != Admits::LossyOnly {
                    return Err(channel
                        .segment
                        .place()
                        .mismatch("has had a sender that admits lossless receivers"));
                }
            }
            ring.writer(token, channel.message_event()).map_err(|damage| channel.damaged(damage))
        })
    }

    /// Attaches a receiver.
    pub fn receiver(&self) -> Result<Receiver> {
        let channel = Channel::open_to_receive(&self.options, Kind::Broadcast)?;
        // Before the sender can know of this receiver, or one that came and went would be missed.
        let watch = channel.watch_senders()?;
        let (member, joined) = channel.join_receivers(|channel, token| {
            let joined =
                channel.broadcast_control().join(token, !(self.lossy || self.lossy_only), self.from_latest);
            joined.map_err(|damage| channel.damaged(damage))
        })?;
        let event = member.channel.message_event();
        Ok(Receiver::new(Inbox::of_broadcast(member, watch, joined)?, event))
    }
}

#[cfg(feature = "recording")]
impl Broadcast {
    /// A receiver that starts with a backlog, none of whose messages needs a ring of over `capacity`.
    pub(crate) fn receiver_after(
        &self,
        capacity: usize,
        backlog: impl FnOnce(super::follower::Follower) -> Result<Box<dyn super::backlog::Backlog>>,
    ) -> Result<Receiver> {
        let channel = Channel::open_to_receive(&self.options, Kind::Broadcast)?;
        let (watch, backlog) =
            (channel.watch_senders()?, backlog(super::follower::Follower::new(channel.clone())?)?);
        let capacity = capacity.max(channel.map_rings().map_or(0, |rings| rings.geometry.capacity));
        let catch_up = super::backlog::CatchUp::new(backlog, capacity, !(self.lossy || self.lossy_only))?;
        // A dead predecessor may still hold the sender back.
        let (member, ()) = channel.join_receivers(|channel, token| {
            channel.broadcast_control().leave(token);
            Ok(())
        })?;
        let event = member.channel.message_event();
        Ok(Receiver::new(Inbox::catching_up(member, watch, catch_up), event))
    }
}
