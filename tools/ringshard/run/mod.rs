//! `ringshard run`

mod guard;
mod relay;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::net::TcpListener;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ringshard::Error;
use ringshard::launch::{Exit, Job, RestartPolicy, Scope};
use ringshard::resources::{Amount, Lease, Ledger, Resource, Resources};
use signal_hook::consts::signal::*;
use signal_hook::iterator::Signals;

use super::{interrupt, output, sys};
use guard::Guard;
pub use guard::guard_if_child;
use relay::relay;

/// From asking the ranks to end until they are killed.
const GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(10);

/// Start a job's processes, each on its own cores, and end them together
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard run -n 2 --resources 'cpus:1;mem:512' -- python train.py")]
pub struct Run {
    /// How many processes to start
    #[arg(short, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    n: u16,
    /// What to lease for each; it is pinned to its cores, and finds the lease in $RINGSHARD_LEASE
    #[arg(long, value_name = "SPEC")]
    resources: Option<String>,
    /// If that is not free, queue for it
    #[arg(long, requires = "resources")]
    wait: bool,
    /// After a failure, start all again, this many times at most
    #[arg(long, value_name = "K", default_value_t = 0)]
    restarts: u32,
    /// After a failure, let the others go on, so that they can regroup
    #[arg(long, conflicts_with = "restarts")]
    keep_going: bool,
    /// Put each process's rank before each line of its output
    #[arg(long)]
    prefix: bool,
    /// The program and its arguments, which no shell sees
    #[arg(trailing_var_arg = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The first rank to fail.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    message: String,
    pub code: u8,
    exit: Exit,
}

impl Failure {
    fn of(exit: &Exit) -> Option<Self> {
        let code = exit.status.code().map_or(Exit::PEER_DIED as u8, |code| code as u8);
        let message = match exit.check().err()? {
            Error::ProcessFailed { .. } => {
                format!("{} (pid {}) failed with exit code {code}", exit.role, exit.pid)
            }
            error => error.to_string(),
        };
        Some(Self { message, code, exit: exit.clone() })
    }
}

/// The GPUs of a lease, if it names any.
fn gpus(leased: &Resources) -> Option<String> {
    let names = |resource: &Resource| match resource.amount() {
        // A range far past any host's GPUs is a mistake, and must not fill the memory.
        Amount::Ranges(ranges) => {
            ranges.into_iter().flatten().take(1024).map(|index| index.to_string()).collect()
        }
        Amount::Set(items) => items.iter().map(ToString::to_string).collect(),
        _ => Vec::new(),
    };
    Some(leased.named("gpus").iter().flat_map(names).collect::<Vec<_>>().join(","))
        .filter(|gpus| !gpus.is_empty())
}

fn is_ending(signal: i32) -> bool {
    matches!(signal, SIGINT | SIGTERM | SIGHUP | SIGQUIT)
}

