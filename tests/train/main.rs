//! The trainer, through the command and with real processes.

#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;
mod crashes;
mod evaluation;
mod failures;
mod fixture;
mod learning;
mod models;
mod request;

common::roles!(request::send_joined_requests);
