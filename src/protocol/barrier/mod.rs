//! A barrier with a flag for each rank, which carries data: bulk-synchronous steps over double buffers.
//!
//! A rank has two step buffers, for odd and even steps. It fills the next one, *arrives* by storing the step's number
//! in that buffer's first word, and waits until all have arrived. It may then read every rank's buffer of this step,
//! until it arrives again.
//!
//! | memory | written by | read by |
//! |---|---|---|
//! | a step buffer | its rank, before it arrives | all, from when all have arrived until their next arrival |
//! | a pair buffer | the one of its two ranks that holds it in this step | the same |
//! | a part of a zero-copy buffer | its rank; while it is lent, one rank for each byte | its rank; while it is lent, all |
//!
//! **Invariant.** No byte is read and written by different ranks between the same two steps. The buffer that a rank
//! fills for step `s + 1` was last read after step `s - 1`. It fills it only once all have arrived at `s`, which each
//! did after its reads. `Barrier` enforces this on its caller: a slice borrows it, and arriving needs `&mut`.
//!
//! **Handing over.** A core writes fastest to the lines that it has just read, since it then owns them. So two ranks
//! swap their step buffers, all but the first line, after every second step. In a larger group every two ranks have two
//! pair buffers, which they swap at every step: a rank reads the one that it is handed, and answers in that same one.
//!
//! **Zero-copy buffers.** A rank lends its whole part by naming it in a step's header. The others reach the part only
//! until they next arrive, and the lender's caller keeps its borrow until all have. A lender that gives up earlier
//! first moves its part to private pages at the same address, out of a late rank's reach.
//!
//! There is one ordering: the release store of the step in `arrive` pairs with the acquire load in `has_arrived`. It
//! covers all three kinds of memory, for the writes of this step and the reads of the last.
//!
//! **Kills.** A rank that dies before it arrives leaves a step that never completes, so all the others stop at the same
//! one. If it dies after, its buffer is whole, and the next step fails. `consensus` then starts a new epoch, whose
//! steps have higher numbers than any before.

pub(crate) mod layout;
#[cfg(all(test, loom))]
pub(super) mod loom;
mod steps;
mod zero_copy;

pub(crate) use steps::{Barrier, BarrierMemory};
pub(crate) use zero_copy::{OwnPart, ZeroCopyBuffer};
