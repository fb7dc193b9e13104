//! What a data loader's processes send each other: a pickle and its arrays, in a pool's buffers.
//!
//! A message is one buffer. It has a [`Heading`], a `BufferHandle` or a length for each array, the note, the pickle, and then the
//! small arrays. A large array has a buffer of its own, which the receiver keeps.

use std::fs::File;
use std::hash::{BuildHasher, Hasher};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use ringshard::binding::{Arrival, Home};
use ringshard::{BufferHandle, Error, Pool, PoolBuffer, Result};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::error::{Raise, closed, invalid};
use crate::handle::{Handle, Shared};
use crate::lease::Lease;
use crate::memory::{Array, Memory};
use crate::process::lock;
use crate::wait::seconds;

/// A smaller array is copied out by its receiver, so that keeping it holds no page of the pool.
pub const SHARED_BYTES: usize = 128 << 10;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Heading {
    arrays: usize,
    note_bytes: usize,
    pickle_bytes: usize,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Entry {
    bytes: usize,
    /// Only a large array has one.
    handle: BufferHandle,
}

enum Large {
    Copied(PoolBuffer),
    /// It lies in the pool already.
    Leased(Arc<Lease>),
}

/// A message that is ready to be sent, and no longer needs its Python objects.
#[pyclass(frozen, module = "ringshard._native")]
pub struct Parcel(Mutex<Option<Packed>>);

/// The message, and each large array with its index.
type Packed = (PoolBuffer, Vec<(usize, Large)>);

impl Shared for ringshard::binding::Link {}

#[pyclass(frozen, module = "ringshard._native")]
pub struct Link {
    link: Handle<ringshard::binding::Link>,
    /// Only locked under the GIL.
    pool: Mutex<Option<Arc<Pool>>>,
}

fn reopen(descriptor: i32) -> Result<File> {
    let opened = File::options().read(true).write(true).open(format!("/proc/self/fd/{descriptor}"));
    opened.map_err(|cause| Error::io("open a loader's memory", cause))
}

fn malformed() -> Error {
    Error::corrupt("a loader's message is malformed".into())
}

fn buffers<'py>(list: &Bound<'py, PyList>) -> PyResult<Vec<Memory<'py>>> {
    list.iter().map(|part| Memory::of_buffer(&part)).collect()
}

fn copy_of(pool: &Pool, bytes: &[u8]) -> Result<PoolBuffer> {
    let mut buffer = pool.alloc(bytes.len())?;
    buffer.copy_from_slice(bytes);
    Ok(buffer)
}

impl Link {
    fn pool(&self) -> PyResult<Arc<Pool>> {
        let pool = lock(&self.pool).clone();
        pool.ok_or_else(closed)
    }
}

#[pymethods]
impl Link {
    /// `home` is the folder, the name, and perhaps a descriptor. With a `depth` this is the trainer of `number` workers, and
    /// otherwise the worker of that index.
    #[new]
    fn new(
        home: (PathBuf, String, Option<i32>),
        pool: i32,
        number: usize,
        depth: Option<usize>,
    ) -> PyResult<Self> {
        let open = || {
            let (dir, name, file) = home;
            let pool = Pool::named(format!("{name}.pool")).open_in(reopen(pool)?)?;
            let home = Home { dir, name, file: file.map(reopen).transpose()? };
            let link = match depth {
                Some(depth) => ringshard::binding::Link::trainer(home, number, depth)?,
                None => ringshard::binding::Link::worker(home, number)?,
            };
            Ok(Self {
                link: Handle::with(link, || Err(Error::Forked)),
                pool: Mutex::new(Some(Arc::new(pool))),
            })
        };
        open().or_raise()
    }

