//! The peer table: who is in each slot, who left, and who died. It is a membership table with a perfect failure
//! detector, the kernel's file locks, and a seqlock around each dead peer's name.
//!
//! | word | written by |
//! |---|---|
//! | a slot's state: status, deaths, generation | its lock's holder; and anyone, from attached to dead, by compare-and-swap |
//! | a slot's identity, and that of its last dead peer | its lock's holder, before it is attached |
//! | a slot's count of reported deaths | the receivers of a durable channel; a lost store only repeats a report |
//! | a slot's life word | its lock's holder; the kernel, when that dies. `monitor` has its use |
//! | the count of changes; the slots ever used | anyone, by one atomic step |
//!
//! ```text
//!  unused ─▶ attached ─▶ closed ───────────▶ attached, next generation
//!               ├──────▶ dead ─▶ replaced ─▶ attached, next generation
//!               └─◀────▶ external: present with no lock, for an Agrona program
//! ```
//!
//! **Invariant.** A state says "attached" only while its peer holds the slot's lock, or has died with it. So whoever
//! reads that state, finds the lock free, and then swaps that same state for "dead", is right. Each death is counted
//! once.
//!
//! | release | acquire | makes visible |
//! |---|---|---|
//! | a change of state | `state` | the identity, and all that the peer did before it closed |
//! | raising the count of changes | `changes` | the state, and the slots used |
//! | the fence before a new identity | the fence in `dead_identity` | that the dead one's name has moved |
//!
//! **Kills.** Before a peer is attached, it leaves a slot that is simply free again. Between a change of state and
//! raising the count, it leaves a change that the others find at their next probe, which always scans.

#[cfg(all(test, loom))]
mod loom;
mod table;
mod view;

pub(crate) use table::PeerTable;
pub(crate) use view::{Since, View};
