//! When a supervisor replaces a shard, and when it gives up.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::sys::signal::Signal;
use ringshard::Result;
use ringshard::shard::{Supervisor, Table, Update};

use crate::common::{DEADLINE, wait_until};
use crate::dying::dying_of;
use crate::fixture::{Site, connect, contents, signal};

const COMMAND: &str = env!("CARGO_BIN_EXE_ringshard");

/// Starts a supervisor whose first shard processes die of a signal before they do anything.
fn start_after_deaths(table: &Table, deaths: usize, signal: &'static str) -> Result<Supervisor> {
    let starts = AtomicUsize::new(0);
    let command = move |_| {
        if starts.fetch_add(1, Relaxed) < deaths {
            dying_of(signal)
        } else {
            std::process::Command::new(COMMAND)
        }
    };
    Supervisor::builder().command(command).start(table)
}

#[test]
fn a_shard_that_is_ended_from_outside_is_always_replaced() {
    for signal in ["HUP", "TERM", "KILL"] {
        let site = Site::new();
        let table = site.table().create(1, 1).unwrap();
        let shards = start_after_deaths(&table, 10, signal).unwrap();
        connect(&table).push(Update::Add, &[0], &[1.0]).unwrap();
        shards.stop().unwrap();
        assert_eq!(contents(&table), [1.0]);
    }
}

#[test]
fn the_fifth_failure_in_a_row_is_the_last() {
    let sites = [Site::new(), Site::new()];
    let tables = sites.each_ref().map(|site| site.table().create(1, 1).unwrap());
    start_after_deaths(&tables[0], 4, "USR1").unwrap().stop().unwrap();
    let error = start_after_deaths(&tables[1], 5, "USR1").unwrap_err().to_string();
    assert!(error.contains("shard 0") && error.contains("SIGUSR1"), "{error}");
}

#[test]
fn one_shards_pause_does_not_hold_up_anothers_restart() {
    // On a busy machine this test may sleep through the pause, so it has several tries.
    wait_until("shard 1 is replaced during the pause of shard 0", || {
        let site = Site::new();
        let table = site.table().shards(2).create(32, 1).unwrap();
        let (restarted, restarts) = crossbeam_channel::unbounded();
        let shards = Supervisor::builder()
            .command(|_| std::process::Command::new(COMMAND))
            .on_restart(move |exit| drop(restarted.send(exit.role.clone())))
            .start(&table)
            .unwrap();
        let bystander = site.pid(1);
        for failure in 1..=4 {
            let pid = site.pid(0);
            signal(pid, Signal::SIGUSR1);
            wait_until("the supervisor has reaped it", || !Path::new(&format!("/proc/{pid}")).exists());
            if failure < 4 {
                restarts.recv_timeout(DEADLINE).unwrap();
            }
        }
        signal(bystander, Signal::SIGKILL);
        let first = restarts.recv_timeout(DEADLINE).unwrap();
        // A shard in its pause still comes back, to apply what is left for it.
        shards.stop().unwrap();
        assert_eq!(restarts.try_iter().count(), 1);
        first == "shard 1"
    });
}
