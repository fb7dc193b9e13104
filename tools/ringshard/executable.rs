//! How the executable starts itself again. The Python package has a way of its own.

use std::os::unix::process::CommandExt;
use std::process::Command;

/// Starts this program again, even if its file has been replaced since.
pub fn own_command() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("ringshard");
    command
}
