//! Consensus on a group's next membership (a view change), from one compare-and-swap as in Herlihy's construction, with
//! the peer table as a perfect failure detector. An epoch counts the decisions so far.
//!
//! 1. Each survivor leaves the barrier, and *declares* itself for the next epoch in its own record.
//! 2. Whoever finds every member declared or gone writes a *proposal* in its own record: those that declared, and the
//!    fewest collectives that any of them had completed.
//! 3. It tries to name its record in the decision word. All adopt the proposal that is named, whoever wrote it.
//!
//! | word | written by |
//! |---|---|
//! | a record | its slot's member |
//! | the decision: an epoch and a slot | any member, by compare-and-swap from an earlier epoch |
//!
//! **Invariant.** An epoch has one decision, and it includes every member that is alive. A proposal that won is
//! rewritten only when every live member has declared for a later epoch, and so has read it. No member reaches the
//! barrier's buffers between its declaration and the decision, so the new epoch may reuse them.
//!
//! | release | acquire | makes visible |
//! |---|---|---|
//! | the declared epoch | `has_declared` | the count of collectives; that the member's reads are over |
//! | the decision's exchange | the load of the decision, and a failed exchange | the proposal, and all that its author acquired |
//!
//! **Kills.** A member that dies before it declares is left out. One that dies after is in for all or for none; if it
//! is in, the new epoch's first step reports it. The decision word is at any moment as it was, or names a whole
//! proposal.

mod decide;
pub(crate) mod layout;
#[cfg(all(test, loom))]
mod loom;

pub(crate) use decide::Consensus;
