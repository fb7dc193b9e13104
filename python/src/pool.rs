//! `ringshard.Pool` and `ringshard.SharedList`.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyIterator};
use ringshard::binding::List;
use ringshard::{BufferHandle, Error, PoolBuffer};
use zerocopy::{FromBytes, IntoBytes};

use crate::codec;
use crate::error::{Raise, closed, invalid};
use crate::handle::{Handle, Shared};
use crate::lease::Lease;
use crate::memory::{self, Array, Memory};
use crate::process::{Close, close_at_exit, lock};
use crate::receiver::Receiver;
use crate::sender::Sender;
use crate::wait::{blocking, seconds};

impl Shared for Arc<ringshard::Pool> {}

#[pyclass(frozen, module = "ringshard._native")]
pub struct Pool(Handle<Arc<ringshard::Pool>>);

impl Pool {
    fn get(&self, py: Python<'_>) -> PyResult<Arc<ringshard::Pool>> {
        Ok(self.0.take(py)?.clone())
    }
}

/// The lease that is the whole of an array.
fn lease_of(array: &Array<'_>) -> PyResult<Arc<Lease>> {
    let mut memory = Memory::of_array(array)?;
    let lease = memory.values_mut::<u8>().ok().and_then(|bytes| Lease::of(bytes));
    lease.map_or_else(|| invalid("this array is not the whole of a buffer that this process holds"), Ok)
}

/// A new buffer's array, of this shape and dtype.
pub fn alloc<'py>(
    pool: &ringshard::Pool,
    shape: &Bound<'py, PyAny>,
    dtype: &Bound<'py, PyAny>,
) -> PyResult<Array<'py>> {
    let (py, (dtype, shape, bytes)) = (shape.py(), codec::requested(shape, dtype)?);
    // An empty array has no address by which to find its buffer.
    if bytes == 0 {
        return invalid("a buffer cannot be empty");
    }
    let buffer: PoolBuffer = py.detach(|| pool.alloc(bytes)).or_raise()?;
    codec::shaped(&Lease::array(py, buffer)?, &dtype, &shape)
}

#[pymethods]
impl Pool {
    #[new]
    fn new(name: String, dir: PathBuf, limit: Option<u64>, group_access: bool) -> PyResult<Self> {
        let builder = ringshard::Pool::named(name).dir(dir).group_access(group_access);
        let builder = limit.into_iter().fold(builder, ringshard::PoolBuilder::limit);
        Handle::open(move || builder.open().map(Arc::new)).map(Self)
    }

    fn alloc<'py>(&self, shape: &Bound<'py, PyAny>, dtype: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
        alloc(&*self.get(shape.py())?, shape, dtype)
    }

    fn give(&self, array: &Array<'_>) -> PyResult<Vec<u8>> {
        let handle = lease_of(array)?.give(&*self.get(array.py())?).or_raise()?;
        memory::freeze(array);
        Ok(handle.as_bytes().to_vec())
    }

    fn take<'py>(&self, py: Python<'py>, handle: &[u8]) -> PyResult<Array<'py>> {
        let handle =
            BufferHandle::read_from_bytes(handle).or_else(|_| invalid("these bytes are no handle"))?;
        Lease::array(py, self.get(py)?.take(&handle).or_raise()?)
    }

    fn send(&self, sender: &Sender, array: &Array<'_>, timeout: Option<f64>) -> PyResult<()> {
        let (pool, lease) = (self.get(array.py())?, lease_of(array)?);
        sender.send_made(array.py(), seconds(timeout)?, || lease.give(&pool))?;
        memory::freeze(array);
        Ok(())
    }

    fn recv<'py>(&self, py: Python<'py>, receiver: &Receiver, timeout: Option<f64>) -> PyResult<Array<'py>> {
        let pool = self.get(py)?;
        loop {
            if let Some(buffer) = receiver.recv_with(py, seconds(timeout)?, |handle| pool.try_take(handle))? {
                return Lease::array(py, buffer);
            }
        }
    }

    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        self.0.call(py, |pool| pool.trim())
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}

/// Only locked under the GIL. A forked child reads its parent's mapping.
struct OpenList(Mutex<Option<Arc<List>>>);

impl OpenList {
    fn get(&self) -> PyResult<Arc<List>> {
        let list = lock(&self.0).clone();
        list.ok_or_else(closed)
    }
}

impl Close for OpenList {
    fn close(&self, _py: Python<'_>) {
        lock(&self.0).take();
    }
}

#[pyclass(frozen, module = "ringshard._native")]
pub struct Records(Arc<OpenList>);

#[pymethods]
impl Records {
    /// With `records`, an iterator of bytes, it makes the list if there is none. Otherwise it waits for one.
    #[new]
    fn new(
        py: Python<'_>,
        dir: PathBuf,
        name: &str,
        records: Option<Bound<'_, PyIterator>>,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let timeout = seconds(timeout)?;
        let list = match records {
            None => blocking(py, &Arc::default(), false, || List::open(&dir, name, timeout)),
            Some(mut records) => {
                let mut append = |block: &mut Vec<u8>| {
                    py.check_signals()?;
                    let record = records
                        .next()
                        .transpose()?
                        .map(|record| record.cast_into::<PyBytes>())
                        .transpose()?;
                    PyResult::Ok(record.inspect(|record| block.extend(record.as_bytes())).is_some())
                };
                let next = |block: &mut Vec<u8>| {
                    // Python's exception is raised in place of this error.
                    append(block).map_err(|error| error.restore(py)).map_err(|()| Error::Cancelled)
                };
                List::create(&dir, name, next).inspect(List::populate)
            }
        };
        let open = Arc::new(OpenList(Mutex::new(Some(Arc::new(list.or_raise()?)))));
        close_at_exit(Arc::downgrade(&open) as Weak<_>);
        Ok(Self(open))
    }

    fn __len__(&self) -> PyResult<usize> {
        Ok(self.0.get()?.len())
    }

    fn get<'py>(&self, py: Python<'py>, index: isize) -> PyResult<Bound<'py, PyBytes>> {
        let list = self.0.get()?;
        let index =
            if index < 0 { list.len().checked_add_signed(index) } else { Some(index.cast_unsigned()) };
        let index = index
            .filter(|index| *index < list.len())
            .ok_or_else(|| PyIndexError::new_err("SharedList index out of range"))?;
        let (len, copy) = list.get(index).or_raise()?;
        PyBytes::new_with(py, len, |into| {
            copy(into);
            Ok(())
        })
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}
