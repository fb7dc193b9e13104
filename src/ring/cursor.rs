//! How a receiver gives space back, and how a sender that waits for it is woken.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Bell;
use super::layout::{BLOCK_BYTES, cursor, room};
use crate::segment::Doorbells;
use crate::sys::sync::{AtomicU64, light_fence};
use crate::sys::{Region, Word};

/// Where a sender waits for space.
#[derive(Clone)]
pub(super) struct Room {
    pub bell: Bell,
    wanted: Word,
}

impl Room {
    pub fn new(region: &Region, offset: usize, doorbells: Option<Doorbells>) -> Self {
        Self {
            bell: Bell::new(region.word(offset + room::BELL)).knocking(doorbells),
            wanted: region.word(offset + room::WANTED),
        }
    }

    /// Asks for a ring when a head reaches `position`. It may be missed just as the bell may, so
    /// the caller must read the head after this, and before it sleeps.
    pub fn want(&self, position: u64) {
        self.wanted.store(position, Relaxed);
        // Pairs with the fence in `head_moved`.
        light_fence();
    }

    #[inline(always)]
    pub fn head_moved(&self, from: u64, to: u64) {
        light_fence();
        if self.wanted.load(Relaxed).wrapping_sub(from + 1) < to - from {
            self.bell.wake();
        }
    }
}

/// A place in a ring.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub position: u64,
    /// How many messages lie before it.
    pub messages: u64,
}

/// A receiver's published place in a ring.
#[derive(Clone)]
pub(super) struct Cursor(Region);

impl Cursor {
    pub fn new(region: &Region, offset: usize) -> Self {
        Self(region.part(offset, BLOCK_BYTES))
    }

    #[inline(always)]
    pub fn word<const OFFSET: usize>(&self) -> &AtomicU64 {
        const { assert!(OFFSET.is_multiple_of(8) && OFFSET < BLOCK_BYTES) };
        // SAFETY: the region is one block long, and the assertion puts the word inside it.
        unsafe { self.0.atomic_unchecked(OFFSET) }
    }

    #[inline]
    pub fn head(&self) -> u64 {
        // Acquire: pairs with `publish`, so the receiver's reads are over before any overwriting.
        self.word::<{ cursor::HEAD }>().load(Acquire)
    }

    pub fn progress(&self) -> Progress {
        Progress { position: self.head(), messages: self.word::<{ cursor::RELEASED }>().load(Relaxed) }
    }

    #[inline(always)]
    pub fn publish(&self, progress: Progress) {
        // Release: pairs with `head`.
        self.word::<{ cursor::HEAD }>().store(progress.position, Release);
        self.word::<{ cursor::RELEASED }>().store(progress.messages, Relaxed);
    }

    pub fn kept(&self) -> u64 {
        self.word::<{ cursor::KEPT }>().load(Relaxed)
    }

    pub fn set_kept(&self, messages: u64) {
        self.word::<{ cursor::KEPT }>().store(messages, Relaxed);
    }
}
