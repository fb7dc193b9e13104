//! Pools and data loaders: what they hold, and who waits for whom.

use serde::Serialize;

use super::finding::resume;
use super::{Finding, Inspector, LoaderWorker, PoolInfo, Snapshot};
use crate::loader::layout::{Geometry, control};
use crate::protocol::pool::layout::Census;
use crate::segment::layout::MISFIT;
use crate::{PeerState, Result};

/// A trainer that waits for more of its time than this is held up by its loader.
const STARVED: f64 = 0.25;

impl Inspector {
    pub(super) fn pool(&self) -> Result<PoolInfo> {
        let Census { free, held, sent } = Census::of(&self.file).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::UnexpectedEof => self.corrupt("a chunk of buffers lies past its end"),
            _ => self.failed(cause),
        })?;
        Ok(PoolInfo {
            limit_bytes: Some(self.header.parameters[0]).filter(|limit| *limit > 0),
            held: held.buffers,
            held_bytes: held.bytes,
            sent: sent.buffers,
            sent_bytes: sent.bytes,
            free: free.buffers,
            free_bytes: free.bytes,
        })
    }

    pub(super) fn loader_workers(&self) -> Result<Vec<LoaderWorker>> {
        let geometry = Geometry::of(&self.header).ok_or_else(|| self.corrupt(MISFIT))?;
        let worker = |index| {
            let word = |field| self.read::<u64>(geometry.control(index + 1) + field);
            let (received, batches) = (word(control::RECEIVED)?, word(control::SENT)?);
            let awaited_s = word(control::AWAITED_NS)? as f64 / 1e9;
            Ok(LoaderWorker {
                index,
                slot: index + 1,
                batches,
                ready: batches.saturating_sub(received),
                awaited_s,
            })
        };
        (0..geometry.workers).map(worker).collect()
    }
}

/// Where a data loader's time has gone. It prints as a sentence.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Pace {
    /// The share of the time in which the trainer waited for a batch.
    pub trainer_waits: f64,
    /// The worker that it waited for most, if it is held up.
    pub late_worker: Option<usize>,
    /// The batches that the workers made in a second.
    pub batches_per_s: f64,
}

impl Snapshot {
    /// A loader's pace since an `earlier` snapshot of it, or else since it began.
    pub fn pace(&self, earlier: Option<&Self>) -> Option<Pace> {
        let seconds = (self.age_s - earlier.map_or(0.0, |earlier| earlier.age_s)).max(1e-3);
        let since = |worker: &LoaderWorker, count: fn(&LoaderWorker) -> f64| {
            count(worker)
                - earlier.and_then(|earlier| earlier.loader_workers.get(worker.index)).map_or(0.0, count)
        };
        let awaited = |worker: &LoaderWorker| since(worker, |worker| worker.awaited_s);
        let latest = self.loader_workers.iter().max_by(|a, b| awaited(a).total_cmp(&awaited(b)))?;
        let trainer_waits = (self.loader_workers.iter().map(awaited).sum::<f64>() / seconds).min(1.0);
        let batches = self.loader_workers.iter().map(|worker| since(worker, |worker| worker.batches as f64));
        let late_worker = (trainer_waits > STARVED).then_some(latest.index);
        Some(Pace { trainer_waits, late_worker, batches_per_s: batches.sum::<f64>() / seconds })
    }
}

impl std::fmt::Display for Pace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (share, rate) = (100.0 * self.trainer_waits, self.batches_per_s);
        match self.late_worker {
            Some(late) => {
                write!(f, "the trainer waits for the workers {share:.0}% of the time, most for worker {late}")
            }
            None => write!(f, "the workers wait for the trainer, which waits {share:.0}% of the time"),
        }?;
        write!(f, "; {rate:.1} batches/s")
    }
}

pub(super) fn find(before: &Snapshot, now: &Snapshot) -> Option<Finding> {
    let pace = now.pace(Some(before))?;
    let cause = format!("in the loader {:?}, {pace}", now.name);
    let (code, cause, remedy) = match now.peer(pace.late_worker? + 1) {
        Some(peer) if peer.state == PeerState::Stopped => {
            ("worker-stopped", format!("{cause}; {peer} is stopped"), resume(peer))
        }
        Some(peer) => (
            "worker-late",
            format!("{cause}; {peer} is {}", peer.state),
            format!("raise num_workers, or find what pid {} is busy with or blocked on", peer.pid),
        ),
        None => {
            ("worker-late", format!("{cause}; that worker is starting"), "set persistent_workers=True".into())
        }
    };
    Some(Finding::new(code, Some(&now.name), cause, remedy))
}
