//! Resource arithmetic by Apache Mesos's rules, and a ledger that hands out one host's resources.

mod allot;
mod cores;
mod entry;
mod host;
mod key;
pub(crate) mod ledger;
mod ranges;
mod text;
mod value;

pub use entry::{Amount, Resource};
pub use ledger::{Holder, Lease, Ledger, Status};
pub use value::Resources;
