//! Groups: results against a sequential oracle, and failures with real processes. `RINGSHARD_SEED` repeats a run's
//! choices, and `RINGSHARD_KILLS` sets the number of random kills.

#[path = "../common/mod.rs"]
mod common;

mod failures;
mod fixture;
mod joining;
mod kills;
mod mail;
mod oracle;
mod puppet;
mod results;
mod scatter;

common::roles!(kills::rank, puppet::by_name, puppet::from_env);
