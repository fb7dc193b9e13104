//! How this process starts the `ringshard` command.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use pyo3::prelude::*;

/// The interpreter, and its arguments for running the command.
static PROGRAM: OnceLock<(PathBuf, Vec<OsString>)> = OnceLock::new();

/// Starts the `ringshard` command, which also serves as a shard or a worker.
pub fn own_command() -> Command {
    let (interpreter, arguments) = PROGRAM.get().expect("set on import");
    let mut command = Command::new(interpreter);
    command.args(arguments);
    command
}

#[pyfunction]
pub fn set_program(interpreter: PathBuf, arguments: Vec<OsString>) {
    let _ = PROGRAM.set((interpreter, arguments));
}
