//! The arrays that lie in a ring, which get a private copy of their pages when they must stop changing.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex};

use ringshard::binding::PrivateCopy;

use crate::process::{Register, lock};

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
