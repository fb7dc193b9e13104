//! A producer: what it may overwrite, and committing.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::Backoff;

use super::layout::{LOG_BITS, RecordHeader, SENT, consumer, log};
use super::queue::{HAZARD_IS_SET, HAZARD_SHIFT, LOG_MASK};
use super::{LogBuffer, MpmcLog};
use crate::Result;
use crate::segment::{Ownership, SlotToken};
use crate::sys::sync::fence;

pub(crate) struct Producer {
    queue: MpmcLog,
    _ownership: Ownership,
    /// The index of its log in the buffer. That in files is the next.
    log: usize,
    buffer: LogBuffer,
    tail: u64,
    file_tail: u64,
    /// In the buffer, nothing before this is needed. It is a cached value, so it may be too low.
    free: u64,
    /// The last lap had no record from this offset on.
    clear_from: u64,
    /// The start and the end of a record in the buffer that is written and not committed.
    staged: Option<(u64, u64)>,
}

impl Producer {
    /// Goes on after a predecessor, which may have died at any point. `buffer` gives that of a producer.
    pub fn new(queue: &MpmcLog, token: &SlotToken, buffer: impl FnOnce(usize) -> LogBuffer) -> Self {
        let index = token.slot().checked_sub(queue.consumers()).expect("the slot is a consumer's");
        let log = 2 * index;
        let ownership = token.own(token.slot(), &queue.logs, log * log::BYTES);
        let buffer = buffer(index);
        let tail = recover(queue, log);
        Self {
            queue: queue.clone(),
            _ownership: ownership,
            log,
            tail,
            file_tail: recover(queue, log + 1),
            free: tail.wrapping_sub(buffer.capacity()),
            clear_from: buffer.capacity(),
            buffer,
            staged: None,
        }
    }

    pub fn buffer(&self) -> &LogBuffer {
        &self.buffer
    }

    /// Where the last record in the buffer ends.
    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// The index of the log in files, and where its next record goes.
    pub fn file_tail(&self) -> (usize, u64) {
        (self.log + 1, self.file_tail)
    }

    /// The offset from which the last lap left the buffer unused.
    pub fn clear_from(&self) -> u64 {
        self.clear_from
    }

    /// Whether a record may start here, in the tail's lap or at the start of the next. Room for the header of
    /// padding is left after it.
    ///
    /// Room is free if it ends within a lap of `free`. So is all from `clear_from` on: the last lap skipped that, and had
    /// its own records placed only once every lap before was taken, so nothing that is still needed lies there.
    pub fn is_free(&self, start: u64, stride: u64) -> bool {
        start.wrapping_sub(self.free).saturating_add(stride) < self.buffer.capacity()
            || self.buffer.offset(start) >= self.clear_from
    }

    /// Finds out what has come free. Returns the bytes that are still needed.
    pub fn reclaim(&mut self, is_present: impl Fn(usize) -> bool) -> u64 {
        self.free = self.oldest_needed(is_present);
        self.tail.wrapping_sub(self.free)
    }

    /// The position before which no record is waiting, or is being read by a consumer that is present.
    fn oldest_needed(&self, is_present: impl Fn(usize) -> bool) -> u64 {
        // Acquire: pairs with `Consumer::pass`, so the hazard pointer of whoever took a record before the head is
        // visible.
        let head = self.queue.log_word(self.log, log::HEAD).load(Acquire);
        // Positions wrap, and a hazard pointer lacks their highest bits, so they are compared by their shifted
        // distance.
        let mut furthest_behind = 0;
        for index in (0..self.queue.consumers()).filter(|&index| is_present(index)) {
            // Acquire: pairs with `Consumer::release`, so that consumer's reads are over.
            let hazard = self.queue.consumer_word(index, consumer::HAZARD).load(Acquire);
            if hazard & (HAZARD_IS_SET | LOG_MASK) == HAZARD_IS_SET | self.log as u64 {
                let behind = (head << HAZARD_SHIFT).wrapping_sub(hazard & !(HAZARD_IS_SET | LOG_MASK));
                furthest_behind = furthest_behind.max(behind as i64);
            }
        }
        // Pairs with the fence in `Consumer::search`: whoever reads what is written next sees that the head has moved.
        fence(Release);
        head.wrapping_sub(furthest_behind as u64 >> HAZARD_SHIFT)
    }

