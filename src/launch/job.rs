//! A set of child processes that end together.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::{Exit, Scope};
use crate::sys::{self, process};
use crate::{Error, Result};

/// How long a process that blames a dead peer waits for that peer's own exit to show.
const BLAME_PATIENCE: Duration = Duration::from_millis(250);
const LAST_WORDS_BYTES: u64 = 4096;

struct Process {
    role: String,
    child: Child,
    /// Readable once it has ended.
    ended: OwnedFd,
    errors: File,
    core: Option<usize>,
}

impl Process {
    fn exit(&mut self) -> io::Result<Option<Exit>> {
        let Some(status) = self.child.try_wait()? else { return Ok(None) };
        let mut words = vec![0; LAST_WORDS_BYTES as usize];
        let start = self.errors.metadata()?.len().saturating_sub(LAST_WORDS_BYTES);
        let len = self.errors.read_at(&mut words, start)?;
        let last_words = String::from_utf8_lossy(words[..len].trim_ascii()).into_owned();
        Ok(Some(Exit { role: self.role.clone(), pid: self.child.id(), status, last_words }))
    }
}

/// Child processes, and the segments that they share. Dropping it kills those that still run, and
/// removes every segment of its [`Scope`].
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
}

impl Job {
    /// A job with no process yet. The names of its segments start with `kind`, and they live in
    /// `dir`, or else in the default folder.
    pub fn new(kind: &str, dir: Option<&Path>) -> Result<Self> {
        Ok(Self { scope: Scope::new(kind, dir)?, running: Vec::new(), shared: Vec::new() })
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

    /// Starts a process, and returns its pid. It reads no input, does not hear the terminal's Ctrl-C,
    /// and has its standard error kept for its [`Exit`].
    pub fn spawn(&mut self, role: impl Into<String>, mut command: Command) -> Result<u32> {
        let role = role.into();
        let action = format!("start {role} as {:?}", command.get_program());
        let failed = |cause| Error::io(&action, cause);
        let errors = sys::file::in_memory().map_err(failed)?;
        self.scope.bequeath(&mut command);
        process::ignore_interrupts(&mut command);
        process::inherit(&mut command, self.shared.iter().map(AsRawFd::as_raw_fd).collect());
        command.stdin(Stdio::null()).stderr(errors.try_clone().map_err(failed)?);
        let mut child = command.spawn().map_err(failed)?;
        let pid = child.id();
        let ended = process::exit_descriptor(pid).map_err(|cause| {
            let _ = child.kill().and_then(|()| child.wait());
            failed(cause)
        })?;
        self.running.push(Process { role, child, ended, errors, core: None });
        Ok(pid)
    }

    /// As [`spawn`](Self::spawn), on a core that no other of this job's processes is pinned to. If
    /// none is left, the process is not pinned.
    pub fn spawn_pinned(&mut self, role: impl Into<String>, mut command: Command) -> Result<u32> {
        let failed = |cause| Error::io("choose a core", cause);
        let is_free = |core: &usize| self.running.iter().all(|process| process.core != Some(*core));
        let core = process::allowed_cores().map_err(failed)?.into_iter().find(is_free);
        core.map(|core| process::pin(&mut command, &[core])).transpose().map_err(failed)?;
        let pid = self.spawn(role, command)?;
        self.running.last_mut().expect("just started").core = core;
        Ok(pid)
    }

    /// The next process to end. Returns nothing after `timeout`, or at once if none is running.
    /// A process that died comes before those that gave up because of it.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Exit>> {
        self.next_exit(timeout).map_err(|cause| Error::io("wait for a child process", cause))
    }

    fn next_exit(&mut self, mut timeout: Duration) -> io::Result<Option<Exit>> {
        let (started, mut is_patient) = (Instant::now(), false);
        loop {
            let exits: Vec<_> = self.running.iter_mut().map(Process::exit).collect::<io::Result<_>>()?;
            let blames = |exit: &Exit| exit.status.code() == Some(Exit::PEER_DIED);
            let ended = exits.iter().enumerate().filter_map(|(index, exit)| Some((index, exit.as_ref()?)));
            let first = ended.min_by_key(|(_, exit)| (exit.status.code().is_some(), blames(exit)));
            if first.is_some() && !std::mem::replace(&mut is_patient, true) {
                timeout = started.elapsed() + BLAME_PATIENCE;
            }
            let left = timeout.saturating_sub(started.elapsed());
            let is_over = left.is_zero() || exits.iter().all(Option::is_some);
            match first {
                Some((index, exit)) if is_over || !blames(exit) => {
                    self.running.remove(index);
                    return Ok(Some(exit.clone()));
                }
                None if is_over => return Ok(None),
                _ => {}
            }
            let alive = self.running.iter().zip(&exits).filter(|(_, exit)| exit.is_none());
            process::wait_readable(alive.map(|(process, _)| &process.ended), left)?;
        }
    }

    /// Kills the processes that still run, and waits until they are gone.
    pub fn kill(&mut self) {
        self.kill_where(|_| true);
    }

    /// As [`kill`](Self::kill), for those whose role `is_doomed` picks.
    pub fn kill_where(&mut self, mut is_doomed: impl FnMut(&str) -> bool) {
        let mut doomed: Vec<_> = self.running.extract_if(.., |process| is_doomed(&process.role)).collect();
        doomed.iter_mut().for_each(|process| drop(process.child.kill()));
        doomed.iter_mut().for_each(|process| drop(process.child.wait()));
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
