//! Runs a served table's shards as processes, and restarts those that die.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{env, fmt};

use super::shared::SharedState;
use super::{Handlers, Shard, Table};
use crate::launch::{Exit, Job, Scope};
use crate::segment::{Peer, Role};
use crate::{Error, Result};

/// These hold a child's index, and its table's path.
const INDEX_VARIABLE: &str = "RINGSHARD_SHARD";
const TABLE_VARIABLE: &str = "RINGSHARD_TABLE";
/// A shard that fails by itself this often, without applying anything, would do so for ever. If it was in the
/// middle of a frame, that frame's worker is cut off; otherwise the supervisor gives up.
const MAX_FAILURES: u32 = 5;
const PREDECESSOR_PATIENCE: Duration = Duration::from_secs(5);
const FAILURE_PAUSE: Duration = Duration::from_millis(50);
/// How long the shards get to apply what is left. Only one that is stopped or stuck needs it.
const STOP_PATIENCE: Duration = Duration::from_secs(30);

/// If a [`Supervisor`] started this process, serves a shard and exits. Otherwise it returns at once. Call it first
/// thing in `main`, or [`Handlers::serve_if_child`] if you have handlers of your own.
pub fn serve_if_child() {
    Handlers::new().serve_if_child();
}

impl Handlers<'_> {
    /// As [`serve_if_child`](super::serve_if_child), with these handlers.
    pub fn serve_if_child(self) {
        let index = env::var(INDEX_VARIABLE).ok().and_then(|index| index.parse().ok());
        let (Some(index), Some(path), Some(scope)) =
            (index, env::var_os(TABLE_VARIABLE).map(PathBuf::from), Scope::inherited())
        else {
            return;
        };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let served = Table::named(name).dir(path.parent().unwrap_or(&path)).open().and_then(|table| {
            let shard = Shard::join(&table, index)?;
            let canceller = shard.canceller();
            scope.when_owner_ends(move || canceller.cancel());
            shard.serve(self)
        });
        let Err(error) = served else { process::exit(0) };
        eprintln!("{error}");
        process::exit(1);
    }
}

type MakeCommand = Box<dyn Fn(usize) -> Command + Send>;
type OnRestart = Box<dyn FnMut(&Exit) + Send>;

/// Starts a [`Supervisor`] with options.
///
/// ```standalone_crate
/// use ringshard::shard::{Supervisor, Table, serve_if_child};
///
/// serve_if_child();
/// let table = Table::named("doc-supervisor").create(100, 8)?;
/// let shards = Supervisor::builder().on_restart(|exit| eprintln!("{} ended: {}", exit.role, exit.status)).start(&table)?;
/// shards.stop()?;
/// # Ok::<(), ringshard::Error>(())
/// ```
#[must_use]
pub struct SupervisorBuilder {
    command: MakeCommand,
    on_restart: OnRestart,
}

impl SupervisorBuilder {
    /// Makes the command for each shard from its index. The program must call [`serve_if_child`]. By default it is
    /// this program again.
    pub fn command(self, command: impl Fn(usize) -> Command + Send + 'static) -> Self {
        Self { command: Box::new(command), ..self }
    }

    /// Is told of each shard that has died, once its successor is started.
    pub fn on_restart(self, observer: impl FnMut(&Exit) + Send + 'static) -> Self {
        Self { on_restart: Box::new(observer), ..self }
    }

