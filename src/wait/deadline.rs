//! When a wait gives up.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Deadline {
    /// The call does not wait, as with `try_recv`.
    Now,
    /// Counted from the start of the wait, so that a call that need not wait reads no clock.
    After(Duration),
    Never,
}

impl Deadline {
    /// What is left for the next of several waits, of which the first sets `started`.
    #[inline]
    pub fn left(self, started: &mut Option<Instant>) -> Self {
        match (self, &started) {
            (Self::After(timeout), Some(started)) => Self::After(timeout.saturating_sub(started.elapsed())),
            (Self::After(_), None) => {
                *started = Some(Instant::now());
                self
            }
            _ => self,
        }
    }

    /// Whether a timeout has run out since `started`.
    #[inline]
    pub fn has_passed(self, started: Option<Instant>) -> bool {
        matches!((self, started), (Self::After(timeout), Some(started)) if started.elapsed() >= timeout)
    }

    /// How long the wait may last.
    pub fn timeout(self) -> Duration {
        match self {
            Self::Now => Duration::ZERO,
            Self::After(timeout) => timeout,
            Self::Never => Duration::MAX,
        }
    }
}

impl From<Option<Duration>> for Deadline {
    /// A timeout of zero does not wait.
    fn from(timeout: Option<Duration>) -> Self {
        match timeout {
            None => Self::Never,
            Some(Duration::ZERO) => Self::Now,
            Some(timeout) => Self::After(timeout),
        }
    }
}
