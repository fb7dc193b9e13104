//! How a receiver gives space back, and how a sender that waits for it is woken.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{BLOCK_BYTES, cursor, room};
use crate::sys::sync::{AtomicU64, light_fence};
use crate::sys::{Region, Word};
use crate::wait::{EventCount, WakePollers};

/// Where a sender waits for space.
#[derive(Clone)]
pub(in crate::protocol) struct Room {
    pub event: EventCount,
    wanted: Word,
}

impl Room {
    pub fn new(region: &Region, offset: usize, wake_pollers: Option<WakePollers>) -> Self {
        Self {
            event: EventCount::new(region.word(offset + room::EVENT)).waking_pollers(wake_pollers),
            wanted: region.word(offset + room::WANTED),
        }
    }

    /// Asks to be woken when a head reaches `position`. It may be missed as any notification may, so
    /// the caller must read the head after this, and before it sleeps.
    pub fn want(&self, position: u64) {
        self.wanted.store(position, Relaxed);
        // Pairs with the fence in `head_moved`.
        light_fence();
    }

    #[inline(always)]
    pub fn head_moved(&self, from: u64, to: u64) {
        light_fence();
        let has_passed_wanted = self.wanted.load(Relaxed).wrapping_sub(from + 1) < to - from;
        if has_passed_wanted {
            self.event.wake_all();
        }
    }
}

/// How far a receiver has got.
#[derive(Clone, Copy, Default)]
pub(in crate::protocol) struct ReadPosition {
    pub position: u64,
    /// How many messages lie before it.
    pub messages: u64,
}

/// A receiver's published place in a ring.
#[derive(Clone)]
pub(in crate::protocol) struct Cursor(Region);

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

    pub fn read_position(&self) -> ReadPosition {
        ReadPosition { position: self.head(), messages: self.word::<{ cursor::RELEASED }>().load(Relaxed) }
    }

    #[inline(always)]
    pub fn publish(&self, read: ReadPosition) {
        // Release: pairs with `head`.
        self.word::<{ cursor::HEAD }>().store(read.position, Release);
        self.word::<{ cursor::RELEASED }>().store(read.messages, Relaxed);
    }

    pub fn kept(&self) -> u64 {
        self.word::<{ cursor::KEPT }>().load(Relaxed)
    }

    pub fn set_kept(&self, messages: u64) {
        self.word::<{ cursor::KEPT }>().store(messages, Relaxed);
    }
}
