//! An open spool: its life, its length, and its unfinished tasks.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, Mutex};

use super::layout::{self, CONTROL, FINISHED, LOGS, MESSAGE_EVENT, PEERS, ROOM_EVENT, SENDER_BYTES, Scale};
use crate::channel::is_worth_keeping;
use crate::protocol::mpmc_log::layout::control_bytes;
use crate::protocol::mpmc_log::{LogBuffer, MpmcLog};
use crate::segment::layout::{Parameters, Status};
use crate::segment::{Kind, Place, Segment, Spec};
use crate::sys::{self, limits};
use crate::wait::{Deadline, EventCount, Poll, Wait, Waiter};
use crate::{Error, Result};

pub(super) const RECEIVERS: Range<usize> = 0..PEERS;
pub(super) const SENDERS: Range<usize> = PEERS..2 * PEERS;

/// A spool lasts while a process has it open, or holds its [pin](Self::pin).
#[derive(Clone)]
pub struct Spool {
    pub(super) segment: Arc<Segment>,
    pub(super) queue: MpmcLog,
    pub(super) most: u64,
}

impl Spool {
    /// Creates a spool in which up to `most` items may wait.
    pub fn create(dir: &Path, name: &str, most: Option<u64>) -> Result<Self> {
        let mut parameters = Parameters::default();
        parameters[0] = most.unwrap_or(u64::MAX);
        // A process may have many, and needs room for much else.
        let room = limits::address_space_left().map_or(u64::MAX, |left| left / 16);
        let scale = Scale::within(room.min(limits::file_size().unwrap_or(u64::MAX)));
        parameters[1] = scale.0;
        let spec = Spec {
            version: Spec::NEWEST,
            slots: 2 * PEERS,
            parameters,
            bytes: scale.bytes(),
            allocated: vec![(FINISHED, LOGS + SENDER_BYTES - FINISHED)],
            flags: 0,
            group_access: false,
        };
        Self::attach(dir, name, Some(&spec))
    }

    /// Opens one that exists.
    pub fn open(dir: &Path, name: &str) -> Result<Self> {
        Self::attach(dir, name, None)
    }

    fn attach(dir: &Path, name: &str, spec: Option<&Spec>) -> Result<Self> {
        Self::of(Segment::open(Place::new(Some(dir), name)?, Kind::Spool, spec, is_worth_keeping)?)
    }

    /// The same spool for a child that has inherited this one and its pin, even if its name is out of reach. `spares` are from
    /// [`spare`](Self::spare).
    pub fn inherit(&self, spares: Arc<Mutex<Vec<File>>>) -> Result<Self> {
        Self::of(self.segment.inherit(spares)?)
    }

    /// What one sender or receiver needs to attach after this process has changed its user. No child may keep a copy.
    pub fn spare(&self) -> Option<File> {
        sys::file::reopen(self.segment.file()).ok()
    }

    /// Whether every item that was sent has been declared done.
    pub fn is_finished(&self) -> bool {
        self.segment.region().atomic(FINISHED).load(Relaxed) >= self.queue.sent()
    }

    pub(super) fn scale(&self) -> Scale {
        Scale(self.segment.header().parameters[1])
    }

    fn of(segment: Segment) -> Result<Self> {
        let most = layout::bound(segment.header()).ok_or_else(|| segment.misfit())?;
        let part = |offset, bytes| segment.region().part(offset, bytes);
        let queue = MpmcLog::new(part(CONTROL, control_bytes(PEERS)), part(LOGS, PEERS * SENDER_BYTES));
        Ok(Self { segment: Arc::new(segment), queue, most })
    }

    /// For the last holder of a pin, who may never have opened the spool.
    pub fn remove_if_unused(dir: &Path, name: &str) {
        let _ = Place::new(Some(dir), name).and_then(|place| Segment::remove_unless(&place, || false));
    }

    /// A descriptor that keeps the spool in being. Unlike a handle, it passes to a child.
    pub fn pin(&self) -> Result<File> {
        self.segment.pin()
    }

