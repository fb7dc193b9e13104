//! `inspect` and `doctor` on groups.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use ringshard::group::{Group, Reduction};
use ringshard::inspect::Inspector;
use serde_json::{Value, json};

use crate::common::{Process, hear, say, wait_until};
use crate::doctor::pid;
use crate::fixture::{Stage, assert_has, column};

const SUM: &str = "all_reduce (sum) of 4 f32";

/// Joins the group `g`, makes the calls that it is told, and says how each went.
pub fn member(args: &[String]) {
    let builder = Group::named("g").dir(&args[0]).capacity(4096).rank(args[1].parse().unwrap()).id(&args[3]);
    let mut group = builder.join(args[2].parse().unwrap()).unwrap();
    say("ok");
    while let Some(step) = hear() {
        let (verb, other) = step.split_once(' ').map_or((&*step, 0), |(verb, n)| (verb, n.parse().unwrap()));
        let mut call = |verb| match verb {
            "sum" => group.all_reduce(&mut [1.0_f32; 4], Reduction::Sum),
            "barrier" => group.barrier(),
            "send" => group.send(other, &[0_u8; 20_000]),
            "recv" => group.recv(other, &mut [0_u8; 20_000]),
            "regroup" => group.regroup().map(drop),
            "hurry" => {
                group.set_timeout(Some(Duration::from_millis(1)));
                group.barrier()
            }
            _ => panic!("cannot {step}"),
        };
        match verb.strip_prefix("always-") {
            Some(verb) => {
                call(verb).unwrap();
                say("ok");
                while call(verb).is_ok() {}
            }
            None => say(if call(verb).is_ok() { "ok" } else { "failed" }),
        }
    }
}

impl Stage {
    fn member(&self, rank: usize, size: usize, id: &str) -> Process {
        Process::spawn(member, &[self.0.path().to_str().unwrap(), &rank.to_string(), &size.to_string(), id])
    }

    fn group<const N: usize>(&self, ids: [&str; N]) -> [Process; N] {
        let members = std::array::from_fn(|rank| self.member(rank, N, ids[rank]));
        members.iter().for_each(|member| member.expect("ok"));
        members
    }

    fn ranks(&self, field: &str) -> Value {
        column(&self.json("inspect g")["ranks"], field)
    }

    #[track_caller]
    fn await_ranks(&self, field: &str, wanted: Value) {
        wait_until(&format!("{field} is {wanted}"), || {
            self.path("g").exists() && self.ranks(field) == wanted
        });
    }
}

fn together(members: &[&Process], step: &str) {
    members.iter().for_each(|member| member.tell(step));
    members.iter().for_each(|member| member.expect("ok"));
}

#[test]
fn a_late_or_stopped_rank_is_named() {
    let stage = Stage::new();
    let [a, b, c] = stage.group(["0", "1", "loader"]);
    together(&[&a, &b, &c], "barrier");
    [&a, &b].into_iter().for_each(|member| member.tell("sum"));
    stage.await_ranks("waits_for", json!([[2], [2], []]));
    assert_eq!(stage.ranks("operation"), json!([SUM, SUM, null]));
    assert_eq!(stage.ranks("completed"), json!([1, 1, 1]));
    assert_has(&stage.ok("inspect g"), &[&format!("\n1 1 1 1 {SUM} rank 2 \"loader\"\n2 loader 2 1 -\n")]);
    let waiting = format!("rank 0 and 1 more wait in {SUM} for rank 2 \"loader\"");
    stage.assert_finding("g", "rank-late", &[&waiting, &pid(&c)]);
    c.stop();
    stage.assert_finding("", "rank-stopped", &[&waiting, &pid(&c)]);

    c.resume();
    c.tell("sum");
    stage.await_ranks("operation", json!([null, null, null]));
    assert_eq!(stage.findings("g"), [] as [Value; 0]);
}

#[test]
fn a_rank_that_never_joined_is_named() {
    let stage = Stage::new();
    let _members = [stage.member(0, 3, "a"), stage.member(2, 3, "c")];
    stage.await_ranks("waits_for", json!([[1], [], [1]]));
    assert_eq!(stage.ranks("id"), json!(["a", null, "c"]));
    assert_has(&stage.ok("inspect g"), &["0 a 0 0 join rank 1\n1 1 0 has not joined\n"]);
    stage.assert_finding("g", "rank-absent", &["wait in join for rank 1, which has not joined"]);
}

#[test]
fn only_the_end_of_a_chain_is_named() {
    let stage = Stage::new();
    let [a, b, c] = stage.group(["0", "1", "2"]);
    a.tell("recv 1");
    b.tell("send 2");
    stage.await_ranks("waits_for", json!([[1], [2], []]));
    stage.assert_finding("g", "rank-late", &["rank 1 waits in send for rank 2", &pid(&c)]);
}

#[test]
fn a_recv_against_a_collective_is_one_deadlock_even_with_a_late_rank() {
    let stage = Stage::new();
    let [a, b, c] = stage.group(["0", "1", "2"]);
    b.tell("recv 2");
    c.tell("barrier");
    stage.await_ranks("waits_for", json!([[], [2], [0, 1]]));
    assert_eq!(column(&stage.findings("g").into(), "code"), json!(["rank-late", "deadlock"]));
    a.tell("barrier");
    stage.await_ranks("waits_for", json!([[1], [2], [1]]));
    let circle = format!(
        "\"g\", rank 1 ({}) waits in recv for rank 2; rank 2 ({}) waits in barrier for rank 1",
        pid(&b),
        pid(&c)
    );
    stage.assert_finding("g", "deadlock", &[&circle]);
}

