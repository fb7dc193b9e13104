//! Messages that are written in place.

use std::ops::{Deref, DerefMut};

use zerocopy::KnownLayout;

use crate::Message;
use crate::message::FrameBuilder;
use crate::protocol::broadcast::AnyFlow;
use crate::protocol::spsc::{Detached, Reserved};

/// Room for one message in the ring. It starts with whatever bytes were there, so write every
/// field. Nobody sees it before [`commit`](Self::commit). If it is dropped, or the process dies,
/// nothing is sent.
///
/// In a fast stream between cores that share no cache, a claim of 4 to 256 KiB may lie in private memory, which the
/// commit copies. That is done only while it is measured to be faster.
///
/// ```
/// let queue = ringshard::Queue::named("doc-claim");
/// let mut sender = queue.sender()?;
///
/// let mut samples = sender.claim_slice::<[f32]>(1000)?;
/// samples[..2].copy_from_slice(&[0.5, 0.25]);
/// samples.commit_first(2);
///
/// assert_eq!(*queue.receiver()?.recv::<[f32]>()?, [0.5, 0.25]);
/// # Ok::<(), ringshard::Error>(())
/// ```
///
/// A sender has one claim at a time:
///
/// ```compile_fail,E0499
/// # let mut sender = ringshard::Queue::named("doc-claim").sender().unwrap();
/// let first = sender.claim::<u64>().unwrap();
/// let second = sender.claim::<u64>().unwrap();
/// first.commit();
/// ```
#[must_use = "nothing is sent until the claim is committed"]
pub struct Claim<'a, T: ?Sized>(pub(super) Reserved<'a, T, AnyFlow>);

impl<T: ?Sized> Claim<'_, T> {
    /// Sends the message.
    #[inline(always)]
    pub fn commit(self) {
        self.0.commit(usize::MAX);
    }

    /// Sends nothing. Dropping the claim does the same.
    pub fn abort(self) {}

    /// Keeps the claim, and stops borrowing the sender.
    pub fn into_owned(self) -> OwnedClaim<T> {
        OwnedClaim(self.0.detach())
    }
}

impl<T: KnownLayout<PointerMetadata = usize> + ?Sized> Claim<'_, T> {
    /// Sends only the first `len` elements of a slice, or of a message's tail.
    ///
    /// # Panics
    /// If fewer were claimed.
    #[inline]
    pub fn commit_first(self, len: usize) {
        let bytes = T::size_for_metadata(len).filter(|bytes| *bytes <= size_of_val(&*self));
        self.0.commit(bytes.expect("fewer elements were claimed"));
    }
}

impl<T: ?Sized> Deref for Claim<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: ?Sized> DerefMut for Claim<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

/// A [`Claim`] that does not borrow its sender, so that it can be stored, or filled on another thread. Give it back to
/// [`Sender::resume`](crate::Sender::resume) to commit it; dropping it aborts.
///
/// Meanwhile the sender's other sends and claims fail with [`Error::Busy`](crate::Error::Busy). If the sender is
/// dropped first, the memory stays valid, and no other sender gets its place until the claim goes too.
///
/// ```
/// let queue = ringshard::Queue::named("doc-owned-claim");
/// let mut sender = queue.sender()?;
///
/// let mut frame = sender.claim_slice::<[u8]>(640 * 480)?.into_owned();
/// let camera = std::thread::spawn(move || {
///     frame.fill(7);
///     frame
/// });
/// sender.resume(camera.join().unwrap())?.commit();
///
/// assert_eq!(queue.receiver()?.recv::<[u8]>()?[0], 7);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[must_use = "nothing is sent until the claim is resumed and committed"]
pub struct OwnedClaim<T: ?Sized>(pub(super) Detached<T>);

impl<T: ?Sized> Deref for OwnedClaim<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: ?Sized> DerefMut for OwnedClaim<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: ?Sized> std::fmt::Debug for OwnedClaim<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OwnedClaim").finish_non_exhaustive()
    }
}

/// The room in a ring where [`Sender::claim_frame`](crate::Sender::claim_frame) builds a frame.
///
/// ```
/// use ringshard::message::{FrameBuilder, Framer};
/// use ringshard::{FrameClaim, Queue};
///
/// let (mut sender, mut framer) = (Queue::named("doc-frame-claim").sender()?, Framer::new(0));
/// let frame: FrameBuilder<u32, FrameClaim> = sender.claim_frame(&mut framer, 256)?;
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct FrameClaim<'a>(pub(super) Reserved<'a, [u8], AnyFlow>);

impl Deref for FrameClaim<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for FrameClaim<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl<M: Message + ?Sized> FrameBuilder<'_, M, FrameClaim<'_>> {
    /// Sends the frame. It takes only as much of the ring as it has filled.
    pub fn commit(self) {
        let (claim, bytes) = self.finish();
        claim.0.commit(bytes);
    }
}

impl<T: ?Sized> std::fmt::Debug for Claim<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Claim").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for FrameClaim<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FrameClaim").finish_non_exhaustive()
    }
}

#[cfg(all(test, not(loom), target_arch = "x86_64"))]
mod tests {
    use crate::{Error, Queue};

    #[test]
    fn a_staged_claim_is_aligned_and_sends_only_what_is_committed() {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let queue = Queue::named("staged").dir(folder.path()).capacity(256 << 10).align(64);
        let (mut sender, mut receiver) = (queue.sender().unwrap(), queue.receiver().unwrap());
        sender.writer.start_bypassing();
        let mut staged_at = Vec::new();
        for number in 0..20_u32 {
            let values = Vec::from_iter(number..5001 + 2 * number);
            sender.claim_slice::<[u32]>(9000).unwrap().fill(u32::MAX);
            assert!(matches!(receiver.try_recv::<[u32]>(), Err(Error::Empty)));

            let mut claim = sender.claim_slice::<[u32]>(9000).unwrap().into_owned();
            assert!(claim.as_ptr().addr().is_multiple_of(64));

            claim[..values.len()].copy_from_slice(&values);
            staged_at.push(claim.as_ptr().addr());
            sender.resume(claim).unwrap().commit_first(values.len());
            sender.send(values.as_slice()).unwrap();
            for _ in 0..2 {
                assert_eq!(*receiver.try_recv::<[u32]>().unwrap(), *values);
            }
        }
        assert!(
            staged_at.iter().all(|at| at.abs_diff(staged_at[0]) < 4096),
            "they did not move through the ring"
        );
    }
}
