//! The receiving ends of a queue, a broadcast and a work queue.

use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use numpy::PyArrayDescrMethods;
use pyo3::prelude::*;
use ringshard::{Canceller, Error, Received, Selectable, Untyped};

use crate::channel::{Options, Settings, Unknown};
use crate::error::{Raise, invalid, peers, raise};
use crate::form::{Form, copy_array};
use crate::handle::{Handle, Shared};
use crate::memory::Array;
use crate::process::lock;
use crate::selector::Selector;
use crate::wait::seconds;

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
    match Form::of(py, settings, &(&message).into(), settings.unknown) {
        Ok(form) if copy => form?.copy(py, message.bytes()),
        Ok(form) => {
            let form = form?;
            form.view(py, form.place(&(&message).into()), message.keep(), |kept| kept.bytes())
        }
        // A `Received` that is forgotten is handed out again.
        Err(unknown) => {
            std::mem::forget(message);
            Err(unknown)
        }
    }
}

#[pyclass(frozen, subclass, module = "ringshard._native")]
pub struct Receiver {
    handle: Handle<ringshard::Receiver>,
    /// That of the last message, or zero.
    stamp_ns: AtomicU64,
    settings: Arc<Settings>,
}

impl Receiver {
    /// Waits for the next message, which must be a `T`, and hands it to `read`.
    pub fn recv_with<T: ringshard::Message, R>(
        &self,
        py: Python<'_>,
        mut timeout: Option<std::time::Duration>,
        read: impl FnOnce(&T) -> ringshard::Result<R>,
    ) -> PyResult<R> {
        let mut end = self.handle.lend(py, &mut timeout, || Error::Empty)?;
        let found = end.call_or_wait(py, true, timeout, |end, timeout| end.find(timeout, |_| false))?;
        // A `Received` that is forgotten is handed out again.
        let message = ManuallyDrop::new(end.take_found(found).or_raise()?);
        let result = message.get::<T>().and_then(read).or_raise()?;
        drop(ManuallyDrop::into_inner(message));
        Ok(result)
    }
}

#[pymethods]
impl Receiver {
    #[new]
    fn new(py: Python<'_>, options: &Options) -> PyResult<Self> {
        let settings = options.0.clone();
        let handle = Handle::attach(py, move || settings.receiver())?;
        Ok(Self { handle, stamp_ns: AtomicU64::new(0), settings: options.0.clone() })
    }

    /// Waits for the next message: bytes or an array.
    ///
    /// With `copy=False` it is a read-only memoryview or array, and the ring reuses nothing past it while it
    /// lives. Raises `TimedOut` after `timeout` seconds, or `Empty` if that is 0; `PeerDied`, once, for a sender
    /// that has died; and `Closed` when no sender is left.
    #[pyo3(signature = (timeout = None, *, copy = true))]
    fn recv<'py>(&self, py: Python<'py>, timeout: Option<f64>, copy: bool) -> PyResult<Bound<'py, PyAny>> {
        let mut timeout = seconds(timeout)?;
        let mut end = self.handle.lend(py, &mut timeout, || Error::Empty)?;
        let found = end.call_or_wait(py, true, timeout, |end, timeout| {
            end.find(timeout, |id| self.settings.skips(id))
        })?;
        let message = end.take_found(found).or_raise()?;
        self.stamp_ns.store(Received::stamp(&message).map_or(0, |stamp| stamp.as_nanos() as u64), Relaxed);
        deliver(py, &self.settings, message, copy)
    }

    /// When the last message from `recv` was committed, by `time.monotonic_ns`, if its sender stamped it.
    #[getter]
    fn stamp_ns(&self) -> Option<u64> {
        Some(self.stamp_ns.load(Relaxed)).filter(|stamp| *stamp != 0)
    }

    /// On a broadcast, the sequence of the next message.
    #[getter]
    fn sequence(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        Ok(self.handle.take(py)?.sequence())
    }

    /// Waits for a message of records or numbers, and returns one array of it and of those of its type that are ready, from
    /// `max` messages or some 16 MiB. A type that the channel was not given is learned from the segment, unless it is skipped.
    #[pyo3(signature = (max = 65536, timeout = None))]
    fn recv_batch<'py>(&self, py: Python<'py>, max: usize, timeout: Option<f64>) -> PyResult<Array<'py>> {
        if max == 0 {
            return invalid("a batch has one message at least");
        }
        let mut timeout = seconds(timeout)?;
        let mut end = self.handle.lend(py, &mut timeout, || Error::Empty)?;
        let found = end.call_or_wait(py, true, timeout, |end, timeout| {
            end.find(timeout, |id| self.settings.skips(id))
        })?;
        let first = ManuallyDrop::new(end.take_found(found).or_raise()?);
        let form = Form::of(py, &self.settings, &(&*first).into(), Unknown::Learn)?;
        let form = form.inspect_err(|_| drop(ManuallyDrop::into_inner(first)))?;
        let Some(dtype) = form.items() else {
            return Err(raise(
                py,
                "WrongType",
                "the next message is no vector of records or numbers\n  take it with `recv`",
                None,
            ));
        };
        let (mut values, item_bytes) = (Vec::new(), dtype.itemsize());
        end.read_run(found, item_bytes, max, &mut values);
        copy_array(dtype, &[values.len() / item_bytes], &values)
    }

    /// Drops all that is unread but each sender's newest message. Returns how many it dropped.
    fn skip_to_latest(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle.take(py)?.skip_to_latest().or_raise()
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
    fn new(py: Python<'_>, options: &Options) -> PyResult<Self> {
        let settings = options.0.clone();
        Ok(Self {
            handle: Handle::attach(py, move || settings.work_queue().receiver())?,
            settings: options.0.clone(),
        })
    }

    /// Waits for a `Task` that no live receiver holds. The arguments and errors are those of `Receiver.recv`.
    #[pyo3(signature = (timeout = None, *, copy = true))]
    fn recv(&self, py: Python<'_>, timeout: Option<f64>, copy: bool) -> PyResult<Task> {
        let mut timeout = seconds(timeout)?;
        let mut end = self.handle.lend(py, &mut timeout, || Error::Empty)?;
        let task = end.call_or_wait(py, true, timeout, |end, timeout| {
            end.recv_unless(timeout, |id| self.settings.skips(id))
        })?;
        let form = Form::of(py, &self.settings, &(&task).into(), self.settings.unknown)?;
        let deliveries = task.deliveries();
        let hold = Arc::new(Hold { task: Some(task), is_done: AtomicBool::new(form.is_err()) });
        let message = match form? {
            form if copy => form.copy(py, hold.bytes())?,
            form => form.view(py, form.place(&hold.task().into()), hold.clone(), |hold| hold.bytes())?,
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
    fn task(&self) -> &ringshard::Task<Untyped> {
        self.task.as_ref().expect("taken only on drop")
    }

    fn bytes(&self) -> &[u8] {
        self.task().bytes()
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
