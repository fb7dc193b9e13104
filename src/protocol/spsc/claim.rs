//! A payload that is written in place: claim, and then commit or abort.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use super::bypass::{STAGED_BYTES, STAGING_ALIGN};
use super::footer::with_footer;
use super::writer::Writable;
use super::{FlowControl, Record, Writer};
use crate::message::record::{HEADER_BYTES, Header};
use crate::sys::Region;
use crate::{Error, Result};

impl<F: FlowControl> Writer<F> {
    /// Claims a payload, if it [fits](Self::fits). It may be [staged](super::bypass).
    #[inline(always)]
    pub fn reserve(&mut self, type_id: i32, bytes: usize, align: usize) -> Option<Reserved<'_, [u8], F>> {
        let mut reserved = self.reserve_in_place(type_id, bytes, align)?;
        if STAGED_BYTES.contains(&bytes)
            && let Some(staged) = reserved.claim.0.stage(bytes, align)
        {
            (reserved.value, reserved.is_staged) = (staged, true);
        }
        Some(reserved)
    }

    /// Private memory for the payload at the tail, if that pays.
    #[inline(never)]
    fn stage(&mut self, bytes: usize, align: usize) -> Option<NonNull<[u8]>> {
        if !self.bypasses() || (self.align_mask as usize + 1).max(align) > STAGING_ALIGN {
            return None;
        }
        self.staged(bytes)
    }

    /// Where the payload at the tail lies in the staging buffer.
    fn staged(&self, bytes: usize) -> Option<NonNull<[u8]>> {
        let map = || Region::anonymous(STAGING_ALIGN + STAGED_BYTES.end()).ok();
        let staging = self.writable.staging.get_or_init(map).as_ref()?;
        assert!(bytes <= *STAGED_BYTES.end());
        // SAFETY: the offset is below the alignment, so it is in bounds. Only the one open claim uses it.
        Some(unsafe {
            staging.for_writing((self.data.offset(self.tail) + HEADER_BYTES) % STAGING_ALIGN, bytes)
        })
    }

    /// As [`reserve`](Self::reserve), always in the ring itself.
    #[inline(always)]
    pub fn reserve_in_place(
        &mut self,
        type_id: i32,
        bytes: usize,
        align: usize,
    ) -> Option<Reserved<'_, [u8], F>> {
        if !self.fits(bytes, align) {
            return None;
        }
        self.data.header_word(self.tail).store(Header::claimed(type_id, bytes).0, Relaxed);
        // SAFETY: it ends before the limit, so it is in bounds.
        let value =
            unsafe { self.data.region().for_writing(self.data.offset(self.tail) + HEADER_BYTES, bytes) };
        Some(Reserved {
            claim: OpenClaim(self),
            value,
            is_staged: false,
            type_id,
            bytes,
            _borrow: PhantomData,
        })
    }

    /// Takes a detached claim back. If it is another writer's, it is aborted.
    pub fn attach<'a, T: ?Sized>(&'a mut self, detached: Detached<T>) -> Result<Reserved<'a, T, F>> {
        if !self.origin.is_here() {
            return Err(Error::Forked);
        }
        if !Arc::ptr_eq(&self.writable, &detached.writable) {
            return Err(Error::Invalid("this claim is another sender's, so nothing was sent".into()));
        }
        let Detached { value, is_staged, type_id, bytes, limit, .. } = detached;
        drop(detached);
        self.limit = limit;
        self.data.header_word(self.tail).store(Header::claimed(type_id, bytes).0, Relaxed);
        Ok(Reserved { claim: OpenClaim(self), value, is_staged, type_id, bytes, _borrow: PhantomData })
    }
}

/// Clears the claim's header, which only an inspector heeds, when dropped.
struct OpenClaim<'a, F>(&'a mut Writer<F>);

impl<F> Drop for OpenClaim<'_, F> {
    fn drop(&mut self) {
        if self.0.origin.is_here() {
            self.0.data.header_word(self.0.tail).store(0, Relaxed);
        }
    }
}

/// A claimed payload. Until the commit nobody else knows of it, so to drop or leak it is to abort.
pub(crate) struct Reserved<'a, T: ?Sized, F> {
    claim: OpenClaim<'a, F>,
    /// At the start of the payload.
    value: NonNull<T>,
    is_staged: bool,
    type_id: i32,
    /// The payload's size. It only ever shrinks.
    bytes: usize,
    _borrow: PhantomData<&'a mut T>,
}

