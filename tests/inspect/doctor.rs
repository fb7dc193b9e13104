//! `doctor`

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use serde_json::Value;
use tempfile::TempDir;

use crate::common::{Process, is_permitted, skip, wait_until};
use crate::fixture::{COMMAND, Outcome, Stage, assert_has, column, direct};

impl Stage {
    /// The findings, less those that depend on the machine. An empty name means the whole folder.
    pub fn findings(&self, name: &str) -> Vec<Value> {
        let outcome = self.run(format!("doctor --json {name}").trim());
        let mut findings = outcome.json()["findings"].as_array().unwrap().clone();
        assert_eq!(outcome.code, Some(i32::from(!findings.is_empty())));
        findings.retain(|finding| finding["code"] != "not-in-memory" && finding["code"] != "nearly-full");
        findings
    }

    #[track_caller]
    pub fn assert_finding(&self, name: &str, code: &str, parts: &[&str]) {
        let findings = self.findings(name);
        assert!(findings.len() == 1 && findings[0]["code"] == code, "no lone {code} in {findings:#?}");
        assert_has(findings[0]["cause"].as_str().unwrap(), parts);
    }

    fn await_waiters(&self, name: &str, count: usize) {
        wait_until("the peers wait", || {
            let segment = self.json(&format!("inspect {name}"));
            segment["peers"].as_array().unwrap().iter().filter(|peer| peer["awaits"].is_string()).count()
                == count
        });
    }
}

pub fn pid(process: &Process) -> String {
    format!("pid {}", process.pid())
}

fn codes(command: &mut Command) -> Vec<Value> {
    column(&Outcome::of(command).json()["findings"], "code").as_array().unwrap().clone()
}

#[test]
fn a_full_ring_names_its_receiver() {
    let stage = Stage::new();
    let _sender = stage.actor("sender q, fill");
    stage.assert_finding("q", "receiver-absent", &["\"q\" is full"]);
    let receiver = stage.actor("receiver q, take");
    let pid = pid(&receiver);
    stage.assert_finding("q", "receiver-slow", &[&pid]);
    receiver.stop();
    stage.assert_finding("", "receiver-stopped", &[&pid]);
    receiver.kill();
    stage.assert_finding("q", "receiver-dead", &[&pid]);
}

#[test]
fn a_kept_message_holds_a_ring() {
    let stage = Stage::new();
    let peers = stage.actor("sender q, fill, receiver q, keep, take");
    stage.assert_finding("", "receiver-keeps", &[&pid(&peers), "keeps 1 "]);
}

#[test]
fn a_sender_is_stopped_inside_a_claim() {
    let stage = Stage::new();
    let (_receiver, sender) = (stage.actor("receiver q, drain"), stage.actor("sender q, tick 1, claim"));
    sender.stop();
    stage.assert_finding("", "stopped-in-claim", &[&pid(&sender)]);
}

#[test]
fn one_receiver_holds_back_a_broadcast() {
    let stage = Stage::new();
    let [_quick, lossy, slow] =
        ["listener b, drain", "lossy b", "listener b"].map(|steps| stage.actor(steps));
    lossy.stop();
    let _sender = stage.actor("broadcaster b, fill");
    wait_until("the quick receiver has read", || {
        stage.json("inspect b")["rings"][0]["cursors"][0]["lag_bytes"] == 0
    });
    stage.assert_finding("", "receiver-slow", &["is held back", &pid(&slow)]);
}

#[test]
fn two_processes_that_each_have_a_thread_reading_from_the_other_are_idle() {
    let stage = Stage::new();
    let _pair =
        ["sender a, receiver b, drain", "sender b, receiver a, drain"].map(|steps| stage.actor(steps));
    ["a", "b"].into_iter().for_each(|name| stage.await_waiters(name, 1));
    assert_eq!(stage.findings(""), [] as [Value; 0]);
}

#[test]
fn two_processes_call_each_other() {
    let stage = Stage::new();
    let pair = ["server a", "server b"].map(|steps| stage.actor(steps));
    direct(&pair[0], "client b, call");
    direct(&pair[1], "client a, call");
    ["a", "b"].into_iter().for_each(|name| stage.await_waiters(name, 1));
    stage.assert_finding("a", "deadlock", &[&pid(&pair[0]), &pid(&pair[1]), "waits for a message"]);

    // With other work in hand, one of them may yet answer.
    direct(&pair[0], "broadcaster c, flood");
    wait_until("there is no deadlock", || {
        stage.findings("").iter().all(|found| found["code"] == "server-silent")
    });
}

#[test]
fn two_processes_wait_for_each_others_room() {
    let stage = Stage::new();
    let _pair = ["receiver b, sender a, fill, push", "receiver a, sender b, fill, push"]
        .map(|steps| stage.actor(steps));
    ["a", "b"].into_iter().for_each(|name| stage.await_waiters(name, 1));
    let findings = stage.findings("");
    assert_eq!(findings[0]["code"], "deadlock");
    assert_has(findings[0]["cause"].as_str().unwrap(), &["room on \"a\"", "room on \"b\""]);
}