    /// The most items that may wait, if there is a bound.
    pub fn bound(&self) -> Option<u64> {
        Some(self.most).filter(|most| *most != u64::MAX)
    }

    /// How many items are waiting.
    pub fn waiting(&self) -> u64 {
        self.queue.sent().saturating_sub(self.queue.taken())
    }

    /// Wakes every waiter, so that each asks whether it is interrupted.
    pub fn nudge(&self) {
        self.event(MESSAGE_EVENT).wake_all();
        self.event(ROOM_EVENT).wake_all();
    }

    /// Declares one item done. The receivers in the slots `own` are taken to have had it, if they have had any.
    /// Returns false if all were done already.
    pub fn finish(&self, own: &[usize]) -> bool {
        let raise = |done| (done < self.queue.sent()).then(|| done + 1);
        // Release: pairs with `join`.
        let is_due = self.segment.region().atomic(FINISHED).fetch_update(AcqRel, Acquire, raise).is_ok();
        if is_due {
            own.iter().copied().chain(self.busy_receivers()).any(|slot| self.queue.finish_one(slot));
            self.event(ROOM_EVENT).notify();
        }
        is_due
    }

    /// The receivers whose items can still be finished.
    fn busy_receivers(&self) -> impl Iterator<Item = usize> {
        let has_died = |slot| matches!(self.segment.state(slot).status(), Status::Dead | Status::Replaced);
        self.segment.used(&RECEIVERS).filter(move |&slot| self.queue.has_unfinished(slot) && !has_died(slot))
    }

    /// Waits until every item is done, or went to a receiver that has died. Returns how many of those it wrote off.
    pub fn join(&self) -> Result<u64> {
        self.join_with(self.waiter(ROOM_EVENT))
    }

    pub(super) fn join_with(&self, mut waiter: Waiter) -> Result<u64> {
        let finished = self.segment.region().atomic(FINISHED);
        let poll = |poll| {
            if poll == Poll::Probe {
                self.segment.probe_unless_monitored(&RECEIVERS)?;
            }
            // Acquire: pairs with `finish`.
            let (done, sent) = (finished.load(Acquire), self.queue.sent());
            let are_lost = || {
                self.queue.taken() == sent
                    && self.busy_receivers().next().is_none()
                    && finished.compare_exchange(done, sent, AcqRel, Acquire).is_ok()
            };
            Ok((done >= sent || are_lost()).then(|| sent.saturating_sub(done)))
        };
        Ok(waiter.yield_until(Deadline::Never, poll)?.unwrap_or(0))
    }

    /// Adds to a count that has one writer, and that only inspectors read.
    #[inline]
    pub(super) fn count(&self, offset: usize, bytes: u64) {
        let total = self.segment.region().atomic(offset);
        total.store(total.load(Relaxed).wrapping_add(bytes), Relaxed);
    }

    pub(super) fn event(&self, offset: usize) -> EventCount {
        EventCount::new(self.segment.region().word(offset)).waking_one(offset == MESSAGE_EVENT)
    }

    pub(super) fn waiter(&self, event: usize) -> Waiter {
        self.segment.waiter(self.event(event), Wait::Adaptive)
    }

    pub(super) fn buffer(&self, sender: usize) -> LogBuffer {
        let (offset, bytes) = self.scale().buffer(sender);
        LogBuffer(self.segment.region().part(offset, bytes))
    }

    /// The error for a spilled item that cannot be written or read.
    pub(super) fn spill_error(&self, cause: std::io::Error) -> Error {
        let (place, folder) =
            (self.segment.place(), self.segment.spill_folder().unwrap_or(std::env::temp_dir()));
        let remedy = "get items sooner, give the queue a maxsize, or set TMPDIR to a folder with more room";
        match cause.kind() {
            std::io::ErrorKind::StorageFull | std::io::ErrorKind::QuotaExceeded => Error::no_space(format!(
                "an item of {place} fits neither in memory nor in {folder:?}\n  {remedy}"
            )),
            _ => Error::io(format!("keep an item of {place} in {folder:?}"), cause),
        }
    }
}
