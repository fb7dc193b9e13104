//! The sending handle of a queue, a broadcast or a work queue.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use std::time::Duration;

use zerocopy::KnownLayout;

use super::downstream::Downstream;
use super::member::{Channel, Member};
use super::{Claim, FrameClaim, OwnedClaim, Stamps, stall};
use crate::message::{FrameBuilder, MessageType};
use crate::protocol::spsc::{Reserved, Writer};
use crate::wait::{Canceller, Deadline, Waiter};

use crate::protocol::broadcast::AnyFlow;
use crate::segment::{Awaited, Kind, SlotToken, Types, Watch};
use crate::{Error, Frame, Framer, Message, PeerInfo, Result, Untyped};

/// Sends on a channel: a copy with [`send`](Self::send), or in place with [`claim`](Self::claim).
///
/// While there is room, a call makes no system call and learns nothing about the receivers. A call
/// that has to wait fails with [`Error::PeerDied`], once, if the receiver that it needs has died;
/// try again to wait for the next one. It fails with [`Error::Closed`] if the receivers have closed.
/// A broadcast fails for neither: it goes on without them.
///
/// ```
/// let queue = ringshard::Queue::named("doc-sender");
/// let (mut sender, mut receiver) = (queue.sender()?, queue.receiver()?);
///
/// sender.send(&1_u64)?;
/// let mut number = sender.claim::<u64>()?;
/// *number = 2;
/// number.commit();
///
/// assert_eq!(receiver.recv_batch(10, |_: &u64| {})?, 2);
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Sender {
    pub(super) writer: Writer<AnyFlow>,
    pub(super) types: Types,
    /// The key of a type that is registered and needs no padding, so that sending it checks neither.
    pub(super) plain_type: u64,
    /// The key and the alignment of each type that it has forwarded.
    pub(super) forwarded: Vec<(u64, usize)>,
    pub(super) waiter: Waiter,
    pub(super) downstream: Downstream,
}

impl Sender {
    pub(super) fn on_lane(channel: Channel) -> Result<Self> {
        Self::new(channel, |channel, token| {
            channel
                .lane(token.slot())
                .writer(token, channel.message_event())
                .map_err(|damage| channel.damaged(damage))
        })
    }

    pub(super) fn new(
        channel: Channel,
        writer: impl FnOnce(&Channel, &SlotToken) -> Result<Writer<AnyFlow>>,
    ) -> Result<Self> {
        let watch = channel.watch_receivers()?;
        let (member, writer) = channel.join_senders(writer)?;
        let (Channel { segment, geometry, .. }, slot) = (&member.channel, member.peer.slot());
        let is_lossy_only =
            geometry.kind == Kind::Broadcast && member.channel.broadcast_control().is_lossy_only();
        let recorder = member.channel.rings().recorder_head(segment, slot).filter(|_| !is_lossy_only);
        let (writer, ring) = (writer.obeying(recorder), geometry.rings_of(slot).start);
        Ok(Self::assemble(member, watch, writer, ring))
    }

    /// `ring` is the index of the writer's.
    pub(super) fn assemble(member: Arc<Member>, watch: Watch, writer: Writer<AnyFlow>, ring: usize) -> Self {
        let channel = &member.channel;
        let (types, waiter) =
            (member.types.clone(), member.waiter(writer.room_event().clone(), Awaited::Room));
        let writer = writer.aligned(channel.options.align.unwrap_or(1));
        let has_footers = matches!(channel.geometry.kind, Kind::Queue | Kind::Broadcast);
        let writer = match (channel.rings().stamps(ring), channel.options.stamps) {
            (Some(list), Stamps::Off) => {
                list.promise_none();
                writer
            }
            (Some(list), stamps) => writer.stamping(list, stamps == Stamps::All && has_footers),
            (None, _) => writer,
        };
        Self {
            writer,
            types,
            plain_type: 0,
            forwarded: Vec::new(),
            waiter,
            downstream: Downstream { watch, member, answering: None },
        }
    }

    /// Sends a copy of `message`, and waits for room if need be.
    #[inline(always)]
    pub fn send<T: Message + ?Sized>(&mut self, message: &T) -> Result<()> {
        self.write(message, Deadline::Never)
    }

    /// As [`send`](Self::send), but fails with [`Error::Full`] instead of waiting.
    #[inline(always)]
    pub fn try_send<T: Message + ?Sized>(&mut self, message: &T) -> Result<()> {
        self.write(message, Deadline::Now)
    }

    /// As [`send`](Self::send), but fails with [`Error::TimedOut`] after `timeout`.
    #[inline(always)]
    pub fn send_timeout<T: Message + ?Sized>(&mut self, message: &T, timeout: Duration) -> Result<()> {
        self.write(message, Deadline::After(timeout))
    }

