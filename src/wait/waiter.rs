//! The waiter: it spins, then yields or spins on, and then sleeps for longer and longer.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::cancel::Flag;
use super::event_count::WaitKey;
use super::pacing::{Pacing, Step};
use super::polling::Polling;
use super::report::{Report, flag};
use super::{Canceller, Deadline, Entry, EventCount, Liveness, PollSet, WakeFifo, interrupt, liveness};
use crate::sys::sync::WokenBy;
use crate::sys::{Origin, clock};
use crate::{Error, Result};

/// Loom needs every run to take the same steps, so there no clock decides anything.
const TIMED: bool = !cfg!(loom);
/// A few microseconds: longer than a round trip between the farthest cores.
const QUICK_POLLS: u32 = if TIMED { 128 } else { 1 };
/// The first sleep on a key, which covers a waker that missed the flag.
const FIRST_SLEEP: Duration = Duration::from_micros(250);
/// A wait's second sleep, and every later one while something may change unannounced. A pool of workers does without the
/// former: there most waits are long, and it would be a second wake-up for every piece of work.
const SLEEP: Duration = Duration::from_millis(16);
/// How often a waiter that stays awake does what follows such a sleep. The coarse clock lags by up to a tick.
const TICK: Duration = Duration::from_millis(12);
/// All later sleeps. They end only so that nothing hangs if a waker is stopped just before it wakes.
const LONG_SLEEP: Duration = Duration::from_secs(1);
/// The same under an interpreter, whose interrupt may come just before a sleep, or with no signal.
const INTERRUPTIBLE_SLEEP: Duration = Duration::from_millis(500);

/// How a handle waits.
///
/// ```
/// use ringshard::{Queue, Wait};
///
/// let receiver = Queue::named("doc-wait").wait(Wait::Spin).receiver()?;
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Spin while traffic is dense, and sleep while it is sparse.
    #[default]
    Adaptive,
    /// Never give up the core. For a process that has one to itself.
    Spin,
}

/// How much work a waiter asks of one poll.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Poll {
    /// In the likeliest place; another poll follows at once.
    Quick,
    /// Everywhere; the caller may sleep or give up next.
    Full,
    /// Everywhere, and also at what seldom changes: who is alive, and whether the segment has its name.
    Probe,
}

pub(crate) struct Waiter {
    event: Arc<EventCount>,
    mode: Wait,
    origin: Origin,
    flag: Arc<Flag>,
    /// Whether the flag is another waiter's, so that setting it does not wake this one.
    obeys_another: bool,
    pacing: Pacing,
    /// Without it, probes are made on a timer.
    liveness: Option<Arc<Liveness>>,
    /// Its news as of the last probe.
    news: u64,
    /// Whether a sleep has timed out since the last probe.
    has_overslept: bool,
    /// On the coarse clock.
    next_probe: Duration,
    /// Counts waits, so that a handle whose waits are all short still probes now and then.
    waits: u8,
    /// A channel's handle has this, and so can wait in epoll.
    polling: Option<Box<Polling>>,
    report: Option<Report>,
    /// For the report: whether what it waits for has been asked for.
    pub is_owed: bool,
    /// An error that was found by a call that could not return it.
    deferred: Option<Box<Error>>,
}

impl Waiter {
    pub fn new(event: EventCount, mode: Wait, origin: Origin) -> Self {
        Self {
            event: Arc::new(event),
            mode,
            origin,
            flag: Arc::default(),
            obeys_another: false,
            pacing: Pacing::new(),
            liveness: None,
            news: 0,
            has_overslept: false,
            next_probe: clock::coarse() + TICK,
            waits: 0,
            polling: None,
            report: None,
            is_owed: false,
            deferred: None,
        }
    }

    /// Lets it rely on a segment's monitor for the news of deaths.
    pub fn hearing(self, liveness: &Arc<Liveness>) -> Self {
        if self.origin.is_here() {
            liveness.subscribe(&self.event, &self.flag);
        }
        Self { liveness: Some(liveness.clone()), ..self }
    }

    /// Shows its long waits to inspectors.
    pub fn reporting(self, report: Report) -> Self {
        Self { report: Some(report), ..self }
    }

    /// Lets it join poll sets.
    pub fn woken_through(self, wake_fifo: WakeFifo) -> Self {
        Self { polling: Some(Box::new(Polling::new(wake_fifo))), ..self }
    }

    fn report(&self) -> Option<&Report> {
        self.report.as_ref().filter(|_| self.origin.is_here())
    }

    fn show_blocked(&self, flags: u64) {
        self.report().inspect(|report| report.begin(flags | if self.is_owed { flag::OWED } else { 0 }));
    }

    pub fn canceller(&self) -> Canceller {
        Canceller { waiters: vec![(self.flag.clone(), self.event.without_pollers())] }
    }

    /// Makes `canceller` end this waiter's waits too, by the end of a sleep.
    pub fn obey(&mut self, canceller: &Canceller) {
        self.flag = canceller.waiters[0].0.clone();
        self.obeys_another = true;
    }

