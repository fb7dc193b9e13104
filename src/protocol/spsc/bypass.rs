//! The sender's part in streaming large messages between cores that share no cache.
//!
//! An ordinary store must first take its line from the receiver. A non-temporal one overwrites the line in memory, with no
//! such round trip. That loses between cores that do share a cache, so a [`Tuner`] chooses.
//!
//! The stores into a claim are its owner's, and ordinary. So while bypassing pays, a claim lies in a private *staging*
//! buffer that stays in this core's cache, and its commit copies that to the ring.

use std::ops::RangeInclusive;

use super::data::Data;
use super::window::Window;
use crate::kernel::Tuner;
use crate::sys::cache::CAN_BYPASS;

/// Below this, the fence that ends the stores costs more than they save.
pub(super) const MIN_BYTES: usize = 4 << 10;
/// The claims that may be staged. A larger one would not stay in the second-level cache.
pub(super) const STAGED_BYTES: RangeInclusive<usize> = MIN_BYTES..=256 << 10;
/// A staged payload has its alignment in the ring, up to this.
pub(super) const STAGING_ALIGN: usize = 4096;
/// It is not the reader's, so that their trials seldom coincide.
const TRIAL_SPACING: u32 = 57;

pub(super) struct Bypass {
    window: Window,
    tuner: Tuner,
}

impl Bypass {
    /// Nothing on a processor that has no such stores.
    pub fn new(data: &Data, tail: u64) -> Option<Box<Self>> {
        CAN_BYPASS
            .then(|| Box::new(Self { window: Window::new(data, tail), tuner: Tuner::new(TRIAL_SPACING) }))
    }

    #[cfg(all(test, not(loom), target_arch = "x86_64"))]
    pub fn switch(&mut self) {
        self.tuner.switch();
    }

    /// Whether the large payload at `tail` should bypass the caches.
    pub fn pays(&mut self, tail: u64) -> bool {
        self.window.advance(tail, &mut self.tuner);
        self.tuner.is_on()
    }
}
