//! Measuring the rate of a ring for a [`Tuner`].

use std::time::Instant;

use super::data::Data;
use crate::kernel::Tuner;

/// The rate is measured over a lap, or this much if that is more.
const MIN_BYTES: u64 = 512 << 10;

pub(super) struct Window {
    /// The position at which it is complete.
    pub end: u64,
    bytes: u64,
    began: Instant,
}

impl Window {
    pub fn new(data: &Data, position: u64) -> Self {
        let bytes = data.capacity().max(MIN_BYTES);
        Self { end: position + bytes, bytes, began: Instant::now() }
    }

    /// If the window is complete, tells `tuner` its rate and begins the next.
    #[inline]
    pub fn advance(&mut self, position: u64, tuner: &mut Tuner) {
        if position >= self.end {
            let now = Instant::now();
            tuner.note((position - self.end + self.bytes) as f64 / (now - self.began).as_secs_f64());
            (self.end, self.began) = (position + self.bytes, now);
        }
    }
}
