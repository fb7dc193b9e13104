//! The trainer, through the command and with real processes.

#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;
mod crashes;
#[path = "../common/dying.rs"]
mod dying;
mod evaluation;
mod failures;
mod fixture;
mod learning;
mod models;
mod request;
mod restarts;

common::roles!(request::send_joined_requests);
