//! Ctrl-C, SIGTERM and SIGHUP. They end the command at once, or, while it has something to clean up, set a flag.

use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};

use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, signal_name};

use super::sys::is_ignored;

pub static STOP: AtomicBool = AtomicBool::new(false);
static DEFERRED: AtomicBool = AtomicBool::new(false);
static SIGNAL: AtomicI32 = AtomicI32::new(SIGINT);

/// Catches the signals that end a command, and `more`. A SIGHUP that is ignored, as under `nohup`, stays so.
pub fn catch(more: &[i32]) -> std::io::Result<Signals> {
    // Whoever started this may have ignored it, and then the kernel would discard the children's exit codes.
    if is_ignored(SIGCHLD) {
        signal_hook::flag::register(SIGCHLD, std::sync::Arc::new(AtomicBool::new(false)))?;
    }
    let hang_up = (!is_ignored(SIGHUP)).then_some(&SIGHUP);
    Signals::new([SIGINT, SIGTERM].iter().chain(hang_up).chain(more))
}

pub fn listen() -> anyhow::Result<()> {
    let mut signals = catch(&[])?;
    let listener = std::thread::Builder::new().spawn(move || {
        for signal in &mut signals {
            SIGNAL.store(signal, SeqCst);
            // A second signal does not wait either.
            if STOP.swap(true, SeqCst) || !DEFERRED.load(SeqCst) {
                exit();
            }
        }
    });
    Ok(listener.map(drop).map_err(|cause| ringshard::Error::io("start a thread", cause))?)
}

/// From now on a signal only makes [`check`] fail.
pub fn defer() {
    DEFERRED.store(true, SeqCst);
}

pub fn check() -> ringshard::Result<()> {
    if STOP.load(SeqCst) { Err(ringshard::Error::Cancelled) } else { Ok(()) }
}

/// Says why, and ends by the signal, so that a calling shell stops too.
pub fn exit() -> ! {
    let signal = SIGNAL.load(SeqCst);
    let _ =
        writeln!(std::io::stderr(), "error: interrupted by {}", signal_name(signal).unwrap_or("a signal"));
    let _ = emulate_default_handler(signal);
    std::process::exit(128 + signal)
}
