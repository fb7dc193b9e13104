//! One phase of a run: a set of processes that applies a range of chunks, or the first of them.
//!
//! To end a phase early the workers are killed, and the trainer takes their place to send the shards a [halt](Plan::HALT).
//! Every shard reads the same frames in the same order, so all stop after the same chunk.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};

use super::child::{self, Role};
use super::messages::{Applied, Batch, Examples};
use super::monitor::Monitor;
use super::plan::Plan;

use super::{Model, Progress};
use crate::launch::{Exit, Job};
use crate::{Error, Framer, Message, PeerInfo, PeerState, Receiver, Result, Sender};

/// How often the reports are read. Waking for each would take the core from a shard.
const POLL: Duration = Duration::from_millis(10);
/// How often a halt checks that no shard is stopped. Applying what the workers had sent may take any time.
const STOPPED_CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// Why a phase ended.
pub(super) enum Ending {
    /// The table holds the chunks that the monitor has counted, and no others.
    Whole { killed_worker: Option<Exit> },
    /// The table is in an unknown state.
    ShardKilled(Exit),
    /// The listener ended it, and nobody wants the table.
    Abandoned,
}

/// Passes on news, and says whether the phase should end now.
pub(super) type Listener<'a> = &'a mut dyn FnMut(Progress<'_>) -> bool;

pub(super) struct Phase<'a, 'p> {
    pub plan: Plan,
    /// Warnings that every phase would repeat are given only by the first.
    pub is_first: bool,
    /// Whether the table is saved when the listener ends the phase.
    pub is_saved: bool,
    pub job: &'a mut Job,
    pub reports: &'a mut Receiver,
    pub monitor: &'a mut Monitor<'p>,
}

impl Phase<'_, '_> {
    pub fn run(mut self, command: &dyn Fn(&str) -> Command, listener: Listener<'_>) -> Result<Ending> {
        self.monitor.begin_phase();
        let ending = self.start(command, listener).and_then(|()| self.supervise(listener));
        self.job.kill();
        self.read_reports()?;
        // A queue would keep its messages for the next phase.
        let scope = self.job.scope();
        for shard in 0..self.plan.shards {
            let _ = std::fs::remove_file(scope.dir().join(Plan::queue_name(scope, shard)));
        }
        ending
    }

    fn start(&mut self, make_command: &dyn Fn(&str) -> Command, listener: Listener<'_>) -> Result<()> {
        let Self { plan, job, .. } = self;
        for role in (0..plan.shards).map(Role::Shard).chain((0..plan.workers).map(Role::Worker)) {
            let name = role.to_string();
            let mut command = make_command(&name);
            child::assign(job.scope(), &mut command, role, plan);
            let pid = match role {
                Role::Shard(index) if index < plan.active_shards() => job.spawn_pinned(&name, command)?,
                _ => job.spawn(&name, command)?,
            };
            listener(Progress::Started { role: &name, pid });
        }
        if self.is_first
            && plan.active_shards() == plan.shards
            && let Some(message) = job.unpinned("shard")
        {
            listener(Progress::Warning { message: &message });
        }
        Ok(())
    }

    fn read_reports(&mut self) -> Result<()> {
        loop {
            match self.reports.try_recv_batch(usize::MAX, |applied: &Applied| self.monitor.note(applied)) {
                Err(Error::Empty) => return Ok(()),
                // A death is handled when the job reports it, with its cause.
                Ok(_) | Err(Error::PeerDied(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn supervise(&mut self, listener: Listener<'_>) -> Result<Ending> {
        loop {
            let exit =
                self.job.wait(if self.monitor.is_near(self.plan.phase.end) { POLL / 10 } else { POLL })?;
            self.read_reports()?;
            let should_end = listener(self.monitor.progress()?);
            match exit {
                _ if self.monitor.has_reached(self.plan.phase.end) => {
                    return Ok(Ending::Whole { killed_worker: None });
                }
                Some(exit) if exit.status.signal().is_some() && is_active_shard(&self.plan, &exit.role) => {
                    return Ok(Ending::ShardKilled(exit));
                }
                Some(exit) if exit.status.signal().is_some() => return self.halt(Some(exit)),
                // The peer that it blames is about to show.
                Some(exit)
                    if exit.status.code() == Some(Exit::PEER_DIED)
                        && !is_active_shard(&self.plan, &exit.role) =>
                {
                    return self.halt(Some(exit));
                }
                Some(exit) if exit.status.success() && exit.role.starts_with("shard") => {
                    let (role, pid, remedy) = (exit.role, exit.pid, "its program must call `serve_if_child`");
                    return Err(Error::process_failed(format!(
                        "{role} (pid {pid}) ended before its work was done\n  {remedy}"
                    )));
                }
                Some(exit) => exit.check()?,
                None if should_end && self.is_saved => return self.halt(None),
                None if should_end => return Ok(Ending::Abandoned),

                None => {}
            }
        }
    }

    fn halt(&mut self, killed_worker: Option<Exit>) -> Result<Ending> {
        // Racing shards lose updates anyway.
        if self.plan.races() {
            return Ok(Ending::Whole { killed_worker });
        }
        let shards = self.plan.active_shards();
        self.job.kill_where(|role| !is_active_shard(&self.plan, role));
        let open = |worker| self.plan.broadcast(self.job.scope(), worker).sender();
        let mut senders: Vec<Sender> = (0..self.plan.workers).map(open).collect::<Result<_>>()?;
        let mut is_halt_sent = vec![false; senders.len()];
        let send_halt = match self.plan.settings.model {
            Model::SkipGram => send_halt::<Batch>,
            Model::Cbow => send_halt::<Examples>,
        };
        let mut running = shards;
        // A shard that joins a broadcast late would miss a halt that was sent before.
        let mut have_shards_joined = false;
        let mut checked = Instant::now();
        while running > 0 {
            if !have_shards_joined {
                have_shards_joined = senders.iter().all(|sender| sender.peers().len() == shards);
            }
            // A full ring gets room as the shards go on, unless they stop at another ring's halt first.
            for (sender, is_sent) in senders.iter_mut().zip(&mut is_halt_sent) {
                if have_shards_joined && !*is_sent {
                    *is_sent = send_halt(sender);
                }
            }
            match self.job.wait(POLL / 10)? {
                Some(exit) if exit.status.signal().is_some() => return Ok(Ending::ShardKilled(exit)),
                Some(exit) => {
                    exit.check()?;
                    running -= 1;
                }
                None if checked.elapsed() > STOPPED_CHECK_INTERVAL => {
                    let is_stopped = |peer: &PeerInfo| peer.state == PeerState::Stopped;
                    if !have_shards_joined || senders[0].peers().iter().any(is_stopped) {
                        return Err(Error::process_failed(format!(
                            "the shards did not halt within {STOPPED_CHECK_INTERVAL:?}; one may be stopped"
                        )));
                    }
                    checked = Instant::now();
                }
                None => {}
            }
            self.read_reports()?;
        }
        Ok(Ending::Whole { killed_worker })
    }
}

/// Returns whether there was room.
fn send_halt<M: Message + ?Sized>(sender: &mut Sender) -> bool {
    sender.try_claim_frame(&mut Framer::<M>::new(Plan::HALT), 64).map(|frame| frame.commit()).is_ok()
}

/// A shard that has no work holds nothing, and is replaced as a worker is.
fn is_active_shard(plan: &Plan, role: &str) -> bool {
    (0..plan.active_shards()).any(|shard| role == Role::Shard(shard).to_string())
}
