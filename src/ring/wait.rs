//! The one way to wait: spin, then yield, then sleep, and all along check that the peers are alive.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::bell::Armed;
use super::{Bell, interrupt};
use crate::sys::sync::AtomicBool;
use crate::sys::{Alarm, Origin, Word, clock};
use crate::{Error, Result};

/// Loom needs every run to take the same steps, so there no clock decides anything.
const TIMED: bool = !cfg!(loom);
/// A few microseconds: longer than a round trip between the farthest cores.
const GLANCES: u32 = if TIMED { 128 } else { 1 };
/// A wait that is shorter than this is not worth sleeping through. Two wake-ups must fit in it, or
/// two peers that have both fallen asleep would never get back to spinning.
const MAX_YIELDING: Duration = Duration::from_micros(if TIMED { 200 } else { 0 });
/// The first sleep after arming, which covers a waker that missed the bell.
const FIRST_SLEEP: Duration = Duration::from_micros(250);
/// How often the kernel is asked about the peers.
const PROBE_INTERVAL: Duration = Duration::from_millis(12);
/// A little longer, as the coarse clock lags by up to a tick.
pub(crate) const SLEEP: Duration = Duration::from_millis(16);

/// Without it a poll takes the cache line back between the sender's stores.
#[inline(always)]
fn pause() {
    std::hint::spin_loop();
}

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

/// How long a call may wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    None,
    For(Duration),
    Endless,
}

impl From<Option<Duration>> for Patience {
    /// A timeout of zero does not wait.
    fn from(timeout: Option<Duration>) -> Self {
        timeout
            .map_or(Self::Endless, |timeout| if timeout.is_zero() { Self::None } else { Self::For(timeout) })
    }
}

/// How hard to look for what is awaited.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Look {
    /// In the likeliest place; another glance follows at once.
    Glance,
    /// Everywhere; the caller may sleep or give up next.
    Thorough,
    /// Everywhere, after asking the kernel who is alive.
    Probe,
}

/// Ends a handle's waits, from another thread or from a signal handler.
///
/// ```
/// use ringshard::{Error, Queue};
///
/// let mut receiver = Queue::named("doc-canceller").receiver()?;
/// let canceller = receiver.canceller();
/// std::thread::spawn(move || canceller.cancel());
/// assert!(matches!(receiver.recv::<[u8]>(), Err(Error::Cancelled)));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Canceller {
    /// Each handle's flag, and the bell on which it sleeps.
    waiters: Vec<(Arc<AtomicBool>, Bell)>,
}

impl Canceller {
    /// Makes the present wait and all later ones fail with [`Error::Cancelled`]. The `try_` calls
    /// go on working. This takes no lock and allocates nothing.
    pub fn cancel(&self) {
        for (cancelled, bell) in &self.waiters {
            // Relaxed: `wake` releases it to the `arm` after which a sleeper checks it.
            cancelled.store(true, Relaxed);
            bell.wake();
        }
    }

    /// Wakes the handle, so that it asks whether it is interrupted.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn nudge(&self) {
        self.waiters.iter().for_each(|(_, bell)| bell.wake());
    }

    pub(crate) fn and(mut self, other: Self) -> Self {
        self.waiters.extend(other.waiters);
        self
    }
}

impl std::fmt::Debug for Canceller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}

pub(crate) struct Waiter {
    bell: Bell,
    mode: Wait,
    origin: Origin,
    cancelled: Arc<AtomicBool>,
    /// How long to yield before sleeping. It follows the length of recent waits.
    yielding: Duration,
    /// On the coarse clock.
    next_probe: Duration,
    /// Counts waits, so that a handle whose waits are all short still probes now and then.
    waits: u8,
    /// Once the handle is pollable: its descriptor, and how the bell was last left for it.
    alarm: Option<(Alarm, Option<Armed>)>,
    /// Where an inspector sees that this peer is blocked, and what it sees.
    sign: Option<(Word, u64)>,
    /// Found by a call that could not return it.
    deferred: Option<Box<Error>>,
}

impl Waiter {
    pub fn new(bell: Bell, mode: Wait, origin: Origin) -> Self {
        let next_probe = clock::coarse() + PROBE_INTERVAL;
        Self {
            bell,
            mode,
            origin,
            cancelled: Arc::default(),
            yielding: MAX_YIELDING,
            next_probe,
            waits: 0,
            alarm: None,
            sign: None,
            deferred: None,
        }
    }

    /// Makes long waits store `code` in `word` while they last.
    pub fn signing(self, word: Word, code: u64) -> Self {
        Self { sign: Some((word, code)), ..self }
    }

    fn show(&self, is_blocked: bool) {
        if let Some((word, code)) = self.sign.as_ref().filter(|_| self.origin.is_here()) {
            word.store(if is_blocked { *code } else { 0 }, Relaxed);
        }
    }

