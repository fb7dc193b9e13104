//! Resource arithmetic, the ledger and the launcher.

#![cfg(feature = "cli")]

mod arithmetic;
#[path = "../common/mod.rs"]
mod common;
#[path = "../common/dying.rs"]
mod dying;
mod launch;
mod ledger;
#[path = "../../tools/ringshard/bench/naive.rs"]
mod naive;
mod run;

common::roles!(ledger::churn, run::spin);

fn command(folder: &std::path::Path, arguments: &[&str]) -> std::process::Command {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_ringshard"));
    command.env("RINGSHARD_DIR", folder).args(arguments);
    command
}

/// The exit code, the output and the errors.
fn outcome(command: &mut std::process::Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}
