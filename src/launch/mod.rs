//! Starts processes, learns how they end, and leaves neither them nor their segments behind.
//!
//! A [`Job`] owns child processes, and its [`Scope`] names their segments. A child that is the same program again
//! gets its work from [`Scope::assign`], and does it in [`run_if_child`]. When a child ends, its [`Exit`] says how, and
//! a [`RestartPolicy`] says whether to start another.

mod child;
mod exit;
mod job;
mod restart;
mod scope;

pub use child::run_if_child;
pub use exit::Exit;
pub use job::Job;
pub use restart::RestartPolicy;
pub use scope::Scope;
