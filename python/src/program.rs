//! How this process starts the `ringshard` command.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use pyo3::prelude::*;

use crate::process::lock;

/// The interpreter, and its arguments for running the command.
static PROGRAM: Mutex<Option<(PathBuf, Vec<OsString>)>> = Mutex::new(None);

/// Starts the `ringshard` command, which also serves as a shard or a worker.
pub fn own_command() -> Command {
    let (interpreter, arguments) = lock(&PROGRAM).clone().expect("set by whatever starts a process");
    let mut command = Command::new(interpreter);
    command.args(arguments);
    command
}

#[pyfunction]
pub fn set_program(interpreter: PathBuf, arguments: Vec<OsString>) {
    *lock(&PROGRAM) = Some((interpreter, arguments));
}
