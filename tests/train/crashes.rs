//! Runs that are killed, and go on to the same bytes.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Output};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use ringshard::word2vec::Vectors;

use crate::common::{files_in, wait_until};
use crate::fixture::{Bench, assert_failed, assert_learned_topics, children, fixed_corpus, topics};

const TRAIN: &str = "train corpus -o out.bin --dim 24 --sample 0";
const SAVING: &str = "--checkpoint saved --checkpoint-every 15ms";
const KILLS: usize = 6;

struct Trial {
    bench: Bench,
    random: Xoshiro256PlusPlus,
    arguments: String,
    /// The undisturbed run's output, and its time.
    expected: Vec<u8>,
    time: Duration,
}

impl Trial {
    fn new(flags: &str) -> Self {
        let seed = std::env::var("RINGSHARD_SEED")
            .map_or_else(|_| RandomState::new().hash_one(0), |seed| seed.parse().unwrap());
        println!("{flags}: RINGSHARD_SEED={seed}");
        let (bench, arguments, started) =
            (Bench::new(topics(20, 10, 8, 12_000)), format!("{TRAIN} --epochs 3 {flags}"), Instant::now());
        assert!(bench.run(&arguments).status.success());
        let (time, expected) = (started.elapsed(), fs::read(bench.path("out.bin")).unwrap());
        fs::remove_file(bench.path("out.bin")).unwrap();
        Self { bench, random: Xoshiro256PlusPlus::seed_from_u64(seed), arguments, expected, time }
    }

    fn start(&self, flags: &str) -> Child {
        self.bench.command(&format!("{} {flags}", self.arguments)).process_group(0).spawn().unwrap()
    }

    /// Waits for a process of this kind, and then a moment more. Nothing, if the run ends first.
    fn victim(&mut self, trainer: &mut Child, kind: &str) -> Option<Pid> {
        let mut found = Vec::new();
        wait_until("a process starts", || {
            found = children(trainer.id()).into_iter().filter(|child| child.0.starts_with(kind)).collect();
            !found.is_empty() || trainer.try_wait().unwrap().is_some()
        });
        std::thread::sleep(
            self.time.min(Duration::from_millis(400)).mul_f64(self.random.random_range(0.0..0.15)),
        );
        let alive: Vec<_> =
            children(trainer.id()).into_iter().filter(|child| child.0.starts_with(kind)).collect();
        let victims = if alive.is_empty() { found } else { alive };
        victims.get(self.random.random_range(0..victims.len().max(1))).map(|child| Pid::from_raw(child.1))
    }

    /// Runs until some kill has landed, and checks every run's output.
    fn kill_often(&mut self, flags: &str, kind: &str, check: impl Fn(&Self, &Output)) {
        wait_until("a kill lands", || {
            let _ = fs::remove_dir_all(self.bench.path("saved"));
            let mut trainer = self.start(flags);
            for _ in 0..KILLS {
                // Only while it is still this trainer's child.
                let victim = self
                    .victim(&mut trainer, kind)
                    .filter(|pid| children(trainer.id()).iter().any(|child| child.1 == pid.as_raw()));
                let _ = victim.map(|pid| kill(pid, Signal::SIGKILL));
            }
            let output = trainer.wait_with_output().unwrap();
            check(self, &output);
            String::from_utf8_lossy(&output.stderr).contains("died of SIGKILL")
        });
    }

