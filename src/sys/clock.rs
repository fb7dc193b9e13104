//! Clocks that all processes of a host share, unless they are in different time namespaces.

use std::time::Duration;

use nix::time::ClockId;

/// Monotonic time as of the last scheduler tick (1 to 10 ms ago). It makes no system call.
pub(crate) fn coarse() -> Duration {
    ClockId::CLOCK_MONOTONIC_COARSE.now().expect("Linux has had this clock since 2.6.32").into()
}

/// [`monotonic`], in nanoseconds.
pub(crate) fn monotonic_ns() -> u64 {
    monotonic().as_nanos() as u64
}

/// Monotonic time.
pub(crate) fn monotonic() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().expect("Linux has always had this clock").into()
}
