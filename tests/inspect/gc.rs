//! `gc`

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::mpsc;
use std::thread;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::fixture::{Stage, assert_has, direct};

#[test]
fn only_the_abandoned_go_and_unread_messages_need_force() {
    let stage = Stage::new();
    let live = stage.actor("sender live, tick 1, table live-table");
    live.stop();
    stage.actor("sender empty, broadcaster news, listener news, tick 1, table table, sender unread, tick 1, tick 2").kill();
    let all = stage.names();

    assert_has(&stage.ok("gc --dry-run"), &["would remove", "2 unread message(s)"]);
    assert_eq!(stage.ok("gc --dry-run --force").matches("would remove").count(), 4);
    assert_eq!(stage.names(), all);

    stage.ok("gc empty");
    assert_eq!(stage.names(), all[1..]);
    assert_has(&stage.ok("gc"), &["a live process has it open", "--force removes it"]);
    assert_eq!(stage.names(), ["live", "live-table", "unread"]);
    assert_eq!([stage.run("gc unread").code, stage.run("gc live --force").code], [Some(1); 2]);
    stage.ok("gc --force");
    assert_eq!(stage.names(), ["live", "live-table"]);
}

#[test]
fn whoever_creates_a_segment_of_any_kind_sweeps_away_what_can_serve_nobody() {
    for step in ["sender new", "broadcaster new", "table new"] {
        let stage = Stage::new();
        let _live = stage.actor("sender live");
        stage.actor("sender empty, broadcaster news, tick 1, table table, sender unread, tick 1").kill();
        fs::write(stage.path("text"), "not a segment").unwrap();
        let _next = stage.actor(step);
        assert_eq!(stage.names(), ["live", "new", "text", "unread"]);
    }
}

#[test]
fn what_is_not_ours_stays_even_with_force() {
    let (stage, elsewhere) = (Stage::new(), Stage::new());
    elsewhere.actor("sender q").kill();
    mkfifo(&elsewhere.path("0-1"), Mode::S_IRWXU).unwrap();
    fs::write(stage.path("empty"), "").unwrap();
    fs::write(stage.path("text"), "not a segment").unwrap();
    fs::create_dir(stage.path("folder")).unwrap();
    mkfifo(&stage.path("fifo"), Mode::S_IRWXU).unwrap();
    symlink(elsewhere.path("q"), stage.path("link")).unwrap();
    symlink(elsewhere.0.path(), stage.path(".0123456789abcdef")).unwrap();
    let all = stage.names();
    // The doorbells of a segment that was deleted by hand are ours.
    fs::create_dir(stage.path(".00000000000000aa")).unwrap();
    mkfifo(&stage.path(".00000000000000aa/0-1"), Mode::S_IRWXU).unwrap();

    assert!(!stage.ok("gc --force --dry-run").contains("would remove"));
    stage.ok("gc --force");
    assert_eq!(stage.run("gc --force text link").code, Some(1));
    assert_eq!(stage.names(), all);
    assert_eq!(elsewhere.names(), ["0-1", "q"]);
}

#[test]
fn processes_that_open_one_name_during_gc_share_one_segment() {
    let stage = Stage::new();
    let actors: Vec<_> = (0..32).map(|_| stage.actor("")).collect();
    let all = |step| {
        actors.iter().for_each(|actor| actor.tell(step));
        actors.iter().for_each(|actor| actor.expect("done"));
    };
    let (running, end) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let (stage, _running) = (&stage, running);
        scope.spawn(move || {
            while end.try_recv() == Err(mpsc::TryRecvError::Empty) {
                stage.ok("gc --force");
            }
        });
        for _ in 0..20 {
            all("sender q");
            assert_eq!(stage.json("ls")[0]["live_peers"], 32);
            // An unread message leaves the segment to gc, which then races with the next round.
            direct(&actors[0], "tick 1");
            all("close");
        }
    });
}

#[test]
fn a_name_never_means_a_copy_in_the_current_folder() {
    let (stage, elsewhere) = (Stage::new(), Stage::new());
    elsewhere.actor("sender ticks, tick 1").kill();
    let status =
        stage.command(&["gc", "--force", "ticks"]).current_dir(elsewhere.path("")).output().unwrap().status;
    assert!(status.success());
    assert_eq!(elsewhere.names(), ["ticks"]);
}
