//! `dump`

use std::io::{BufRead, BufReader};
use std::sync::mpsc;
use std::time::Instant;
use std::{fs, thread};

use crate::actor::wave;
use crate::common::{DEADLINE, wait_until};
use crate::fixture::{Stage, assert_has, direct};

fn payloads(text: &str) -> Vec<&str> {
    text.lines().map(|line| line.split_once(": ").unwrap().1).collect()
}

#[test]
fn unread_messages_are_decoded_by_field() {
    let stage = Stage::new();
    let _peers = stage.actor("sender q, tick 1, tick 2, claim, receiver q, take");
    assert_eq!(stage.ok("dump q"), "ring 0 position 24 type 1 (Tick) length 16: {id: 2, price: 9.5}\n");
    assert_eq!(payloads(&stage.ok("dump q --layout a:u32,b:[u32;3]")), ["{a: 2, b: [0, 0, 1076035584]}"]);
    assert_has(&stage.ok("dump q --layout [u8;5]"), &[": 02 00 00", "(does not fit the layout)"]);
    assert_eq!(stage.ok("dump q --type 2"), "");
    assert_eq!(stage.run("dump q --layout id:u65").code, Some(2));
}

#[test]
fn frames_open_into_entries() {
    let stage = Stage::new();
    let _sender = stage.actor("sender q, frame");
    assert_has(
        &stage.ok("dump q"),
        &["of originator 3, with 2 entries\n 2 x {id: 4, price: 9.5}\n 1 x {id: 9, price: 9.5}\n"],
    );
    assert_has(&stage.ok("dump q --layout a:u64,b:f64"), &["2 x {a: 4, b: 9.5}"]);
}

#[test]
fn bytes_are_escaped_text_or_hex() {
    let stage = Stage::new();
    let long = " 97".repeat(300);
    let _sender =
        stage.actor(&format!("sender q, bytes 104 105, bytes 27 34 10 194 155, bytes 255 1, bytes{long}"));
    let cut = format!("\"{}\" ...", "a".repeat(256));
    assert_eq!(payloads(&stage.ok("dump q")), ["\"hi\"", r#""\u{1b}"\n\u{9b}""#, "ff 01", &cut]);
    assert_eq!(payloads(&stage.ok("dump q --hex"))[0], "68 69");
    assert_eq!(payloads(&stage.ok("dump q --full"))[3].len(), 302);
}

#[test]
fn a_dead_senders_messages_show_in_place_and_in_a_copy() {
    let (stage, elsewhere) = (Stage::new(), Stage::new());
    let peers = stage.actor("receiver q, sender q");
    // The unread records span the end of the ring.
    (0..165).for_each(|_| direct(&peers, "tick 0, take"));
    (0..10).for_each(|id| direct(&peers, &format!("tick {id}")));
    direct(&peers, "claim");
    peers.kill();
    let text = stage.ok("dump q");
    assert_eq!(payloads(&text), Vec::from_iter((0..10).map(|id| format!("{{id: {id}, price: 9.5}}"))));

    let copy = elsewhere.path("copy");
    fs::copy(stage.path("q"), &copy).unwrap();
    assert_eq!(stage.ok(&format!("dump {}", copy.display())), text);
    assert_has(&stage.ok(&format!("inspect {}", copy.display())), &["held by no live process", "claim open"]);
}

#[test]
fn a_work_queue_shows_deliveries_and_hides_what_is_acknowledged() {
    let stage = Stage::new();
    let _peers = stage.actor("employer w, tick 1, tick 2, tick 3, worker w, keep, take");
    let text = stage.ok("dump w");
    assert_eq!(payloads(&text), ["{id: 1, price: 9.5}", "{id: 3, price: 9.5}"]);
    assert_has(&text, &["deliveries 1: {id: 1", "length 16: {id: 3"]);
    assert_eq!(stage.json("inspect w")["rings"][0]["unread"], 2);
}

#[test]
fn a_broadcast_a_service_and_a_table() {
    let stage = Stage::new();
    let peers = stage.actor("table t, broadcaster b, tick 0, listener b, tick 1, listener b, tick 2, take");
    assert_eq!(payloads(&stage.ok("dump b")), ["{id: 1, price: 9.5}", "{id: 2, price: 9.5}"]);
    direct(&peers, "server s, client s, tick 1, tick 2, reply");
    assert_has(
        &stage.ok("dump s"),
        &["ring 0 position 24 type 1 (Tick)", "\nring 1 ", "(u32) length 4: 77\n"],
    );
    let table = stage.run("dump t");
    assert_eq!(table.code, Some(1));
    assert_has(&table.err, &["is a table"]);
}

/// Starts `dump q --follow`, with both outputs in one pipe. It ends at the latest when the stage goes.
fn follow(stage: &Stage) -> (std::process::Child, mpsc::Receiver<String>) {
    let ((output, input), (heard, lines)) = (std::io::pipe().unwrap(), mpsc::sync_channel(0));
    let child =
        stage.command(&["dump", "q", "--follow"]).stdout(input.try_clone().unwrap()).stderr(input).spawn();
    thread::spawn(move || BufReader::new(output).lines().try_for_each(|line| heard.send(line.unwrap())));
    (child.unwrap(), lines)
}

#[test]
fn follow_finds_new_lanes_and_types_and_ends_with_the_segment() {
    let stage = Stage::new();
    let first = stage.actor("receiver q, sender q, bytes 104 105");
    let (mut child, lines) = follow(&stage);
    assert_has(&lines.recv_timeout(DEADLINE).unwrap(), &["ring 0 ", "\"hi\""]);
    direct(&first, "sender q, tick 5");
    assert_has(&lines.recv_timeout(DEADLINE).unwrap(), &["ring 1 position 0 ", "{id: 5"]);
    first.kill();
    stage.ok("gc --force");
    wait_until("dump ends", || child.try_wait().unwrap().is_some());
    assert!(child.wait().unwrap().success());
}

#[test]
fn follow_never_shows_a_torn_record_and_admits_every_gap() {
    for cast in ["receiver q, drain, sender q", "broadcaster q", "worker q, drain, employer q"] {
        let stage = Stage::new();
        let _peers = stage.actor(&format!("{cast}, flood"));
        let ((mut child, lines), started) = (follow(&stage), Instant::now());
        let (mut records, mut gaps, mut next) = (0, 0, None);
        while records < 500 || gaps < 5 {
            assert!(started.elapsed() < DEADLINE, "{cast}: {records} records and {gaps} gaps");
            let line = lines.recv_timeout(DEADLINE).unwrap();
            if line.starts_with("warning: missed ") {
                (gaps, next) = (gaps + 1, None);
                continue;
            }
            let words: Vec<u64> = serde_json::from_str(payloads(&line)[0]).expect(&line);
            assert_eq!(words, wave(next.unwrap_or(words[0])), "{cast}");
            (records, next) = (records + 1, Some(words[0] + 1));
        }
        // A closed pipe ends it quietly.
        drop(lines);
        wait_until("dump ends", || child.try_wait().unwrap().is_some());
        assert!(child.wait().unwrap().success());
    }
}
