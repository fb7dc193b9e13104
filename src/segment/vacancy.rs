//! Waiting for a place in a segment. A slot's lock outlasts its peer's death by as long as the kernel takes to free that
//! process's memory, so whoever finds no place waits for those that are about to come free.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::Segment;
use super::layout::Status;
use crate::Result;
use crate::sys::process;
use crate::sys::robust::Owner;
use crate::wait::{Deadline, retry, retry_every};

/// A peer says that it has closed a moment before it unlocks.
pub(super) const UNLOCK_TIMEOUT: Duration = Duration::from_millis(100);
/// For a signal to take effect in a process that cannot be seen.
const SIGNAL_TIMEOUT: Duration = Duration::from_millis(20);
/// For a process to give back its memory, or to dump its core.
const EXIT_TIMEOUT: Duration = Duration::from_secs(120);

impl Segment {
    /// Calls `attempt` until it gives something: for `timeout`, and beyond that while a peer in `slots` is leaving.
    pub fn await_place<T>(
        &self,
        slots: &Range<usize>,
        timeout: Duration,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if let Some(found) = attempt()? {
            return Ok(Some(found));
        }
        let started = Instant::now();
        // Each attempt asks the kernel about every slot.
        let longest_pause = Duration::from_micros(2000.max(50 * slots.len() as u64));
        let found = retry_every(longest_pause, Deadline::Never, || {
            // Before the attempt, since a peer that has gone by then no longer looks as if it were leaving.
            let waited = started.elapsed();
            let is_last = waited >= timeout && slots.clone().all(|slot| waited >= self.time_to_leave(slot));
            Ok(attempt()?.map(Some).or(is_last.then_some(None)))
        })?;
        Ok(found.flatten())
    }

    /// If the peer in `slot` is dying, waits for it to go, and marks it.
    pub fn await_if_dying(&self, slot: usize) -> Result<()> {
        if self.time_to_leave(slot) == EXIT_TIMEOUT {
            let state = self.state(slot);
            let has_gone = || Ok((self.state(slot) != state || !self.is_locked(slot)?).then_some(()));
            retry(Deadline::After(EXIT_TIMEOUT), has_gone)?;
        }
        self.probe(&(slot..slot + 1))
    }

    fn time_to_leave(&self, slot: usize) -> Duration {
        let identity = self.peers.identity(slot);
        let is_visible = identity.pid_namespace == process::pid_namespace();
        match self.state(slot).status() {
            Status::External => Duration::ZERO,
            Status::Attached if is_visible && identity.pid == std::process::id() => Duration::ZERO,
            Status::Attached if is_visible && process::is_dying(identity.pid) => EXIT_TIMEOUT,
            Status::Attached if matches!(self.peers.life(slot), Owner::Died) => EXIT_TIMEOUT,
            Status::Attached => SIGNAL_TIMEOUT,
            _ => UNLOCK_TIMEOUT,
        }
    }
}
