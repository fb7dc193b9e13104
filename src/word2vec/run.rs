//! Takes a run through its legs: it saves checkpoints between them, and recovers from deaths.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};

use super::Progress;
use super::checkpoint::{Checkpoints, State};
use super::leg::{Ending, Leg};
use super::monitor::{Monitor, Tally};
use super::plan::Plan;
use crate::launch::{Exit, Job};
use crate::shard::Table;
use crate::{Receiver, Result};

/// A run gives up after this many deaths in a row that undo all its progress. One that nobody sent counts twentyfold.
const MAX_DEATHS: u32 = 100;

pub(super) type Observer<'a> = &'a mut dyn FnMut(Progress<'_>) -> Result<()>;

pub(super) struct Saving {
    pub checkpoints: Checkpoints,
    pub interval: Duration,
    pub state: State,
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
            Some(Saving { checkpoints, is_ours: true, .. }) => checkpoints.restore(table),
            _ => (self.initialise)(table).map(|()| Tally::default()),
        }
    }

    pub fn complete(
        mut self,
        mut table: Table,
        monitor: &mut Monitor<'_>,
        observer: Observer<'_>,
    ) -> Result<Table> {
        let (mut stop, mut saved_at, mut deaths, mut furthest) = (None, Instant::now(), 0, 0);
        let mut is_first = true;
        while monitor.tally.chunks < self.plan.chunks() && stop.is_none() {
            let (start, epoch) = (monitor.tally.chunks, self.plan.epoch_chunks());
            let end = if self.saving.is_some() { (start / epoch + 1) * epoch } else { self.plan.chunks() };
            let (interval, began) = (
                self.saving.as_ref().map_or(Duration::MAX, |saving| saving.interval),
                start as f64 / self.plan.chunks() as f64,
            );
            let mut listener = |progress: Progress<'_>| {
                stop = stop.take().or_else(|| observer(progress).err());
                // However short the interval, each leg must get somewhere.
                stop.is_some()
                    || saved_at.elapsed() >= interval
                        && matches!(progress, Progress::Training { done, .. } if done > began)
            };
            let leg = Leg {
                plan: Plan { leg: start..end, ..self.plan.clone() },
                is_first: std::mem::take(&mut is_first),
                job: &mut self.job,
                reports: &mut self.reports,
                monitor,
            };
            let (death, remedy) = match leg.run(self.command, &mut listener)? {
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
            if let Some(saving) = self.saving.as_mut().filter(|_| is_due && monitor.tally.chunks > 0) {
                saving.state.tally = monitor.tally.clone();
                table = saving.checkpoints.save(table, &saving.state)?;
                (saving.is_ours, saved_at) = (true, Instant::now());
            }
            if monitor.tally.chunks > furthest {
                (furthest, deaths) = (monitor.tally.chunks, 0);
            }
            if let Some((exit, Err(error))) =
                death.as_ref().map(|exit| (exit, exit.check())).filter(|_| stop.is_none())
            {
                deaths += weight(exit);
                if deaths >= MAX_DEATHS {
                    return Err(error);
                }
                stop = observer(Progress::Warning { message: &format!("{error}; {remedy}") }).err();
            }
        }
        self.saving.iter_mut().try_for_each(|saving| saving.checkpoints.settle())?;
        if stop.is_some() && self.saving.is_some_and(|saving| saving.is_ours) {
            let done = 100 * monitor.tally.chunks / self.plan.chunks();
            let _ = observer(Progress::Warning {
                message: &format!("the run is saved at {done}%, and can be resumed"),
            });
        }
        stop.map_or(Ok(table), Err)
    }
}

fn weight(exit: &Exit) -> u32 {
    if matches!(exit.status.signal(), Some(libc::SIGKILL | libc::SIGTERM)) { 1 } else { 20 }
}