/// What outlives one start of the ranks.
#[derive(Default)]
struct Attempt {
    relays: Vec<JoinHandle<()>>,
    is_over: Arc<AtomicBool>,
    interrupted_by: Option<i32>,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let leases =
            self.resources.as_ref().map(|spec| self.lease(&spec.parse()?)).transpose()?.unwrap_or_default();
        let mut signals = interrupt::catch(&[SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT])?;
        // `--restarts` counts deaths of every cause, and the launcher cannot see whether the ranks' work advances.
        let max_starts = u64::from(self.restarts) + 1;
        let mut policy = RestartPolicy::new(max_starts, max_starts);
        for restart in 0..=self.restarts {
            let mut attempt = Attempt::default();
            let failed = self.attempt(restart, &leases, &mut signals, &mut attempt);
            attempt.is_over.store(true, SeqCst);
            while !attempt.relays.iter().all(JoinHandle::is_finished) {
                // The output's reader may have stalled.
                if let Some(signal) = signals.pending().find(|signal| is_ending(*signal)) {
                    signal_hook::low_level::emulate_default_handler(signal)?;
                }
                std::thread::sleep(POLL / 10);
            }
            let Some(failure) = failed? else { break };
            if let Some(signal) = attempt.interrupted_by {
                if failure.exit.status.signal() != Some(signal) {
                    return Err(failure.into());
                }
                // A calling shell stops only if its command ends by the signal.
                drop(leases);
                return Ok(signal_hook::low_level::emulate_default_handler(signal)?);
            }
            let Some(pause) = policy.record(&failure.exit, 0) else { return Err(failure.into()) };
            let _ =
                writeln!(io::stderr(), "warning: {failure}; restart {} of {}", restart + 1, self.restarts);
            // No rank runs now. A signal that comes meanwhile is passed on to the next ones.
            std::thread::sleep(pause);
        }
        Ok(())
    }

    fn lease(&self, request: &Resources) -> Result<Vec<Lease>> {
        let program = self.command[0].to_string_lossy();
        let purposes: Vec<_> = (0..self.n).map(|rank| format!("rank {rank} of {program}")).collect();
        let mut has_said = false;
        let mut waiting = |refusal: &Error| {
            if !has_said {
                has_said = true;
                let _ = writeln!(io::stderr(), "waiting: {refusal}");
            }
            Ok(())
        };
        Ok(Ledger::open(None)?.lease_each(request, &purposes, self.wait.then_some(&mut waiting))?)
    }

    fn command(&self, rank: usize, lease: Option<&Lease>, scope: &Scope, port: u16) -> Command {
        let mut command = Command::new(&self.command[0]);
        command
            .args(&self.command[1..])
            .env("RINGSHARD_GROUP", scope.name("group"))
            .env_remove("RINGSHARD_LEASE");
        command.envs(["RANK", "LOCAL_RANK", "ROLE_RANK"].map(|name| (name, rank.to_string())));
        command.envs(
            ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"].map(|name| (name, self.n.to_string())),
        );
        command.envs(lease.map(|lease| ("RINGSHARD_LEASE", lease.resources().to_string())));
        command.envs([
            ("GROUP_RANK", "0"),
            ("GROUP_WORLD_SIZE", "1"),
            ("ROLE_NAME", "default"),
            ("TORCHELASTIC_USE_AGENT_STORE", "False"),
        ]);
        command
            .env("TORCHELASTIC_RUN_ID", scope.name("run"))
            .env("TORCHELASTIC_MAX_RESTARTS", self.restarts.to_string());
        command
            .envs(lease.and_then(|lease| gpus(lease.resources())).map(|gpus| ("CUDA_VISIBLE_DEVICES", gpus)));
        let share = std::thread::available_parallelism().map_or(1, usize::from) / usize::from(self.n);
        let threads =
            lease.map(|lease| lease.cores().len()).filter(|cores| *cores > 0).unwrap_or(share.max(1));
        let defaults = [
            ("MASTER_ADDR", "127.0.0.1".into()),
            ("MASTER_PORT", port.to_string()),
            ("OMP_NUM_THREADS", threads.to_string()),
            // A rank that is ended would otherwise lose what it has printed.
            ("PYTHONUNBUFFERED", "1".into()),
            ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into()),
        ];
        command.envs(defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
        // A process that read the terminal from its own group would be stopped.
        command.stdin(if rank == 0 && !io::stdin().is_terminal() { Stdio::inherit() } else { Stdio::null() });
        command
    }

    fn attempt(
        &self,
        restart: u32,
        leases: &[Lease],
        signals: &mut Signals,
        attempt: &mut Attempt,
    ) -> Result<Option<Failure>> {
        let mut job = Job::new("run", None)?;
        let mut guard = Guard::start(job.scope()).context("cannot start the job's guard")?;
        let port = TcpListener::bind("127.0.0.1:0")
            .and_then(|listener| listener.local_addr())
            .map_or(29_500, |address| address.port());
        for rank in 0..self.n.into() {
            let mut command = self.command(rank, leases.get(rank), job.scope(), port);
            command.envs(
                ["RINGSHARD_RESTART", "TORCHELASTIC_RESTART_COUNT"].map(|name| (name, restart.to_string())),
            );
            command.process_group(guard.group());
            if self.prefix {
                let (out, errors) = (
                    relay(rank, io::stdout(), attempt.is_over.clone())?,
                    relay(rank, io::stderr(), attempt.is_over.clone())?,
                );
                attempt.relays.extend([out.1, errors.1]);
                command.stdout(out.0).stderr(errors.0);
            }
            let cores = leases.get(rank).map(Lease::cores).unwrap_or_default();
            guard.rank_started(job.spawn_as_given(format!("rank {rank}"), command, &cores)?);
        }

        let mut failure = None;
        let mut failed_at: Option<Instant> = None;
        while guard.has_ranks() && failed_at.is_none_or(|then| then.elapsed() < GRACE) {
            let pending: Vec<_> = signals.pending().collect();
            for &signal in &pending {
                // The order of pending signals is unknown, and stopping after the SIGCONT would be for ever.
                if signal == SIGTSTP && pending.contains(&SIGCONT) {
                    continue;
                }
                guard.signal(signal);
                if is_ending(signal) {
                    attempt.interrupted_by = Some(signal);
                    guard.signal(SIGCONT);
                } else if signal == SIGTSTP {
                    sys::suspend_self()?;
                }
            }
            let Some(exit) = job.wait(POLL)? else { continue };
            guard.rank_ended(exit.pid);
            if self.keep_going && attempt.interrupted_by.is_none() && exit.status.signal() != Some(SIGPIPE) {
                if let Some(latest) = Failure::of(&exit) {
                    let _ = writeln!(io::stderr(), "warning: {latest}");
                    failure.get_or_insert(latest);
                }
            } else if failed_at.is_none() && !exit.status.success() {
                // It is no failure if whoever read the output has had enough, as `head` does.
                let lost_reader = exit.status.signal() == Some(SIGPIPE) && output::is_closed();
                failure = if lost_reader { None } else { Failure::of(&exit) };
                failed_at = Some(Instant::now());
                guard.signal(SIGTERM);
                guard.signal(SIGCONT);
            }
        }
        Ok(failure)
    }
}
