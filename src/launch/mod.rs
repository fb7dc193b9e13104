//! Starts processes, learns how they end, and leaves neither them nor their segments behind.

mod exit;
mod job;
mod scope;

pub use exit::Exit;
pub use job::Job;
pub use scope::Scope;
