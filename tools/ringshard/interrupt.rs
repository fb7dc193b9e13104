//! Ctrl-C and SIGTERM. They end the command at once, or, while it has something to clean up, set a flag.

use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level::{emulate_default_handler, signal_name};

pub static STOP: AtomicBool = AtomicBool::new(false);
static DEFERRED: AtomicBool = AtomicBool::new(false);
static SIGNAL: AtomicI32 = AtomicI32::new(SIGINT);

pub fn listen() -> std::io::Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    std::thread::spawn(move || {
        for signal in &mut signals {
            SIGNAL.store(signal, SeqCst);
            // A second signal does not wait either.
            if STOP.swap(true, SeqCst) || !DEFERRED.load(SeqCst) {
                exit();
            }
        }
    });
    Ok(())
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
