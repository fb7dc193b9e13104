//! The words that producers and consumers share.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{CONSUMER_BYTES, CONSUMERS, LOG_BITS, RecordHeader, SENT, TAKEN, consumer, log};
use crate::sys::Region;
use crate::sys::sync::AtomicU64;

pub(super) const LOG_MASK: u64 = (1 << LOG_BITS) - 1;
/// Set in every hazard pointer that points somewhere.
pub(super) const HAZARD_IS_SET: u64 = 1 << LOG_BITS;
/// Puts a position, which is a multiple of 64, just above that bit.
pub(super) const HAZARD_SHIFT: u32 = LOG_BITS + 1 - RecordHeader::ALIGN.ilog2();

#[derive(Clone)]
pub(crate) struct MpmcLog {
    pub(super) control: Region,
    pub(super) logs: Region,
}

impl MpmcLog {
    /// Consumer `n` has slot `n`, and the producers have the slots after theirs. Producer `n` has log `2n` in a buffer,
    /// and log `2n + 1` in files.
    pub fn new(control: Region, logs: Region) -> Self {
        Self { control, logs }
    }

    pub(super) fn consumers(&self) -> usize {
        (self.control.len() - CONSUMERS) / CONSUMER_BYTES
    }

    pub(super) fn log_word(&self, index: usize, field: usize) -> &AtomicU64 {
        self.logs.atomic(index % (self.logs.len() / log::BYTES) * log::BYTES + field)
    }

    pub(super) fn consumer_word(&self, index: usize, field: usize) -> &AtomicU64 {
        self.control.atomic(CONSUMERS + index * CONSUMER_BYTES + field)
    }

    /// Returns the word `SENT`, after making the log that it names show that sequence number too.
    pub(super) fn help_commit(&self) -> u64 {
        // Acquire: pairs with `Producer::commit`.
        let sent = self.control.atomic(SENT).load(Acquire);
        let last = self.log_word((sent & LOG_MASK) as usize, log::LAST);
        // Acquire: pairs with another helper, or with the producer.
        if last.load(Acquire) < sent >> LOG_BITS {
            // Release: hands the producer's record on to `Consumer::search`.
            last.fetch_max(sent >> LOG_BITS, Release);
        }
        sent
    }

    /// How many records have been committed.
    pub fn sent(&self) -> u64 {
        self.help_commit() >> LOG_BITS
    }

    /// How many records have been taken.
    pub fn taken(&self) -> u64 {
        // Acquire: pairs with `Consumer::take`.
        self.control.atomic(TAKEN).load(Acquire)
    }

    /// The end of one of a log's committed records: the last, unless its producer is just committing.
    #[cfg(not(loom))]
    pub fn tail(&self, index: usize) -> u64 {
        self.log_word(index, super::layout::log::TAIL).load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Whether this consumer has a record that is not declared done, or may be taking one.
    pub fn has_unfinished(&self, index: usize) -> bool {
        // Acquire: these pair with `Consumer::release` and `finish_one`.
        self.consumer_word(index, consumer::HAZARD).load(Acquire) != 0
            || self.consumer_word(index, consumer::UNFINISHED).load(Acquire) > 0
    }

    /// Declares one of this consumer's records done, if it has any.
    pub fn finish_one(&self, index: usize) -> bool {
        let unfinished = self.consumer_word(index, consumer::UNFINISHED);
        // Release: pairs with `has_unfinished`.
        unfinished.fetch_update(Release, Relaxed, |count| count.checked_sub(1)).is_ok()
    }
}
