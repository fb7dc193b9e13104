//! The waiter: spin, then yield, then sleep, and all along ask whether the peers are alive.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::cancel::Flag;
use super::event_count::WaitKey;
use super::{Canceller, Deadline, EventCount, interrupt};
use crate::sys::{Origin, PollDescriptor, Word, clock};
use crate::{Error, Result};

/// Loom needs every run to take the same steps, so there no clock decides anything.
const TIMED: bool = !cfg!(loom);
/// A few microseconds: longer than a round trip between the farthest cores.
const QUICK_POLLS: u32 = if TIMED { 128 } else { 1 };
/// A wait that is shorter than this is not worth sleeping through. Two wake-ups must fit in it, or
/// two peers that have both fallen asleep would never get back to spinning.
const MAX_YIELDING: Duration = Duration::from_micros(if TIMED { 200 } else { 0 });
/// The first sleep after arming, which covers a waker that missed the event count.
const FIRST_SLEEP: Duration = Duration::from_micros(250);
/// How often the kernel is asked about the peers.
const PROBE_INTERVAL: Duration = Duration::from_millis(12);
/// A little longer, as the coarse clock lags by up to a tick.
pub(crate) const SLEEP: Duration = Duration::from_millis(16);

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
    /// Everywhere, after asking the kernel who is alive.
    Probe,
}

pub(crate) struct Waiter {
    event: EventCount,
    mode: Wait,
    origin: Origin,
    cancelled: Flag,
    /// How long to yield before sleeping. It follows the length of recent waits.
    yielding: Duration,
    /// On the coarse clock.
    next_probe: Duration,
    /// Counts waits, so that a handle whose waits are all short still probes now and then.
    waits: u8,
    /// Once the handle is pollable: its descriptor, and how the event count was last left for it.
    descriptor: Option<(PollDescriptor, Option<WaitKey>)>,
    /// The word in which an inspector sees that this peer is blocked, and the code to store there.
    blocked_on: Option<(Word, u64)>,
    /// An error that was found by a call that could not return it.
    deferred: Option<Box<Error>>,
}

impl Waiter {
    pub fn new(event: EventCount, mode: Wait, origin: Origin) -> Self {
        let next_probe = clock::coarse() + PROBE_INTERVAL;
        Self {
            event,
            mode,
            origin,
            cancelled: Flag::default(),
            yielding: MAX_YIELDING,
            next_probe,
            waits: 0,
            descriptor: None,
            blocked_on: None,
            deferred: None,
        }
    }

    /// Makes long waits store `code` in `word` while they last.
    pub fn reporting(self, word: Word, code: u64) -> Self {
        Self { blocked_on: Some((word, code)), ..self }
    }

    fn show(&self, is_blocked: bool) {
        if let Some((word, code)) = self.blocked_on.as_ref().filter(|_| self.origin.is_here()) {
            word.store(if is_blocked { *code } else { 0 }, Relaxed);
        }
    }

    pub fn canceller(&self) -> Canceller {
        Canceller { waiters: vec![(self.cancelled.clone(), self.event.without_pollers())] }
    }

    /// Makes `canceller` end this waiter's waits too, by the end of a sleep.
    pub fn obey(&mut self, canceller: &Canceller) {
        self.cancelled = canceller.waiters[0].0.clone();
    }

