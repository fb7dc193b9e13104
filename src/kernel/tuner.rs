//! Online tuning of how a stream moves its cache lines.
//!
//! A technique that wins between cores that share no cache loses between those that do, and which pair a stream has can
//! change at any moment. So the stream is timed both ways now and then, and the faster is kept.

/// Slower traffic is not held back by the caches, and is left alone.
const MIN_BYTES_PER_S: f64 = 300e6;
/// The technique is kept only if it is this much faster.
const MIN_GAIN: f64 = 1.15;
/// It is tried at once if the rate falls below this share of the usual one, as when a process moves to a far core.
const SLUMP: f64 = 0.5;
/// A change shows only once the memory has been used again, so a trial's first window does not count.
const TRIAL_WINDOWS: u32 = 3;
/// A trial that was slower still has probably met a pause, and must not put off the next for long.
const MAX_SLOWDOWN: f64 = 6.0;

/// Chooses, from the rate of each window, whether the next one uses the technique.
pub(crate) struct Tuner {
    is_on: bool,
    /// Windows since `is_on` last changed.
    windows: u32,
    /// The rate of the last window that counts, or zero.
    last: f64,
    /// The better of the last two, since a pause or a preemption can only spoil a window.
    rate: f64,
    /// During a trial, the rate of the other way.
    trial: Option<f64>,
    /// The next trial begins after this many windows.
    trial_after: u32,
    /// The other way is tried after this many times as long as its last trial took, pauses aside.
    spacing: u32,
}

impl Tuner {
    pub fn new(spacing: u32) -> Self {
        Self { is_on: false, windows: 0, last: 0.0, rate: 0.0, trial: None, trial_after: 0, spacing }
    }

    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn switch(&mut self) {
        self.is_on = !self.is_on;
        (self.windows, self.last, self.rate) = (0, 0.0, 0.0);
    }

    /// Takes the rate of a window.
    pub fn note(&mut self, bytes_per_s: f64) {
        self.windows = self.windows.saturating_add(1);
        if self.windows == 1 {
            return;
        }
        let usual = self.rate;
        self.rate = bytes_per_s.max(std::mem::replace(&mut self.last, bytes_per_s));
        if self.windows < TRIAL_WINDOWS {
            return;
        }
        if let Some(other) = self.trial.take() {
            let (with, without) = if self.is_on { (self.rate, other) } else { (other, self.rate) };
            if self.is_on != (with > MIN_GAIN * without) {
                self.switch();
            }
            let slowdown = (with / without).max(without / with).min(MAX_SLOWDOWN);
            self.trial_after = (f64::from(self.spacing * TRIAL_WINDOWS) * slowdown) as u32;
        } else if self.rate < MIN_BYTES_PER_S {
            self.is_on = false;
        } else if self.windows >= self.trial_after || !self.is_on && self.rate < SLUMP * usual {
            self.trial = Some(self.rate);
            self.switch();
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// Streams 2,000 laps of 1 MiB at these rates, each lap's by the way of the one before. Returns the mean rate.
    fn stream(tuner: &mut Tuner, without: f64, with: f64) -> f64 {
        let (mut was_on, mut seconds) = (tuner.is_on, 0.0);
        for _ in 0..2000 {
            let rate = if std::mem::replace(&mut was_on, tuner.is_on) { with } else { without };
            seconds += 1.0 / rate;
            tuner.note(rate);
        }
        2000.0 / seconds
    }

    #[test]
    fn a_stream_follows_its_cores_and_loses_little_to_trials() {
        let mut tuner = Tuner::new(40);
        for (without, with) in [(14e9, 7e9), (1e9, 10e9), (14e9, 7e9), (1e9, 10e9)] {
            let rate = stream(&mut tuner, without, with);
            assert!(rate > 0.75 * f64::max(without, with), "{rate} of {without} and {with}");
        }
    }

    #[test]
    fn the_pauses_between_bursts_do_not_pass_for_far_cores() {
        let mut tuner = Tuner::new(40);
        let is_on = |window: &u32| {
            let busy = if tuner.is_on { 20e9 } else { 30e9 };
            tuner.note(if window.is_multiple_of(8) { 1e8 } else { busy });
            tuner.is_on
        };
        assert!((1..4000).filter(is_on).count() < 100);
    }

    #[test]
    fn slow_traffic_is_left_alone() {
        assert!(stream(&mut Tuner::new(40), 1e8, 1e9) < 1.001e8);
    }
}
