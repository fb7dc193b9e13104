//! How a rank copies large parts into shared memory: with ordinary stores, or with non-temporal ones, which win between
//! cores that share no cache. Reductions do without: there a rank writes the lines that it has just read, and owns.

use std::time::{Duration, Instant};

use crate::kernel::Tuner;
use crate::sys::cache::{CAN_BYPASS, copy_bypassing};

/// A smaller part is not worth reading the clock for.
const MIN_BYTES: usize = 16 << 10;
/// As much as all the buffers through which a collective's rounds go.
const WINDOW_BYTES: usize = 1 << 20;
const TRIAL_SPACING: u32 = 60;

pub(super) struct Bypass {
    tuner: Tuner,
    /// What the present window has copied, and its time in the collectives that have ended.
    bytes: usize,
    time: Duration,
    /// Since when its time runs in the present collective.
    running_since: Option<Instant>,
}

impl Bypass {
    pub fn new() -> Self {
        Self { tuner: Tuner::new(TRIAL_SPACING), bytes: 0, time: Duration::ZERO, running_since: None }
    }

    #[inline(always)]
    pub fn copy(&mut self, into: &mut [u8], from: &[u8]) {
        if CAN_BYPASS && from.len() >= MIN_BYTES && self.pays(from.len()) {
            copy_bypassing(into, from);
        } else {
            into.copy_from_slice(from);
        }
    }

    #[inline(never)]
    fn pays(&mut self, bytes: usize) -> bool {
        let since = *self.running_since.get_or_insert_with(Instant::now);
        if self.bytes >= WINDOW_BYTES {
            let now = Instant::now();
            self.tuner.note(self.bytes as f64 / (self.time + (now - since)).as_secs_f64());
            (self.bytes, self.time, self.running_since) = (0, Duration::ZERO, Some(now));
        }
        self.bytes += bytes;
        self.tuner.is_on()
    }

    /// The time between collectives does not count.
    #[inline(always)]
    pub fn pause(&mut self) {
        if let Some(since) = self.running_since {
            (self.time, self.running_since) = (self.time + since.elapsed(), None);
        }
    }
}