    /// The descriptor that each call that does not wait arms from now on, if it finds nothing.
    pub fn pollable(&mut self, make_wake_fifo: impl FnOnce() -> Result<File>) -> Result<BorrowedFd<'_>> {
        if !self.origin.is_here() {
            return Err(Error::Forked);
        }
        if self.descriptor.is_none() {
            let descriptor = PollDescriptor::new(make_wake_fifo()?)
                .map_err(|cause| Error::io("make a pollable descriptor", cause))?;
            self.descriptor = Some((descriptor, None));
        }
        Ok(self.descriptor.as_ref().expect("just made").0.descriptor())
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
        } else if self.cancelled.load(Relaxed) && deadline != Deadline::Now {
            Err(Error::Cancelled)
        } else {
            Ok(())
        }
    }

    pub fn is_probe_due(&self) -> bool {
        TIMED && clock::coarse() >= self.next_probe
    }

    /// A full poll, with a probe if one is due.
    pub fn next_poll(&mut self) -> Poll {
        if !self.is_probe_due() {
            return Poll::Full;
        }
        self.next_probe = clock::coarse() + PROBE_INTERVAL;
        Poll::Probe
    }

    /// Calls `poll` until it finds something or fails. Returns nothing once the deadline has passed.
    #[inline(always)]
    pub fn until<T>(
        &mut self,
        deadline: Deadline,
        mut poll: impl FnMut(Poll) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.waits = self.waits.wrapping_add(1);
        if deadline != Deadline::Now
            && self.waits != 0
            && let Some(found) = spin(QUICK_POLLS, &mut poll)?
        {
            return Ok(Some(found));
        }
        self.yield_until(deadline, poll)
    }

    /// As [`until`](Self::until), for a wait that is not worth spinning for.
    #[inline(always)]
    pub fn yield_until<T>(
        &mut self,
        deadline: Deadline,
        poll: impl FnMut(Poll) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let found = self.wait(deadline, poll);
        self.show(false);
        found
    }

    #[inline(never)]
    fn wait<T>(
        &mut self,
        deadline: Deadline,
        mut poll: impl FnMut(Poll) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if deadline == Deadline::Now {
            return self.poll_once(poll);
        }
        self.show(true);
        let started = Instant::now();
        // The key of the last sleep, once there has been one.
        let mut slept_on = None;
        let found = loop {
            let effort = self.next_poll();
            if let Some(found) = poll(effort)? {
                break Some(found);
            }
            if effort == Poll::Probe {
                interrupt::check(true)?;
            }
            self.admit(deadline)?;
            let waited = started.elapsed();
            if waited >= deadline.timeout() {
                break None;
            } else if self.mode == Wait::Spin {
                if let Some(found) = spin(8 * QUICK_POLLS, &mut poll)? {
                    break Some(found);
                }
            } else if waited < self.yielding {
                std::thread::yield_now();
            } else {
                let key = self.event.prepare_wait();
                if let Some(found) = poll(Poll::Full)? {
                    break Some(found);
                }
                self.admit(deadline)?;
                interrupt::check(false)?;
                let is_first = slept_on.replace(key) != Some(key);
                let sleep = if is_first && key.may_be_missed() { FIRST_SLEEP } else { SLEEP };
                self.event.wait(key, sleep.min(deadline.timeout() - waited));
            }
        };
        if slept_on.is_some() {
            let waited = started.elapsed();
            self.yielding =
                if waited < MAX_YIELDING { (2 * waited).min(MAX_YIELDING) } else { self.yielding / 4 };
        }
        Ok(found)
    }

    /// A call that does not wait. If it finds nothing, it arms the handle's descriptor.
    fn poll_once<T>(&mut self, mut poll: impl FnMut(Poll) -> Result<Option<T>>) -> Result<Option<T>> {
        let found = poll(self.next_poll());
        let Some((descriptor, last_key)) = &mut self.descriptor else { return found };
        if matches!(found, Ok(Some(_))) {
            return found;
        }
        descriptor.silence();
        let key = Some(self.event.prepare_poll());
        if std::mem::replace(last_key, key) != key {
            descriptor.schedule(FIRST_SLEEP, SLEEP);
        }
        found.and_then(|_| poll(Poll::Full))
    }
}

#[inline(always)]
fn spin<T>(polls: u32, poll: &mut impl FnMut(Poll) -> Result<Option<T>>) -> Result<Option<T>> {
    for _ in 0..polls {
        if let Some(found) = poll(Poll::Quick)? {
            return Ok(Some(found));
        }
        // Without this pause, a poll takes the cache line back between the sender's stores.
        std::hint::spin_loop();
    }
    Ok(None)
}
