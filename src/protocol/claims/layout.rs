//! The state words of a work queue's tasks. They follow each lane's trailer, one for every 64 bytes of its data, and a
//! task has the one for its header.

/// The bytes of data for each state word. Payloads are aligned to as many, so no two tasks share a word.
pub(crate) const TASK_SPAN: usize = 64;

/// A receiver of a work queue: 10 bits of its slot, and above them 24 of its generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Holder(u64);

impl Holder {
    pub fn new(slot: usize, generation: u32) -> Self {
        Self((u64::from(generation) << 10 | slot as u64) & ((1 << 34) - 1))
    }

    pub fn slot(self) -> usize {
        self.0 as usize & 1023
    }
}

/// What has become of a task. The sender never touches a task state: one that speaks of
/// an earlier lap means that the message is new.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TaskState {
    /// The message at this position is acknowledged. The word is the position.
    Done(u64),
    /// Bit 0 is set. Bit 1 is set unless it was given back. Then come 12 bits of deliveries, 34 of the
    /// holder, and 16 of the lap, which keep a stale receiver's exchange from succeeding.
    Taken { holder: Option<Holder>, deliveries: u16 },
}

impl TaskState {
    pub const MAX_DELIVERIES: u16 = 4095;

    pub fn pack(self, lap: u64) -> u64 {
        match self {
            Self::Done(position) => position,
            Self::Taken { holder, deliveries } => {
                lap << 48 | holder.map_or(0, |holder| holder.0 << 14 | 2) | u64::from(deliveries) << 2 | 1
            }
        }
    }

    pub fn unpack(word: u64) -> Self {
        let holder = (word & 2 != 0).then_some(Holder(word << 16 >> 30));
        let deliveries = (word >> 2) as u16 & Self::MAX_DELIVERIES;
        if word & 1 == 0 { Self::Done(word) } else { Self::Taken { holder, deliveries } }
    }
}