    /// Starts the shards, and returns when all are ready. A table has one supervisor at a time.
    pub fn start(self, table: &Table) -> Result<Supervisor> {
        // A program that forgot to would otherwise start copies of itself without end.
        serve_if_child();
        let shared = table.shared()?.clone();
        let peer = shared.join(Role::Supervisor, shared.layout.supervisor_slot())?;
        let (is_stopping, (ready, readiness)) = (Arc::new(AtomicBool::new(false)), sync_channel(1));
        let job = Job::new("shard", Some(shared.segment.place().folder()))?;
        let children = vec![Child::default(); shared.shards()];
        let watcher =
            Watcher { job, peer, shared, options: self, children, is_stopping: is_stopping.clone() };
        let thread = std::thread::Builder::new().name("supervisor".into()).spawn(move || watcher.run(ready));
        let mut supervisor = Supervisor {
            unpinned: None,
            thread: Some(thread.map_err(|cause| Error::io("start a thread", cause))?),
            is_stopping,
            pid: process::id(),
        };
        match readiness.recv() {
            Ok(unpinned) => {
                supervisor.unpinned = unpinned;
                Ok(supervisor)
            }
            Err(_) => supervisor.stop().and(Err(Error::Cancelled)),
        }
    }
}

impl fmt::Debug for SupervisorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SupervisorBuilder").finish_non_exhaustive()
    }
}

/// The shard processes of a served [`Table`], and a thread that restarts any that dies. Dropping it
/// [stops](Self::stop) them, and so does the death of this process. [`Worker`](super::Worker) has an example.
#[derive(Debug)]
#[must_use = "the shards stop when it is dropped"]
pub struct Supervisor {
    thread: Option<JoinHandle<Result<()>>>,
    is_stopping: Arc<AtomicBool>,
    pid: u32,
    unpinned: Option<String>,
}

impl Supervisor {
    /// Starts the shards as copies of this program, whose `main` must begin with [`serve_if_child`].
    pub fn start(table: &Table) -> Result<Self> {
        Self::builder().start(table)
    }

    /// For another command, or to hear of restarts.
    pub fn builder() -> SupervisorBuilder {
        SupervisorBuilder {
            command: Box::new(|_| Command::new("/proc/self/exe")),
            on_restart: Box::new(|_| {}),
        }
    }

    /// A sentence on the shards that got no core from the [ledger](crate::resources::Ledger) at the start, if there are any.
    pub fn unpinned(&self) -> Option<&str> {
        self.unpinned.as_deref()
    }

    /// Whether it has given up, over a shard that keeps failing. [`stop`](Self::stop) then says why.
    pub fn has_failed(&self) -> bool {
        self.thread.as_ref().is_some_and(JoinHandle::is_finished)
    }

