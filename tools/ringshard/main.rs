//! The `ringshard` command, as an executable. The Python package has it too.

#[path = "mod.rs"]
mod command;
mod executable;

use std::process::ExitCode;

use executable::own_command;

fn main() -> ExitCode {
    command::main(std::env::args_os()).into()
}
