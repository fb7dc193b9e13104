//! The native half of the Python package `ringshard`. `ringshard/_native.pyi` has its types.

#![allow(missing_debug_implementations, reason = "no Rust program uses this crate")]

mod channel;
mod claimed;
mod codec;
#[path = "../../tools/ringshard/mod.rs"]
mod command;
mod dlpack;
mod error;
mod form;
mod group;
mod handle;
mod item;
mod lease;
mod loader;
mod lookup;
mod memory;
mod pages;
mod pool;
mod process;
mod program;
mod queue;
mod receiver;
mod recording;
mod selector;
mod sender;
mod service;
mod table;
mod wait;
mod words;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

use error::Raise;
use program::own_command;

#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> i32 {
    py.detach(|| command::main(arguments)).into()
}

/// The absolute path of this segment folder, or of the default one.
#[pyfunction]
fn segment_dir(dir: Option<PathBuf>) -> PyResult<PathBuf> {
    Ok(ringshard::inspect::Folder::new(dir.as_deref()).or_raise()?.path().to_owned())
}

#[pyfunction]
fn before_fork(py: Python<'_>) {
    // From this version on, `os.fork` warns if the process has any other thread.
    if py.version_info() >= (3, 12) {
        ringshard::binding::pause_monitors();
    }
    pages::before_fork();
    lease::before_fork();
}

#[pyfunction]
fn after_fork(is_child: bool) {
    is_child.then(process::forked);
    pages::after_fork(is_child);
    lease::after_fork(is_child);
}

#[pyfunction]
fn close_all(py: Python<'_>) {
    process::close_all(py);
    queue::remove_leftovers();
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use super::{
        after_fork, before_fork,
        channel::{MessageType, Options},
        close_all,
        dlpack::read_dlpack,
        group::{Group, LivenessProbe, Mailbox},
        lease::release_inherited_buffers,
        loader::{Link, Parcel, digest, memory_file, stack},
        main,
        pool::{Pool, Records},
        program::set_program,
        queue::Queue,
        queue::prepare_queues_after_fork,
        receiver::{Receiver, Task, WorkReceiver},
        recording::{Recorder, Recording},
        segment_dir,
        selector::Selector,
        sender::{Claim, Sender},
        service::{Caller, Client, Server, set_outcome},
        table::{Optimizer, Supervisor, Table},
        words::{Vectors, train},
    };

    #[pymodule_export]
    const SHARED_BYTES: usize = super::loader::SHARED_BYTES;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
