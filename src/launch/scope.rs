//! The names of one job's segments.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, process, thread};

use super::exit::Exit;
use crate::resources::ledger;
use crate::segment::{Place, Segment};
use crate::sys::process::{exit_descriptor, is_no_such_process, is_over, pid_namespace, wait_readable};
use crate::{Error, Result};

/// Holds the scope's folder and prefix, as one path.
const VARIABLE: &str = "RINGSHARD_JOB";
/// How soon to try again for a process's exit descriptor, when none could be had.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Names that no other job uses, for segments that end with their [`Job`](super::Job).
///
/// ```
/// use ringshard::Queue;
/// use ringshard::launch::Job;
///
/// let job = Job::new("doc", None)?;
/// let scope = job.scope().clone();
/// Queue::named(scope.name("results")).dir(scope.dir()).sender()?.send(&1_u32)?;
/// drop(job);
/// assert!(!scope.dir().join(scope.name("results")).exists());
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Scope {
    /// Its name is `KIND.PID.TAG`, with the pid of the job's owner. The tag is its [`namespace`] and 8 random digits.
    place: Place,
}

/// Four digits that tell this PID namespace from others. A pid from another means nothing here.
fn namespace() -> String {
    format!("{:04x}", pid_namespace() as u16)
}

/// The kind and the pid in the name of a job's segment, or in a prefix, if the job is of this PID namespace.
fn parse(name: &str) -> Option<(&str, u32)> {
    let mut parts = name.split('.');
    let (kind, pid) = (parts.next()?, parts.next()?.parse().ok()?);
    let random = parts.next()?.strip_prefix(&namespace())?;
    (random.len() == 8 && random.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some((kind, pid))
}

/// Whether the process `pid` ends within `timeout`. Without a pidfd it looks once, and waits a little.
fn has_ended(pid: u32, timeout: Duration) -> bool {
    let (process, timeout) = match exit_descriptor(pid) {
        Ok(process) => (Some(process), timeout),
        Err(cause) if is_no_such_process(&cause) || is_over(pid) => return true,
        Err(_) => (None, timeout.min(RETRY_INTERVAL)),
    };
    wait_readable(process.iter(), timeout).unwrap_or(false)
}

impl Scope {
    /// Also removes what was left by jobs of this kind whose processes were all killed at once.
    pub(super) fn new(kind: &str, folder: Option<&Path>) -> Result<Self> {
        let prefix =
            format!("{kind}.{}.{}{:08x}", process::id(), namespace(), RandomState::new().hash_one(0) as u32);
        if parse(&prefix) != Some((kind, process::id())) {
            return Err(Error::Invalid(format!("a kind of job cannot have a dot, as {kind:?} does")));
        }
        let scope = Self { place: Place::new(folder, &prefix)? };
        for name in scope.place.neighbours() {
            // Only a dead owner's segments may go: a live one may have a queue that nobody has open just now.
            if parse(&name).is_some_and(|(found, pid)| found == kind && has_ended(pid, Duration::ZERO)) {
                let _ = Place::new(Some(scope.dir()), &name)
                    .and_then(|place| Segment::remove_unless(&place, || false));
            }
        }
        Ok(scope)
    }

    /// The scope of the job that started this process, if one did.
    pub fn inherited() -> Option<Self> {
        let path = PathBuf::from(env::var_os(VARIABLE)?);
        Place::new(path.parent(), path.file_name()?.to_str()?).ok().map(|place| Self { place })
    }

    /// Lets the process that `command` starts [inherit](Self::inherited) the scope.
    pub(super) fn pass_to(&self, command: &mut Command) {
        command.env(VARIABLE, self.place.path());
    }

    /// The folder of the job's segments.
    pub fn dir(&self) -> &Path {
        self.place.folder()
    }

    /// The name for one of the job's segments.
    pub fn name(&self, part: impl std::fmt::Display) -> String {
        format!("{}.{part}", self.place.name())
    }

    /// Starts a thread that, when the job's owner dies, removes the job's segments and ends this
    /// process. Call it once this process has opened its own.
    pub fn end_with_owner(&self) {
        let scope = self.clone();
        let watcher = thread::Builder::new().spawn(move || {
            scope.wait_for_owner();
            scope.clear();
            process::exit(Exit::PEER_DIED);
        });
        // Going on could leave this process running for ever.
        if let Err(cause) = watcher {
            eprintln!("error: {}", Error::io("start a thread", cause));
            process::exit(1);
        }
    }

    /// Blocks until the job's owner has died. It is for a process that has more to do then than
    /// [`end_with_owner`](Self::end_with_owner) does.
    pub fn wait_for_owner(&self) {
        while !self.owner_ends_within(Duration::MAX) {}
    }

    /// Removes the job's segments if its owner has died. A process that gives up calls this last, as
    /// that death may be the reason.
    pub fn clear_if_orphaned(&self) {
        if self.owner_ends_within(Duration::ZERO) {
            self.clear();
        }
    }

    fn owner_ends_within(&self, timeout: Duration) -> bool {
        parse(self.place.name()).is_none_or(|(_, pid)| has_ended(pid, timeout))
    }

    pub(super) fn clear(&self) {
        let prefix = self.name("");
        for name in self.place.neighbours().filter(|name| name.starts_with(&prefix)) {
            // That takes its sidecar folder too. One that is still open only loses its name.
            self.remove_if_unused(&name);
            let _ = fs::remove_file(self.dir().join(name));
        }
        // The ledger's last user removes it, and that may have been an owner that was killed.
        self.remove_if_unused(ledger::NAME);
    }

    fn remove_if_unused(&self, name: &str) {
        let _ = Place::new(Some(self.dir()), name).and_then(|place| Segment::remove_unless(&place, || false));
    }
}
