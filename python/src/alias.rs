//! Arrays that outlive their claim.
//!
//! A claimed array lies in a second mapping of the ring. Before the ring reuses its record, its pages in that
//! mapping are replaced by a private copy, if it is still alive. So it never changes, and cannot change a message.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use std::sync::{Arc, Weak};

use pyo3::prelude::*;
use ringshard::Sender;
use ringshard::binding::Alias;

use crate::memory::{self, Array, Dtype};
use crate::pages::RingView;

/// A record takes less than this beyond its payload.
const RECORD_BYTES: usize = 128;

/// The arrays that one sender has handed out.
#[derive(Default)]
pub struct Claimed {
    alias: Option<Arc<Alias>>,
    /// Oldest first, each with the position of its record.
    views: VecDeque<(Weak<RingView>, u64)>,
}

impl Claimed {
    /// To be called before each attempt to write a message of `bytes`.
    #[inline]
    pub fn make_way(&mut self, sender: &Sender, bytes: usize) {
        while self.views.pop_front_if(|(view, _)| view.strong_count() == 0).is_some() {}
        if let Some((_, oldest)) = self.views.front() {
            let (capacity, tail) = (sender.memory().len() as u64, sender.position());
            let needed = (bytes as u64).min(capacity) + RECORD_BYTES as u64;
            let start =
                if tail % capacity + needed <= capacity { tail } else { tail.next_multiple_of(capacity) };
            if start + needed > oldest + capacity {
                self.evict();
            }
        }
    }

    /// Cuts every array that is still alive loose from the ring.
    pub fn evict(&mut self) {
        for view in self.views.drain(..).filter_map(|(view, _)| view.upgrade()) {
            // SAFETY: it is alive, and later claims get another alias.
            unsafe { view.copy().install() };
            self.alias = None;
        }
    }

    /// A writable array of bytes over the sender's open `claim`.
    pub fn array<'py>(
        &mut self,
        dtype: &Dtype<'py>,
        sender: &Sender,
        claim: *const [u8],
    ) -> PyResult<Array<'py>> {
        let alias = match &mut self.alias {
            Some(alias) => alias,
            none => none.insert(Arc::new(Alias::of(sender.memory())?)),
        };
        let bytes = alias.translate(claim);
        // SAFETY: `translate` checked that they lie in the alias. Rust has no reference to the claim until it is committed.
        unsafe {
            let view = RingView::new(bytes, alias.clone());
            self.views.push_back((Arc::downgrade(&view), sender.position()));
            memory::view(dtype, &[claim.len()], bytes, true, view)
        }
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        self.evict();
    }
}