    fn alloc<'py>(&self, shape: &Bound<'py, PyAny>, dtype: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
        crate::pool::alloc(&*self.pool()?, shape, dtype)
    }

    fn pack(&self, note: &[u8], chunks: &Bound<'_, PyList>, arrays: &Bound<'_, PyList>) -> PyResult<Parcel> {
        let (pool, chunks, arrays) = (self.pool()?, buffers(chunks)?, buffers(arrays)?);
        let (chunks, arrays) = (chunks.iter().map(Memory::bytes), arrays.iter().map(Memory::bytes));
        let heading = Heading {
            arrays: arrays.len(),
            note_bytes: note.len(),
            pickle_bytes: chunks.clone().map(<[u8]>::len).sum(),
        };
        let entries = Vec::from_iter(
            arrays.clone().map(|array| Entry { bytes: array.len(), handle: BufferHandle::new_zeroed() }),
        );
        let small = arrays.clone().filter(|array| array.len() < SHARED_BYTES);
        let parts = [heading.as_bytes(), entries.as_bytes(), note].into_iter().chain(chunks).chain(small);
        let mut message = pool.alloc(parts.clone().map(<[u8]>::len).sum()).or_raise()?;
        let mut rest = &mut message[..];
        parts
            .for_each(|part| rest.split_off_mut(..part.len()).expect("it was counted").copy_from_slice(part));
        let large =
            arrays.enumerate().filter(|(_, array)| array.len() >= SHARED_BYTES).map(|(index, array)| {
                Ok((
                    index,
                    Lease::of(array).map_or_else(
                        || copy_of(&pool, array).map(Large::Copied),
                        |lease| Ok(Large::Leased(lease)),
                    )?,
                ))
            });
        Ok(Parcel(Mutex::new(Some((message, large.collect::<Result<_>>().or_raise()?)))))
    }

    /// An array in the pool goes as it is, unless something here still refers to it.
    fn send(&self, py: Python<'_>, end: usize, parcel: &Parcel) -> PyResult<()> {
        let (pool, mut link) = (self.pool()?, self.link.take(py)?);
        let Some((mut message, large)) = lock(&parcel.0).take() else {
            return invalid("this parcel has been sent");
        };
        let own = |(index, large)| match large {
            Large::Copied(buffer) => Ok((index, buffer)),
            Large::Leased(lease) => Ok((index, lease.into_buffer(|bytes| copy_of(&pool, bytes))?)),
        };
        for (index, buffer) in large.into_iter().map(own).collect::<Result<Vec<_>>>().or_raise()? {
            let entry =
                Entry::mut_from_prefix(&mut message[size_of::<Heading>() + index * size_of::<Entry>()..]);
            entry.expect("a buffer starts on a page").0.handle = pool.give(buffer).or_raise()?;
        }
        link.send(end, &pool, message).or_raise()
    }

    /// Returns nothing after `timeout`. Otherwise it gives the end, and then the note, the pickle and the arrays; or the
    /// process that has gone there.
    fn recv<'py>(
        &self,
        py: Python<'py>,
        awaited: Option<usize>,
        timeout: Option<f64>,
    ) -> PyResult<Option<(usize, Bound<'py, PyAny>)>> {
        let (pool, timeout) = (self.pool()?, seconds(timeout)?);
        let mut link = self.link.take(py)?;
        link.yields = false;
        let found =
            link.call_or_wait(py, true, timeout, |link, limit| match link.recv(&pool, awaited, limit) {
                Err(Error::Empty) if limit == timeout => Ok(None),
                found => found.map(Some),
            })?;
        Ok(match found {
            None => None,
            Some(Arrival::Gone(end, pid)) => Some((end, pid.into_pyobject(py)?.into_any())),
            Some(Arrival::Buffer(end, message)) => Some((end, unpack(py, &pool, &message)?)),
        })
    }

    /// Leaves the loader, but not yet its pool.
    fn hang_up(&self, py: Python<'_>) {
        self.link.close(py);
    }

    /// For the trainer, once the workers have ended. It lets go of all memory but that of the arrays that are alive.
    fn close(&self, py: Python<'_>) {
        self.link.close(py);
        let pool = lock(&self.pool).take();
        py.detach(|| pool.map(|pool| pool.empty()));
    }
}

fn unpack<'py>(py: Python<'py>, pool: &Pool, message: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let (heading, rest) = Heading::ref_from_prefix(message).map_err(|_| malformed()).or_raise()?;
    let (entries, mut rest) =
        <[Entry]>::ref_from_prefix_with_elems(rest, heading.arrays).map_err(|_| malformed()).or_raise()?;
    let mut next = |bytes| rest.split_off(..bytes).ok_or_else(malformed).or_raise();
    let (note, pickle) =
        (PyBytes::new(py, next(heading.note_bytes)?), PyBytes::new(py, next(heading.pickle_bytes)?));
    let (arrays, dtype) = (PyList::empty(py), numpy::dtype::<u8>(py));
    for entry in entries {
        arrays.append(if entry.bytes < SHARED_BYTES {
            crate::form::copy_array(&dtype, &[entry.bytes], next(entry.bytes)?)?
        } else {
            Lease::array(py, pool.take(&entry.handle).or_raise()?)?
        })?;
    }
    Ok((note, pickle, arrays).into_pyobject(py)?.into_any())
}

/// A hash of some buffers, which is the same in every process of one release.
#[pyfunction]
pub fn digest(seed: u64, parts: &Bound<'_, PyList>) -> PyResult<u64> {
    let mut hasher = foldhash::quality::FixedState::with_seed(seed).build_hasher();
    buffers(parts)?.iter().for_each(|part| hasher.write(part.bytes()));
    Ok(hasher.finish())
}

/// Copies arrays into the rows of `out`. Returns false unless all are plain, and have its dtype and its rows' shape.
#[pyfunction]
pub fn stack(arrays: Vec<Bound<'_, PyAny>>, out: &Array<'_>) -> PyResult<bool> {
    let (dtype, mut target) = (out.dtype(), Memory::of_array(out)?);
    let fits =
        |array: &&Array<'_>| array.dtype().is_equiv_to(&dtype) && Some(array.shape()) == out.shape().get(1..);
    let rows = arrays
        .iter()
        .map(|array| array.cast_exact::<PyUntypedArray>().ok().filter(fits).map(Memory::of_array));
    let Some(rows) = rows.collect::<Option<PyResult<Vec<_>>>>().transpose()? else { return Ok(false) };
    if out.shape().first() != Some(&rows.len()) || rows.iter().any(|row| row.overlaps(&target)) {
        return Ok(false);
    }
    let mut rest = target.values_mut::<u8>()?;
    for row in rows.iter().map(Memory::bytes) {
        rest.split_off_mut(..row.len()).expect("the shapes fit").copy_from_slice(row);
    }
    Ok(true)
}

/// The descriptor of a new memfd. Some builds of Python lack the call.
#[pyfunction]
pub fn memory_file() -> PyResult<i32> {
    Ok(std::os::fd::IntoRawFd::into_raw_fd(ringshard::binding::memory_file("ringshard-loader")?))
}
