//! An object as an item of a spool: the number of its buffers, the length of its pickle and of each buffer, all as
//! `u64`, and then those.

use std::sync::Mutex;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use ringshard::binding::Item;
use zerocopy::IntoBytes;

use crate::error::Raise;
use crate::memory::{self, Memory};
use crate::process::lock;
use crate::wait::LARGE_BYTES;

/// A pickler that has made a longer pickle has a large memo, which is slow to clear.
const REUSED_PICKLER_BYTES: usize = 4096;

struct Pickler {
    dump: Py<PyAny>,
    clear_memo: Py<PyAny>,
    chunks: Py<PyList>,
    buffers: Py<PyList>,
}

impl Pickler {
    fn new(py: Python<'_>) -> PyResult<Self> {
        let [chunks, buffers] = [(); 2].map(|()| PyList::empty(py));
        let pickler = py.import("ringshard._pickling")?.getattr("Pickler")?.call1((&chunks, &buffers))?;
        let (dump, clear_memo) = (pickler.getattr("dump")?.unbind(), pickler.getattr("clear_memo")?.unbind());
        Ok(Self { dump, clear_memo, chunks: chunks.unbind(), buffers: buffers.unbind() })
    }

    /// The item's lengths, and the parts that follow them.
    fn pickle<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<(Vec<usize>, Vec<Memory<'py>>)> {
        let py = object.py();
        self.dump.call1(py, (object,))?;
        self.clear_memo.call0(py)?;
        let (chunks, buffers) = (self.chunks.bind(py), self.buffers.bind(py));
        let parts = chunks
            .iter()
            .chain(buffers)
            .map(|part| Memory::of_buffer(&part))
            .collect::<PyResult<Vec<_>>>()?;
        let (pickle, rest) = parts.split_at(chunks.len());
        let first = [rest.len(), pickle.iter().map(|chunk| chunk.bytes().len()).sum()];
        let lengths = first.into_iter().chain(rest.iter().map(|buffer| buffer.bytes().len())).collect();
        [chunks, buffers].into_iter().try_for_each(|list| list.del_slice(0, list.len()))?;
        Ok((lengths, parts))
    }
}

/// Whether `object` is a few small built-in values, for which `pickle.dumps` is quicker than our own pickler.
fn is_plain(object: &Bound<'_, PyAny>, budget: &mut usize) -> bool {
    *budget = budget.saturating_sub(1);
    if *budget == 0 {
        false
    } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
        tuple.iter_borrowed().all(|member| is_plain(&member, budget))
    } else if let Ok(list) = object.cast_exact::<PyList>() {
        list.iter().all(|member| is_plain(&member, budget))
    } else if let Ok(dict) = object.cast_exact::<PyDict>() {
        dict.iter().all(|(key, value)| is_plain(&key, budget) && is_plain(&value, budget))
    } else {
        object.is_exact_instance_of::<PyInt>()
            || object.is_exact_instance_of::<PyString>()
            || object.is_exact_instance_of::<PyFloat>()
            || object.is_exact_instance_of::<PyBool>()
            || object.is_none()
            || object.cast_exact::<PyBytes>().is_ok_and(|bytes| bytes.as_bytes().len() < LARGE_BYTES)
    }
}

/// The idle picklers. Only used under the GIL.
#[derive(Default)]
pub struct Picklers(Mutex<Vec<Pickler>>);

impl Picklers {
    /// Hands the parts of `object`'s item to `send`.
    pub fn pickle(
        &self,
        object: &Bound<'_, PyAny>,
        send: impl FnOnce(&[&[u8]]) -> PyResult<()>,
    ) -> PyResult<()> {
        static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = object.py();
        if is_plain(object, &mut 32) {
            let pickle = DUMPS.import(py, "pickle", "dumps")?.call1((object, 5))?.cast_into::<PyBytes>()?;
            return send(&[[0, pickle.as_bytes().len()].as_bytes(), pickle.as_bytes()]);
        }
        let pickler = lock(&self.0).pop();
        let pickler = pickler.map_or_else(|| Pickler::new(py), Ok)?;
        let (lengths, parts) = pickler.pickle(object)?;
        if lengths[1] <= REUSED_PICKLER_BYTES {
            lock(&self.0).push(pickler);
        }
        send(&Vec::from_iter([lengths.as_bytes()].into_iter().chain(parts.iter().map(Memory::bytes))))
    }
}

pub fn unpickle<'py>(py: Python<'py>, mut item: Item<'_>) -> PyResult<Bound<'py, PyAny>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let mut first = [0_usize; 2];
    item.read(first.as_mut_bytes()).or_raise()?;
    let [count, pickle_bytes] = first;
    let mut lengths = vec![0_usize; count.min(item.remaining() / 8 + 1)];
    item.read(lengths.as_mut_bytes()).or_raise()?;
    if lengths.iter().try_fold(pickle_bytes, |sum, len| sum.checked_add(*len)) != Some(item.remaining()) {
        return Err(item.malformed()).or_raise();
    }
    let mut fill = |into: &mut [u8]| {
        if into.len() < LARGE_BYTES { item.read(into) } else { py.detach(|| item.read(into)) }.or_raise()
    };
    let pickle = PyBytes::new_with(py, pickle_bytes, &mut fill)?;
    let mut buffers = Vec::with_capacity(lengths.len());
    for len in lengths {
        let buffer = memory::empty(&numpy::dtype::<u8>(py), &[len])?;
        fill(Memory::of_array(&buffer)?.values_mut()?)?;
        buffers.push(buffer);
    }
    drop(item);
    let loads = LOADS.import(py, "pickle", "loads")?;
    if buffers.is_empty() {
        return loads.call1((pickle,));
    }
    let keywords = PyDict::new(py);
    keywords.set_item(intern!(py, "buffers"), buffers)?;
    loads.call((pickle,), Some(&keywords))
}
