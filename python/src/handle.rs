//! A Rust handle inside a Python object. Threads take turns with it, a forked child opens its own, and it is closed
//! at exit.
//!
//! A `fork` happens under the GIL, so a mutex that is only locked under the GIL is never inherited locked.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use ringshard::{Error, Result};

use crate::error::{Raise, closed};
use crate::wait::{AT_ONCE, blocking, patiently};

/// How often a thread that waits for its turn looks for signals.
const TURN_PATIENCE: Duration = Duration::from_millis(20);
/// How long closing waits for a thread that is inside a call. Its wait ends within 16 ms.
pub const CLOSE_PATIENCE: Duration = Duration::from_millis(250);

static FORKS: AtomicU64 = AtomicU64::new(0);
/// What this process has opened. Only locked under the GIL.
static OPEN: Mutex<Vec<Weak<dyn Close>>> = Mutex::new(Vec::new());

pub trait Close: Send + Sync {
    fn close(&self, py: Python<'_>);
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Differs between a process and its ancestors.
pub fn forks() -> u64 {
    FORKS.load(Relaxed)
}

/// Called in the child of a `fork`.
#[pyfunction]
pub fn forked() {
    FORKS.fetch_add(1, Relaxed);
    lock(&OPEN).clear();
}

/// Closes all that this process has opened, last first, so that its peers do not take its exit for a death.
#[pyfunction]
pub fn close_all(py: Python<'_>) {
    let open = std::mem::take(&mut *lock(&OPEN));
    open.iter().rev().filter_map(Weak::upgrade).for_each(|one| one.close(py));
}

pub fn close_at_exit(one: Weak<dyn Close>) {
    let mut open = lock(&OPEN);
    if open.len() == open.capacity() {
        open.retain(|one| one.strong_count() > 0);
    }
    open.push(one);
}

fn thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

struct Turn<H> {
    idle: Option<Box<H>>,
    /// The thread that has the handle.
    user: Option<usize>,
    waiting: usize,
}

/// One process's handle.
struct Local<H> {
    forks: u64,
    turn: Mutex<Turn<H>>,
    returned: Condvar,
    is_closed: Arc<AtomicBool>,
}

impl<H: Send> Local<H> {
    fn await_return(&self, py: Python<'_>, timeout: Duration) {
        py.detach(|| {
            let mut turn = lock(&self.turn);
            turn.waiting += 1;
            let waited = self.returned.wait_timeout_while(turn, timeout, |turn| turn.user.is_some());
            waited.unwrap_or_else(PoisonError::into_inner).0.waiting -= 1;
        });
    }
}

impl<H: Send> Close for Local<H> {
    fn close(&self, py: Python<'_>) {
        self.is_closed.store(true, Relaxed);
        if self.forks == forks() {
            if lock(&self.turn).user.is_some_and(|user| user != thread()) {
                self.await_return(py, CLOSE_PATIENCE);
            }
            let idle = lock(&self.turn).idle.take();
            py.detach(|| drop(idle));
        }
    }
}

type Open<H> = Box<dyn Fn() -> Result<H> + Send + Sync>;

pub struct Handle<H> {
    /// Only locked under the GIL.
    local: Mutex<Arc<Local<H>>>,
    reopen: Open<H>,
}

impl<H: Send + 'static> Handle<H> {
    /// A handle that a forked child opens again.
    pub fn open(open: impl Fn() -> Result<H> + Send + Sync + 'static) -> PyResult<Self> {
        Ok(Self::with(open().or_raise()?, open))
    }

    /// A handle for which a forked child calls `reopen`.
    pub fn with(value: H, reopen: impl Fn() -> Result<H> + Send + Sync + 'static) -> Self {
        Self { local: Mutex::new(Self::localise(value)), reopen: Box::new(reopen) }
    }

    fn localise(value: H) -> Arc<Local<H>> {
        let turn = Mutex::new(Turn { idle: Some(Box::new(value)), user: None, waiting: 0 });
        let local =
            Arc::new(Local { forks: forks(), turn, returned: Condvar::new(), is_closed: Arc::default() });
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
        let (mut local, mut since) = (lock(&self.local).clone(), None);
        if local.forks != forks() && !local.is_closed.load(Relaxed) {
            local = Self::localise((self.reopen)().or_raise()?);
            *lock(&self.local) = local.clone();
        }
        while !local.is_closed.load(Relaxed) {
            let mut turn = lock(&local.turn);
            if let Some(value) = turn.idle.take() {
                turn.user = Some(thread());
                drop(turn);
                if let (Some(since), Some(timeout)) = (since, timeout) {
                    *timeout = timeout.saturating_sub(Instant::elapsed(&since)).max(Duration::from_nanos(1));
                }
                return Ok(Lent { value: Some(value), local });
            } else if turn.user == Some(thread()) {
                return Err(PyRuntimeError::new_err(
                    "this thread is inside a claim or another call on this handle",
                ));
            }
            drop(turn);
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            match timeout.map_or(TURN_PATIENCE, |timeout| timeout.saturating_sub(waited).min(TURN_PATIENCE)) {
                _ if *timeout == AT_ONCE => return Err(busy()).or_raise(),
                Duration::ZERO => {
                    return Err(Error::timed_out(
                        "timed out waiting for another thread's call on this handle",
                    ))
                    .or_raise();
                }
                patience => local.await_return(py, patience),
            }
            py.check_signals()?;
        }
        Err(closed())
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
        let (value, is_closed) = lent.parts();
        blocking(py, is_closed, || call(value)).or_raise()
    }

    pub fn close(&self, py: Python<'_>) {
        let local = lock(&self.local).clone();
        local.close(py);
    }
}

/// A thread's turn with a handle.
pub struct Lent<H> {
    value: Option<Box<H>>,
    local: Arc<Local<H>>,
}

impl<H: Send> Lent<H> {
    fn parts(&mut self) -> (&mut H, &Arc<AtomicBool>) {
        (self.value.as_mut().expect("taken only on drop"), &self.local.is_closed)
    }

    /// As [`patiently`].
    #[inline]
    pub fn patiently<T: Send>(
        &mut self,
        py: Python<'_>,
        is_quick: bool,
        timeout: Option<Duration>,
        mut call: impl FnMut(&mut H, Option<Duration>) -> Result<T> + Send,
    ) -> PyResult<T> {
        let (value, is_closed) = self.parts();
        patiently(py, is_closed, is_quick, timeout, |timeout| call(value, timeout)).or_raise()
    }
}

impl<H> Deref for Lent<H> {
    type Target = H;

    fn deref(&self) -> &H {
        self.value.as_ref().expect("taken only on drop")
    }
}

impl<H> DerefMut for Lent<H> {
    fn deref_mut(&mut self) -> &mut H {
        self.value.as_mut().expect("taken only on drop")
    }
}

impl<H> Drop for Lent<H> {
    fn drop(&mut self) {
        if self.local.forks == forks() {
            let value = self.value.take().filter(|_| !self.local.is_closed.load(Relaxed));
            let mut turn = lock(&self.local.turn);
            (turn.idle, turn.user) = (value, None);
            if turn.waiting > 0 {
                self.local.returned.notify_all();
            }
        }
    }
}
