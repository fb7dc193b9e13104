//! Whether, and how soon, to replace a process that has died.

use std::time::Duration;

use super::exit::Exit;

/// The first failure is retried at once. Each further one waits this much longer, up to [`MAX_PAUSE`].
const PAUSE_STEP: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_millis(200);

/// A limit on restarts, with a backoff, that stops a crash loop.
///
/// A death by SIGKILL, SIGTERM or SIGHUP comes from outside, and says nothing against the program, so the restart is
/// immediate. Any other death is a *failure*, which may well repeat: from the second on, the restart waits for 50 to
/// 200 ms. Both counts start again whenever the work has advanced.
///
/// ```
/// use std::{process::Command, time::Duration};
///
/// use ringshard::launch::{Job, RestartPolicy};
///
/// let mut job = Job::new("doc", None)?;
/// job.spawn("helper", Command::new("false"))?;
/// let exit = job.wait(Duration::MAX)?.unwrap();
///
/// let mut policy = RestartPolicy::new(2, u64::MAX);
/// assert_eq!(policy.record(&exit, 0), Some(Duration::ZERO));
/// assert_eq!(policy.record(&exit, 0), None);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RestartPolicy {
    max_failures: u64,
    max_deaths: u64,
    /// The highest `work_done` so far. The two counts cover the deaths since it last rose.
    most_work_done: u64,
    failures: u64,
    /// Of any cause, so the failures are among them.
    deaths: u64,
}

impl RestartPolicy {
    /// Gives up once there have been `max_failures` failures, or `max_deaths` deaths of any cause, with no advance.
    pub fn new(max_failures: u64, max_deaths: u64) -> Self {
        Self { max_failures, max_deaths, most_work_done: 0, failures: 0, deaths: 0 }
    }

    /// Counts a death. Returns how long to pause before the restart, or nothing if it is time to give up.
    ///
    /// `work_done` is any count of the work that has survived, such as commits. The work has advanced if the count is
    /// higher than at every earlier death.
    #[must_use]
    pub fn record(&mut self, exit: &Exit, work_done: u64) -> Option<Duration> {
        if work_done > self.most_work_done {
            self.most_work_done = work_done;
            self.failures = 0;
            self.deaths = 0;
        }
        self.deaths += 1;
        if self.deaths >= self.max_deaths {
            return None;
        }
        if exit.is_from_outside() {
            return Some(Duration::ZERO);
        }
        self.failures += 1;
        if self.failures >= self.max_failures {
            return None;
        }
        let repeats = u32::try_from(self.failures - 1).unwrap_or(u32::MAX);
        Some((PAUSE_STEP * repeats).min(MAX_PAUSE))
    }
}
