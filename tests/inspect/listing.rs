//! `ls`, `inspect` and `metrics`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::common::wait_until;
use crate::fixture::{Outcome, Stage, assert_has, column, direct};

#[test]
fn an_empty_or_absent_folder_is_named_and_not_made() {
    let stage = Stage::new();
    fs::remove_dir(stage.0.path()).unwrap();
    assert_eq!(stage.json("ls"), json!([]));
    for line in ["ls", "gc"] {
        assert_has(&stage.ok(line), &[stage.0.path().to_str().unwrap()]);
    }
    assert_has(&stage.ok("metrics"), &["\nringshard_unreadable_files 0\n"]);
    for line in ["inspect none", "dump none"] {
        let outcome = stage.run(line);
        assert_eq!(outcome.code, Some(1));
        assert_has(&outcome.err, &[stage.path("none").to_str().unwrap()]);
    }
    assert!(!stage.0.path().exists());
}

#[test]
fn ls_shows_every_kind() {
    let stage = Stage::new();
    let _live =
        stage.actor("broadcaster b, listener b, sender q, tick 1, tick 2, server s, table t, worker w");
    stage.actor("receiver q").kill();
    let list = stage.json("ls");
    assert_eq!(column(&list, "name"), json!(["b", "q", "s", "t", "w"]));
    assert_eq!(column(&list, "kind"), json!(["broadcast", "queue", "service", "table", "work-queue"]));
    assert_eq!(column(&list, "live_peers"), json!([2, 1, 1, 0, 1]));
    assert_eq!(column(&list, "dead_peers"), json!([0, 1, 0, 0, 0]));
    assert_eq!(column(&list, "backlog_bytes"), json!([0, 48, 0, 0, 0]));
    assert!(list[1]["bytes"].as_u64().unwrap() > 0);
    assert_has(&stage.ok("ls"), &["5 segment(s)", "\nq queue ", " 1 1 48 B\n"]);
}

#[test]
fn inspect_shows_peers_and_positions_and_changes_nothing() {
    let stage = Stage::new();
    let (stopped, dead) = (stage.actor("sender q, tick 1, tick 2, tick 3"), stage.actor("sender q, tick 4"));
    let receiver = stage.actor("");
    direct(&receiver, "receiver q");
    stopped.stop();
    receiver.await_sleep();
    let pids = [receiver.pid(), stopped.pid(), dead.kill()];
    // The receiver's monitor marks the death in slot 2, and then wakes the receiver.
    crate::common::wait_until("the death is marked", || {
        fs::read(stage.path("q")).unwrap()[36_864 + 2 * 128] == 3
    });
    receiver.await_sleep();
    let before = fs::read(stage.path("q")).unwrap();

    let segment = stage.json("inspect q");
    assert_eq!(column(&segment["peers"], "pid"), json!(pids));
    assert_eq!(column(&segment["peers"], "role"), json!(["receiver", "sender", "sender"]));
    assert_eq!(column(&segment["peers"], "state"), json!(["sleeping", "stopped", "dead"]));
    assert_eq!(column(&segment["rings"], "tail"), json!([72, 24]));
    assert_eq!(column(&segment["rings"], "unread"), json!([3, 1]));
    assert_has(
        &stage.ok("inspect q"),
        &["queue, format version 2", "1 Tick{id:u64,price:f64}", &format!("1 sender {}", pids[1])],
    );
    for line in ["ls", "dump q", "metrics", "gc", "gc --dry-run"] {
        stage.ok(line);
    }
    assert!(before == fs::read(stage.path("q")).unwrap());

    direct(&receiver, "drain");
    wait_until("the receiver has read", || {
        stage.json("inspect q")["rings"][0]["cursors"][0]["released"] == 3
    });
}

#[test]
fn inspect_shows_a_broadcast_and_a_table() {
    let stage = Stage::new();
    let _peers = stage.actor("table t, broadcaster b, lossy b, listener b, tick 1, tick 2, take");
    let ring = &stage.json("inspect b")["rings"][0];
    assert_eq!((&ring["messages"], &ring["unread"]), (&json!(2), &json!(1)));
    assert_eq!(column(&ring["cursors"], "lag_bytes"), json!([48, 24]));
    assert_eq!(column(&ring["cursors"], "is_lossless"), json!([false, true]));
    assert_has(&stage.ok("inspect t"), &["10 rows by 32 columns", "shard 1 writes columns 16..32"]);
}

#[test]
fn metrics_count_each_ring() {
    let stage = Stage::new();
    let _peers = stage.actor("sender q, tick 1, tick 2, tick 3, receiver q, take");
    fs::write(stage.path("notes"), "text").unwrap();
    let sample =
        |name, value| format!("\nringshard_{name}{{segment=\"q\",kind=\"queue\",ring=\"0\"}} {value}\n");
    let samples = [
        sample("ring_written_bytes_total", 72),
        sample("ring_messages_total", 1),
        sample("ring_backlog_bytes", 48),
    ];
    let text = stage.ok("metrics");
    assert_has(&text, &samples.each_ref().map(String::as_str));
    assert_has(
        &text,
        &["\nringshard_unreadable_files 1\n", "# TYPE ringshard_ring_messages_total counter\n"],
    );
}

/// The fixture fails on any control character or invalid UTF-8 in the output.
#[test]
fn odd_names_are_escaped() {
    let (stage, name) = (Stage::new(), "a\"b\\c\nd\x1b[2J");
    stage.actor("sender q, fill").kill();
    fs::copy(stage.path("q"), stage.path(OsStr::from_bytes(b"x\xff"))).unwrap();
    fs::rename(stage.path("q"), stage.path(name)).unwrap();
    fs::write(stage.path("y\x07\r"), "text").unwrap();

    assert_eq!(column(&stage.json("ls"), "name"), json!([name, "x\u{fffd}", "y\x07\r"]));
    assert_has(&stage.ok("ls"), &["a\"b\\c\\nd\\u{1b}[2J queue", "x\\xff queue"]);
    assert_has(&stage.ok("metrics"), &[r#"{segment="a\"b\\c\nd\\u{1b}[2J",kind="queue"}"#]);
    assert_has(&stage.run("doctor").out, &["no receiver is attached"]);
    for name in [OsStr::new(name), OsStr::from_bytes(b"x\xff")] {
        for verb in ["inspect", "dump"] {
            assert_eq!(Outcome::of(&mut stage.command(&[verb.as_ref(), name])).code, Some(0));
        }
    }
    stage.ok("gc --force");
    assert_eq!(stage.names(), ["x\u{fffd}", "y\x07\r"]);
}