    /// Writes a record to the buffer, with padding from the tail up to `start`. Panics unless that [is
    /// free](Self::is_free).
    pub fn stage(&mut self, start: u64, parts: &[&[u8]]) {
        let stride = RecordHeader::stride(parts.iter().map(|part| part.len() as u64).sum());
        let rest_of_lap = self.buffer.capacity() - self.buffer.offset(self.tail);
        assert!(start.wrapping_sub(self.tail) <= rest_of_lap && self.is_free(start, stride));
        if start != self.tail {
            self.buffer.pad(self.tail, start);
        }
        // SAFETY: this producer owns the log, and the room is free, as just checked.
        unsafe { self.buffer.write(start, parts) };
        self.staged = Some((start, start.wrapping_add(stride)));
    }

    /// Commits the staged record, unless `most` are waiting.
    pub fn commit_staged(&mut self, most: u64) -> Result<bool> {
        let (start, end) = self.staged.expect("a record is staged");
        let set_sequence = |sequence| {
            self.buffer.set_sequence(start, sequence);
            Ok(())
        };
        let is_committed = self.commit(self.log, end, most, set_sequence)?;
        if is_committed {
            if self.buffer.offset(start) < self.buffer.offset(self.tail) {
                self.clear_from = self.buffer.offset(self.tail) + RecordHeader::ALIGN;
            }
            self.tail = end;
            self.staged = None;
        }
        Ok(is_committed)
    }

    /// Commits the record that the caller has written to the files, unless `most` are waiting.
    pub fn commit_in_file(
        &mut self,
        bytes: u64,
        most: u64,
        set_sequence: impl FnMut(u64) -> Result<()>,
    ) -> Result<bool> {
        let end = self.file_tail + RecordHeader::stride(bytes);
        let is_committed = self.commit(self.log + 1, end, most, set_sequence)?;
        if is_committed {
            self.file_tail = end;
        }
        Ok(is_committed)
    }

    fn commit(
        &self,
        index: usize,
        end: u64,
        most: u64,
        mut set_sequence: impl FnMut(u64) -> Result<()>,
    ) -> Result<bool> {
        let queue = &self.queue;
        // Release: see `settle`.
        queue.log_word(index, log::STAGED).store(end, Release);
        let back_off = Backoff::new();
        loop {
            let before = queue.help_commit();
            let sent = before >> LOG_BITS;
            if most != u64::MAX && sent.saturating_sub(queue.taken()) >= most {
                return Ok(false);
            }
            set_sequence(sent + 1)?;
            let after = (sent + 1) << LOG_BITS | index as u64;
            // Release: pairs with `help_commit`. This is the commit.
            if queue.control.atomic(SENT).compare_exchange(before, after, Release, Relaxed).is_ok() {
                // Release: pairs with `Consumer::search`.
                queue.log_word(index, log::LAST).fetch_max(sent + 1, Release);
                settle(queue, index, end, sent + 1);
                return Ok(true);
            }
            back_off.spin();
        }
    }
}

/// Finishes a predecessor's last commit, and returns the log's tail.
fn recover(queue: &MpmcLog, index: usize) -> u64 {
    queue.help_commit();
    // Acquire: pairs with `commit` and `help_commit`.
    let last = queue.log_word(index, log::LAST).load(Acquire);
    if queue.log_word(index, log::SETTLED).load(Relaxed) != last {
        settle(queue, index, queue.log_word(index, log::STAGED).load(Relaxed), last);
    }
    queue.log_word(index, log::TAIL).load(Relaxed)
}

fn settle(queue: &MpmcLog, index: usize, tail: u64, sequence: u64) {
    queue.log_word(index, log::TAIL).store(tail, Relaxed);
    // Release: this and the store of `STAGED` only keep their order for `recover`, which a slot's lock orders after a
    // kill.
    queue.log_word(index, log::SETTLED).store(sequence, Release);
}
