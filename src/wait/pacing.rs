//! What a waiter does between its first spin and its sleep.
//!
//! On an idle core, or one that it shares with the peer that it waits for, yielding is best: a barrier of four ranks on two
//! cores takes 3 µs so, and 25 µs on futexes. Beside a busy neighbour it is worst, since each yield gives away a whole time
//! slice, while a sleeper that is woken gets the core back at once. So each yield is timed, and after a slow one this thread
//! yields no more for a while. It then spins for about as long as a wake-up takes, if that has lately paid.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A wait that is shorter than this is not worth sleeping through. Two wake-ups must fit in it, or two peers that have both
/// fallen asleep would never get back to spinning. Loom needs every run to take the same steps, so there it is zero.
const MAX_YIELDING: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 200 });
/// A yield that takes longer has probably cost a time slice, which is 0.7 ms or more.
const SLOW_YIELD: Duration = Duration::from_micros(500);
/// After a slow yield, none is made for this many times as long. The factor grows while they stay slow, so that a passing
/// neighbour costs little speed, and a lasting one little time.
const BAN_FACTORS: [u32; 2] = [4, 1024];
const LONGEST_BAN: Duration = Duration::from_secs(2);
/// How long to spin instead of yielding.
const BUSY_SPIN: Duration = Duration::from_micros(60);
/// After spinning in vain, up to 2 to the power of this many waits do without.
const MAX_SPIN_FAILURES: u32 = 7;

#[derive(Clone, Copy)]
struct Ban {
    until: Instant,
    factor: u32,
}

impl Ban {
    /// The ban after a slow yield that ended `now`.
    fn after(last: Option<Self>, took: Duration, now: Instant) -> Self {
        let [least, most] = BAN_FACTORS;
        // The neighbour is still there if the yields since the last ban were not fast for as long as that lasted.
        let lasting = last
            .filter(|last| now.saturating_duration_since(last.until) < LONGEST_BAN.min(took * last.factor));
        let factor = lasting.map_or(least, |last| (4 * last.factor).min(most));
        Self { until: now + LONGEST_BAN.min(took * factor), factor }
    }
}

thread_local!(static BAN: Cell<Option<Ban>> = const { Cell::new(None) });

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Yield,
    Spin,
    Sleep,
}

pub(super) struct Pacing {
    /// How long to yield before sleeping. It follows the length of recent waits.
    yielding: Duration,
    /// How many spins in a row have ended in a sleep, and how many waits are still to do without one.
    spin_failures: u32,
    spins_to_skip: u32,
    /// Whether the present wait has spun.
    has_spun: bool,
}

impl Pacing {
    pub fn new() -> Self {
        Self { yielding: MAX_YIELDING, spin_failures: 0, spins_to_skip: 0, has_spun: false }
    }

    /// What to do `now`, having `waited` so long without a sleep.
    pub fn step(&mut self, now: Instant, waited: Duration, may_spin: bool) -> Step {
        if BAN.get().is_none_or(|ban| now >= ban.until) {
            return if waited < self.yielding { Step::Yield } else { Step::Sleep };
        }
        if !may_spin || self.spins_to_skip > 0 || waited >= BUSY_SPIN {
            return Step::Sleep;
        }
        self.has_spun = true;
        Step::Spin
    }

    /// Yields, and times that from `started`.
    pub fn yield_now(started: Instant) {
        std::thread::yield_now();
        let now = Instant::now();
        if now - started > SLOW_YIELD {
            BAN.set(Some(Ban::after(BAN.get(), now - started, now)));
        }
    }

    /// Learns from a wait that has ended.
    pub fn finish(&mut self, started: Instant, has_slept: bool) {
        if has_slept {
            let waited = started.elapsed();
            self.yielding =
                if waited < MAX_YIELDING { (2 * waited).min(MAX_YIELDING) } else { self.yielding / 4 };
        }
        if !std::mem::take(&mut self.has_spun) {
            self.spins_to_skip = self.spins_to_skip.saturating_sub(1);
        } else if has_slept {
            self.spins_to_skip = (1 << self.spin_failures) - 1;
            self.spin_failures = MAX_SPIN_FAILURES.min(self.spin_failures + 1);
        } else {
            self.spin_failures = 0;
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const SLICE: Duration = Duration::from_millis(3);

    #[test]
    fn a_lasting_neighbour_costs_under_a_hundredth_of_the_time() {
        let start = Instant::now();
        let mut ban = Ban::after(None, SLICE, start);
        let mut lost = SLICE;
        while ban.until < start + Duration::from_secs(10) {
            ban = Ban::after(Some(ban), SLICE, ban.until + SLICE);
            lost += SLICE;
        }
        assert!(lost < Duration::from_millis(100), "{lost:?}");
        let later = ban.until + 2 * LONGEST_BAN;
        assert_eq!(
            Ban::after(Some(ban), SLICE, later).until,
            later + 4 * SLICE,
            "a passing one starts small again"
        );
    }

    #[test]
    fn spinning_in_vain_becomes_rare_and_comes_back_when_it_pays() {
        let (mut pacing, now) = (Pacing::new(), Instant::now());
        assert_eq!(pacing.step(now, Duration::ZERO, true), Step::Yield);
        BAN.set(Some(Ban::after(None, SLICE, now)));
        assert_eq!(pacing.step(now, Duration::ZERO, false), Step::Sleep);
        let mut spins_in = |waits, spinning_pays: bool| {
            let spins = (0..waits).filter(|_| {
                let spins = pacing.step(now, Duration::ZERO, true) == Step::Spin;
                pacing.finish(now, !(spins && spinning_pays));
                spins
            });
            spins.count()
        };
        assert!(spins_in(1000, false) < 20);
        assert!(spins_in(1000, true) > 850);
    }
}
