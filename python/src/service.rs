//! The two ends of a service.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use ringshard::{Canceller, Error, Selectable};

use crate::channel::{Options, Settings};
use crate::codec;
use crate::error::{Raise, peers};
use crate::handle::{Handle, Lent, Shared};
use crate::receiver::{deliver, next};
use crate::selector::Selector;
use crate::wait::{LARGE_BYTES, seconds};

impl Shared for ringshard::Client {
    fn waker(&self) -> Option<Canceller> {
        Some(self.canceller())
    }
}

impl Shared for ringshard::Server {
    fn waker(&self) -> Option<Canceller> {
        Some(self.canceller())
    }
}

#[pyclass(frozen, subclass, module = "ringshard._native")]
pub struct Client {
    handle: Handle<ringshard::Client>,
    settings: Arc<Settings>,
}

impl Client {
    fn request(
        &self,
        message: &Bound<'_, PyAny>,
        mut timeout: Option<Duration>,
    ) -> PyResult<(Lent<ringshard::Client>, u64)> {
        let (py, (preamble, values)) = (message.py(), codec::encode(&self.settings, message)?);
        let (mut end, values) = (self.handle.lend(py, &mut timeout, Error::full)?, values.bytes());
        let id = end.call_or_wait(py, values.len() < LARGE_BYTES, timeout, |end, timeout| {
            end.send_with(|sender| preamble.write(sender, values, timeout))
        })?;
        Ok((end, id.number()))
    }
}

#[pymethods]
impl Client {
    #[new]
    fn new(options: &Options) -> PyResult<Self> {
        let settings = options.0.clone();
        Ok(Self { handle: Handle::open(move || settings.service().client())?, settings: options.0.clone() })
    }

    /// Sends a request and returns its reply. Replies to earlier requests are dropped.
    ///
    /// `timeout` bounds each of the two waits. Raises `PeerDied` or `Closed` if the server has gone.
    #[pyo3(signature = (request, timeout = None, *, copy = true))]
    fn call<'py>(
        &self,
        request: &Bound<'py, PyAny>,
        timeout: Option<f64>,
        copy: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, timeout) = (request.py(), seconds(timeout)?);
        let (mut end, wanted) = self.request(request, timeout)?;
        // Another thread would drop this reply.
        end.yields = false;
        loop {
            let (id, reply) = next!(py, end, timeout)?;
            if id.number() == wanted {
                return deliver(py, &self.settings, reply, copy);
            }
        }
    }

    /// Sends a request, waits only for room, and returns the request's id.
    #[pyo3(signature = (request, timeout = None))]
    fn send(&self, request: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<u64> {
        Ok(self.request(request, seconds(timeout)?)?.1)
    }

    /// Waits for the next reply, and returns its request's id with it. See `Receiver.recv`.
    #[pyo3(signature = (timeout = None, *, copy = true))]
    fn recv<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
        copy: bool,
    ) -> PyResult<(u64, Bound<'py, PyAny>)> {
        let mut timeout = seconds(timeout)?;
        let mut end = self.handle.lend(py, &mut timeout, || Error::Empty)?;
        let (id, reply) = next!(py, end, timeout)?;
        Ok((id.number(), deliver(py, &self.settings, reply, copy)?))
    }

    /// The server, if it is alive now.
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

    fn _watch_room(&self, py: Python<'_>, selector: &Selector, key: usize) -> PyResult<bool> {
        selector.watch_sender(key, self.handle.take(py)?.sender())
    }

    /// Leaves the service.
    fn close(&self, py: Python<'_>) {
        self.handle.close(py);
    }
}

/// Whom a reply is for.
#[pyclass(frozen, module = "ringshard.channel")]
pub struct Caller(ringshard::Caller);

#[pyclass(frozen, subclass, module = "ringshard._native")]
pub struct Server {
    handle: Handle<ringshard::Server>,
    settings: Arc<Settings>,
}

#[pymethods]
impl Server {
    #[new]
    fn new(options: &Options) -> PyResult<Self> {
        let settings = options.0.clone();
        Ok(Self { handle: Handle::open(move || settings.service().server())?, settings: options.0.clone() })
    }

    /// Waits for the next request, and returns its `Caller` with it. See `Receiver.recv`.
    #[pyo3(signature = (timeout = None, *, copy = true))]
    fn recv<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
        copy: bool,
    ) -> PyResult<(Caller, Bound<'py, PyAny>)> {
        let mut timeout = seconds(timeout)?;
        let mut end = self.handle.lend(py, &mut timeout, || Error::Empty)?;
        let (request, replier) = next!(py, end, timeout)?;
        Ok((Caller(replier.caller()), deliver(py, &self.settings, request, copy)?))
    }

    /// Answers a request, in any order. A reply to a client that has gone is dropped.
    #[pyo3(signature = (caller, message, timeout = None))]
    fn reply(&self, caller: &Caller, message: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<()> {
        let (py, mut timeout, (preamble, values)) =
            (message.py(), seconds(timeout)?, codec::encode(&self.settings, message)?);
        let (mut end, values) = (self.handle.lend(py, &mut timeout, Error::full)?, values.bytes());
        end.call_or_wait(py, values.len() < LARGE_BYTES, timeout, |end, timeout| {
            end.replier(caller.0).send_within(timeout, |sender| preamble.write(sender, values, timeout))
        })
    }

    /// The clients that are alive now.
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

    /// Leaves the service.
    fn close(&self, py: Python<'_>) {
        self.handle.close(py);
    }
}
