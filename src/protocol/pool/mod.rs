//! A pool of buffers that are freed in any order: segregated size classes, with ownership passed by compare-and-swap on one
//! word for each buffer.
//!
//! ```text
//!             acquire            give            take
//!  free(g) ----------> held(g) -------> sent(g + 1) ---> held(g + 1), by anyone
//!                         '--- release, or reclaim once its holder is gone ----> free(g + 1)
//! ```
//!
//! | word | written by |
//! |---|---|
//! | a buffer's state | whoever makes one of those steps |
//! | its payload, and how much of that has pages | its holder |
//! | its class's first free index | anyone; it is only a hint, and orders nothing |
//!
//! **Invariant.** Only the slot that the state names reaches the payload. A handle has the generation, so it is taken once, and
//! never finds a later use of its buffer.
//!
//! | release | acquire | makes visible |
//! |---|---|---|
//! | `Held::give` | `Descriptor::take` | the payload |
//! | the drop of a `Held` | `Descriptor::acquire` | that the last holder's accesses are over |
//!
//! A reclaimer loads the state, then asks the kernel whether anyone has that slot's lock, and then swaps. A holder keeps the lock for
//! as long as it keeps a buffer. A successor frees its predecessor's buffers before it takes any, so a state never comes back with
//! another holder behind it.
//!
//! | killed | leaves |
//! |---|---|
//! | a holder | buffers that the next peer to need more pages reclaims, or else its successor |
//! | between freeing a buffer and lowering the hint | a buffer that is not found until the next reclaim |
//! | between `give` and the commit of the message | a buffer that stays sent, until the pool is removed |

mod descriptor;
pub(crate) mod layout;
#[cfg(all(test, loom))]
mod loom;

pub(crate) use descriptor::{Descriptor, Held, Hint, Holder};
