//! The poll set of one asyncio loop.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;

use pyo3::prelude::*;
use ringshard::{Selectable, Sender};

use crate::error::Raise;
use crate::process::lock;

#[pyclass(frozen, module = "ringshard._native")]
pub struct Selector(Mutex<ringshard::Selector>);

impl Selector {
    /// Returns whether the handle's next change will bring `key`. If not, its call must be made again.
    pub fn watch(&self, key: usize, handle: &mut dyn Selectable) -> PyResult<bool> {
        lock(&self.0).watch(key, handle).or_raise()
    }

    /// As [`watch`](Self::watch), for room.
    pub fn watch_sender(&self, key: usize, sender: &mut Sender) -> PyResult<bool> {
        lock(&self.0).watch_sender(key, sender).or_raise()
    }
}

#[pymethods]
impl Selector {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Mutex::new(ringshard::Selector::new().or_raise()?)))
    }

    fn fileno(&self) -> i32 {
        lock(&self.0).as_fd().as_raw_fd()
    }

    /// The keys of the ends that have been woken or closed since the last call.
    fn take_woken(&self) -> Vec<usize> {
        lock(&self.0).take_woken()
    }
}
