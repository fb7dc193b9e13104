//! The sending end of a queue, a broadcast or a work queue.

use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use ringshard::binding::Window;
use ringshard::{Canceller, Error, OwnedClaim};

use crate::channel::{Options, Settings};
use crate::claimed::Claimed;
use crate::codec::{self, Preamble};
use crate::error::{Raise, invalid, peers};
use crate::handle::{Handle, Lent, Shared};
use crate::memory::{self, Array, Memory};
use crate::pages::MAPPED_BYTES;
use crate::process::lock;
use crate::selector::Selector;
use crate::wait::{AT_ONCE, LARGE_BYTES, seconds};

struct End {
    /// Dropped first: its arrays must be loose before another sender gets the ring.
    claimed: Claimed,
    sender: ringshard::Sender,
}

impl Shared for End {
    fn waker(&self) -> Option<Canceller> {
        Some(self.sender.canceller())
    }
}

#[pyclass(frozen, subclass, module = "ringshard._native")]
pub struct Sender {
    handle: Handle<End>,
    settings: Arc<Settings>,
}

impl Sender {
    /// Sends a message that is made only once there is room for it.
    pub fn send_made<T: ringshard::Message>(
        &self,
        py: Python<'_>,
        mut timeout: Option<Duration>,
        make: impl Fn() -> ringshard::Result<T> + Sync,
    ) -> PyResult<()> {
        self.handle.lend(py, &mut timeout, Error::full)?.call_or_wait(py, true, timeout, |end, timeout| {
            end.claimed.make_way(&end.sender, size_of::<T>());
            let mut claim = match timeout {
                None => end.sender.claim::<T>(),
                AT_ONCE => end.sender.try_claim::<T>(),
                Some(timeout) => end.sender.claim_timeout::<T>(timeout),
            }?;
            *claim = make()?;
            claim.commit();
            Ok(())
        })
    }
}

#[pymethods]
impl Sender {
    #[new]
    fn new(py: Python<'_>, options: &Options) -> PyResult<Self> {
        let settings = options.0.clone();
        let handle =
            Handle::attach(py, move || Ok(End { claimed: Claimed::default(), sender: settings.sender()? }))?;
        Ok(Self { handle, settings: options.0.clone() })
    }

    /// Sends a copy of bytes, an array, a tensor or a `(header, items)`, and waits for room if need be.
    ///
    /// Raises `TimedOut` after `timeout` seconds, or `Full` if that is 0.
    #[pyo3(signature = (message, timeout = None))]
    fn send(&self, py: Python<'_>, message: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<()> {
        let ((preamble, values), mut timeout) = (codec::encode(&self.settings, message)?, seconds(timeout)?);
        let (mut end, values) = (self.handle.lend(py, &mut timeout, Error::full)?, values.bytes());
        end.call_or_wait(py, values.len() < LARGE_BYTES, timeout, |end, timeout| {
            end.claimed.make_way(&end.sender, preamble.bytes(values.len()));
            preamble.write(&mut end.sender, values, timeout)
        })
    }

    /// Makes room for an array in the ring: `with sender.claim(shape, dtype) as array`.
    ///
    /// Write every element. The array is sent when the block ends, unless that raises, and is read-only afterwards.
    /// With a `header` it is the tail of a `Headed` type.
    #[pyo3(signature = (shape, dtype, timeout = None, *, header = None))]
    fn claim(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        header: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Claim> {
        let (py, (dtype, shape, bytes), mut timeout) =
            (shape.py(), codec::requested(shape, dtype)?, seconds(timeout)?);
        let preamble = match header {
            Some(header) => Preamble::of_headed(&self.settings, header, &dtype, &shape)?,
            None => Preamble::of_array(&self.settings, &dtype, &shape)?,
        };
        let (mut end, total) = (self.handle.lend(py, &mut timeout, Error::full)?, preamble.bytes(bytes));
        let claim = end.call_or_wait(py, true, timeout, |end, timeout| {
            end.claimed.make_way(&end.sender, total);
            end.sender.claim_in_place(&preamble.of, total, timeout).map(ringshard::Claim::into_owned)
        })?;
        let End { claimed, sender } = &mut *end;

        let (root, window) = if bytes < MAPPED_BYTES {
            (memory::adopt(py, vec![0_u128; bytes.div_ceil(16)])?, None)
        } else {
            let (root, window) = claimed.array(py, sender, &claim[preamble.prefix.len()..][..bytes])?;
            (root, Some(window))
        };
        let array = codec::shaped(&root, &dtype, &shape)?;
        let (arrays, rows) = ([root, array].map(Bound::unbind), shape.first().copied());
        Ok(Claim(Mutex::new(Some(Open { claim, end, arrays, window, preamble, bytes, rows }))))
    }

    /// Waits until `count` receivers are attached.
    #[pyo3(signature = (count = 1, timeout = None))]
    fn wait_for_receivers(&self, py: Python<'_>, count: usize, timeout: Option<f64>) -> PyResult<()> {
        let timeout = seconds(timeout)?;
        self.handle.call(py, |end| end.sender.wait_for_receivers(count, timeout))
    }

    /// The receivers that are alive now.
    fn peers<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        peers(py, &self.handle.take(py)?.sender.peers())
    }

