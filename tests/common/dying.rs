//! A process that dies as soon as it starts.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

/// A command that dies at once of this signal, such as `HUP`.
pub fn dying_of(signal: &str) -> Command {
    // Under `nohup` the child would inherit that SIGHUP is ignored. A handler is not inherited.
    signal_hook::flag::register(signal_hook::consts::SIGHUP, Arc::new(AtomicBool::new(false))).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", &format!("kill -{signal} $$")]);
    command
}
