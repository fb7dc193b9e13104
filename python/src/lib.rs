//! The native half of the Python package `ringshard`. `ringshard/_native.pyi` has its types.

#![allow(missing_debug_implementations, reason = "no Rust program uses this crate")]

mod alias;
mod channel;
mod codec;
#[path = "../../tools/ringshard/mod.rs"]
mod command;
mod error;
mod group;
mod handle;
mod item;
mod memory;
mod pages;
mod process;
mod queue;
mod receiver;
mod sender;
mod service;
mod table;
mod wait;
mod words;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use pyo3::prelude::*;

use error::Raise;

/// The interpreter, and its arguments for running the command.
static PROGRAM: OnceLock<(PathBuf, Vec<OsString>)> = OnceLock::new();

/// Starts the `ringshard` command, which also serves as a shard or a worker.
fn own_command() -> Command {
    let (interpreter, arguments) = PROGRAM.get().expect("set on import");
    let mut command = Command::new(interpreter);
    command.args(arguments);
    command
}

#[pyfunction]
fn set_program(interpreter: PathBuf, arguments: Vec<OsString>) {
    let _ = PROGRAM.set((interpreter, arguments));
}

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
fn before_fork() {
    pages::before_fork();
}

#[pyfunction]
fn after_fork(is_child: bool) {
    is_child.then(process::forked);
    pages::after_fork(is_child);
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
        group::{Group, LivenessProbe},
        main,
        queue::{Queue, sweep_queues},
        receiver::{Receiver, Task, WorkReceiver},
        segment_dir,
        sender::{Claim, Sender},
        service::{Caller, Client, Server},
        set_program,
        table::{Optimizer, Supervisor, Table},
        words::{Vectors, train},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
