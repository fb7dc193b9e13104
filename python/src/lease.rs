//! A pool's buffer under NumPy arrays and tensors. It goes back when the last of them has gone, here and in any child that
//! was forked meanwhile.

#![allow(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;
use ringshard::{BufferHandle, Error, Pool, PoolBuffer, Result};

use crate::memory::{self, Array};
use crate::process::lock;

/// Only locked under the GIL.
static LEASES: Mutex<Leases> =
    Mutex::new(Leases { by_address: BTreeMap::new(), forking: None, waiting: Vec::new() });

struct Leases {
    by_address: BTreeMap<usize, Weak<Lease>>,
    /// The child's end of a socket, during a `fork`.
    forking: Option<UnixStream>,
    /// Buffers that this process is done with, and a child may not be.
    waiting: Vec<(PoolBuffer, Vec<Arc<Child>>)>,
}

/// The parent's end of a socket whose other end a forked child has until it exits or execs. Nothing, if there was no
/// descriptor for one.
struct Child(Option<UnixStream>);

impl Child {
    fn is_alive(&self) -> bool {
        !self.0.as_ref().is_some_and(|mut socket| matches!(socket.read(&mut [0]), Ok(0)))
    }
}

pub struct Lease {
    address: usize,
    len: usize,
    /// Nothing once it has been given.
    buffer: Mutex<Option<PoolBuffer>>,
    children: Mutex<Vec<Arc<Child>>>,
    _mapping: Box<dyn Any + Send + Sync>,
}

fn gone() -> Error {
    Error::Invalid("this array's buffer has been given away already".into())
}

impl Lease {
    /// A writable array of the buffer's bytes.
    pub fn array(py: Python<'_>, mut buffer: PoolBuffer) -> PyResult<Array<'_>> {
        let bytes: *mut [u8] = &mut *buffer;
        let lease = Arc::new(Self {
            address: bytes.addr(),
            len: bytes.len(),
            _mapping: Box::new(buffer.mapping()),
            buffer: Mutex::new(Some(buffer)),
            children: Mutex::default(),
        });
        lock(&LEASES).by_address.insert(lease.address, Arc::downgrade(&lease));
        // SAFETY: the lease keeps the bytes mapped, and Rust only ever copies them, under the GIL.
        unsafe { memory::view(&numpy::dtype::<u8>(py), &[bytes.len()], bytes, true, lease) }
    }

    /// The lease whose buffer is just these bytes.
    pub fn of(bytes: &[u8]) -> Option<Arc<Self>> {
        let found = lock(&LEASES).by_address.get(&bytes.as_ptr().addr())?.upgrade();
        found.filter(|lease| lease.len == bytes.len())
    }

    /// Gives the buffer away from under the arrays, which can then see anything.
    pub fn give(&self, pool: &Pool) -> Result<BufferHandle> {
        let mut buffer = lock(&self.buffer);
        if buffer.as_ref().is_some_and(|buffer| !pool.holds(buffer)) {
            return Err(Error::Invalid("this array is of another Pool object".into()));
        }
        pool.give(buffer.take().ok_or_else(gone)?)
    }

    /// The buffer itself if nothing else can reach it, and otherwise a copy.
    pub fn into_buffer(
        self: Arc<Self>,
        copy: impl FnOnce(&[u8]) -> Result<PoolBuffer>,
    ) -> Result<PoolBuffer> {
        let is_last = Arc::strong_count(&self) == 1 && lock(&self.children).is_empty();
        let mut buffer = lock(&self.buffer);
        match buffer.take_if(|_| is_last) {
            Some(buffer) => Ok(buffer),
            None => copy(buffer.as_deref().ok_or_else(gone)?),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut leases = lock(&LEASES);
        if leases.by_address.get(&self.address).is_some_and(|lease| lease.strong_count() == 0) {
            leases.by_address.remove(&self.address);
        }
        let children = std::mem::take(&mut *lock(&self.children));
        leases.waiting.extend(
            lock(&self.buffer).take().filter(|_| !children.is_empty()).map(|buffer| (buffer, children)),
        );
        // Each look is a system call, so a long list is gone through now and then.
        if leases.waiting.len() <= 8 || leases.waiting.len().is_power_of_two() {
            leases.release();
        }
    }
}

impl Leases {
    fn release(&mut self) {
        self.waiting.retain(|(_, children)| children.iter().any(|child| child.is_alive()));
    }
}

/// Frees the buffers whose children have ended.
#[pyfunction]
pub fn release_inherited_buffers() {
    lock(&LEASES).release();
}

pub fn before_fork() {
    let alive: Vec<_> = lock(&LEASES).by_address.values().filter_map(Weak::upgrade).collect();
    if alive.is_empty() {
        return;
    }
    let pair = UnixStream::pair().and_then(|pair| pair.0.set_nonblocking(true).map(|()| pair));
    let (ours, theirs) = pair.ok().unzip();
    let (child, mut known) = (Arc::new(Child(ours)), BTreeMap::new());
    for lease in &alive {
        let mut children = lock(&lease.children);
        children.retain(|child| *known.entry(Arc::as_ptr(child)).or_insert_with(|| child.is_alive()));
        children.push(child.clone());
    }
    lock(&LEASES).forking = theirs;
}

pub fn after_fork(is_child: bool) {
    let mut leases = lock(&LEASES);
    let theirs = leases.forking.take();
    if is_child {
        std::mem::forget(theirs);
        leases.by_address.clear();
        leases.waiting.clear();
    }
}
