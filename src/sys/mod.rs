//! The only calls into the operating system, each behind a safe function.

#![allow(unsafe_code)]

mod alarm;
pub(crate) mod cache;
pub(crate) mod clock;
pub(crate) mod file;
mod fork;
pub(crate) mod lock;
mod mapping;
#[cfg(loom)]
pub(crate) mod model;
pub(crate) mod process;
mod region;
pub(crate) mod sync;

pub(crate) use alarm::Alarm;
pub(crate) use fork::Origin;
pub(crate) use mapping::HUGE_PAGE_BYTES;
pub(crate) use region::{Region, Word};
