//! Who waits for whom: pulls for nobody, a flush for the shards, and a step for the slowest live worker.

use std::thread;
use std::time::Duration;

use ringshard::shard::{Table, Update, Worker};
use ringshard::{Error, PeerInfo, PeerState, Result};

use crate::common::{DEADLINE, Process, hear, say};
use crate::fixture::{Site, connect, contents, serve};

/// Runs a call that cannot succeed, and returns the peer that held it up.
#[track_caller]
fn blocker(worker: &mut Worker, call: impl FnOnce(&mut Worker) -> Result<()>) -> PeerInfo {
    worker.set_timeout(Some(Duration::from_millis(50)));
    let result = call(worker);
    worker.set_timeout(Some(DEADLINE));
    let Err(Error::TimedOut { peer: Some(peer), .. }) = result else { panic!("{result:?}") };
    *peer
}

#[test]
fn a_stopped_shard_holds_up_a_flush_and_no_pull() {
    let site = Site::new();
    let table = site.table().shards(2).create(32, 1).unwrap();
    let (_shards, mut worker, mut other) = (serve(&table), connect(&table), connect(&table));
    let stopped = site.stop_shard(1);
    worker.push_dense(Update::Add, 0, &[1.0; 32]).unwrap();
    let peer = blocker(&mut worker, Worker::flush);
    assert_eq!((&*peer.role, peer.pid, peer.state), ("shard 1", stopped.0, PeerState::Stopped));
    other.push_dense(Update::Add, 0, &[2.0; 16]).and_then(|()| other.flush()).unwrap();
    assert_eq!(contents(&table)[16..], [0.0; 16]);
    drop(stopped);
    worker.flush().unwrap();
    assert_eq!(contents(&table), [[3.0; 16], [1.0; 16]].concat());
}

#[test]
fn a_shard_that_is_stopped_at_work_leaves_whole_rows_to_pull() {
    let site = Site::new();
    let table = site.table().create(16, 4096).unwrap();
    let (_shards, mut worker, ones) = (serve(&table), connect(&table), vec![1.0; 16 * 4096]);
    for _ in 0..100 {
        (0..4).for_each(|_| worker.push_dense(Update::Add, 0, &ones).unwrap());
        let _stopped = site.stop_shard(0);
        assert!(contents(&table).chunks(4096).all(|row| row.iter().all(|value| *value == row[0])));
    }
}

#[test]
fn with_the_shards_gone_a_pull_works_and_a_flush_fails() {
    let site = Site::new();
    let table = site.table().create(1, 1).unwrap();
    let (shards, mut worker) = (serve(&table), connect(&table));
    worker.push(Update::Add, &[0], &[1.0]).unwrap();
    shards.stop().unwrap();
    worker.flush().unwrap();
    worker.push(Update::Add, &[0], &[1.0]).unwrap();
    assert!(matches!(worker.flush(), Err(Error::Closed)));
    assert_eq!(contents(&table), [1.0]);
}

/// For each line, adds one to row 0 and ends a step.
pub fn stepper(args: &[String]) {
    let mut worker = connect(&Table::named("t").dir(&args[0]).open().unwrap());
    say("connected");
    while hear().is_some() {
        worker.push(Update::Add, &[0], &[1.0]).and_then(|()| worker.end_step()).unwrap();
    }
}

#[test]
fn a_lead_is_bounded_by_slow_and_stopped_workers_and_not_by_dead_ones() {
    let site = Site::new();
    let table = site.table().create(1, 1).unwrap();
    let (_shards, mut worker, slow) =
        (serve(&table), connect(&table), Process::spawn(stepper, &[site.dir()]));
    slow.expect("connected");
    worker.set_max_lead(Some(2));
    worker.end_step().and_then(|()| worker.end_step()).unwrap();
    for step in 1..=20 {
        slow.tell("step");
        worker.end_step().unwrap();
        assert_eq!(contents(&table), [step as f32]);
    }
    assert_eq!(blocker(&mut worker, Worker::end_step).pid, slow.pid());

    slow.stop();
    let peer = blocker(&mut worker, Worker::end_step);
    assert_eq!((peer.pid, peer.state), (slow.pid(), PeerState::Stopped));

    thread::scope(|scope| {
        scope.spawn(move || {
            thread::sleep(Duration::from_millis(50));
            slow.kill();
        });
        (0..5).for_each(|_| worker.end_step().unwrap());
    });
}
