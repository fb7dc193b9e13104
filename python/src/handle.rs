//! A Rust handle inside a Python object. Threads take turns with it, in order, and a forked child opens its own.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use ringshard::{Canceller, Error, Result};

use crate::error::{Raise, closed};
use crate::process::{CLOSE_TIMEOUT, Close, close_at_exit, forks, lock};
use crate::wait::{AT_ONCE, Flags, blocking, call_or_wait};

/// How often a thread that waits for its turn looks for signals. A call that cannot wait does wait this long.
const TURN_TIMEOUT: Duration = Duration::from_millis(20);

fn thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

pub trait Shared: Send + 'static {
    /// What wakes it, if it gives up its turn while it waits.
    fn waker(&self) -> Option<Canceller> {
        None
    }
}

struct Turn<H> {
    idle: Option<Box<H>>,
    /// The thread that has the handle.
    user: Option<usize>,
    /// The threads that wait for it.
    line: VecDeque<usize>,
}

impl<H> Turn<H> {
    fn is_for(&self, thread: usize) -> bool {
        self.user.is_none() && self.line.front().is_none_or(|first| *first == thread)
    }
}

/// One process's handle.
struct Local<H> {
    forks: u64,
    turn: Mutex<Turn<H>>,
    changed: Condvar,
    flags: Arc<Flags>,
    /// Gone once it is closed, since it keeps the segment mapped.
    waker: Mutex<Option<Canceller>>,
}

impl<H: Send> Local<H> {
    fn is_closed(&self) -> bool {
        self.flags.is_closed.load(Relaxed)
    }

    fn nudge(&self) {
        lock(&self.waker).iter().for_each(Canceller::nudge);
    }

    fn await_turn(&self, py: Python<'_>, timeout: Duration, is_over: impl Fn(&Turn<H>) -> bool + Send) {
        py.detach(move || {
            drop(self.changed.wait_timeout_while(lock(&self.turn), timeout, |turn| !is_over(turn)))
        });
    }

    #[inline]
    fn try_take(&self) -> Option<Box<H>> {
        let mut turn = lock(&self.turn);
        let value = turn.is_for(thread()).then(|| turn.idle.take())??;
        turn.user = Some(thread());
        Some(value)
    }

    /// Waits in line, and takes the time from `timeout`. `busy` is the error of a call that cannot wait.
    #[cold]
    fn queue_up(
        &self,
        py: Python<'_>,
        timeout: &mut Option<Duration>,
        busy: fn() -> Error,
        is_new: bool,
    ) -> PyResult<Box<H>> {
        let (me, started) = (thread(), Instant::now());
        {
            let mut turn = lock(&self.turn);
            if turn.user == Some(me) || turn.line.contains(&me) {
                return Err(PyRuntimeError::new_err(
                    "this thread is inside a claim or another call on this handle",
                ));
            }
            turn.line.push_back(me);
        }
        let counts = &[&self.flags.waiting, &self.flags.newcomers][..1 + usize::from(is_new)];
        counts.iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
        is_new.then(|| self.nudge());
        let limit = if *timeout == AT_ONCE { TURN_TIMEOUT } else { timeout.unwrap_or(Duration::MAX) };
        let taken = loop {
            let left = limit.saturating_sub(started.elapsed());
            self.await_turn(py, left.min(TURN_TIMEOUT), |turn| turn.is_for(me));
            if self.is_closed() {
                break Err(closed());
            } else if let Some(value) = self.try_take() {
                break Ok(value);
            } else if left.is_zero() {
                let late = || Error::timed_out("timed out waiting for another thread's call on this handle");
                break Err(if *timeout == AT_ONCE { busy() } else { late() }).or_raise();
            } else if let Err(error) = py.check_signals() {
                break Err(error);
            }
        };
        counts.iter().for_each(|count| _ = count.fetch_sub(1, Relaxed));
        lock(&self.turn).line.retain(|other| *other != me);
        self.changed.notify_all();
        spend(timeout, started);
        taken
    }

    #[inline]
    fn give_back(&self, value: Box<H>) {
        let value = Some(value).filter(|_| !self.is_closed());
        let mut turn = lock(&self.turn);
        (turn.idle, turn.user) = (value, None);
        if !turn.line.is_empty() || turn.idle.is_none() {
            self.changed.notify_all();
        }
    }
}

/// Takes the time since `started` from a timeout, which stays above zero if it was.
fn spend(timeout: &mut Option<Duration>, started: Instant) {
    if let Some(timeout) = timeout.as_mut().filter(|timeout| !timeout.is_zero()) {
        *timeout = timeout.saturating_sub(started.elapsed()).max(Duration::from_nanos(1));
    }
}

impl<H: Send> Close for Local<H> {
    fn close(&self, py: Python<'_>) {
        self.flags.is_closed.store(true, Relaxed);

        if self.forks == forks() {
            if lock(&self.turn).user.is_some_and(|user| user != thread()) {
                self.nudge();
                self.await_turn(py, CLOSE_TIMEOUT, |turn| turn.user.is_none());
            }
            let taken = (lock(&self.waker).take(), lock(&self.turn).idle.take());
            py.detach(|| drop(taken));
        }
    }
}

