//! A set of child processes that end together.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::child::withhold_own_assignment;
use super::exit::Exit;
use super::scope::Scope;
use crate::resources::{Lease, Ledger};
use crate::sys::{self, process};
use crate::{Error, Result};

/// How long a process that blames a dead peer waits for that peer's own exit to show.
const BLAME_TIMEOUT: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const LAST_WORDS_BYTES: u64 = 4096;

struct Process {
    role: String,
    child: Child,
    /// A pidfd, which is readable once the process has ended. Without one, as before Linux 5.3, the process is polled.
    ended: Option<OwnedFd>,
    /// Its standard error, if that is kept.
    errors: Option<File>,
    lease: Option<Lease>,
}

impl Process {
    fn exit(&mut self) -> io::Result<Option<Exit>> {
        let Some(status) = self.child.try_wait()? else { return Ok(None) };
        let last_words = match &self.errors {
            Some(errors) => last_words(errors)?,
            None => String::new(),
        };
        Ok(Some(Exit { role: self.role.clone(), pid: self.child.id(), status, last_words }))
    }
}

/// The end of a process's standard error.
fn last_words(errors: &File) -> io::Result<String> {
    let mut tail = vec![0; LAST_WORDS_BYTES as usize];
    let len = errors.read_at(&mut tail, errors.metadata()?.len().saturating_sub(LAST_WORDS_BYTES))?;
    Ok(String::from_utf8_lossy(tail[..len].trim_ascii()).into_owned())
}

/// Child processes, and the segments that they share. Dropping it kills those that still run, and
/// removes every segment of its [`Scope`]. The program must not ignore SIGCHLD.
///
/// ```
/// use std::{process::Command, time::Duration};
///
/// let mut job = ringshard::launch::Job::new("doc", None)?;
/// for rank in 0..2 {
///     job.spawn(format!("rank {rank}"), Command::new("true"))?;
/// }
/// while let Some(exit) = job.wait(Duration::MAX)? {
///     exit.check()?;
/// }
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Job {
    scope: Scope,
    running: Vec<Process>,
    shared: Vec<File>,
    /// Why the ledger cannot be used, if it has failed. It is then not asked again.
    ledger_fault: Option<Error>,
}

impl Job {
    /// A job with no process yet. The names of its segments start with `kind`, and they live in
    /// `dir`, or else in the default folder.
    pub fn new(kind: &str, dir: Option<&Path>) -> Result<Self> {
        Ok(Self {
            scope: Scope::new(kind, dir)?,
            running: Vec::new(),
            shared: Vec::new(),
            ledger_fault: None,
        })
    }

    /// The names for this job's segments. Its processes get them from [`Scope::inherited`].
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// Hands `file`, which needs no name, to the processes started from now on. Returns the path by
    /// which they, and this process, open it.
    pub fn share(&mut self, file: File) -> PathBuf {
        let path = sys::file::proc_path(&file);
        self.shared.push(file);
        path
    }

    /// If the job's folder has fewer than `bytes` free, makes an empty file in memory that belongs to no folder, and
    /// [shares](Self::share) it. That gets round a container's small `/dev/shm`. The folder must exist.
    pub fn share_memory_if_short_of(&mut self, bytes: u64) -> Result<Option<PathBuf>> {
        let folder = self.scope.dir();
        let space = File::open(folder)
            .and_then(|folder| sys::file::space(&folder))
            .map_err(|cause| Error::io(format!("measure {folder:?}"), cause))?;
        if space.free_bytes.is_none_or(|free| free >= bytes) {
            return Ok(None);
        }
        let file =
            sys::file::in_memory("ringshard").map_err(|cause| Error::io("make a file in memory", cause))?;
        Ok(Some(self.share(file)))
    }

    /// Starts a process, and returns its pid. It reads no input, does not hear the terminal's Ctrl-C,
    /// and has its standard error kept for its [`Exit`].
    pub fn spawn(&mut self, role: impl Into<String>, mut command: Command) -> Result<u32> {
        let errors = sys::file::in_memory("ringshard").and_then(|errors| Ok((errors.try_clone()?, errors)));
        let (theirs, errors) = errors.map_err(|cause| Error::io("make a file in memory", cause))?;
        process::ignore_interrupts(&mut command);
        command.stdin(Stdio::null()).stderr(theirs);
        self.start(role.into(), command, Some(errors))
    }

    /// As [`spawn`](Self::spawn), on a core that it leases from the [`Ledger`] for as long as it runs. If none can be had, the
    /// process is not pinned; [`unpinned`](Self::unpinned) tells.
    pub fn spawn_pinned(&mut self, role: impl Into<String>, mut command: Command) -> Result<u32> {
        let role = role.into();
        let lease = self.lease_core(&role);
        // The total may have been amended with cores that this process cannot use.
        let is_allowed =
            |lease: &Lease| process::allowed_cores().is_ok_and(|allowed| allowed.contains(&lease.cores()[0]));
        let lease =
            lease.filter(|lease| is_allowed(lease) && process::pin(&mut command, &lease.cores()).is_ok());
        let pid = self.spawn(role, command)?;
        self.running.last_mut().expect("just started").lease = lease;
        Ok(pid)
    }

