//! Streaming between cores that share no cache.
//!
//! There the sender is slow because it must take back, one by one, the lines that the receiver still holds from the last
//! lap. If the receiver flushes the lines that it has read, the sender gets them from memory, many at a time. That costs
//! memory bandwidth, and loses between cores that do share a cache. Which pair of cores a stream has can change at any
//! moment, so the receiver times both ways now and then, and keeps the faster. None of this changes what any peer reads.

use std::time::{Duration, Instant};

use super::data::Data;
use crate::sys::cache::Flusher;

/// A ring that is larger has left the caches by the next lap.
const MAX_CAPACITY: u64 = 16 << 20;
/// The rate is measured over a lap, or this much if that is more.
const MIN_WINDOW_BYTES: u64 = 512 << 10;
/// How much is flushed at a time.
const BATCH_BYTES: u64 = 2048;
/// Slower traffic is not held back by the caches, and is left alone.
const MIN_BYTES_PER_S: f64 = 300e6;
/// Flushing is kept only if it is this much faster.
const MIN_GAIN: f64 = 1.15;
/// The other way is tried after this many times as long as its last trial took.
const TRIAL_SPACING: u32 = 40;
/// It is tried at once if the rate falls below this share of the usual one, as when a process moves to a far core.
const SLUMP: f64 = 0.5;
/// A change shows only a lap later, so a trial's first window does not count.
const TRIAL_WINDOWS: u32 = 3;

/// Chooses, from the rate of each window, whether the next one flushes.
struct Choice {
    flushes: bool,
    /// Windows since `flushes` last changed.
    windows: u32,
    /// A moving average of the present way's rate.
    rate: f64,
    /// During a trial: the rate of the other way, and when the trial began.
    trial: Option<(f64, Instant)>,
    next_trial: Instant,
}

impl Choice {
    fn new(now: Instant) -> Self {
        Self { flushes: false, windows: 0, rate: 0.0, trial: None, next_trial: now }
    }

    fn switch(&mut self) {
        self.flushes = !self.flushes;
        self.windows = 0;
    }

    fn note(&mut self, bytes_per_s: f64, now: Instant) {
        self.windows += 1;
        if self.windows == 1 {
            return;
        }
        let usual = if self.windows == 2 { bytes_per_s } else { self.rate };
        match self.trial {
            Some((other, began)) => {
                // The better of its windows, since a preemption can only spoil one.
                self.rate = usual.max(bytes_per_s);
                if self.windows == TRIAL_WINDOWS {
                    let (flushing, plain) =
                        if self.flushes { (self.rate, other) } else { (other, self.rate) };
                    if self.flushes != (flushing > MIN_GAIN * plain) {
                        self.switch();
                    }
                    self.trial = None;
                    self.next_trial = now + TRIAL_SPACING * (now - began).min(Duration::from_millis(5));
                }
            }
            None => {
                self.rate = (usual + bytes_per_s) / 2.0;
                if self.rate < MIN_BYTES_PER_S {
                    self.flushes = false;
                } else if now >= self.next_trial || !self.flushes && bytes_per_s < SLUMP * usual {
                    self.trial = Some((self.rate, now));
                    self.switch();
                }
            }
        }
    }
}

/// Follows a reader, and flushes behind it while that pays.
pub(super) struct Eviction {
    /// There is nothing to do before the head reaches this.
    due: u64,
    stream: Option<Box<Stream>>,
}

struct Stream {
    flusher: Flusher,
    /// The start of the first line that has not been flushed or passed over.
    flushed: u64,
    /// The head, and the time, at which the present window began.
    window: (u64, Instant),
    choice: Choice,
}

impl Eviction {
    pub fn never() -> Self {
        Self { due: u64::MAX, stream: None }
    }

    pub fn new(data: &Data, head: u64) -> Self {
        let Some(flusher) = Flusher::new().filter(|_| data.capacity() <= MAX_CAPACITY) else {
            return Self::never();
        };
        let now = Instant::now();
        let stream = Stream { flusher, flushed: head, window: (head, now), choice: Choice::new(now) };
        Self { due: head + MIN_WINDOW_BYTES, stream: Some(Box::new(stream)) }
    }

    /// The reader is done with all before `head`.
    #[inline(always)]
    pub fn follow(&mut self, data: &Data, head: u64) {
        if head >= self.due {
            self.catch_up(data, head);
        }
    }

    #[inline(never)]
    fn catch_up(&mut self, data: &Data, head: u64) {
        let Some(stream) = &mut self.stream else { return };
        let end = head - head % Flusher::LINE_BYTES as u64;
        let mut start = stream.flushed.max(end.saturating_sub(data.capacity()));
        while stream.choice.flushes && start < end {
            let stop = end.min(data.lap_end(start));
            stream.flusher.flush(data.region(), data.offset(start), (stop - start) as usize);
            start = stop;
        }
        stream.flushed = end;

        let window_bytes = data.capacity().max(MIN_WINDOW_BYTES);
        let (from, began) = stream.window;
        if head - from >= window_bytes {
            let now = Instant::now();
            stream.choice.note((head - from) as f64 / (now - began).as_secs_f64(), now);
            stream.window = (head, now);
        }
        self.due = if stream.choice.flushes { head + BATCH_BYTES } else { stream.window.0 + window_bytes };
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// Streams 2,000 laps of 1 MiB at these rates, each lap's by the way of the one before. Returns the mean rate.
    fn stream(choice: &mut Choice, now: &mut Instant, plain: f64, flushing: f64) -> f64 {
        let started = *now;
        let mut flushed = choice.flushes;
        for _ in 0..2000 {
            let rate = if std::mem::replace(&mut flushed, choice.flushes) { flushing } else { plain };
            *now += Duration::from_secs_f64(1e6 / rate);
            choice.note(rate, *now);
        }
        2000e6 / (*now - started).as_secs_f64()
    }

    #[test]
    fn a_stream_follows_its_cores_and_loses_little_to_trials() {
        let mut now = Instant::now();
        let mut choice = Choice::new(now);
        for (plain, flushing) in [(14e9, 7e9), (1e9, 10e9), (14e9, 7e9), (1e9, 10e9)] {
            let rate = stream(&mut choice, &mut now, plain, flushing);
            assert!(rate > 0.75 * f64::max(plain, flushing), "{rate} of {plain} and {flushing}");
        }
    }

    #[test]
    fn slow_traffic_is_never_flushed() {
        let mut now = Instant::now();
        assert!(stream(&mut Choice::new(now), &mut now, 1e8, 1e9) < 1.001e8);
    }
}
