//! The two ends of a service.

use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use ringshard::binding::{Found, expiry};
use ringshard::{Canceller, Error, Selectable};

use crate::channel::{Options, Settings};
use crate::codec;
use crate::error::{Raise, invalid, peers};
use crate::handle::{Handle, Lent, Shared};
use crate::receiver::deliver;
use crate::selector::Selector;
use crate::wait::{AT_ONCE, LARGE_BYTES, seconds};

struct End {
    client: ringshard::Client,
    /// The request of an asynchronous call that has had no reply.
    pending: Option<Found>,
}

impl End {
    /// Returns whether a server may have taken the pending request.
    fn withdraw(&mut self) -> bool {
        self.pending.take().is_some_and(|sent| !self.client.withdraw_found(sent))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl Deref for End {
    type Target = ringshard::Client;

    fn deref(&self) -> &Self::Target {
        &self.client
    }
}

impl DerefMut for End {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.client
    }
}

impl Shared for End {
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
    handle: Handle<End>,
    settings: Arc<Settings>,
}

/// The shorter of two timeouts.
fn within(timeout: Option<Duration>, limit: Option<Duration>) -> Option<Duration> {
    // A call that has expired is late, and not one that was not to wait.
    timeout.into_iter().chain(limit.map(|limit| limit.max(Duration::from_nanos(1)))).min()
}

/// Tells the exception that ended a call what has become of its request.
#[pyfunction]
pub fn set_outcome(error: &Bound<'_, PyAny>, may_be_served: bool) -> PyResult<()> {
    let note = if may_be_served {
        "The request was perhaps served."
    } else {
        "The request was not served, and will not be."
    };
    error.setattr("may_be_served", may_be_served)?;
    error.call_method1("add_note", (note,)).map(drop)
}

fn with_outcome(py: Python<'_>, error: PyErr, may_be_served: bool) -> PyErr {
    let _ = set_outcome(error.value(py), may_be_served);
    error
}

impl Client {
    fn request(
        &self,
        message: &Bound<'_, PyAny>,
        timeout: Option<Duration>,
        expires_in: Option<Duration>,
        is_call: bool,
    ) -> PyResult<(Lent<End>, Found)> {
        let (expiry, mut timeout) = (expires_in.map(expiry), within(timeout, expires_in));
        let (py, (preamble, values)) = (message.py(), codec::encode(&self.settings, message)?);
        if expiry.is_some() && preamble.forwarded.is_some() {
            return invalid("a message that is forwarded cannot expire");
        }
        let (mut end, values) = (self.handle.lend(py, &mut timeout, Error::full)?, values.bytes());
        let bytes = preamble.bytes(values.len());
        let sent = end.call_or_wait(py, values.len() < LARGE_BYTES, timeout, |end, timeout| {
            is_call.then(|| end.begin_call()).transpose()?;
            match expiry {
                Some(expiry) => end.send_until(&preamble.of, bytes, expiry, timeout, |payload| {
                    preamble.fill(payload, values)
                }),
                None => {
                    preamble.write(end.sender(), values, timeout).map(|()| end.sent(preamble.id(), bytes))
                }
            }
        })?;
        if is_call {
            end.await_only(sent);
        }
        Ok((end, sent))
    }
}

#[pymethods]
impl Client {
    #[new]
    fn new(py: Python<'_>, options: &Options) -> PyResult<Self> {
        let settings = options.0.clone();
        Ok(Self {
            handle: Handle::attach(py, move || {
                Ok(End { client: settings.service().client()?, pending: None })
            })?,
            settings: options.0.clone(),
        })
    }

    /// Sends a request and returns its reply. Replies to earlier requests are dropped.
    ///
    /// `timeout` bounds each of the two waits. Raises `PeerDied` or `Closed` if the server has gone. A call that raises is
    /// withdrawn, and the exception's `may_be_served` says whether a server had taken it. After `expires_in` seconds the call
    /// times out, and no server takes the request, even if this process is stopped or dead.
    #[pyo3(signature = (request, timeout = None, *, copy = true, expires_in = None))]
    fn call<'py>(
        &self,
        request: &Bound<'py, PyAny>,
        timeout: Option<f64>,
        copy: bool,
        expires_in: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, timeout, expires_in) = (request.py(), seconds(timeout)?, seconds(expires_in)?);
        let started = expires_in.map(|_| Instant::now());
        let (mut end, sent) = self
            .request(request, timeout, expires_in, true)
            .map_err(|error| with_outcome(py, error, false))?;
        let left =
            expires_in.zip(started).map(|(expires_in, started)| expires_in.saturating_sub(started.elapsed()));
        // Another thread would drop this reply.
        end.yields = false;
        match end.call_or_wait(py, true, within(timeout, left), |end, timeout| end.find(timeout)) {
            Ok(found) => {
                let reply = end
                    .take_found(found)
                    .or_raise()
                    .and_then(|(_, reply)| deliver(py, &self.settings, reply, copy));
                reply.map_err(|error| with_outcome(py, error, true))
            }
            Err(error) => Err(with_outcome(py, error, !end.withdraw_found(sent))),
        }
    }

    /// Sends a request, waits only for room, and returns the request's id. No server takes it after `expires_in` seconds.
    #[pyo3(signature = (request, timeout = None, *, expires_in = None))]
    fn send(
        &self,
        request: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        expires_in: Option<f64>,
    ) -> PyResult<u64> {
        Ok(self.request(request, seconds(timeout)?, seconds(expires_in)?, false)?.1.id())
    }

    fn _begin_call(&self, request: &Bound<'_, PyAny>, expires_in: Option<f64>) -> PyResult<u64> {
        let (mut end, sent) = self.request(request, AT_ONCE, seconds(expires_in)?, true)?;
        end.pending = Some(sent);
        Ok(sent.id())
    }

    /// Withdraws its request if need be. Returns whether that may have been served.
    fn _end_call(&self, py: Python<'_>, is_answered: bool) -> bool {
        self.handle
            .take(py)
            .ok()
            .is_none_or(|mut end| end.pending.take_if(|_| is_answered).is_some() || end.withdraw())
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
        let found = end.call_or_wait(py, true, timeout, |end, timeout| end.find(timeout))?;
        let (id, reply) = end.take_found(found).or_raise()?;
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
        selector.watch(key, &mut self.handle.take(py)?.client)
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

#[pymethods]
impl Caller {
    /// Whether an earlier server took this request, and so may have carried it out.
    #[getter]
    fn redelivered(&self) -> bool {
        self.0.is_redelivered()
    }
}

#[pyclass(frozen, subclass, module = "ringshard._native")]
pub struct Server {
    handle: Handle<ringshard::Server>,
    settings: Arc<Settings>,
}

#[pymethods]
impl Server {
    #[new]
    fn new(py: Python<'_>, options: &Options) -> PyResult<Self> {
        let settings = options.0.clone();
        Ok(Self {
            handle: Handle::attach(py, move || settings.service().server())?,
            settings: options.0.clone(),
        })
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
        let (found, caller) = end.call_or_wait(py, true, timeout, |end, timeout| {
            end.find(timeout, |message| self.settings.skips_or_refuses(message))
        })?;
        Ok((Caller(caller), deliver(py, &self.settings, end.take_found(found, caller).or_raise()?, copy)?))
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
