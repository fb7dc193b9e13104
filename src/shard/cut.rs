//! Finding the moment of a checkpoint, at which every push is applied whole or not begun.

use std::time::{Duration, Instant};

use super::connection::{timed_out, wait};
use super::shared::SharedState;
use super::undo::UndoReader;
use crate::protocol::redo_log::gate::ClosedGate;
use crate::segment::{Awaited, Peer, Role};
use crate::wait::{Deadline, Poll, Wait, retry};
use crate::{Error, Result};

/// For the pushes in progress to end, and for the shards to catch up.
const TIMEOUT: Duration = Duration::from_secs(30);
/// How long workers wait for that at the first attempt. It doubles with each, for pushes that are truly long.
const FIRST_PAUSE_MS: u32 = 20;
const LONGEST_PAUSE_MS: u32 = 5120;

/// The saver's slot.
struct Saver<'a>(&'a SharedState, Peer);

impl Drop for Saver<'_> {
    fn drop(&mut self) {
        self.1.close();
        self.0.event.wake_all();
    }
}

/// While this lives, the table can be read as it was at one moment.
pub(super) struct Cut<'a> {
    /// It is dropped while the slot is still held.
    pub undo: UndoReader<'a>,
    _saver: Saver<'a>,
}

impl<'a> Cut<'a> {
    /// Returns too what `read` gave at that moment, when no shard was at work.
    pub fn take<T>(shared: &'a SharedState, read: impl Fn() -> T) -> Result<(Self, T)> {
        let join = || shared.join(Role::Saver, shared.layout.saver_slot());
        let join_if_free = || match join() {
            Err(Error::Busy { .. }) => Ok(None),
            joined => joined.map(Some),
        };
        // The last try gives the error that names the other saver.
        let saver = Saver(shared, retry(Deadline::After(TIMEOUT), join_if_free)?.map_or_else(join, Ok)?);
        shared.gate.open();
        let undo = UndoReader::create(shared).map_err(|cause| shared.segment.place().io("save", cause))?;
        let mut waiter = shared
            .segment
            .waiter(shared.event.clone(), Wait::Adaptive)
            .reporting(saver.1.report(Awaited::Shards));
        let (started, mut pause_ms) = (Instant::now(), FIRST_PAUSE_MS);
        let left = || Deadline::After(TIMEOUT.saturating_sub(started.elapsed()));
        waiter.admit(left())?;
        loop {
            let (gate, mut last) = (shared.gate.close(pause_ms), None);
            let waited = wait(shared, &mut waiter, left(), "", |poll| {
                if gate.is_broken() {
                    return Ok(None);
                }
                last = blocker(shared, &gate, poll)?;
                Ok(last)
            });
            match (waited, last) {
                (Err(Error::TimedOut { .. }), Some(slot)) => return Err(held_up(shared, slot)),
                (waited, _) => waited?,
            }
            if !gate.is_broken() {
                let found = read();
                undo.reset();
                if gate.begin_copy() {
                    shared.event.wake_all();
                    return Ok((Self { undo, _saver: saver }, found));
                }
            }
            rest(shared, last, Duration::from_millis(4 * u64::from(pause_ms)), left())?;
            pause_ms = LONGEST_PAUSE_MS.min(2 * pause_ms);
        }
    }
}

fn is_behind(shared: &SharedState, shard: usize) -> bool {
    shared.workers_seen().any(|slot| shared.has_backlog(slot, shard))
        || shared.is_present(shard) && shared.store().copied_out(shard).is_none()
}

/// The slot of a worker in a push, or else of a shard that has more to apply.
fn blocker(shared: &SharedState, gate: &ClosedGate<'_>, poll: Poll) -> Result<Option<usize>> {
    let found = gate.worker_inside().or_else(|| (0..shared.shards()).find(|shard| is_behind(shared, *shard)));
    found.filter(|_| poll == Poll::Probe).map_or(Ok(()), |slot| require_running(shared, slot)).map(|()| found)
}

fn require_running(shared: &SharedState, slot: usize) -> Result<()> {
    if slot >= shared.shards()
        || shared.is_present(slot)
        || shared.is_present(shared.layout.supervisor_slot())
    {
        return Ok(());
    }
    let place = shared.segment.place();
    Err(Error::Invalid(format!(
        "{place} has pushes waiting, and shard {slot} is not running\n  start its shards first"
    )))
}

/// Leaves the workers alone for `least`, and until the peer that held up the last attempt has moved. So one that is
/// stopped costs them one pause.
fn rest(shared: &SharedState, slot: Option<usize>, least: Duration, deadline: Deadline) -> Result<()> {
    let progress = || match slot? {
        shard if shard < shared.shards() => {
            is_behind(shared, shard).then(|| shared.store().metadata(shard).0)
        }
        worker => shared.gate.pushing(worker),
    };
    let (started, before) = (Instant::now(), progress());
    let has_moved = || {
        shared.probe_unless_monitored()?;
        slot.map_or(Ok(()), |slot| require_running(shared, slot))?;
        Ok((started.elapsed() >= least && (before.is_none() || progress() != before)).then_some(()))
    };
    retry(deadline, has_moved)?.ok_or_else(|| held_up(shared, slot.unwrap_or(0)))
}

fn held_up(shared: &SharedState, slot: usize) -> Error {
    let is_worker = slot >= shared.shards();
    // A worker may itself be waiting for room.
    match (0..shared.shards())
        .find(|shard| if is_worker { shared.has_backlog(slot, *shard) } else { *shard == slot })
    {
        Some(shard) => timed_out(shared, TIMEOUT, "the last pushes to be applied", shard),
        None => timed_out(shared, TIMEOUT, "a push to end", slot),
    }
}
