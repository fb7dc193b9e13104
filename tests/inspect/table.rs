//! Served tables, in every command.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::mpsc::{TryRecvError, channel};
use std::thread;

use ringshard::shard::{Handlers, Optimizer, Shard, Table, Update};
use serde_json::{Value, json};

use crate::common::{DEADLINE, Process, say, wait_until};
use crate::doctor::pid;
use crate::fixture::{Stage, assert_has, column};

pub fn shard(args: &[String]) {
    let table = Table::named("t").dir(&args[0]).open().unwrap();
    let shard = Shard::join(&table, args[1].parse().unwrap()).unwrap();
    say("ready");
    shard.serve(Handlers::new()).unwrap();
}

impl Stage {
    /// Rows 0 to 15 are shard 0's, and the rest shard 1's.
    fn table(&self, is_persistent: bool) -> Table {
        let table = Table::named("t").dir(self.0.path()).shards(2).optimizer(Optimizer::adam(0.5));
        table.persistent(is_persistent).create(32, 2).unwrap()
    }

    fn shard(&self, index: usize) -> Process {
        let process = Process::spawn(shard, &[self.0.path().to_str().unwrap(), &index.to_string()]);
        process.expect("ready");
        process
    }

    fn served(&self) -> Value {
        self.json("inspect t")["table"]["served"].take()
    }
}

fn worker(table: &Table) -> ringshard::shard::Worker {
    let mut worker = table.worker().unwrap();
    worker.set_timeout(Some(DEADLINE));
    worker
}

#[test]
fn progress_and_lag_are_shown() {
    let stage = Stage::new();
    let table = stage.table(false);
    let shards = [0, 1].map(|index| stage.shard(index));
    let (mut fast, mut slow) = (worker(&table), worker(&table));
    fast.set_learning_rate(0.25).unwrap();
    fast.push(Update::Gradient, &[0, 1, 16], &[1.0; 6]).unwrap();
    (0..3).for_each(|_| fast.end_step().unwrap());
    assert_eq!(stage.findings("t"), [] as [Value; 0]);

    shards[1].stop();
    slow.push(Update::Add, &[17], &[1.0; 2]).unwrap();
    let blocks = || stage.path("t").metadata().unwrap().blocks();
    let (allocated, served) = (blocks(), stage.served());
    let lag = stage.json("ls")[0]["backlog_bytes"].as_u64().unwrap();
    assert!(lag > 0);
    assert_eq!(served["learning_rate"], 0.25);
    assert_eq!(column(&served["shards"], "updates"), json!([2, 1]));
    assert_eq!(column(&served["shards"], "updates_per_s"), json!([0, 0]));
    assert_eq!(column(&served["shards"], "lag_bytes"), json!([0, lag]));
    assert_eq!(column(&served["workers"], "lag_bytes"), json!([0, lag]));
    assert_eq!(column(&served["workers"], "steps_behind"), json!([0, 3]));
    assert_has(&stage.ok("inspect t"), &["32 rows by 2 columns", "adam (", "0.25", "1 stopped 1 0"]);
    let labels = "segment=\"t\",kind=\"table\"";
    let series = [
        format!("table_learning_rate{{{labels}}} 0.25\n"),
        format!("shard_updates_total{{{labels},shard=\"0\"}} 2\n"),
        format!("shard_up{{{labels},shard=\"1\"}} 0\n"),
        format!("worker_lag_bytes{{{labels},slot=\"5\"}} {lag}\n"),
        format!("worker_steps_behind{{{labels},slot=\"5\"}} 3\n"),
    ];
    assert_has(&stage.ok("metrics"), &series.each_ref().map(String::as_str));
    stage.assert_finding("t", "shard-stopped", &["shard 1", &pid(&shards[1])]);
    assert_eq!(blocks(), allocated);
}

#[test]
fn a_busy_table_has_a_rate_and_no_finding() {
    let stage = Stage::new();
    let table = stage.table(false);
    let _shards = [0, 1].map(|index| stage.shard(index));
    let (mut worker, (running, end)) = (worker(&table), channel::<()>());
    thread::scope(|scope| {
        let _running = running;
        scope.spawn(move || {
            while end.try_recv() == Err(TryRecvError::Empty) {
                worker.push(Update::Add, &[0, 16], &[1.0; 4]).unwrap();
            }
        });
        wait_until("there is a rate", || stage.served()["shards"][1]["updates_per_s"].as_u64() > Some(0));
        (0..20).for_each(|_| assert_eq!(stage.json("ls")[0]["kind"], "table"));
        assert_eq!(stage.findings("t"), [] as [Value; 0]);
    });
}

#[test]
fn an_absent_or_dead_shard_is_found() {
    let stage = Stage::new();
    let table = stage.table(false);
    let mut worker = worker(&table);
    assert_eq!(stage.findings("t"), [] as [Value; 0]);
    worker.push(Update::Add, &[16], &[1.0; 2]).unwrap();
    stage.assert_finding("t", "shard-absent", &["shard 1", "pushes waiting"]);

    let shard = stage.shard(1);
    worker.flush().unwrap();
    stage.assert_finding("t", "shard-dead", &["shard 1", &format!("pid {}", shard.kill())]);
    let _successor = stage.shard(1);
    assert_eq!(stage.findings("t"), [] as [Value; 0]);
}

#[test]
fn a_worker_that_is_cut_off_has_the_reason_and_no_lag() {
    let stage = Stage::new();
    let table = stage.table(false);
    let (_shard, mut worker) = (stage.shard(0), worker(&table));
    worker.send([(0, &7_u32)]).unwrap();
    worker.flush().unwrap_err();
    assert_eq!(stage.served()["workers"][0]["lag_bytes"], 0);
    assert_has(&stage.ok("inspect t"), &["shard 0: ", "no handler"]);
    stage.assert_finding("t", "worker-cut-off", &["shard 0", "no handler"]);
    drop(worker);
    assert_eq!(stage.findings("t"), [] as [Value; 0]);
}

#[test]
fn a_persistent_table_with_no_process_is_well_and_needs_force() {
    let stage = Stage::new();
    let table = stage.table(true);
    stage.shard(0).kill();
    drop(table);
    assert_eq!(stage.findings("t"), [] as [Value; 0]);
    assert_has(&stage.ok("gc"), &["persistent table", "--force removes it"]);

    worker(&stage.table(true)).push(Update::Add, &[0], &[1.0; 2]).unwrap();
    assert!(stage.served()["workers"][0]["lag_bytes"].as_u64() > Some(0));
    assert_eq!(stage.findings("t"), [] as [Value; 0]);
    stage.ok("gc --force");
    assert!(stage.names().is_empty());
}

#[test]
fn a_damaged_lane_is_reported() {
    let stage = Stage::new();
    let table = Table::named("t").dir(stage.0.path()).max_workers(1).create(1, 1).unwrap();
    let _worker = worker(&table);
    let head = stage.path("t").metadata().unwrap().len() - 4096 + 384;
    stage.copy("t", "copy", |file| file.write_all_at(&[3], head));
    stage.assert_finding("copy", "corrupt", &[&format!("offset {head}")]);
}
