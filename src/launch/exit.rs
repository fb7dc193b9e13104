//! How a process ended.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use crate::sys::process::{is_termination_request, signal_name};
use crate::{Error, PeerInfo, PeerState};

/// The end of one of a [`Job`](super::Job)'s processes.
///
/// ```
/// use std::{process::Command, time::Duration};
///
/// let mut job = ringshard::launch::Job::new("doc", None)?;
/// job.spawn("rank 0", Command::new("false"))?;
/// let exit = job.wait(Duration::MAX)?.unwrap();
/// assert_eq!((exit.role.as_str(), exit.status.code()), ("rank 0", Some(1)));
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exit {
    /// What the process was started as, such as `shard 1`.
    pub role: String,
    /// Its process id.
    pub pid: u32,
    /// Its exit code or signal.
    pub status: ExitStatus,
    /// The last of what it wrote to standard error.
    pub last_words: String,
}

impl Exit {
    /// The exit code of a process that gave up because another died.
    pub const PEER_DIED: i32 = 3;

    /// Whether somebody ended the process, as opposed to a fault of its own.
    pub(super) fn is_from_outside(&self) -> bool {
        self.status.signal().is_some_and(is_termination_request)
    }

    /// Whether the process gave up because another died.
    pub(super) fn blames_peer(&self) -> bool {
        self.status.code() == Some(Self::PEER_DIED)
    }

    /// [`Error::PeerDied`] if a signal ended the process, and [`Error::ProcessFailed`] if it gave up.
    pub fn check(&self) -> Result<(), Error> {
        let Self { role, pid, status, last_words } = self;
        if status.success() {
            return Ok(());
        }
        match status.signal() {
            Some(signal) => Err(Error::PeerDied(Box::new(PeerInfo {
                role: role.clone(),
                pid: *pid,
                name: String::new(),
                state: PeerState::Dead,
                cause: Some(signal_name(signal)),
                rank: None,
            }))),
            None if last_words.is_empty() => {
                Err(Error::process_failed(format!("{role} (pid {pid}) failed with {status}")))
            }
            None => Err(Error::process_failed(format!("{role} (pid {pid}) failed: {last_words}"))),
        }
    }
}