    /// Lets the shards apply all that has been pushed so far, and waits until they have ended.
    pub fn stop(mut self) -> Result<()> {
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        // Release: pairs with `Watcher::run`, which hands it on to the shards.
        self.is_stopping.store(true, Release);
        let Some(thread) = self.thread.take() else { return Ok(()) };
        if self.pid != process::id() {
            // A forked child has no such thread.
            std::mem::forget(thread);
            return Err(Error::Forked);
        }
        thread
            .join()
            .unwrap_or_else(|_| Err(Error::process_failed("the supervisor's thread panicked".into())))
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

#[derive(Clone, Default)]
struct Child {
    /// Nothing once it has stopped for good.
    pid: Option<u32>,
    failures: u32,
    /// The shard's last commit when it last failed.
    commit: u64,
}

/// The supervisor's thread. The shards end before the slot is given up.
struct Watcher {
    job: Job,
    peer: Peer,
    shared: SharedState,
    options: SupervisorBuilder,
    children: Vec<Child>,
    is_stopping: Arc<AtomicBool>,
}

impl Watcher {
    fn run(mut self, ready: SyncSender<Option<String>>) -> Result<()> {
        // The shards of a supervisor that was killed may still be applying what is left.
        let started = Instant::now();
        while let Some(shard) = self
            .shared
            .probe()
            .map(|()| (0..self.children.len()).find(|shard| self.shared.is_present(*shard)))?
        {
            if started.elapsed() > PREDECESSOR_PATIENCE {
                let (place, peer) = (
                    self.shared.segment.place(),
                    self.shared.name_shard(shard, self.shared.segment.describe(shard)),
                );
                return Err(Error::busy(format!("{place} already has its {peer}\n  end that process first")));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        (0..self.children.len()).try_for_each(|shard| self.spawn(shard))?;
        let (mut ready, mut told) = (Some(ready), None);
        while self.children.iter().any(|child| child.pid.is_some()) {
            if let Some(exit) = self.job.wait(Duration::from_millis(if ready.is_some() { 1 } else { 20 }))? {
                self.replace(&exit, told.is_some())?;
            }
            if let Some(ready) = ready.take_if(|_| self.are_ready()) {
                let _ = ready.send(self.job.unpinned("shard"));
            }
            // Acquire: pairs with `Supervisor::finish`.
            if self.is_stopping.load(Acquire)
                && told.get_or_insert_with(|| self.ask_to_stop()).elapsed() > STOP_PATIENCE
            {
                let shard = self.children.iter().position(|child| child.pid.is_some()).unwrap_or(0);
                let peer = self.shared.name_shard(shard, self.shared.segment.describe(shard));
                let message = format!(
                    "{peer} is {} and did not end within {STOP_PATIENCE:?}, so it was killed",
                    peer.state
                );
                return Err(Error::TimedOut { message, peer: Some(Box::new(peer)) });
            }
        }
        Ok(())
    }

    fn are_ready(&self) -> bool {
        self.shared.probe().is_ok() && (0..self.children.len()).all(|shard| self.shared.is_present(shard))
    }

    fn ask_to_stop(&self) -> Instant {
        // Release: pairs with `Lanes::is_told_to_stop`.
        self.shared
            .segment
            .region()
            .atomic(self.shared.layout.stop())
            .store(self.peer.generation().into(), Release);
        (0..self.children.len()).for_each(|shard| self.shared.shard_event(shard).wake_all());
        Instant::now()
    }

    fn spawn(&mut self, shard: usize) -> Result<()> {
        if !self.shared.segment.is_named() {
            return Err(self.shared.segment.removed());
        }
        let mut command = (self.options.command)(shard);
        command
            .env(INDEX_VARIABLE, shard.to_string())
            .env(TABLE_VARIABLE, self.shared.segment.place().path());
        self.children[shard].pid = Some(self.job.spawn_pinned(format!("shard {shard}"), command)?);
        Ok(())
    }

    fn replace(&mut self, exit: &Exit, is_stopping: bool) -> Result<()> {
        let Some(shard) = self.children.iter().position(|child| child.pid == Some(exit.pid)) else {
            return Ok(());
        };
        let (child, commit) = (&mut self.children[shard], self.shared.store.metadata(shard).0);
        child.pid = None;
        match exit.check() {
            Ok(()) if is_stopping => return Ok(()),
            Ok(()) => {
                let remedy = "its program must call `ringshard::shard::serve_if_child`";
                return Err(Error::process_failed(format!(
                    "{} (pid {}) ended by itself\n  {remedy}",
                    exit.role, exit.pid
                )));
            }
            Err(_) if matches!(exit.status.signal(), Some(libc::SIGKILL | libc::SIGTERM | libc::SIGHUP)) => {}
            Err(error) => {
                child.failures = if std::mem::replace(&mut child.commit, commit) == commit {
                    child.failures + 1
                } else {
                    1
                };
                let slot = self.shared.applying(shard).swap(0, Relaxed) as usize;
                if child.failures >= MAX_FAILURES {
                    if !self.shared.workers_seen().any(|seen| seen == slot) {
                        return Err(error);
                    }
                    self.shared.refuse(
                        slot,
                        shard,
                        &format!("a frame of its ended the shard {MAX_FAILURES} times: {error}"),
                    );
                    child.failures = 1;
                }
                std::thread::sleep(FAILURE_PAUSE * (child.failures - 1));
            }
        }
        self.spawn(shard)?;
        (self.options.on_restart)(exit);
        Ok(())
    }
}
