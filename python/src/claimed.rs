//! Large arrays that outlive their claim.
//!
//! A claimed array lies in a window on the ring, which becomes private at the commit, so that no later write can change the
//! message. Before the ring reuses its record, its pages are replaced by a copy, if it is still alive. So it never changes.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use pyo3::prelude::*;
use ringshard::Sender;
use ringshard::binding::Window;

use crate::memory::{self, Array};
use crate::pages::RingView;

/// A record takes less than this beyond its payload.
const RECORD_BYTES: usize = 128;

/// The arrays that one sender has handed out.
#[derive(Default)]
pub struct Claimed {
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
            // SAFETY: it is alive, and its window is its own.
            unsafe { view.copy().install() };
        }
    }

    /// A writable array of bytes over the sender's open `claim`, and the window that it lies in.
    pub fn array<'py>(
        &mut self,
        py: Python<'py>,
        sender: &Sender,
        claim: *const [u8],
    ) -> PyResult<(Array<'py>, Arc<Window>)> {
        let window = Arc::new(sender.window(claim)?);
        // SAFETY: the window keeps them mapped. Rust has no reference to the claim until it is committed.
        unsafe {
            let view = RingView::new(window.bytes(), window.clone());
            self.views.push_back((Arc::downgrade(&view), sender.position()));
            Ok((memory::view(&numpy::dtype::<u8>(py), &[claim.len()], window.bytes(), true, view)?, window))
        }
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        self.evict();
    }
}