    /// Waits for room for a `T`, to be written in place.
    #[inline(always)]
    pub fn claim<T: Message>(&mut self) -> Result<Claim<'_, T>> {
        self.claim_bytes(Some(size_of::<T>()), Deadline::Never)
    }

    /// As [`claim`](Self::claim), but fails with [`Error::Full`] instead of waiting.
    #[inline(always)]
    pub fn try_claim<T: Message>(&mut self) -> Result<Claim<'_, T>> {
        self.claim_bytes(Some(size_of::<T>()), Deadline::Now)
    }

    /// As [`claim`](Self::claim), but fails with [`Error::TimedOut`] after `timeout`.
    #[inline(always)]
    pub fn claim_timeout<T: Message>(&mut self, timeout: Duration) -> Result<Claim<'_, T>> {
        self.claim_bytes(Some(size_of::<T>()), Deadline::After(timeout))
    }

    /// As [`claim`](Self::claim), for a slice of `len` elements or a struct that ends in one.
    #[inline(always)]
    pub fn claim_slice<T: Message + KnownLayout<PointerMetadata = usize> + ?Sized>(
        &mut self,
        len: usize,
    ) -> Result<Claim<'_, T>> {
        self.claim_bytes(T::size_for_metadata(len), Deadline::Never)
    }

    /// As [`claim_slice`](Self::claim_slice), but fails with [`Error::Full`] instead of waiting.
    #[inline(always)]
    pub fn try_claim_slice<T: Message + KnownLayout<PointerMetadata = usize> + ?Sized>(
        &mut self,
        len: usize,
    ) -> Result<Claim<'_, T>> {
        self.claim_bytes(T::size_for_metadata(len), Deadline::Now)
    }

    /// As [`claim_slice`](Self::claim_slice), but fails with [`Error::TimedOut`] after `timeout`.
    #[inline(always)]
    pub fn claim_slice_timeout<T: Message + KnownLayout<PointerMetadata = usize> + ?Sized>(
        &mut self,
        len: usize,
        timeout: Duration,
    ) -> Result<Claim<'_, T>> {
        self.claim_bytes(T::size_for_metadata(len), Deadline::After(timeout))
    }

    /// Takes back a claim that [`Claim::into_owned`] gave away, to commit it. It fails if the claim is another
    /// sender's, which is then aborted.
    pub fn resume<T: ?Sized>(&mut self, claim: OwnedClaim<T>) -> Result<Claim<'_, T>> {
        self.writer.attach(claim.0).map(Claim)
    }

    /// Waits for room for a [`Frame`] of up to `max_bytes`, and starts it in place.
    pub fn claim_frame<'a, M: Message + ?Sized>(
        &'a mut self,
        framer: &'a mut Framer<M>,
        max_bytes: usize,
    ) -> Result<FrameBuilder<'a, M, FrameClaim<'a>>> {
        framer.begin(FrameClaim(self.reserve(&Frame::<M>::TYPE, max_bytes, Deadline::Never)?))
    }

    /// As [`claim_frame`](Self::claim_frame), but fails with [`Error::Full`] instead of waiting.
    pub fn try_claim_frame<'a, M: Message + ?Sized>(
        &'a mut self,
        framer: &'a mut Framer<M>,
        max_bytes: usize,
    ) -> Result<FrameBuilder<'a, M, FrameClaim<'a>>> {
        framer.begin(FrameClaim(self.reserve(&Frame::<M>::TYPE, max_bytes, Deadline::Now)?))
    }

    /// As [`claim_frame`](Self::claim_frame), but fails with [`Error::TimedOut`] after `timeout`.
    pub fn claim_frame_timeout<'a, M: Message + ?Sized>(
        &'a mut self,
        framer: &'a mut Framer<M>,
        max_bytes: usize,
        timeout: Duration,
    ) -> Result<FrameBuilder<'a, M, FrameClaim<'a>>> {
        framer.begin(FrameClaim(self.reserve(&Frame::<M>::TYPE, max_bytes, Deadline::After(timeout))?))
    }

    /// Waits until `count` receivers are attached, or fails with [`Error::TimedOut`].
    pub fn wait_for_receivers(&mut self, count: usize, timeout: Option<Duration>) -> Result<()> {
        let Downstream { watch, member, .. } = &mut self.downstream;
        let (channel, deadline) = (&member.channel, timeout.map_or(Deadline::Never, Deadline::After));
        if count > channel.geometry.receivers {
            let (place, most) = (channel.segment.place(), channel.geometry.receivers);
            return Err(Error::Invalid(format!(
                "{place} can have {most} receiver(s), so it will never have {count}"
            )));
        }
        self.waiter.admit(deadline)?;
        watch.probe()?;
        let arrived = self.waiter.until(deadline, |poll| {
            watch.update(poll)?;
            watch.check_named()?;
            Ok((watch.present() >= count).then_some(()))
        })?;
        arrived.ok_or_else(|| {
            let (awaited, cause) =
                (format!("{count} receiver(s)"), format!("{} are attached", watch.present()));
            Error::waited(timeout.unwrap_or_default(), &awaited, channel.segment.place(), &cause, None)
        })
    }

    /// Asks the kernel about the receivers now. Fails once with [`Error::PeerDied`] for each that
    /// has died, and with [`Error::Removed`] if nobody can reach this channel any more.
    pub fn check(&mut self) -> Result<()> {
        self.waiter.admit(Deadline::Now)?;
        self.downstream.watch.probe()?;
        self.downstream.watch.report()
    }

    /// The receivers that are alive now.
    pub fn peers(&self) -> Vec<PeerInfo> {
        self.downstream.watch.peers()
    }

    /// The size of the largest message that this channel can carry.
    pub fn max_message_bytes(&self) -> usize {
        self.writer.max_payload_bytes()
    }

    /// A descriptor for epoll or mio that becomes readable when there may be room, or a death to
    /// report. A `try_` call that fails with [`Error::Full`] arms it. Never read from it.
    pub fn pollable(&mut self) -> Result<BorrowedFd<'_>> {
        self.waiter.pollable()
    }

    /// A handle that ends this sender's waits.
    pub fn canceller(&self) -> Canceller {
        self.waiter.canceller()
    }

    /// Sleeps for this long at most, unless it is cancelled.
    #[cfg(feature = "recording")]
    pub(crate) fn rest(&mut self, most: Duration) -> Result<()> {
        self.waiter.admit(Deadline::Never)?;
        crate::wait::interrupt::check(true)?;
        std::thread::sleep(most.min(Duration::from_millis(20)));
        Ok(())
    }

    #[inline(always)]
    pub(super) fn write<T: Message + ?Sized>(&mut self, message: &T, deadline: Deadline) -> Result<()> {
        const { assert!(T::TYPE.id != Untyped::ID, "`Untyped` cannot be sent") };
        self.write_as(&T::TYPE, message.as_bytes(), deadline)
    }

    #[inline(always)]
    pub(super) fn write_as(&mut self, of: &MessageType, payload: &[u8], deadline: Deadline) -> Result<()> {
        // No call takes the message, so that a small one goes from registers straight to the ring.
        let mut is_prepared = self.plain_type == of.key();
        while !(is_prepared && self.writer.write_here(of.id, payload)) {
            self.prepare(of, payload.len(), deadline)?;
            is_prepared = true;
        }
        Ok(())
    }

    /// Registers the type, and leaves the tail aligned for it and with room.
    #[inline(never)]
    fn prepare(&mut self, message: &MessageType, bytes: usize, deadline: Deadline) -> Result<()> {
        self.types.check(message)?;
        if self.writer.is_always_aligned(message.align) {
            self.plain_type = message.key();
        }
        while !self.writer.fits(bytes, message.align) {
            self.await_room(bytes, message.align, deadline)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn claim_bytes<T: Message + ?Sized>(
        &mut self,
        bytes: Option<usize>,
        deadline: Deadline,
    ) -> Result<Claim<'_, T>> {
        const { assert!(T::TYPE.id != Untyped::ID, "`Untyped` cannot be sent") };
        let bytes = bytes.unwrap_or(usize::MAX);
        let claim = self.reserve(&T::TYPE, bytes, deadline)?.cast(bytes).map(Claim);
        claim.ok_or_else(|| Error::Invalid(format!("{} needs more alignment than its fields do", T::TYPE)))
    }

    #[inline(always)]
    pub(super) fn reserve(
        &mut self,
        message: &MessageType,
        bytes: usize,
        deadline: Deadline,
    ) -> Result<Reserved<'_, [u8], AnyFlow>> {
        self.make_room(message, bytes, deadline)?;
        self.writer.reserve(message.id, bytes, message.align).ok_or(Error::Forked)
    }

    #[inline(always)]
    pub(super) fn make_room(
        &mut self,
        message: &MessageType,
        bytes: usize,
        deadline: Deadline,
    ) -> Result<()> {
        self.types.check(message)?;
        if !self.writer.fits(bytes, message.align) {
            self.await_room(bytes, message.align, deadline)?;
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn await_room(&mut self, bytes: usize, align: usize, deadline: Deadline) -> Result<()> {
        let Self { writer, waiter, downstream, .. } = self;
        waiter.admit(deadline)?;
        if writer.await_room(waiter, bytes, align, deadline, |poll| downstream.check_peers(poll))? {
            return Ok(());
        }
        let channel = &downstream.member.channel;
        let slowest = writer.slowest().filter(|_| channel.geometry.kind == Kind::Broadcast);
        let slowest = slowest.map(|(index, _)| channel.geometry.receiver_slots().start + index);
        Err(stall::no_room(&downstream.member, writer, &downstream.watch, slowest, deadline))
    }
}

impl std::fmt::Debug for Sender {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Sender on {}", self.downstream.member.channel.segment.place())
    }
}
