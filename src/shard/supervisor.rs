//! Runs a served table's shards as processes, and restarts those that die.

use std::fmt;
use std::process::{self, Command};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};

use super::shared::SharedState;
use super::{Handlers, Shard, Table};
use crate::launch::{Exit, Job, RestartPolicy, run_if_child};
use crate::segment::{Peer, Role};
use crate::wait::{Deadline, retry};
use crate::{Error, Result};

/// Its arguments are `INDEX TABLE`. The table is in the folder of the child's scope.
const ENTRY_POINT: &str = "ringshard.shard";
/// A shard that fails by itself this often, without applying anything, would do so for ever. If it was in the
/// middle of a frame, that frame's worker is cut off; otherwise the supervisor gives up.
const MAX_FAILURES: u64 = 5;
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(5);
/// How often the supervisor's thread checks whether the shards are ready, and after that whether it is to stop.
const STARTING_POLL: Duration = Duration::from_millis(1);
const RUNNING_POLL: Duration = Duration::from_millis(20);
/// How long the shards get to apply what is left. Only one that is stopped or stuck needs it.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// If a [`Supervisor`] started this process, serves a shard and exits. Otherwise it returns at once. Call it first
/// thing in `main`, or [`Handlers::serve_if_child`] if you have handlers of your own.
pub fn serve_if_child() {
    Handlers::new().serve_if_child();
}