// SAFETY: it acts as a `&mut T` and a `&mut Writer`.
unsafe impl<T: ?Sized + Send, F: Send> Send for Reserved<'_, T, F> {}

impl<'a, F> Reserved<'a, [u8], F> {
    /// Views the first `bytes` of the payload as a `T`, if their size and alignment are right.
    #[inline(always)]
    pub fn cast<T: FromBytes + IntoBytes + KnownLayout + ?Sized>(
        mut self,
        bytes: usize,
    ) -> Option<Reserved<'a, T, F>> {
        let value = NonNull::from(T::mut_from_bytes(&mut self[..bytes]).ok()?);
        Some(Reserved {
            claim: self.claim,
            value,
            is_staged: self.is_staged,
            type_id: self.type_id,
            bytes: self.bytes,
            _borrow: PhantomData,
        })
    }
}

impl<T: ?Sized, F: FlowControl> Reserved<'_, T, F> {
    /// Commits at most the first `bytes` of the payload. In a forked child it does nothing.
    #[inline(always)]
    pub fn commit(self, bytes: usize) {
        let mut claim = ManuallyDrop::new(self.claim);
        let bytes = bytes.min(self.bytes);
        if !claim.0.origin.is_here() {
            return;
        }
        if self.is_staged {
            let staged = claim.0.staged(bytes).expect("it has been mapped");
            // SAFETY: as below. The claim that referred to the staged bytes has ended.
            unsafe { claim.0.commit_bypassing(self.type_id, staged.as_ref()) };
        } else {
            // SAFETY: `self.bytes` fitted, and the claim has borrowed the writer since.
            unsafe { claim.0.commit(self.type_id, bytes, |_, _| {}) };
        }
    }

    /// Ends the borrow, and keeps the claim. The writer has no room for anything else while the result lives.
    pub fn detach(self) -> Detached<T> {
        let Self { claim, value, is_staged, type_id, bytes, .. } = self;
        let writer = &mut *ManuallyDrop::new(claim);
        let (position, writable) = (writer.0.tail, writer.0.writable.clone());
        // With this limit nothing fits, and `make_room` raises it only once `writable` is no longer shared.
        let limit = std::mem::replace(&mut writer.0.limit, position);
        Detached { writable, value, is_staged, type_id, bytes, _exclusive: PhantomData, position, limit }
    }
}

impl<T: ?Sized, F> Deref for Reserved<'_, T, F> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the payload is mapped while the writer lives, is valid for any bits, and is ours
        // until the commit, which consumes `self`.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized, F> DerefMut for Reserved<'_, T, F> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { self.value.as_mut() }
    }
}

/// A claimed payload that does not borrow its writer. To drop it is to abort.
pub(crate) struct Detached<T: ?Sized> {
    writable: Arc<Writable>,
    /// At the start of the payload.
    value: NonNull<T>,
    is_staged: bool,
    type_id: i32,
    bytes: usize,
    /// Invariant in `T`, as a `&mut T` is.
    _exclusive: PhantomData<*mut T>,
    /// The writer's tail, which cannot move meanwhile, and the limit that it had.
    position: u64,
    limit: u64,
}

// SAFETY: it acts as a `Box<T>` whose `T` needs no drop.
unsafe impl<T: ?Sized + Send> Send for Detached<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: ?Sized + Sync> Sync for Detached<T> {}

impl<T: ?Sized> Deref for Detached<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `writable` keeps the payload mapped, keeps a successor out of the slot, and keeps the writer from
        // making room. Any bits are valid.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for Detached<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { self.value.as_mut() }
    }
}

impl<T: ?Sized> Drop for Detached<T> {
    fn drop(&mut self) {
        if self.writable.origin.is_here() {
            self.writable.data.header_word(self.position).store(0, Relaxed);
        }
    }
}

impl<F: FlowControl> Writer<F> {
    /// Sends a payload that `fill` writes, and a footer, if they [fit](with_footer).
    pub fn write_with_footer(
        &mut self,
        type_id: i32,
        (bytes, align): (usize, usize),
        footer: u64,
        fill: impl FnOnce(&mut [u8]),
    ) -> Option<Record> {
        fill(&mut self.reserve_in_place(type_id, with_footer(bytes), align)?[..bytes]);
        Some(self.commit_with_footer(type_id, bytes, footer))
    }
}
