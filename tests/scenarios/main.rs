//! What users run into, with real processes and signals. Each scenario is a function of the kind of
//! channel, and `scenarios!` makes a test of it for every kind. What only one kind promises is in
//! the module of its name.

#[path = "../common/mod.rs"]
mod common;
#[macro_use]
mod fixture;
mod broadcast;
mod control;
mod crashes;
mod evolution;
mod files;
mod isolation;
mod liveness;
mod messages;
mod puppet;
mod requests;
mod restarts;
mod service;
mod waiting;
mod work_queue;

common::roles!(
    puppet::obey,
    crashes::fork_with_handles,
    evolution::send_old,
    isolation::fill_a_small_filesystem,
    isolation::obey_as_user,
    liveness::exec_as_a_sender,
    liveness::take_tasks,
    messages::count_page_faults,
    requests::order_for_ever,
    requests::serve_for_ever,
    restarts::hold_a_place_and_much_memory,
    restarts::send_and_hold_much_memory,
    service::obey_as_client,
    service::obey_as_server,
    waiting::wait_with_handlers,
);
