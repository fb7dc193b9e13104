//! Takes a run through its phases: it saves checkpoints between them, and recovers from deaths.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Progress;
use super::checkpoint::{Checkpoints, State};
use super::monitor::{Monitor, Tally};
use super::phase::{Ending, Phase};
use super::plan::Plan;
use crate::launch::{Job, RestartPolicy};
use crate::shard::Table;
use crate::{Receiver, Result};

/// A run that gets no further gives up after this many failures of its processes, or deaths of any cause.
const MAX_FAILURES: u64 = 5;
const MAX_DEATHS: u64 = 100;

pub(super) type Observer<'a> = &'a mut dyn FnMut(Progress<'_>) -> Result<()>;

pub(super) struct Saving {
    pub checkpoints: Checkpoints,
    pub interval: Duration,
    pub state: State,
    /// The table's rows, in the file's order.
    pub rows: Arc<[u32]>,
    /// Whether the folder's checkpoint is this run's.
    pub is_ours: bool,
}

pub(super) struct Run<'a> {
    pub plan: &'a Plan,
    pub job: Job,
    pub reports: Receiver,
    pub command: &'a dyn Fn(&str) -> Command,
    /// Gives the table its first values.
    pub initialise: &'a dyn Fn(&Table) -> Result<()>,
    pub saving: Option<Saving>,
}

impl Run<'_> {
    /// Puts the table back to the last checkpoint, or to the start.
    pub fn rewind(&mut self, table: &Table) -> Result<Tally> {
        match &mut self.saving {
            Some(Saving { checkpoints, rows, is_ours: true, .. }) => checkpoints.restore(table, rows),
            _ => (self.initialise)(table).map(|()| Tally::default()),
        }
    }

    pub fn complete(
        mut self,
        mut table: Table,
        monitor: &mut Monitor<'_>,
        observer: Observer<'_>,
    ) -> Result<Table> {
        // The observer's error, once it has asked for the run to end.
        let mut stop = None;
        let mut saved_at = Instant::now();
        let mut policy = RestartPolicy::new(MAX_FAILURES, MAX_DEATHS);
        let mut is_first = true;
        while monitor.tally.chunks < self.plan.chunks() && stop.is_none() {
            let (start, epoch) = (monitor.tally.chunks, self.plan.epoch_chunks());
            let end = if self.saving.is_some() { (start / epoch + 1) * epoch } else { self.plan.chunks() };
            let interval = self.saving.as_ref().map_or(Duration::MAX, |saving| saving.interval);
            let done_at_start = start as f64 / self.plan.chunks() as f64;
            let mut listener = |progress: Progress<'_>| {
                if stop.is_none() {
                    stop = observer(progress).err();
                }
                // However short the interval, each phase must get somewhere.
                let has_advanced =
                    matches!(progress, Progress::Training { done, .. } if done > done_at_start);
                stop.is_some() || (has_advanced && saved_at.elapsed() >= interval)
            };
            let phase = Phase {
                plan: Plan { phase: start..end, ..self.plan.clone() },
                is_first: std::mem::take(&mut is_first),
                is_saved: self.saving.is_some(),
                job: &mut self.job,
                reports: &mut self.reports,
                monitor,
            };
            let ending = phase.run(self.command, &mut listener);
            let (death, remedy) = match ending.map_err(|error| stop.take().unwrap_or(error))? {
                Ending::Abandoned => break,

                Ending::Whole { killed_worker } => (killed_worker, "it is replaced"),
                Ending::ShardKilled(exit) if self.saving.is_none() => {
                    return Err(stop.unwrap_or_else(|| exit.check().expect_err("a signal ended it")));
                }
                Ending::ShardKilled(exit) => {
                    monitor.tally = self.rewind(&table)?;
                    let has_saved = self.saving.as_ref().is_some_and(|saving| saving.is_ours);
                    (
                        Some(exit),
                        if has_saved {
                            "the run goes on from the last checkpoint"
                        } else {
                            "the run starts again"
                        },
                    )
                }
            };
            monitor.progress()?;
            let is_due = monitor.tally.chunks == end || stop.is_some() || saved_at.elapsed() >= interval;
            if let Some(saving) = &mut self.saving
                && is_due
                && monitor.tally.chunks > 0
            {
                saving.state.tally = monitor.tally.clone();
                table = saving.checkpoints.save(table, saving.rows.clone(), &saving.state)?;
                saving.is_ours = true;
                saved_at = Instant::now();
            }
            if stop.is_none()
                && let Some(exit) = death
                && let Err(error) = exit.check()
            {
                let Some(pause) = policy.record(&exit, monitor.tally.chunks) else { return Err(error) };
                stop = observer(Progress::Warning { message: &format!("{error}; {remedy}") }).err();
                // No process runs between two phases, so there is nothing to watch meanwhile.
                std::thread::sleep(pause);
            }
        }
        // A run that was resumed at its end has had no phase to say so.
        if is_first {
            stop = observer(monitor.progress()?).err();
        }
        if let Some(saving) = &mut self.saving {
            saving.checkpoints.finish_writing()?;
        }
        if stop.is_some() && self.saving.is_some_and(|saving| saving.is_ours) {
            let done = 100 * monitor.tally.chunks / self.plan.chunks();
            let _ = observer(Progress::Warning {
                message: &format!("the run is saved at {done}%, and can be resumed"),
            });
        }
        stop.map_or(Ok(table), Err)
    }
}
