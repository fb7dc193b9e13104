//! The bytes of a consensus.
//!
//! ```text
//!  | decision: 64 | a record for each slot: 64 |
//!
//!  a record:  | declared | completed | proposal: completed, and four words of members |
//! ```

pub(crate) const MAX_SLOTS: usize = 256;
/// The last epoch decided, and in the low 16 bits the slot whose proposal won.
pub(crate) const DECISION: usize = 0;

pub(crate) const fn pack(epoch: u64, winner: usize) -> u64 {
    epoch << 16 | winner as u64
}

pub(crate) const fn unpack(decision: u64) -> (u64, usize) {
    (decision >> 16, decision as u16 as usize)
}

pub(crate) const fn record(slot: usize) -> usize {
    64 + 64 * slot
}

/// In a record: the last epoch that its slot has declared for.
pub(crate) const DECLARED: usize = 0;
/// The collectives that it had completed then.
pub(crate) const COMPLETED: usize = 8;
/// Its proposal: the fewest that any member had completed.
pub(crate) const PROPOSED_COMPLETED: usize = 16;
/// Its proposal: four words, with a bit for each member's slot.
pub(crate) const PROPOSED_MEMBERS: usize = 24;