#[test]
fn a_call_to_a_stopped_server_is_no_deadlock() {
    let stage = Stage::new();
    let server = stage.actor("server s, drain");
    stage.await_waiters("s", 1);
    server.stop();
    let _client = stage.actor("client s, call");
    wait_until("the request is sent", || stage.json("ls")[0]["backlog_bytes"] != 0);
    stage.assert_finding("", "receiver-stopped", &[&pid(&server)]);
}

#[test]
fn a_healthy_busy_pipeline_gives_no_finding() {
    let stage = Stage::new();
    let _ends = [
        "receiver q, drain, listener b, drain, worker w, drain, worker w, drain, server s, drain, client s",
        "sender q, flood, sender q, flood, broadcaster b, flood, employer w, flood, table t, sender later, tick 1",
    ]
    .map(|steps| stage.actor(steps));
    // On a starved machine a receiver may truly be slow for a while.
    wait_until("there is no finding", || {
        let findings = stage.findings("");
        assert!(findings.iter().all(|finding| finding["code"] == "receiver-slow"), "{findings:#?}");
        findings.is_empty()
    });
    assert_has(&stage.run("doctor later").out, &[stage.path("later").to_str().unwrap()]);
}

#[test]
fn an_abandoned_segment_is_found() {
    let stage = Stage::new();
    stage.actor("table t").kill();
    stage.assert_finding("", "abandoned", &["\"t\""]);
}

#[test]
fn a_name_is_in_another_users_folder() {
    let parent = Stage::new();
    let folder =
        |user| Stage(tempfile::Builder::new().prefix(user).rand_bytes(0).tempdir_in(&parent.0).unwrap());
    let (ours, theirs) = (folder("ringshard-1000"), folder("ringshard-1001"));
    let name = parent.0.path().file_name().unwrap().to_str().unwrap().trim_start_matches('.');
    ours.assert_finding(name, "missing", &["ringshard-1000"]);
    let _sender = theirs.actor(&format!("sender {name}"));
    ours.assert_finding(name, "other-folder", &["ringshard-1000", "ringshard-1001"]);
}

#[test]
fn wrong_permissions_are_found() {
    let stage = Stage::new();
    stage.actor("sender q, tick 1").finish();
    let set_mode = |name, mode| fs::set_permissions(stage.path(name), Permissions::from_mode(mode)).unwrap();
    set_mode("q", 0o666);
    stage.assert_finding("", "permissions", &["any user can write", "mode 666"]);

    // Root obeys a mode only in a namespace where it has no powers.
    let wrapper: &[&str] = if nix::unistd::geteuid().is_root() { &["unshare", "--user"] } else { &["env"] };
    if !is_permitted(wrapper) {
        return;
    }
    for (name, bad, good) in [("q", 0o000, 0o600), ("", 0o500, 0o700)] {
        set_mode(name, bad);
        let mut command = Command::new(wrapper[0]);
        let outcome = Outcome::of(
            command.args(&wrapper[1..]).args([COMMAND, "doctor"]).env("RINGSHARD_DIR", stage.0.path()),
        );
        set_mode(name, good);
        if outcome.code == Some(126) {
            return skip("the command cannot be reached without root's powers");
        }
        assert_has(&outcome.out, &["cannot read and write", &format!("mode {bad:o}\n")]);
    }
}

#[test]
fn a_folder_is_on_disk_or_is_a_file() {
    let stage = Stage(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let is_on_disk = statfs(stage.0.path()).unwrap().filesystem_type() != TMPFS_MAGIC;
    let mut doctor = stage.command(&["doctor", "--json"]);
    assert_eq!(codes(&mut doctor).contains(&"not-in-memory".into()), is_on_disk);
    fs::write(stage.path("file"), "").unwrap();
    assert!(codes(doctor.env("RINGSHARD_DIR", stage.path("file"))).contains(&"not-a-folder".into()));
}

#[test]
fn a_filesystem_is_nearly_full() {
    let (stage, unshare) = (Stage::new(), ["unshare", "--map-root-user", "--mount", "sh", "-c"]);
    let folder = stage.0.path().to_str().unwrap();
    let mount = format!("mount -t tmpfs -o size=1m tmpfs '{folder}'");
    if !is_permitted(&[&unshare[..], &[&mount]].concat()) {
        return;
    }
    for (bytes, code, text) in [(0, 0, "all is well"), (1_000_000, 1, "is nearly full")] {
        let script = format!("{mount} && head -c {bytes} /dev/zero > '{folder}/.ballast' && \"$0\" doctor");
        let mut command = Command::new(unshare[0]);
        let outcome =
            Outcome::of(command.args(&unshare[1..]).args([&script, COMMAND]).env("RINGSHARD_DIR", folder));
        assert_eq!(outcome.code, Some(code), "{outcome:?}");
        assert_has(&outcome.out, &[text, folder]);
    }
}
