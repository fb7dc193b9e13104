//! The receiving ends of a queue, a broadcast and a work queue.

use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use ringshard::{Canceller, Error, Received, Selectable, Untyped};

use crate::channel::{Options, Settings};
use crate::codec::Form;
use crate::error::{Raise, invalid, peers};
use crate::handle::{Handle, Shared};
use crate::process::lock;
use crate::selector::Selector;
use crate::wait::seconds;

/// Calls the form of `recv` that suits a timeout.
macro_rules! receive {
    ($end:expr, $timeout:expr) => {
        match $timeout {
            None => $end.recv::<ringshard::Untyped>(),
            Some(std::time::Duration::ZERO) => $end.try_recv(),
            Some(timeout) => $end.recv_timeout(timeout),
        }
    };
}

/// Waits until `try_recv` has a message. A `Received` that is forgotten is handed out again.
macro_rules! next {
    ($py:expr, $end:expr, $timeout:expr) => {
        $end.call_or_wait($py, true, $timeout, |end, timeout| {
            $crate::receiver::receive!(end, timeout).map(std::mem::forget)
        })
        .and_then(|()| $end.try_recv::<ringshard::Untyped>().or_raise())
    };
}
pub(crate) use {next, receive};

impl Shared for ringshard::Receiver {
    fn waker(&self) -> Option<Canceller> {
        Some(self.canceller())
    }
}

impl Shared for ringshard::WorkReceiver {
    fn waker(&self) -> Option<Canceller> {
        Some(self.canceller())
    }
}

#[inline]
pub fn deliver<'py>(
    py: Python<'py>,
    settings: &Settings,
    message: Received<'_, Untyped>,
    copy: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let record = (message.type_id(), message.bytes());
    match Form::of(py, settings, record, |of| message.check(of), || message.type_name()) {
        Ok(form) if copy => form?.copy(py, message.bytes()),
        Ok(form) => form?.view(py, message.keep(), |kept| kept.bytes()),
        Err(unknown) => {
            std::mem::forget(message);
            Err(unknown)
        }
    }
}

#[pyclass(frozen, subclass, module = "ringshard._native")]
pub struct Receiver {
    handle: Handle<ringshard::Receiver>,
    settings: Arc<Settings>,
}

#[pymethods]
impl Receiver {
    #[new]
    fn new(options: &Options) -> PyResult<Self> {
        let settings = options.0.clone();
        Ok(Self { handle: Handle::open(move || settings.receiver())?, settings: options.0.clone() })
    }

    /// Waits for the next message: bytes or an array.
    ///
    /// With `copy=False` it is a read-only memoryview or array in the ring, which reuses nothing past it while it
    /// lives. Raises `TimedOut` after `timeout` seconds, or `Empty` if that is 0; `PeerDied`, once, for a sender
    /// that has died; and `Closed` when no sender is left.
    #[pyo3(signature = (timeout = None, *, copy = true))]
    fn recv<'py>(&self, py: Python<'py>, timeout: Option<f64>, copy: bool) -> PyResult<Bound<'py, PyAny>> {
        let mut timeout = seconds(timeout)?;
        let mut end = self.handle.lend(py, &mut timeout, || Error::Empty)?;
        deliver(py, &self.settings, next!(py, end, timeout)?, copy)
    }

    /// How many messages a lossy receiver has missed.
    #[getter]
    fn missed(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(self.handle.take(py)?.missed())
    }

    /// The senders that are alive now.
    fn peers<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        peers(py, &self.handle.take(py)?.peers())
    }

    /// A descriptor that becomes readable when a message may have come. Each time, call `recv(0)` until `Empty`.
    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        Ok(self.handle.take(py)?.pollable().or_raise()?.as_raw_fd())
    }

    fn _watch(&self, py: Python<'_>, selector: &Selector, key: usize) -> PyResult<bool> {
        selector.watch(key, &mut *self.handle.take(py)?)
    }

    /// Leaves the channel. An array that was received in place keeps this receiver's place until it is gone.
    fn close(&self, py: Python<'_>) {
        self.handle.close(py);
    }
}

