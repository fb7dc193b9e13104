//! The arrays that lie in a ring. NumPy's flag does not stop a write through a tensor, so none is on the ring's own shared
//! pages, except while it is claimed. They get a private copy of their pages when they must stop changing.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex};

use pyo3::PyResult;
use ringshard::binding::{PrivateCopy, Window};

use crate::memory::{self, Array, Dtype};
use crate::process::{Register, lock};

/// An array of fewer bytes is copied in less time than it takes to map it.
pub const MAPPED_BYTES: usize = 1 << 20;
const MAX_ALIGN: usize = 64;

static VIEWS: Register<RingView> = Register::new();
/// Their copies, from just before a `fork` until just after. Only locked under the GIL.
static COPIES: Mutex<Vec<(PrivateCopy, Arc<RingView>)>> = Mutex::new(Vec::new());

/// What an array in a ring holds.
pub struct RingView {
    bytes: Range<usize>,
    _owner: Box<dyn Any + Send + Sync>,
}

impl RingView {
    /// # Safety
    /// `bytes` are in the data of a ring, which stays mapped while `owner` lives.
    pub unsafe fn new(bytes: *const [u8], owner: impl Any + Send + Sync) -> Arc<Self> {
        let start = bytes.expose_provenance();
        let view = Arc::new(Self { bytes: start..start + bytes.len(), _owner: Box::new(owner) });
        VIEWS.add(Arc::downgrade(&view));
        view
    }

    /// A copy of its pages. Other records on them may be changing, and nothing reads those from the copy.
    pub fn copy(&self) -> PrivateCopy {
        let bytes =
            ptr::slice_from_raw_parts(ptr::with_exposed_provenance(self.bytes.start), self.bytes.len());
        // SAFETY: the owner keeps them mapped.
        unsafe { PrivateCopy::of(bytes) }
    }
}

/// A read-only array over a copy of `owner`'s bytes, aligned as they are. It holds `owner` all the same.
pub fn lend_copy<'py, O: Any + Send + Sync>(
    dtype: &Dtype<'py>,
    shape: &[usize],
    owner: O,
    bytes: impl for<'a> FnOnce(&'a O) -> &'a [u8],
) -> PyResult<Array<'py>> {
    let bytes = bytes(&owner);
    let mut copy = Vec::<u8>::with_capacity(MAX_ALIGN + bytes.len());
    let padding = bytes.as_ptr().addr().wrapping_sub(copy.as_ptr().addr()) % MAX_ALIGN;
    copy.resize(padding, 0);
    copy.extend_from_slice(bytes);
    let values = ptr::slice_from_raw_parts_mut(copy.as_mut_ptr().wrapping_add(padding), bytes.len());
    // SAFETY: a vector's elements stay where they are when it moves, and nothing else reads these.
    unsafe { memory::view(dtype, shape, values, false, (copy, owner)) }
}

/// A read-only array over a private window on the message that `owner` holds. A forked child gets a copy of it.
pub fn lend_window<'py>(
    dtype: &Dtype<'py>,
    shape: &[usize],
    window: Window,
    owner: impl Any + Send + Sync,
) -> PyResult<Array<'py>> {
    let bytes = window.bytes();
    // SAFETY: the window keeps them mapped.
    unsafe { memory::view(dtype, shape, bytes, false, RingView::new(bytes, (window, owner))) }
}

/// The same, for a message in a ring that no other receiver reads.
pub fn lend_record<'py, O: Any + Send + Sync>(
    dtype: &Dtype<'py>,
    shape: &[usize],
    owner: O,
    bytes: impl for<'a> FnOnce(&'a O) -> &'a [u8],
) -> PyResult<Array<'py>> {
    let owner = Arc::new(owner);
    let bytes = bytes(&owner);
    // SAFETY: the bytes are borrowed from the owner, a message, which is never moved or borrowed mutably again.
    unsafe { memory::view(dtype, shape, bytes, false, RingView::new(bytes, owner.clone())) }
}

/// A child's copies must be made before the parent can release their records.
pub fn before_fork() {
    *lock(&COPIES) = VIEWS.alive().into_iter().map(|view| (view.copy(), view)).collect();
}

pub fn after_fork(is_child: bool) {
    let copies = std::mem::take(&mut *lock(&COPIES));
    if is_child {
        // SAFETY: the view is held beside its copy, and no inherited handle touches its ring.
        copies.into_iter().for_each(|(copy, _view)| unsafe { copy.install() });
        VIEWS.clear();
    }
}