    /// A descriptor that becomes readable when there may be room. Each time, send with `timeout=0` until `Full`.
    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        Ok(self.handle.take(py)?.sender.pollable().or_raise()?.as_raw_fd())
    }

    fn _watch_room(&self, py: Python<'_>, selector: &Selector, key: usize) -> PyResult<bool> {
        selector.watch_sender(key, &mut self.handle.take(py)?.sender)
    }

    /// Leaves the channel. What was sent still arrives.
    fn close(&self, py: Python<'_>) {
        self.handle.close(py);
    }
}

struct Open {
    /// Dropped first, so that the next thread finds the sender free.
    claim: OwnedClaim<[u8]>,
    end: Lent<End>,
    /// The bytes, which are the base of every view, and the user's array.
    arrays: [Py<numpy::PyUntypedArray>; 2],
    /// Where a large array lies. A small one is copied at the commit.
    window: Option<Arc<Window>>,
    preamble: Preamble,
    /// How much of the array is to be sent, and its first axis if it has one.
    bytes: usize,
    rows: Option<usize>,
}

impl Open {
    fn finish(mut self, py: Python<'_>, commits: bool) -> PyResult<()> {
        let [root, array] = self.arrays.map(|array| array.into_bound(py));
        [&root, &array].into_iter().for_each(memory::freeze);
        let is_mapped = self.window.is_some();
        match self.window {
            Some(window) if commits => window.unshare(),
            Some(_) => self.end.claimed.evict(),
            None => {}
        }
        let mut claim = self.end.sender.resume(self.claim).or_raise()?;
        if commits {
            let memory = Memory::of_array(&root)?;
            self.preamble.fill(&mut claim, if is_mapped { &[] } else { &memory.bytes()[..self.bytes] });
            claim.commit_first(self.preamble.bytes(self.bytes));
        }
        Ok(())
    }
}

/// Room for one array in the ring. Use it in a `with` statement.
#[pyclass(frozen, module = "ringshard._native")]
pub struct Claim(Mutex<Option<Open>>);

#[pymethods]
impl Claim {
    fn __enter__<'py>(&self, py: Python<'py>) -> PyResult<Array<'py>> {
        let array = lock(&self.0).as_ref().map(|open| open.arrays[1].bind(py).clone());
        array.map_or_else(|| invalid("this claim is over"), Ok)
    }

    /// Makes it send only the first `rows` along the first axis.
    fn truncate(&self, rows: isize) -> PyResult<()> {
        let mut open = lock(&self.0);
        let Some(open) = open.as_mut() else { return invalid("this claim is over") };
        match (usize::try_from(rows), open.rows) {
            (Ok(rows), Some(before)) if rows <= before => {
                (open.bytes, open.rows) = (open.bytes / before.max(1) * rows, Some(rows));
                open.preamble.set_len(rows);
                Ok(())
            }
            _ => invalid(format!("a claim of {} rows cannot be cut to {rows}", open.rows.unwrap_or(0))),
        }
    }

    #[pyo3(signature = (kind, *_rest))]
    fn __exit__(&self, kind: &Bound<'_, PyAny>, _rest: &Bound<'_, PyAny>) -> PyResult<()> {
        let open = lock(&self.0).take();
        open.map_or(Ok(()), |open| open.finish(kind.py(), kind.is_none()))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(open) = lock(&self.0).take() {
            let _ = Python::attach(|py| open.finish(py, false));
        }
    }
}