#[pyclass(frozen, subclass, module = "ringshard._native")]
pub struct WorkReceiver {
    handle: Handle<ringshard::WorkReceiver>,
    settings: Arc<Settings>,
}

#[pymethods]
impl WorkReceiver {
    #[new]
    fn new(options: &Options) -> PyResult<Self> {
        let settings = options.0.clone();
        Ok(Self {
            handle: Handle::open(move || settings.work_queue().receiver())?,
            settings: options.0.clone(),
        })
    }

    /// Waits for a `Task` that no live receiver holds. The arguments and errors are those of `Receiver.recv`.
    #[pyo3(signature = (timeout = None, *, copy = true))]
    fn recv(&self, py: Python<'_>, timeout: Option<f64>, copy: bool) -> PyResult<Task> {
        let mut timeout = seconds(timeout)?;
        let mut end = self.handle.lend(py, &mut timeout, || Error::Empty)?;
        let task = end.call_or_wait(py, true, timeout, |end, timeout| receive!(end, timeout))?;
        let record = (task.type_id(), task.bytes());
        let form = Form::of(py, &self.settings, record, |of| task.check(of), || task.type_name())?;
        let deliveries = task.deliveries();
        let hold = Arc::new(Hold { task: Some(task), is_done: AtomicBool::new(form.is_err()) });
        let message = match form? {
            form if copy => form.copy(py, hold.bytes())?,
            form => form.view(py, hold.clone(), |hold| hold.bytes())?,
        };
        Ok(Task { open: Mutex::new(Some((hold, message.unbind()))), deliveries })
    }

    /// The senders that are alive now.
    fn peers<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        peers(py, &self.handle.take(py)?.peers())
    }

    /// As `Receiver.fileno`.
    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        Ok(self.handle.take(py)?.pollable().or_raise()?.as_raw_fd())
    }

    fn _watch(&self, py: Python<'_>, selector: &Selector, key: usize) -> PyResult<bool> {
        selector.watch(key, &mut *self.handle.take(py)?)
    }

    /// Leaves the channel.
    fn close(&self, py: Python<'_>) {
        self.handle.close(py);
    }
}

/// Acknowledges its message, or gives it back, when the task and every array in place are gone.
struct Hold {
    task: Option<ringshard::Task<Untyped>>,
    is_done: AtomicBool,
}

impl Hold {
    fn bytes(&self) -> &[u8] {
        self.task.as_ref().expect("taken only on drop").bytes()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(task) = self.task.take_if(|_| *self.is_done.get_mut()) {
            task.ack();
        }
    }
}

/// A message of a work queue that this process holds. Unless it is acknowledged, it is delivered again.
///
/// `with task as message` acknowledges it at the end of the block, and gives it back if that raises. For a message
/// that was received in place, either takes effect once the array is gone.
#[pyclass(frozen, module = "ringshard.channel")]
pub struct Task {
    open: Mutex<Option<(Arc<Hold>, Py<PyAny>)>>,
    /// How often the message has been delivered, this time included.
    #[pyo3(get)]
    deliveries: u32,
}

impl Task {
    fn end(&self, is_done: bool) {
        let open = lock(&self.open).take();
        if let Some((hold, _)) = open {
            hold.is_done.store(is_done, Relaxed);
        }
    }
}

#[pymethods]
impl Task {
    /// The bytes or the array.
    #[getter]
    fn message(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let message = lock(&self.open).as_ref().map(|open| open.1.clone_ref(py));
        message.map_or_else(|| invalid("this task is over"), Ok)
    }

    /// Says that the work is done.
    fn ack(&self) {
        self.end(true);
    }

    fn __enter__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.message(py)
    }

    #[pyo3(signature = (kind, *_rest))]
    fn __exit__(&self, kind: &Bound<'_, PyAny>, _rest: &Bound<'_, PyAny>) {
        self.end(kind.is_none());
    }
}
