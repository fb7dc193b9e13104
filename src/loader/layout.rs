//! The body of a loader's segment. Its header's parameters are the number of workers, and the capacity of a lane.
//!
//! ```text
//!  | an event count that only news of deaths wakes: 128 | a control block for each slot | two lanes for each worker |
//! ```

use crate::protocol::spsc::layout::MIN_CAPACITY;
use crate::protocol::spsc::layout::lane::TRAILER_BYTES;
use crate::segment::layout::{Header, MAX_SLOTS, body_offset};

pub(crate) const MAX_WORKERS: usize = MAX_SLOTS - 1;
pub(crate) const MAX_CAPACITY: usize = 1 << 26;

/// Offsets within a control block. All but the first are only for inspectors.
pub(crate) mod control {
    /// The event count on which the slot's peer sleeps.
    #[cfg(feature = "binding")]
    pub const EVENT: usize = 0;
    /// The messages that the worker has sent.
    pub const SENT: usize = 64;
    /// The trainer writes the rest. These of the worker's messages it has received.
    pub const RECEIVED: usize = 128;
    /// The nanoseconds for which it has waited for this worker.
    pub const AWAITED_NS: usize = 136;
    pub const BYTES: usize = 256;
}

#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub workers: usize,
    pub capacity: usize,
}

impl Geometry {
    /// The geometry that a header describes, if it is a possible one and fits the file.
    pub fn of(header: &Header) -> Option<Self> {
        let geometry =
            Self { workers: header.parameters[0] as usize, capacity: header.parameters[1] as usize };
        let is_valid = (1..=MAX_WORKERS).contains(&geometry.workers)
            && geometry.capacity.is_power_of_two()
            && (MIN_CAPACITY..=MAX_CAPACITY).contains(&geometry.capacity)
            && (geometry.workers + 1, geometry.bytes() as u64) == (header.slots(), header.bytes);
        is_valid.then_some(geometry)
    }

    pub fn body(&self) -> usize {
        body_offset(self.workers + 1)
    }

    pub fn control(&self, slot: usize) -> usize {
        self.body() + 128 + slot * control::BYTES
    }

    pub fn lane_bytes(&self) -> usize {
        self.capacity + TRAILER_BYTES
    }

    /// Lane `2 n` goes to worker `n`, and the next comes from it.
    pub fn lane(&self, index: usize) -> usize {
        self.control(self.workers + 1) + index * self.lane_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.lane(2 * self.workers)
    }
}
