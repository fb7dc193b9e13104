//! Waiting for a change that nobody announces, by trying again with exponential back-off.

use std::time::{Duration, Instant};

use super::{Deadline, interrupt};
use crate::Result;

/// Most such waits are for a lock that is held for some microseconds.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
/// A wait ends at most this long after its cause has gone.
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

/// Calls `attempt` until it gives something or fails. Returns nothing once the deadline has passed, and fails with
/// [`Cancelled`](crate::Error::Cancelled) if the thread is [interrupted](interrupt).
pub(crate) fn retry<T>(deadline: Deadline, attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    retry_every(LONGEST_PAUSE, deadline, attempt)
}

/// As [`retry`], for an attempt that is too costly to make so often.
pub(crate) fn retry_every<T>(
    longest_pause: Duration,
    deadline: Deadline,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let started = Instant::now();
    let mut pause = SHORTEST_PAUSE;
    loop {
        if let Some(found) = attempt()? {
            return Ok(Some(found));
        }
        let left = deadline.timeout().saturating_sub(started.elapsed());
        if left.is_zero() {
            return Ok(None);
        }
        interrupt::check(true)?;
        std::thread::sleep(pause.min(left));
        pause = longest_pause.min(2 * pause);
    }
}
