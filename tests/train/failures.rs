//! Runs that must fail, and say why.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::common::{files_in, is_permitted, wait_until};
use crate::fixture::{Bench, COMMAND, Run, assert_failed, topics};

fn bench() -> Bench {
    let bench = Bench::new(topics(20, 10, 8, 3000));
    fs::write(bench.path("out.bin"), "earlier").unwrap();
    bench
}

#[track_caller]
fn assert_untouched(bench: &Bench) {
    assert_eq!(fs::read(bench.path("out.bin")).unwrap(), b"earlier");
    assert_eq!((files_in(&bench.path("")), files_in(bench.segments.path())), (2, 0));
}

fn signal(run: &Run, role: &str, signal: Signal) {
    kill(Pid::from_raw(run.pid(role)), signal).unwrap();
}

#[test]
fn a_shards_death_ends_the_run_and_is_named() {
    for mode in ["--mode sharded", "--mode hogwild"] {
        for role in ["shard 0", "shard 1"] {
            let bench = bench();
            let run = bench.start_endless(mode);
            let blame = format!("{role} (pid {}) died of SIGKILL", run.pid(role));
            signal(&run, role, Signal::SIGKILL);
            assert_failed(&run.end(), 3, &[&blame, "--checkpoint"]);
            assert_untouched(&bench);
        }
    }
}

#[test]
fn t7_a_signal_to_the_trainer_leaves_nothing_behind() {
    for mode in ["--mode sharded", "--mode hogwild"] {
        for sent in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
            let bench = bench();
            let run = bench.start_endless(mode);
            signal(&run, "trainer", sent);
            let output = run.end();
            assert_eq!(output.status.signal(), Some(sent as i32));
            assert!(
                sent == Signal::SIGKILL || String::from_utf8_lossy(&output.stderr).contains(sent.as_str())
            );
            assert_untouched(&bench);
        }
    }
}

#[test]
fn ctrl_c_ends_a_run_whose_input_is_idle() {
    let bench = bench();
    let trainer = bench.command("train - -o out.bin").stdin(Stdio::piped()).spawn().unwrap();
    let run = Run { trainer, children: Vec::new() };
    wait_until("it listens", || files_in(format!("/proc/{}/task", run.pid("trainer")).as_ref()) > 1);
    signal(&run, "trainer", Signal::SIGINT);
    assert!(String::from_utf8_lossy(&run.end().stderr).contains("SIGINT"));
    assert_untouched(&bench);
}

#[test]
fn the_next_run_removes_what_a_run_that_was_killed_whole_left() {
    let bench = bench();
    let run = bench.start_endless("--mode hogwild");
    for sent in [Signal::SIGSTOP, Signal::SIGKILL] {
        ["shard 0", "shard 1", "worker 0", "worker 1", "trainer"].iter().for_each(|role| {
            // The trainer may have reaped one already.
            let _ = kill(Pid::from_raw(run.pid(role)), sent);
        });
    }
    run.end();
    assert!(files_in(bench.segments.path()) > 0);
    wait_until("a run sweeps them away", || {
        assert!(bench.command("train corpus -o out.bin --epochs 1").status().unwrap().success());
        files_in(bench.segments.path()) == 0
    });
}

#[test]
fn t4_an_unusable_corpus_is_named() {
    let cases: [(&[u8], &str); 3] =
        [(b"", "is empty"), (b"all words differ", "--min-count"), (b"PK\x03\x04\0\0", "binary")];
    for (corpus, cause) in cases {
        assert_failed(&Bench::new(corpus).run("train corpus -o out"), 1, &[cause]);
    }
    assert_failed(&bench().run("train missing -o out"), 1, &["\"missing\""]);
}

#[test]
fn t6_an_absurd_learning_rate_stops_the_run() {
    let bench = bench();
    for flags in ["--lr 50", "--lr 1e20", "--lr 50 --shards 2", "--lr 50 --mode hogwild"] {
        assert_failed(
            &bench.run(&format!("train corpus -o out.bin --epochs 1000000 {flags}")),
            1,
            &["diverged", "--lr"],
        );
        assert_untouched(&bench);
    }
}

#[test]
fn settings_out_of_range_are_wrong_usage() {
    for flag in
        ["--dim 0", "--window 0", "--lr nan", "--epochs 0", "--workers 0", "--shards 257", "--sample 2"]
    {
        assert_failed(
            &bench().run(&format!("train corpus -o out.bin {flag}")),
            2,
            &[flag.split(' ').next().unwrap()],
        );
    }
}

#[test]
fn t7_an_output_that_cannot_be_written_is_refused_before_training() {
    for output in ["missing/out.bin", "."] {
        assert_failed(
            &bench().run(&format!("train corpus -o {output} --epochs 1000000")),
            1,
            &["cannot write"],
        );
    }
}

#[test]
fn m4_t7_full_filesystems_are_errors() {
    let unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"];
    if !is_permitted(&[&unshare[..], &["mount -t tmpfs tmpfs /mnt"]].concat()) {
        return;
    }
    let bench = bench();
    let on_small_disk = |script: &str| {
        let script = format!("mount -t tmpfs -o size=64k tmpfs /mnt && {script}");
        bench.program(unshare[0]).args(&unshare[1..]).args([&script, COMMAND]).output().unwrap()
    };
    let output = on_small_disk(r#"RINGSHARD_DIR=/mnt "$0" train corpus -o out.bin"#);
    assert_failed(&output, 1, &["it needs", "64.0 KiB free"]);
    assert_untouched(&bench);

    let output = on_small_disk(
        r#"cp out.bin /mnt && ! "$0" train corpus -o /mnt/out.bin && ls -A /mnt && cat /mnt/*"#,
    );
    assert_failed(&output, 0, &["No space left"]);
    assert_eq!(output.stdout, b"out.bin\nearlier");
}

#[test]
fn the_corpus_is_never_overwritten() {
    let bench = bench();
    let corpus = fs::read(bench.path("corpus")).unwrap();
    for flags in ["-o ./corpus", "-o out.bin --save-vocab corpus"] {
        assert_failed(&bench.run(&format!("train corpus {flags}")), 2, &["would be overwritten"]);
    }
    assert_eq!(fs::read(bench.path("corpus")).unwrap(), corpus);
}