#[test]
fn a_regroup_names_whom_it_waits_for_and_then_the_new_ranks() {
    let stage = Stage::new();
    let [a, b, c] = stage.group(["a", "b", "c"]);
    a.kill();
    b.tell("regroup");
    stage.await_ranks("waits_for", json!([[], [2], []]));
    stage.assert_finding("g", "rank-late", &["rank 1 \"b\" waits in regroup for rank 2 \"c\""]);

    // The verdict falls while one of its members is stopped.
    b.stop();
    together(&[&c], "regroup");
    c.tell("sum");
    stage.await_ranks("waits_for", json!([[], [], [1]]));
    assert_eq!(stage.ranks("rank"), json!([null, 0, 1]));
    let waiting = format!("rank 1 \"c\" waits in {SUM} for rank 0 \"b\"");
    stage.assert_finding("g", "rank-stopped", &[&waiting]);
    b.resume();
    b.expect("ok");
    stage.assert_finding("g", "rank-late", &[&waiting]);
    assert_has(&stage.ok("inspect g"), &["\n- a 0 0 ", "\n0 b 1 0 -\n"]);
}

#[test]
fn a_rank_that_gave_up_waits_for_nobody() {
    let stage = Stage::new();
    let [a, b] = stage.group(["0", "1"]);
    a.tell("hurry");
    a.expect("failed");
    assert_has(&stage.ok("inspect g"), &["\n0 0 0 0 has given up\n"]);
    assert_eq!(stage.findings("g"), [] as [Value; 0]);
    b.tell("regroup");
    stage.await_ranks("waits_for", json!([[], [0]]));
    assert_has(&stage.run("doctor g").out, &["in regroup for rank 0", "make it regroup"]);
}

#[test]
fn a_busy_group_is_healthy() {
    for steps in [["always-sum"; 2], ["always-send 1", "always-recv 0"]] {
        let stage = Stage::new();
        let members = stage.group(["0", "1"]);
        members.iter().zip(steps).for_each(|(member, step)| member.tell(step));
        members.iter().for_each(|member| member.expect("ok"));
        (0..2).for_each(|_| assert_eq!(stage.findings("g"), [] as [Value; 0], "{steps:?}"));
    }
}

#[test]
fn ids_stay_text() {
    let (stage, id) = (Stage::new(), "\x1b[2J\r\t\x07é");
    let [a, _b] = stage.group(["a", id]);
    a.tell("barrier");
    stage.await_ranks("waits_for", json!([[1], []]));
    assert_eq!(stage.ranks("id"), json!(["a", id]));
    // `run` refuses any control character.
    for line in ["inspect g", "doctor g", "doctor --json g"] {
        assert_has(&stage.run(line).out, &["[2J"]);
    }
}

#[test]
fn no_damaged_word_causes_a_panic() {
    const SLOTS: u64 = 36_864;
    const BODY: u64 = 40_960;
    const DECISION: u64 = BODY + 128 + 3 * 384;
    const SHEETS: u64 = 45_056;
    let stage = Stage::new();
    let [a, b, c] = stage.group(["a", "b", "c"]);
    together(&[&a, &b, &c], "regroup");
    a.tell("sum");
    b.tell("recv 2");
    stage.await_ranks("waits_for", json!([[1, 2], [2], []]));
    [&a, &b, &c].into_iter().for_each(Process::stop);

    let file = std::fs::File::options().read(true).write(true).open(stage.path("g")).unwrap();
    let headings = (0..6).map(|sheet| SHEETS + sheet * 4224).map(|start| start..start + 32);
    let parts =
        [8..64, 256..272, SLOTS..SLOTS + 3 * 128, BODY..DECISION + 4 * 64].into_iter().chain(headings);
    for offset in parts.flat_map(|part| part.step_by(8)) {
        let mut whole = [0; 8];
        file.read_exact_at(&mut whole, offset).unwrap();
        for word in [0, 1, 18, 3 << 8 | 16, u64::MAX << 8 | 17, 1 << 16 | 3, 1 << 63, u64::MAX] {
            file.write_all_at(&word.to_le_bytes(), offset).unwrap();
            if let Ok(segment) = Inspector::open(stage.path("g")).and_then(|file| file.snapshot()) {
                let mut awaited = segment.ranks.iter().flat_map(|rank| &rank.waits_for);
                assert!(awaited.all(|slot| *slot < segment.ranks.len()), "{word:#x} at {offset}");
            }
        }
        file.write_all_at(&whole, offset).unwrap();
    }

    stage.copy_with("g", "decision", DECISION, 1 << 16 | 3);
    stage.assert_finding("decision", "corrupt", &[&format!("offset {DECISION}")]);
    stage.copy_with("g", "size", 48, 200);
    stage.assert_finding("size", "corrupt", &["offset 48"]);
    file.write_all_at(&[0x9b; 3 * 384], BODY + 128).unwrap();
    file.write_all_at(&[0xff; 6 * 4224], SHEETS).unwrap();
    for line in ["inspect g", "inspect --json g", "doctor g", "dump g", "ls", "metrics"] {
        let outcome = stage.run(line);
        assert!(matches!(outcome.code, Some(0 | 1)), "{outcome:?}");
    }
}
