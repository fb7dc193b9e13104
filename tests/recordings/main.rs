//! Stamps, recordings, replay and catching up. `RINGSHARD_SEED` repeats a run's choices, and `RINGSHARD_KILLS` sets the number of kills.

#![cfg(feature = "cli")]

mod catch_up;
mod command;
#[path = "../common/mod.rs"]
mod common;
mod files;
mod fixture;
mod kills;
mod latency;
mod live;
mod replay;

common::roles!(kills::sender, kills::strategy);