    fn polling(&mut self) -> Result<(&mut Polling, &Arc<Flag>)> {
        let polling = self.polling.as_deref_mut().expect("only a channel's handle waits in epoll");
        if self.origin.is_here() { Ok((polling, &self.flag)) } else { Err(Error::Forked) }
    }

    /// The descriptor that each call that does not wait arms from now on, if it finds nothing.
    pub fn pollable(&mut self) -> Result<BorrowedFd<'_>> {
        let (polling, flag) = self.polling()?;
        polling.own_descriptor(flag)
    }

    /// Makes such calls arm `set` too. With no key, that lasts only until it joins another.
    pub fn join(&mut self, set: &Arc<PollSet>, key: Option<usize>) -> Result<Arc<Entry>> {
        let (polling, flag) = self.polling()?;
        if set.is_here() { polling.join(set, key, flag) } else { Err(Error::Forked) }
    }

    pub fn entry_in(&self, set: &Arc<PollSet>) -> Option<&Arc<Entry>> {
        self.polling.as_ref()?.entry_in(set)
    }

    /// Keeps `error` for the next call, unless that would find it out by itself.
    pub fn defer(&mut self, error: Error) {
        if !matches!(error, Error::Empty | Error::WrongType { .. }) {
            self.deferred = Some(Box::new(error));
        }
    }

    /// Fails if a call with this deadline must not go ahead.
    #[inline]
    pub fn admit(&mut self, deadline: Deadline) -> Result<()> {
        if let Some(error) = self.deferred.take() {
            return Err(*error);
        }
        if !self.origin.is_here() {
            Err(Error::Forked)
        } else if self.flag.is_cancelled.load(Relaxed) && deadline != Deadline::Now {
            Err(Error::Cancelled)
        } else {
            Ok(())
        }
    }

    fn is_monitored(&self, now: Duration) -> bool {
        self.liveness.as_ref().is_some_and(|liveness| liveness.is_monitored(now))
    }

    #[inline]
    pub fn is_probe_due(&self) -> bool {
        if self.has_overslept || self.liveness.as_ref().is_some_and(|liveness| liveness.news() != self.news) {
            return true;
        }
        let now = clock::coarse();
        TIMED && now >= self.next_probe && !self.is_monitored(now)
    }

    /// A full poll, or a probe if one is due.
    pub fn next_poll(&mut self) -> Poll {
        if !self.is_probe_due() {
            return Poll::Full;
        }
        self.news = self.liveness.as_ref().map_or(0, |liveness| liveness.news());
        self.has_overslept = false;
        self.next_probe = clock::coarse() + TICK;
        Poll::Probe
    }

    /// Whether all that the last poll waits for will come with a wake-up.
    fn will_be_woken(&self) -> bool {
        !liveness::take_unannounced() && !self.obeys_another && self.is_monitored(clock::coarse())
    }

    /// Calls `poll` until it finds something or fails. Returns nothing once the deadline has passed.
    #[inline(always)]
    pub fn until<T>(
        &mut self,
        deadline: Deadline,
        mut poll: impl FnMut(Poll) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if self.should_spin(deadline)
            && let Some(found) = spin(
                #[inline(always)]
                || poll(Poll::Quick).transpose(),
            )
        {
            return found.map(Some);
        }
        self.wait(deadline, true, poll)
    }

    /// Whether a wait begins with [`spin`]. For a caller that does the two halves of [`until`](Self::until) itself.
    #[inline(always)]
    pub fn should_spin(&mut self, deadline: Deadline) -> bool {
        self.waits = self.waits.wrapping_add(1);
        deadline != Deadline::Now && self.waits != 0
    }

    /// As [`until`](Self::until), for a wait that is not worth spinning for.
    #[inline(always)]
    pub fn yield_until<T>(
        &mut self,
        deadline: Deadline,
        poll: impl FnMut(Poll) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.wait(deadline, false, poll)
    }

    /// What follows the first spin.
    #[inline(never)]
    pub fn wait<T>(
        &mut self,
        deadline: Deadline,
        may_spin: bool,
        mut poll: impl FnMut(Poll) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if deadline == Deadline::Now {
            return self.poll_once(poll);
        }
        self.show_blocked(if deadline == Deadline::Never { 0 } else { flag::TIMED });
        let mut wait = Waiting::new(deadline, may_spin);
        let found = loop {
            match poll(self.next_poll()) {
                Ok(None) => {}
                found => break found,
            }
            let found = match self.next_step(&mut wait) {
                Ok(Some(Step::Yield)) => {
                    Pacing::yield_now(wait.started + wait.waited);
                    continue;
                }
                Ok(Some(Step::Spin)) => spin(
                    #[inline(always)]
                    || poll(Poll::Quick).transpose(),
                )
                .transpose(),
                Ok(Some(Step::Sleep)) => {
                    let key = self.event.prepare_wait();
                    match poll(self.next_poll()) {
                        Ok(None) => self.sleep(key, &mut wait).map(|()| None),
                        found => found,
                    }
                }
                ended => break ended.map(|_| None),
            };
            if !matches!(found, Ok(None)) {
                break found;
            }
        };
        self.finish(&wait, found.as_ref().err());
        found
    }

    /// What to do after a poll that found nothing. Returns nothing once the deadline has passed.
    fn next_step(&mut self, wait: &mut Waiting) -> Result<Option<Step>> {
        let now = Instant::now();
        self.report().inspect(|report| report.add(now - wait.started - wait.waited));
        wait.waited = now - wait.started;
        if TIMED && (wait.is_signalled || wait.waited >= wait.next_tick) {
            wait.is_signalled = false;
            wait.next_tick = wait.waited + TICK;
            interrupt::check(true)?;
        }
        self.admit(wait.deadline)?;
        Ok(match self.mode {
            _ if wait.waited >= wait.deadline.timeout() => None,
            Wait::Spin => Some(Step::Spin),
            Wait::Adaptive => Some(self.pacing.step(now, wait.waited, wait.may_spin)),
        })
    }

    fn sleep(&mut self, key: WaitKey, wait: &mut Waiting) -> Result<()> {
        self.admit(wait.deadline)?;
        interrupt::check(false)?;
        let is_new_key = wait.last_key.replace(key) != Some(key);
        let longest = if is_new_key && key.may_be_missed() {
            FIRST_SLEEP
        } else if !self.will_be_woken() || wait.waited < SLEEP && !self.event.wakes_one() {
            SLEEP
        } else if interrupt::is_possible() {
            INTERRUPTIBLE_SLEEP
        } else {
            LONG_SLEEP
        };
        let sleep = longest.min(wait.deadline.timeout() - wait.waited);
        match self.event.wait(key, sleep) {
            WokenBy::Change => {}
            WokenBy::Signal => wait.is_signalled = true,
            WokenBy::Timeout => self.has_overslept = sleep >= SLEEP,
        }
        Ok(())
    }

    fn finish(&mut self, wait: &Waiting, error: Option<&Error>) {
        let has_slept = wait.last_key.is_some();
        if let Some(report) = self.report() {
            report.end();
            if has_slept {
                report.add(wait.started.elapsed() - wait.waited);
            }
        }
        self.pacing.finish(wait.started, has_slept);
        if has_slept && error.is_some_and(|error| !matches!(error, Error::Cancelled)) {
            self.event.pass_on();
        }
    }

    /// A call that does not wait. If it finds nothing, it arms the poll sets that the handle is in.
    fn poll_once<T>(&mut self, mut poll: impl FnMut(Poll) -> Result<Option<T>>) -> Result<Option<T>> {
        let found = poll(self.next_poll());
        match &mut self.polling {
            Some(polling) if polling.is_in_any_set() && !matches!(found, Ok(Some(_))) => polling.silence(),
            Some(polling) if polling.is_in_any_set() => {
                self.report().inspect(|report| report.end());
                return found;
            }
            _ => return found,
        }
        let key = self.event.prepare_poll();
        self.flag.set_armed(key);
        let found = found.and_then(|_| poll(self.next_poll()));
        self.arm(key, matches!(found, Ok(None)), found.is_err());
        found
    }

    fn arm(&mut self, key: WaitKey, is_idle: bool, has_failed: bool) {
        // After an error there may be more to report, and its caller need not try again at once.
        let needs_timer = !self.will_be_woken() || has_failed;
        if is_idle {
            self.show_blocked(flag::POLLING);
        }
        let Some(polling) = &mut self.polling else { return };
        if polling.remember(key) && key.may_be_missed() {
            polling.schedule(FIRST_SLEEP, true);
        } else if needs_timer {
            polling.schedule(SLEEP, false);
        }
        if has_failed || self.flag.is_cancelled.load(Relaxed) {
            polling.keep_signalled();
        } else if is_idle {
            polling.arm();
        } else {
            // The wake-up for what it found may just have been silenced.
            polling.schedule(Duration::ZERO, true);
        }
    }
}

/// One call's wait, from its first yield or sleep.
struct Waiting {
    deadline: Deadline,
    may_spin: bool,
    started: Instant,
    /// As of the last step.
    waited: Duration,
    /// When to ask next whether it is interrupted, unless a signal has come.
    next_tick: Duration,
    is_signalled: bool,
    /// The key of the last sleep, once there has been one.
    last_key: Option<WaitKey>,
}

impl Waiting {
    fn new(deadline: Deadline, may_spin: bool) -> Self {
        let (started, waited) = (Instant::now(), Duration::ZERO);
        Self { deadline, may_spin, started, waited, next_tick: TICK, is_signalled: false, last_key: None }
    }
}

/// Polls for a few microseconds.
#[inline(always)]
pub(crate) fn spin<T>(mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    for _ in 0..QUICK_POLLS {
        if let Some(found) = poll() {
            return Some(found);
        }
        // Without this pause, a poll takes the cache line back between the sender's stores.
        std::hint::spin_loop();
    }
    None
}
