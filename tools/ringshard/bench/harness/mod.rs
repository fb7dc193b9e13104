//! Runs messaging benchmarks between real processes. The comparison with other engines in
//! `tools/peers/messaging` includes this module too, so that all do the same work. The module that includes it
//! provides `sys`.

pub mod case;
pub mod machine;
pub mod rings;
pub mod run;
pub mod summary;
pub mod workload;

use super::sys;
