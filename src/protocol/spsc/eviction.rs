//! The receiver's part in streaming between cores that share no cache.
//!
//! There the sender is slow because it must take back, one by one, the lines that the receiver still holds from the last
//! lap. If the receiver flushes the lines that it has read, the sender gets them from memory, many at a time. That costs
//! memory bandwidth, and loses between cores that do share a cache. So a [`Tuner`] chooses. None of this changes what
//! any peer reads.

use super::data::Data;
use super::window::Window;
use crate::kernel::Tuner;
use crate::sys::cache::Flusher;

/// A ring that is larger has left the caches by the next lap.
const MAX_CAPACITY: u64 = 16 << 20;
/// How much is flushed at a time.
const BATCH_BYTES: u64 = 2048;
/// It is not the writer's, so that their trials seldom coincide.
const TRIAL_SPACING: u32 = 40;

/// Follows a reader, and flushes behind it while that pays.
pub(super) struct Eviction {
    /// There is nothing to do before the head reaches this.
    due: u64,
    stream: Option<Box<Stream>>,
}

struct Stream {
    flusher: Flusher,
    /// The start of the first line that has not been flushed or passed over.
    flushed: u64,
    window: Window,
    tuner: Tuner,
}

impl Eviction {
    pub fn never() -> Self {
        Self { due: u64::MAX, stream: None }
    }

    pub fn new(data: &Data, head: u64) -> Self {
        let Some(flusher) = Flusher::new().filter(|_| data.capacity() <= MAX_CAPACITY) else {
            return Self::never();
        };
        let (window, tuner) = (Window::new(data, head), Tuner::new(TRIAL_SPACING));
        Self { due: window.end, stream: Some(Box::new(Stream { flusher, flushed: head, window, tuner })) }
    }

    /// The reader is done with all before `head`.
    #[inline(always)]
    pub fn follow(&mut self, data: &Data, head: u64) {
        if head >= self.due {
            self.catch_up(data, head);
        }
    }

    #[inline(never)]
    fn catch_up(&mut self, data: &Data, head: u64) {
        let Some(stream) = &mut self.stream else { return };
        let end = head - head % Flusher::LINE_BYTES as u64;
        let mut start = stream.flushed.max(end.saturating_sub(data.capacity()));
        while stream.tuner.is_on() && start < end {
            let stop = end.min(data.lap_end(start));
            stream.flusher.flush(data.region(), data.offset(start), (stop - start) as usize);
            start = stop;
        }
        stream.flushed = end;

        stream.window.advance(head, &mut stream.tuner);
        self.due = if stream.tuner.is_on() { head + BATCH_BYTES } else { stream.window.end };
    }
}
