//! The `ringshard` command, as an executable. The Python package has it too.

#[path = "mod.rs"]
mod command;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    command::main(std::env::args_os()).into()
}

/// Starts this program again, even if its file has been replaced since.
fn own_command() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("ringshard");
    command
}