    fn assert_same(&self, output: &Output) {
        assert_failed(output, 0, &[]);
        assert!(
            fs::read(self.bench.path("out.bin")).unwrap() == self.expected,
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        assert_eq!(files_in(self.bench.segments.path()), 0);
    }

    /// Ends the whole run a few times, and resumes it.
    fn interrupt_often(&mut self, signal: Signal) -> Output {
        for _ in 0..KILLS {
            let mut trainer = self.start(&format!("{SAVING} --resume"));
            if self.victim(&mut trainer, "shard").is_some() && trainer.try_wait().unwrap().is_none() {
                killpg(Pid::from_raw(trainer.id() as i32), signal).unwrap();
            }
            let output = trainer.wait_with_output().unwrap();
            assert!(output.status.success() || output.status.signal() == Some(signal as i32), "{output:?}");
        }
        let output = self.start(&format!("{SAVING} --resume")).wait_with_output().unwrap(); // Those that were still dying when the last run began.
        assert!(self.bench.command("gc").output().unwrap().status.success());
        output
    }
}

#[test]
fn killed_workers_are_replaced_and_the_output_is_the_same() {
    for flags in ["--shards 1", "--shards 2 --workers 3", "--model cbow --hs --workers 2"] {
        Trial::new(flags).kill_often("", "worker", Trial::assert_same);
    }
}

#[test]
fn after_a_killed_shard_the_run_goes_on_from_its_checkpoint() {
    for (flags, saving) in [("--shards 1", "--checkpoint saved"), ("--shards 2 --workers 2", SAVING)] {
        Trial::new(flags).kill_often(saving, "shard", Trial::assert_same);
    }
}

#[test]
fn a_run_that_is_killed_or_interrupted_resumes_to_the_same_output() {
    for (flags, signal) in [("--shards 2", Signal::SIGKILL), ("--hs --negative 2", Signal::SIGINT)] {
        let mut trial = Trial::new(flags);
        let output = trial.interrupt_often(signal);
        trial.assert_same(&output);
        assert_eq!(files_in(&trial.bench.path("saved")), 1);
    }
}

#[test]
fn a_run_resumes_on_other_shards_to_the_same_output() {
    let trial = Trial::new("");
    for shards in [2, 1, 3] {
        let mut trainer = trial.start(&format!("--checkpoint saved --resume --shards {shards}"));
        // It ends by itself, or with the checkpoint that the signal asks for.
        wait_until("a shard starts", || {
            !children(trainer.id()).is_empty() || trainer.try_wait().unwrap().is_some()
        });
        std::thread::sleep(trial.time / 6);
        if trainer.try_wait().unwrap().is_none() {
            kill(Pid::from_raw(trainer.id() as i32), Signal::SIGINT).unwrap();
        }
        trainer.wait().unwrap();
    }
    trial.assert_same(&trial.start("--checkpoint saved --resume --shards 2").wait_with_output().unwrap());
}

/// Each was saved by Ctrl-C. Those of version 1 are within an epoch, and the first had two column shards.
#[test]
fn stored_checkpoints_of_unfinished_runs_resume() {
    for (file, model) in [
        ("v1/unfinished", ""),
        ("v1/unfinished-hs", "--hs"),
        ("v1/unfinished-cbow-hs", "--model cbow --hs --negative 2"),
        ("v2/unfinished-hs", "--hs --negative 2"),
    ] {
        let (bench, flags) = (Bench::new(fixed_corpus()), format!("--dim 12 --sample 0 --epochs 40 {model}"));
        let stored = format!("{}/tests/fixtures/{file}.safetensors", env!("CARGO_MANIFEST_DIR"));
        fs::create_dir(bench.path("saved")).unwrap();
        fs::copy(stored, bench.path("saved/checkpoint.safetensors")).unwrap();
        assert_failed(
            &bench.run(&format!("train corpus -o out.bin --checkpoint saved {flags}")),
            1,
            &["% done"],
        );
        let (vectors, report) = bench.train(&format!("{flags} --checkpoint saved --resume --shards 2"));
        // The rarest words occur a few times, and are misplaced by an undisturbed run too.
        let topic = |index| vectors.word(index).split(|&byte| byte == b'w').next().unwrap();
        let is_misplaced =
            |index: &usize| topic(*index) != topic(vectors.similar(&[*index], &[], 1).unwrap()[0].0);
        assert_eq!((0..200).find(is_misplaced), None, "{file}");
        let losses =
            Vec::from_iter(report["loss"].as_array().unwrap().iter().map(|loss| loss.as_f64().unwrap()));
        assert!(losses.len() == 40 && losses[1..].iter().all(|loss| *loss < losses[0]), "{file}: {losses:?}");
    }
}

#[test]
fn hogwild_recovers_and_resumes() {
    let check = |trial: &Trial, output: &Output| {
        assert_failed(output, 0, &[]);
        assert_learned_topics(&Vectors::load(trial.bench.path("out.bin")).unwrap());
    };
    let mut trial = Trial::new("--mode hogwild --model cbow --shards 2");
    trial.kill_often(SAVING, "", check);
    fs::remove_dir_all(trial.bench.path("saved")).unwrap();
    let output = trial.interrupt_often(Signal::SIGKILL);
    check(&trial, &output);
}

#[test]
fn ctrl_c_saves_and_an_unfinished_run_is_not_overwritten() {
    let bench = Bench::new(topics(20, 10, 8, 3000));
    let run = bench.start_endless("--checkpoint saved");
    wait_until("an epoch ends", || bench.path("saved/checkpoint.safetensors").exists());
    assert_failed(
        &bench.command("train corpus -o out.bin --checkpoint saved").output().unwrap(),
        1,
        &["another run"],
    );
    kill(Pid::from_raw(run.pid("trainer")), Signal::SIGINT).unwrap();
    assert_eq!(run.end().status.signal(), Some(Signal::SIGINT as i32));
    assert_failed(&bench.run("train corpus -o out.bin --checkpoint saved"), 1, &["0% done", "--resume"]);
}

#[test]
fn resume_says_what_differs() {
    let (text, resume) = (topics(20, 10, 8, 500), "train corpus -o out.bin --checkpoint saved --resume");
    let bench = Bench::new(&text);
    fs::create_dir(bench.path("saved"))
        .and_then(|()| fs::write(bench.path("saved/.checkpoint.safetensors.a1B2c3"), ""))
        .unwrap();
    assert_failed(&bench.run(resume), 0, &[]);
    assert_eq!(files_in(&bench.path("saved")), 1);
    assert_failed(
        &bench.run(&format!("{resume} --dim 8 --lr 0.05")),
        1,
        &["--dim was 100, and is 8", "--lr was 0.025, and is 0.05"],
    );
    assert_failed(&bench.run(&format!("{resume} --init out.bin")), 1, &["--init was not given"]);
    if ringshard::kernel::Kernels::available().len() > 1 {
        assert_failed(
            &bench.command(resume).env("RINGSHARD_SIMD", "baseline").output().unwrap(),
            0,
            &["warning", "baseline"],
        );
    }
    let reversed: String = text.lines().rev().map(|line| format!("{line}\n")).collect();
    for (corpus, cause) in [(reversed, "another order"), (text.repeat(2), "had 4000 words")] {
        fs::write(bench.path("corpus"), corpus).unwrap();
        assert_failed(&bench.run(resume), 1, &[cause]);
    }
    let (path, _) = (bench.path("saved/checkpoint.safetensors"), fs::write(bench.path("corpus"), text));
    let whole = fs::read(&path).unwrap();
    fs::write(&path, &whole[..whole.len() - 1]).unwrap();
    assert_failed(&bench.run(resume), 1, &["cut short"]);
}