pub struct Handle<H> {
    /// Only locked under the GIL.
    local: Mutex<Arc<Local<H>>>,
    reopen: Box<dyn Fn() -> Result<H> + Send + Sync>,
}

impl<H: Shared> Handle<H> {
    /// A handle that a forked child opens again.
    pub fn open(open: impl Fn() -> Result<H> + Send + Sync + 'static) -> PyResult<Self> {
        Ok(Self::with(open().or_raise()?, open))
    }

    /// As [`open`](Self::open), for one that may wait for its place.
    pub fn attach(py: Python<'_>, open: impl Fn() -> Result<H> + Send + Sync + 'static) -> PyResult<Self> {
        Ok(Self::with(blocking(py, &Arc::default(), false, &open).or_raise()?, open))
    }

    /// A handle for which a forked child calls `reopen`.
    pub fn with(value: H, reopen: impl Fn() -> Result<H> + Send + Sync + 'static) -> Self {
        Self { local: Mutex::new(Self::localise(value)), reopen: Box::new(reopen) }
    }

    fn localise(value: H) -> Arc<Local<H>> {
        let waker = Mutex::new(value.waker());
        let turn = Mutex::new(Turn { idle: Some(Box::new(value)), user: None, line: VecDeque::new() });
        let local =
            Arc::new(Local { forks: forks(), turn, changed: Condvar::new(), flags: Arc::default(), waker });
        close_at_exit(Arc::downgrade(&local) as Weak<_>);
        local
    }

    /// Waits for this thread's turn, and takes the time from `timeout`. `busy` is the error of a call that cannot wait.
    #[inline]
    pub fn lend(
        &self,
        py: Python<'_>,
        timeout: &mut Option<Duration>,
        busy: fn() -> Error,
    ) -> PyResult<Lent<H>> {
        let mut local = lock(&self.local).clone();
        if local.is_closed() {
            return Err(closed());
        } else if local.forks != forks() {
            local = Self::localise((self.reopen)().or_raise()?);
            *lock(&self.local) = local.clone();
        }
        let value = local.try_take().map_or_else(|| local.queue_up(py, timeout, busy, true), Ok)?;
        Ok(Lent { value: Some(value), local, yields: true })
    }

    /// As [`lend`](Self::lend), for as long as it takes.
    pub fn take(&self, py: Python<'_>) -> PyResult<Lent<H>> {
        self.lend(py, &mut None, || Error::Empty)
    }

    /// Runs `call` on the handle, without the GIL.
    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut H) -> Result<T> + Send,
    ) -> PyResult<T> {
        let mut lent = self.take(py)?;
        let (value, flags) = lent.parts();
        blocking(py, flags, false, || call(value)).or_raise()
    }

    pub fn close(&self, py: Python<'_>) {
        let local = lock(&self.local).clone();
        local.close(py);
    }
}

/// A thread's turn with a handle.
pub struct Lent<H: Send> {
    /// Gone only after a call has failed.
    value: Option<Box<H>>,
    local: Arc<Local<H>>,
    /// Whether a wait lets other threads have turns.
    pub yields: bool,
}

impl<H: Send> Lent<H> {
    fn parts(&mut self) -> (&mut H, &Arc<Flags>) {
        (self.value.as_mut().expect("not used after a failure"), &self.local.flags)
    }

    /// As [`call_or_wait`]. `call` may be made several times, with other threads' calls between.
    #[inline]
    pub fn call_or_wait<T: Send>(
        &mut self,
        py: Python<'_>,
        is_quick: bool,
        mut timeout: Option<Duration>,
        mut call: impl FnMut(&mut H, Option<Duration>) -> Result<T> + Send,
    ) -> PyResult<T> {
        loop {
            let (yields, started) = (self.yields, timeout.map(|_| Instant::now()));
            let (value, flags) = self.parts();
            match call_or_wait(py, flags, yields, is_quick, timeout, |timeout| call(value, timeout)) {
                Err(Error::Cancelled) if !PyErr::occurred(py) && !self.local.is_closed() => {}
                done => return done.or_raise(),
            }
            started.into_iter().for_each(|started| spend(&mut timeout, started));
            self.value.take().into_iter().for_each(|value| self.local.give_back(value));
            self.value = Some(self.local.queue_up(py, &mut timeout, || Error::Empty, false)?);
        }
    }
}

impl<H: Send> Deref for Lent<H> {
    type Target = H;

    fn deref(&self) -> &H {
        self.value.as_ref().expect("not used after a failure")
    }
}

impl<H: Send> DerefMut for Lent<H> {
    fn deref_mut(&mut self) -> &mut H {
        self.parts().0
    }
}

impl<H: Send> Drop for Lent<H> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take().filter(|_| self.local.forks == forks()) {
            self.local.give_back(value);
        }
    }
}
