//! When the trainer replaces a process, and when it gives up.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ringshard::Result;
use ringshard::word2vec::{Model, Settings, Trainer};

use crate::common::files_in;
use crate::dying::dying_of;
use crate::fixture::{Bench, COMMAND, topics};

/// Trains, while the first processes in this role die of a signal before they do anything.
fn train_after_deaths(victim: &'static str, deaths: usize, signal: &'static str) -> Result<()> {
    let bench = Bench::new(topics(4, 10, 8, 200));
    let starts = AtomicUsize::new(0);
    let command = move |role: &str| {
        if role == victim && starts.fetch_add(1, Relaxed) < deaths {
            dying_of(signal)
        } else {
            Command::new(COMMAND)
        }
    };
    let trainer =
        Trainer::new(Settings::default()).dir(bench.segments.path()).checkpoint(bench.path("saved"));
    let trained = trainer.command(command).train(&[bench.path("corpus")]);
    assert_eq!(files_in(bench.segments.path()), 0);
    trained.map(drop)
}

#[test]
fn a_process_that_is_ended_from_outside_is_replaced_many_times() {
    for signal in ["HUP", "TERM", "KILL"] {
        train_after_deaths("worker 0", 10, signal).unwrap();
        train_after_deaths("shard 0", 10, signal).unwrap();
    }
    let error = train_after_deaths("shard 0", 100, "HUP").unwrap_err().to_string();
    assert!(error.contains("shard 0") && error.contains("SIGHUP"), "{error}");
}

#[test]
fn the_fifth_failure_in_a_row_is_the_last() {
    train_after_deaths("worker 0", 4, "USR1").unwrap();
    let error = train_after_deaths("worker 0", 5, "USR1").unwrap_err().to_string();
    assert!(error.contains("worker 0") && error.contains("SIGUSR1"), "{error}");
}

#[test]
fn a_shard_without_work_is_replaced_without_a_checkpoint() {
    let bench = Bench::new(topics(4, 10, 8, 20_000));
    let starts = AtomicUsize::new(0);
    let command = move |role: &str| match role == "shard 1" && starts.fetch_add(1, Relaxed) == 0 {
        true => dying_of("KILL"),
        false => Command::new(COMMAND),
    };
    let mut settings = Settings::default();
    (settings.model, settings.shards) = (Model::Cbow, Some(2));
    Trainer::new(settings)
        .dir(bench.segments.path())
        .command(command)
        .train(&[bench.path("corpus")])
        .unwrap();
}