    fn lease_core(&mut self, role: &str) -> Option<Lease> {
        if self.ledger_fault.is_some() {
            return None;
        }
        let ledger = Ledger::open(Some(self.scope.dir()));
        match ledger.and_then(|ledger| ledger.lease(&"cpus:1".parse()?, role)) {
            Ok(lease) => Some(lease),
            Err(Error::Busy { .. }) => None,
            Err(error) => {
                self.ledger_fault = Some(error);
                None
            }
        }
    }

    /// A sentence on those running processes whose role starts with `kind` and that have no core of their own, if there are any.
    pub fn unpinned(&self, kind: &str) -> Option<String> {
        let count = self
            .running
            .iter()
            .filter(|process| process.role.starts_with(kind) && process.lease.is_none())
            .count();
        let cause = self.ledger_fault.as_ref().map_or("no core is free".into(), Error::to_string);
        (count > 0).then(|| format!("{count} {kind}(s) run unpinned: {cause}"))
    }

    /// Starts a process with the input, output and signals that `command` gives it, on these cores unless there are none.
    /// It is killed when the calling thread ends, unless it has changed its user.
    pub fn spawn_as_given(
        &mut self,
        role: impl Into<String>,
        mut command: Command,
        cores: &[usize],
    ) -> Result<u32> {
        process::end_with_parent(&mut command);
        if !cores.is_empty() {
            process::pin(&mut command, cores)
                .map_err(|cause| Error::io(format!("pin to the cores {cores:?}"), cause))?;
        }
        self.start(role.into(), command, None)
    }

    fn start(&mut self, role: String, mut command: Command, errors: Option<File>) -> Result<u32> {
        let action = format!("start {role} as {:?}", command.get_program());
        let failed = |cause| Error::io(&action, cause);
        self.scope.pass_to(&mut command);
        withhold_own_assignment(&mut command);
        process::inherit(&mut command, self.shared.iter().map(AsRawFd::as_raw_fd).collect());
        let child = command.spawn().map_err(failed)?;
        let pid = child.id();
        let ended = process::exit_descriptor(pid).ok();
        self.running.push(Process { role, child, ended, errors, lease: None });
        Ok(pid)
    }

    /// The next process to end. Returns nothing after `timeout`, or at once if none is running.
    /// A process that died comes before those that gave up because of it.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Exit>> {
        if self.running.is_empty() {
            return Ok(None);
        }
        self.wait_even_if_empty(timeout)
    }

    /// As [`wait`](Self::wait), but it takes the whole `timeout` if no process is running. So one wait serves a
    /// supervisor both to hear of exits and to pause before a restart.
    pub(crate) fn wait_even_if_empty(&mut self, timeout: Duration) -> Result<Option<Exit>> {
        self.next_exit(timeout).map_err(|cause| Error::io("wait for a child process", cause))
    }

    fn next_exit(&mut self, timeout: Duration) -> io::Result<Option<Exit>> {
        let started = Instant::now();
        // When this call first saw that a process had ended.
        let mut first_seen = None;
        loop {
            let exits: Vec<_> = self.running.iter_mut().map(Process::exit).collect::<io::Result<_>>()?;
            let ended = exits.iter().enumerate().filter_map(|(index, exit)| Some((index, exit.as_ref()?)));
            // The likeliest cause comes first: a signal, then an error of its own, then a peer's death.
            let likeliest_cause =
                ended.min_by_key(|(_, exit)| (exit.status.code().is_some(), exit.blames_peer()));
            let time_left = match likeliest_cause {
                Some((index, exit)) => {
                    let waited = first_seen.get_or_insert_with(Instant::now).elapsed();
                    let peer_may_follow = exit.blames_peer() && exits.iter().any(Option::is_none);
                    if !peer_may_follow || waited >= BLAME_TIMEOUT {
                        self.running.remove(index);
                        return Ok(Some(exit.clone()));
                    }
                    BLAME_TIMEOUT - waited
                }
                None => timeout.saturating_sub(started.elapsed()),
            };
            if time_left.is_zero() {
                return Ok(None);
            }
            let alive = self.running.iter().zip(&exits).filter(|(_, exit)| exit.is_none());
            let descriptors = alive.map(|(process, _)| process.ended.as_ref());
            let most = if descriptors.clone().all(|one| one.is_some()) { time_left } else { POLL_INTERVAL };
            process::wait_readable(descriptors.flatten(), time_left.min(most))?;
        }
    }

    /// Kills the processes that still run, and waits until they are gone.
    pub fn kill(&mut self) {
        self.kill_where(|_| true);
    }

    /// As [`kill`](Self::kill), for those whose role `is_chosen` picks. [`wait`](Self::wait) does not report them.
    pub fn kill_where(&mut self, mut is_chosen: impl FnMut(&str) -> bool) {
        let mut chosen: Vec<_> = self.running.extract_if(.., |process| is_chosen(&process.role)).collect();
        // All are signalled before the first wait, so that they end side by side.
        for process in &mut chosen {
            let _ = process.child.kill();
        }
        for process in &mut chosen {
            let _ = process.child.wait();
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.kill();
        self.scope.clear();
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("scope", &self.scope).field("running", &self.running.len()).finish()
    }
}
