//! Served tables, with real processes. `RINGSHARD_SEED` repeats a run's choices, and `RINGSHARD_KILLS` sets the
//! number of kills in each kill test.

#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;

mod checkpoints;
mod collections;
mod command;
#[path = "../common/dying.rs"]
mod dying;
mod faults;
mod fixture;
mod kills;
mod optimizers;
mod restarts;
mod rows;
mod waiting;

common::roles!(kills::worker, waiting::stepper, checkpoints::pusher);

#[test]
#[ignore = "the entry point of shard processes"]
fn shard() {
    ringshard::shard::Handlers::new().with(fixture::Spreader).serve_if_child();
}