    pub fn canceller(&self) -> Canceller {
        Canceller { waiters: vec![(self.cancelled.clone(), Bell::new(self.bell.word().clone()))] }
    }

    /// Makes `canceller` end this waiter's waits too, by the end of a sleep.
    pub fn obey(&mut self, canceller: &Canceller) {
        self.cancelled = canceller.waiters[0].0.clone();
    }

    /// The descriptor that each call without patience arms from now on, if it finds nothing.
    pub fn pollable(&mut self, fit_doorbell: impl FnOnce() -> Result<File>) -> Result<BorrowedFd<'_>> {
        if !self.origin.is_here() {
            return Err(Error::Forked);
        }
        if self.alarm.is_none() {
            let alarm = Alarm::new(fit_doorbell()?)
                .map_err(|cause| Error::io("make a pollable descriptor", cause))?;
            self.alarm = Some((alarm, None));
        }
        Ok(self.alarm.as_ref().expect("just made").0.descriptor())
    }

    /// Keeps `error` for the next call, unless that would find it out by itself.
    pub fn defer(&mut self, error: Error) {
        if !matches!(error, Error::Empty | Error::WrongType { .. }) {
            self.deferred = Some(Box::new(error));
        }
    }

    /// Fails if a call with this patience must not go ahead.
    #[inline]
    pub fn admit(&mut self, patience: Patience) -> Result<()> {
        if let Some(error) = self.deferred.take() {
            return Err(*error);
        }
        if !self.origin.is_here() {
            Err(Error::Forked)
        } else if self.cancelled.load(Relaxed) && patience != Patience::None {
            Err(Error::Cancelled)
        } else {
            Ok(())
        }
    }

    pub fn is_probe_due(&self) -> bool {
        TIMED && clock::coarse() >= self.next_probe
    }

    /// A thorough look, with a probe if one is due.
    pub fn next_look(&mut self) -> Look {
        if !self.is_probe_due() {
            return Look::Thorough;
        }
        self.next_probe = clock::coarse() + PROBE_INTERVAL;
        Look::Probe
    }

    /// Calls `look` until it finds something or fails. Returns nothing once patience runs out.
    #[inline(always)]
    pub fn until<T>(
        &mut self,
        patience: Patience,
        mut look: impl FnMut(Look) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.waits = self.waits.wrapping_add(1);
        if patience != Patience::None && self.waits != 0 {
            for _ in 0..GLANCES {
                if let Some(found) = look(Look::Glance)? {
                    return Ok(Some(found));
                }
                pause();
            }
        }
        self.yield_until(patience, look)
    }

    /// As [`until`](Self::until), for a wait that is not worth spinning for.
    #[inline(always)]
    pub fn yield_until<T>(
        &mut self,
        patience: Patience,
        look: impl FnMut(Look) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let found = self.persist(patience, look);
        self.show(false);
        found
    }

    #[inline(never)]
    fn persist<T>(
        &mut self,
        patience: Patience,
        mut look: impl FnMut(Look) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let timeout = match patience {
            Patience::None => {
                let found = look(self.next_look());
                let Some((alarm, armed)) = self.alarm.as_mut().filter(|_| !matches!(found, Ok(Some(_))))
                else {
                    return found;
                };
                alarm.silence();
                let now = Some(self.bell.arm(true));
                if std::mem::replace(armed, now) != now {
                    alarm.schedule(FIRST_SLEEP, SLEEP);
                }
                return found.and_then(|_| look(Look::Thorough));
            }
            Patience::For(timeout) => timeout,
            Patience::Endless => Duration::MAX,
        };
        self.show(true);
        let started = Instant::now();
        // How the bell was left for the last sleep, once there has been one.
        let mut slept_on = None;
        let found = 'waiting: loop {
            let effort = self.next_look();
            if let Some(found) = look(effort)? {
                break Some(found);
            } else if effort == Look::Probe {
                interrupt::check(true)?;
            }
            self.admit(patience)?;
            let waited = started.elapsed();
            if waited >= timeout {
                break None;
            } else if self.mode == Wait::Spin {
                for _ in 0..8 * GLANCES {
                    if let Some(found) = look(Look::Glance)? {
                        break 'waiting Some(found);
                    }
                    pause();
                }
            } else if waited < self.yielding {
                std::thread::yield_now();
            } else {
                let armed = self.bell.arm(false);
                if let Some(found) = look(Look::Thorough)? {
                    break Some(found);
                }
                self.admit(patience).and_then(|()| interrupt::check(false))?;
                let is_first = slept_on.replace(armed) != Some(armed);
                let sleep = if is_first && armed.may_be_missed() { FIRST_SLEEP } else { SLEEP };
                self.bell.sleep(armed, sleep.min(timeout - waited));
            }
        };
        if slept_on.is_some() {
            let waited = started.elapsed();
            self.yielding =
                if waited < MAX_YIELDING { (2 * waited).min(MAX_YIELDING) } else { self.yielding / 4 };
        }
        Ok(found)
    }
}
