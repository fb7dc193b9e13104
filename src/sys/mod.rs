//! The only calls into the operating system, each behind a safe function.

#![allow(unsafe_code)]

mod alarm;
pub(crate) mod cache;
pub(crate) mod clock;
pub(crate) mod file;
#[cfg(any(feature = "shard", loom))]
mod floats;
mod fork;
pub(crate) mod limits;
pub(crate) mod lock;
mod mapping;
#[cfg(loom)]
pub(crate) mod model;
pub(crate) mod process;
mod region;
pub(crate) mod sync;

pub(crate) use alarm::Alarm;
#[cfg(any(feature = "shard", loom))]
pub(crate) use floats::Floats;
pub(crate) use fork::Origin;
pub(crate) use mapping::HUGE_PAGE_BYTES;
pub(crate) use region::{Region, Word};