impl Handlers<'_> {
    /// As [`serve_if_child`](super::serve_if_child), with these handlers.
    pub fn serve_if_child(self) {
        run_if_child(ENTRY_POINT, |scope, arguments| {
            let parsed =
                arguments.split_once(' ').and_then(|(index, name)| Some((index.parse().ok()?, name)));
            let Some((index, name)) = parsed else {
                return Err(Error::Invalid("the supervisor is from another version of ringshard".into()));
            };
            let table = Table::named(name).dir(scope.dir()).open()?;
            let shard = Shard::join(&table, index)?;
            // A shard that loses its supervisor applies what has been pushed before it ends.
            let (scope, canceller) = (scope.clone(), shard.canceller());
            let watcher = std::thread::Builder::new().spawn(move || {
                scope.wait_for_owner();
                canceller.cancel();
            });
            watcher.map_err(|cause| Error::io("start a thread", cause))?;
            shard.serve(self)
        });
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
        // If `main` lacks this call, each child would come here too, and start children of its own without end.
        serve_if_child();
        let shared = table.shared()?.clone();
        let peer = shared.join(Role::Supervisor, shared.layout.supervisor_slot())?;
        let (stop, stop_requests) = bounded(1);
        let (ready, readiness) = bounded(1);
        let job = Job::new("shard", Some(shared.segment.place().folder()))?;
        let children = vec![Child { state: State::Ended, policy: restart_policy() }; shared.shards()];
        let watcher = Watcher { job, peer, shared, options: self, children, stop_requests };
        let thread = std::thread::Builder::new().name("supervisor".into()).spawn(move || watcher.run(ready));
        let mut supervisor = Supervisor {
            unpinned: None,
            thread: Some(thread.map_err(|cause| Error::io("start a thread", cause))?),
            stop,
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
    stop: Sender<()>,
    /// The process that has the thread.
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
        let Some(thread) = self.thread.take() else { return Ok(()) };
        if self.pid != process::id() {
            // A forked child has no such thread.
            std::mem::forget(thread);
            return Err(Error::Forked);
        }
        // The channel orders all earlier pushes before `Watcher::ask_to_stop`. It is closed if the thread has given up.
        let _ = self.stop.send(());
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

/// A shard that is killed from outside is always replaced.
fn restart_policy() -> RestartPolicy {
    RestartPolicy::new(MAX_FAILURES, u64::MAX)
}

/// One shard, over all the processes that serve it in turn.
#[derive(Clone)]
struct Child {
    state: State,
    policy: RestartPolicy,
}

#[derive(Clone)]
enum State {
    Running {
        pid: u32,
    },
    /// Its process has died, and the next is yet to start.
    Dead {
        exit: Exit,
        restart_at: Instant,
    },
    /// It has not begun, or has stopped as it was asked to.
    Ended,
}

/// The supervisor's thread. The order of the fields matters: dropping `job` kills the shards before `peer` frees the
/// supervisor's slot.
struct Watcher {
    job: Job,
    peer: Peer,
    shared: SharedState,
    options: SupervisorBuilder,
    children: Vec<Child>,
    stop_requests: Receiver<()>,
}

impl Watcher {
    fn run(mut self, ready: Sender<Option<String>>) -> Result<()> {
        // The shards of a supervisor that was killed may still be applying what is left.
        let shared = &self.shared;
        let predecessor = || (0..shared.shards()).find(|shard| shared.is_present(*shard));
        let have_ended = || shared.probe().map(|()| predecessor().is_none().then_some(()));
        retry(Deadline::After(PREDECESSOR_TIMEOUT), have_ended)?;
        if let Some(shard) = predecessor() {
            let (place, peer) =
                (shared.segment.place(), shared.name_shard(shard, shared.segment.describe(shard)));
            return Err(Error::busy(format!("{place} already has its {peer}\n  end that process first")));
        }
        (0..self.children.len()).try_for_each(|shard| self.spawn(shard))?;
        self.supervise(ready)
    }

    /// Replaces the shards that die, until all have stopped on request. Once all have come up, `ready` is sent the
    /// warning about unpinned shards, if there is one.
    fn supervise(&mut self, ready: Sender<Option<String>>) -> Result<()> {
        let mut is_starting = true;
        let mut stopping_since: Option<Instant> = None;
        while let Some(unfinished) =
            self.children.iter().position(|child| !matches!(child.state, State::Ended))
        {
            if stopping_since.is_some_and(|since| since.elapsed() > STOP_TIMEOUT) {
                return Err(self.did_not_stop(unfinished));
            }
            let poll = if is_starting { STARTING_POLL } else { RUNNING_POLL };
            if let Some(exit) = self.job.wait_even_if_empty(poll.min(self.time_to_next_restart()))? {
                self.note_exit(exit, stopping_since.is_some())?;
            }
            self.restart_due_shards()?;
            if is_starting && self.are_ready() {
                is_starting = false;
                let _ = ready.send(self.job.unpinned("shard"));
            }
            if self.stop_requests.try_recv().is_ok() {
                self.ask_to_stop();
                stopping_since = Some(Instant::now());
            }
        }
        Ok(())
    }

    fn did_not_stop(&self, shard: usize) -> Error {
        let peer = self.shared.name_shard(shard, self.shared.segment.describe(shard));
        let message =
            format!("{peer} is {} and did not end within {STOP_TIMEOUT:?}, so it was killed", peer.state);
        Error::TimedOut { message, peer: Some(Box::new(peer)) }
    }

    fn are_ready(&self) -> bool {
        self.shared.probe().is_ok() && (0..self.children.len()).all(|shard| self.shared.is_present(shard))
    }

    fn ask_to_stop(&self) {
        // Release: pairs with `Lanes::is_told_to_stop`.
        self.shared
            .segment
            .region()
            .atomic(self.shared.layout.stop())
            .store(self.peer.generation().into(), Release);
        (0..self.children.len()).for_each(|shard| self.shared.shard_event(shard).wake_all());
    }

    fn spawn(&mut self, shard: usize) -> Result<()> {
        if !self.shared.segment.is_named() {
            return Err(self.shared.segment.removed());
        }
        let mut command = (self.options.command)(shard);
        // A signal to this process's whole group then leaves the shards to apply what has been pushed.
        crate::sys::process::detach(&mut command);
        let arguments = format!("{shard} {}", self.shared.segment.place().name());
        self.job.scope().assign(&mut command, ENTRY_POINT, &arguments);
        let pid = self.job.spawn_pinned(format!("shard {shard}"), command)?;
        self.children[shard].state = State::Running { pid };
        Ok(())
    }

    /// Schedules the successor of a shard that has died, or fails if there is to be none.
    fn note_exit(&mut self, exit: Exit, is_stopping: bool) -> Result<()> {
        let has_exited = |child: &Child| matches!(child.state, State::Running { pid } if pid == exit.pid);
        let Some(shard) = self.children.iter().position(has_exited) else { return Ok(()) };
        self.children[shard].state = match exit.check() {
            Ok(()) if is_stopping => State::Ended,
            Ok(()) => {
                let remedy = "its program must call `ringshard::shard::serve_if_child`";
                return Err(Error::process_failed(format!(
                    "{} (pid {}) ended by itself\n  {remedy}",
                    exit.role, exit.pid
                )));
            }
            Err(error) => {
                let pause = self.count_death(shard, &exit, error)?;
                State::Dead { exit, restart_at: Instant::now() + pause }
            }
        };
        Ok(())
    }

    /// Returns the pause before the shard's restart. It gives `error` back if the shard keeps failing and no worker
    /// is to blame.
    fn count_death(&mut self, shard: usize, exit: &Exit, error: Error) -> Result<Duration> {
        let commit = self.shared.store().metadata(shard).0;
        // The slot of the worker whose frame the shard was applying, if any.
        let slot = self.shared.applying(shard).swap(0, Relaxed) as usize;
        let policy = &mut self.children[shard].policy;
        if let Some(pause) = policy.record(exit, commit) {
            return Ok(pause);
        }
        if !self.shared.workers_seen().any(|seen| seen == slot) {
            return Err(error);
        }
        self.shared.refuse(
            slot,
            shard,
            &format!("a frame of its ended the shard {MAX_FAILURES} times: {error}"),
        );
        *policy = restart_policy();
        Ok(Duration::ZERO)
    }

    fn time_to_next_restart(&self) -> Duration {
        let time_left = |child: &Child| match child.state {
            State::Dead { restart_at, .. } => restart_at.saturating_duration_since(Instant::now()),
            State::Running { .. } | State::Ended => Duration::MAX,
        };
        self.children.iter().map(time_left).min().unwrap_or(Duration::MAX)
    }

    fn restart_due_shards(&mut self) -> Result<()> {
        for shard in 0..self.children.len() {
            if let State::Dead { exit, restart_at } = &self.children[shard].state
                && *restart_at <= Instant::now()
            {
                let exit = exit.clone();
                self.spawn(shard)?;
                (self.options.on_restart)(&exit);
            }
        }
        Ok(())
    }
}
