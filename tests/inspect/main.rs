//! The commands that look into segments, on segments that real processes use.

#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;

mod actor;
mod damage;
mod doctor;
mod dump;
mod fixture;
mod gc;
mod group;
mod listing;
mod table;

common::roles!(actor::act, group::member, table::shard);
