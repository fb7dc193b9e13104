//! A consumer: finding the oldest record, taking it, and reading it under a hazard pointer.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crossbeam_utils::Backoff;

use super::layout::{CONSUMER_BYTES, CONSUMERS, RecordHeader, TAKEN, consumer, log};
use super::queue::{HAZARD_IS_SET, HAZARD_SHIFT};
use super::{LogBuffer, MpmcLog};
use crate::segment::{Ownership, SlotToken};
use crate::sys::sync::fence;
use crate::{Error, Result};

/// Before the record that is wanted lie at most one that was taken and one of padding. One more try allows for a head
/// that another consumer moves meanwhile.
const SEARCH_STEPS: usize = 4;

/// Where the records are kept.
pub(crate) trait Logs {
    /// How many logs have been used.
    fn count(&self) -> usize;
    /// The memory of a log with an even index.
    fn buffer(&mut self, log: usize) -> &LogBuffer;
    /// The header at `position`. It may have been overwritten, and then a failure is ignored.
    fn header(&mut self, log: usize, position: u64) -> Result<RecordHeader>;
    /// This consumer has moved the head of `log`.
    fn passed(&mut self, log: usize, from: u64, to: u64);
    /// No log has the record with this sequence number.
    fn missing(&self, sequence: u64) -> Error;
}

/// Where a record is, and its payload's length.
#[derive(Clone, Copy)]
pub(crate) struct Found {
    pub log: usize,
    pub position: u64,
    pub bytes: u64,
}

pub(crate) struct Consumer {
    queue: MpmcLog,
    _ownership: Ownership,
    index: usize,
    /// A cached copy of the count of sent records. It may be too low, and is reloaded when the queue looks empty.
    sent: u64,
    /// The log of the last record, which is searched first.
    last_log: usize,
    /// The record that it has taken, and that its hazard pointer protects.
    taken: Option<Found>,
}

impl Consumer {
    /// The records of a predecessor that has died are written off.
    pub fn new(queue: &MpmcLog, token: &SlotToken, predecessor_died: bool) -> Self {
        let index = token.slot();
        assert!(index < queue.consumers());
        let ownership = token.own(index, &queue.control, CONSUMERS + index * CONSUMER_BYTES);
        let mut consumer =
            Self { queue: queue.clone(), _ownership: ownership, index, sent: 0, last_log: 0, taken: None };
        consumer.release();
        if predecessor_died {
            queue.consumer_word(index, consumer::UNFINISHED).store(0, Relaxed);
        }
        consumer
    }

    /// The record that it has taken and not released.
    pub fn taken(&self) -> Option<Found> {
        self.taken
    }

    /// Takes the oldest record, if there is one. An earlier one is released.
    pub fn take(&mut self, logs: &mut impl Logs) -> Result<Option<Found>> {
        if self.taken.is_some() {
            self.release();
        }
        let back_off = Backoff::new();
        loop {
            let taken = self.queue.taken();
            if self.sent <= taken {
                self.sent = self.queue.sent();
                if self.sent <= taken {
                    return Ok(None);
                }
            }
            let Some(found) = self.search_all(taken, logs)? else {
                // It is written off, so that it cannot hold up the rest. Release: as below.
                if self
                    .queue
                    .control
                    .atomic(TAKEN)
                    .compare_exchange(taken, taken + 1, Release, Relaxed)
                    .is_ok()
                {
                    return Err(logs.missing(taken + 1));
                }
                continue;
            };
            let hazard = found.position << HAZARD_SHIFT | HAZARD_IS_SET | found.log as u64;
            // Release: as in `release`, for a producer that skips the zero. The exchange below publishes it.
            self.queue.consumer_word(self.index, consumer::HAZARD).store(hazard, Release);
            // Release: pairs with `MpmcLog::taken`.
            if self.queue.control.atomic(TAKEN).compare_exchange(taken, taken + 1, Release, Relaxed).is_ok() {
                // Relaxed: `release` publishes it, and until then the hazard pointer shows that a record is unfinished.
                self.queue.consumer_word(self.index, consumer::UNFINISHED).fetch_add(1, Relaxed);
                self.last_log = found.log;
                self.taken = Some(found);
                self.pass(found, logs);
                return Ok(Some(found));
            }
            self.release();
            back_off.spin();
        }
    }

    fn search_all(&self, taken: u64, logs: &mut impl Logs) -> Result<Option<Found>> {
        if let Some(found) = self.search(self.last_log, taken, logs)? {
            return Ok(Some(found));
        }
        let count = logs.count();
        for step in 1..=count {
            if let Some(found) = self.search((self.last_log + step) % count, taken, logs)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The record after the first `taken`, if it is in this log and nobody has been quicker.
    fn search(&self, index: usize, taken: u64, logs: &mut impl Logs) -> Result<Option<Found>> {
        // Acquire: pairs with `Producer::commit` and `help_commit`, so every record up to this number is whole.
        if self.queue.log_word(index, log::LAST).load(Acquire) <= taken {
            return Ok(None);
        }
        let head = self.queue.log_word(index, log::HEAD);
        for _ in 0..SEARCH_STEPS {
            // Acquire: pairs with `pass`.
            let position = head.load(Acquire);
            let header = logs.header(index, position);
            // Pairs with the fence in `Producer::oldest_needed`.
            fence(Acquire);
            // If neither has moved, the log still has a record that nobody has taken, so the header was real.
            if self.queue.taken() != taken {
                break;
            } else if head.load(Relaxed) == position {
                let RecordHeader { sequence, bytes } = header?;
                let found = Found { log: index, position, bytes };
                if sequence > taken {
                    return Ok((sequence == taken + 1).then_some(found));
                }
                self.pass(found, logs);
            }
        }
        Ok(None)
    }

    /// Moves a log's head over padding or a taken record, unless another consumer has.
    fn pass(&self, Found { log, position, bytes }: Found, logs: &mut impl Logs) {
        let end = position.wrapping_add(RecordHeader::stride(bytes));
        // Release: pairs with `Producer::oldest_needed` and `search`. Acquire: as in `search`.
        if self.queue.log_word(log, log::HEAD).compare_exchange(position, end, AcqRel, Acquire).is_ok() {
            logs.passed(log, position, end);
        }
    }

    /// Copies out of the taken record, which lies in a buffer.
    pub fn read(&self, logs: &mut impl Logs, skip: usize, into: &mut [u8]) {
        let Found { log, position, bytes } = self.taken.expect("a record is taken");
        assert!(log.is_multiple_of(2) && skip as u64 <= bytes && into.len() as u64 <= bytes - skip as u64);
        // SAFETY: `taken` is set only while the hazard pointer points to this record.
        unsafe { logs.buffer(log).read(position, skip, into) };
    }

    /// Lets the producer overwrite the taken record.
    pub fn release(&mut self) {
        self.taken = None;
        // Release: pairs with `Producer::oldest_needed` and `MpmcLog::has_unfinished`.
        self.queue.consumer_word(self.index, consumer::HAZARD).store(0, Release);
    }
}
