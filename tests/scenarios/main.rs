//! What users run into, with real processes and signals. Each scenario is a function of the kind of
//! channel, and `scenarios!` makes a test of it for every kind. A new kind goes into `fixture`.

#[path = "../common/mod.rs"]
mod common;
#[macro_use]
mod fixture;
mod crashes;
mod files;
mod isolation;
mod messages;
mod puppet;
mod waiting;

common::roles!(
    puppet::obey,
    crashes::fork_with_handles,
    isolation::fill_a_small_filesystem,
    isolation::obey_as_user,
    messages::count_page_faults,
    waiting::wait_with_handlers,
);
