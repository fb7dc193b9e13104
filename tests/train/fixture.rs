//! A folder with a corpus in it, and runs of the command there.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use rand::{RngExt, SeedableRng};
use ringshard::word2vec::Vectors;
use serde_json::Value;
use tempfile::TempDir;

use crate::common::{files_in, folder, wait_until};

pub const COMMAND: &str = env!("CARGO_BIN_EXE_ringshard");

/// Sentences of `length` words, each on one topic. Word 3 of topic 7 is `t7w3`.
pub fn topics(topics: usize, words: usize, length: usize, sentences: usize) -> String {
    let mut random = rand_xoshiro::Xoshiro256PlusPlus::seed_from_u64(7);
    let mut sentence = |topic| {
        let words: Vec<_> =
            (0..length).map(|_| format!("t{topic}w{}", random.random_range(0..words))).collect();
        words.join(" ") + "\n"
    };
    (0..sentences).map(|number| sentence(number % topics)).collect()
}

/// As [`topics`], with words of unequal counts, and with no help from a crate that may change. Stored files depend on it.
pub fn fixed_corpus() -> String {
    let word = |place: u32| {
        let random = place.wrapping_mul(place).wrapping_mul(0x9e37_79b9);
        let end = if place % 8 == 7 { '\n' } else { ' ' };
        format!("t{}w{}{end}", place / 8 % 30, ((random >> 24) % 10).min((random >> 16 & 255) % 10))
    };
    (0..36_000).map(word).collect()
}

#[track_caller]
pub fn assert_learned_topics(vectors: &Vectors) {
    let topic = |index| vectors.word(index).split(|&byte| byte == b'w').next().unwrap();
    for index in 0..vectors.len() {
        assert!(vectors.vector(index).iter().all(|value| value.is_finite()));
        assert_eq!(topic(index), topic(vectors.similar(&[index], &[], 1).unwrap()[0].0));
    }
}

#[track_caller]
pub fn assert_failed(output: &Output, code: i32, parts: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{message}");
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

pub struct Bench {
    files: TempDir,
    pub segments: TempDir,
}

impl Bench {
    pub fn new(corpus: impl AsRef<[u8]>) -> Self {
        let bench = Self { files: TempDir::new().unwrap(), segments: folder() };
        fs::write(bench.path("corpus"), corpus).unwrap();
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.files.path().join(name)
    }

    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.files).env("RINGSHARD_DIR", self.segments.path());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(COMMAND);
        command.args(arguments.split_whitespace());
        command
    }

    /// Runs the command, which must leave no segment.
    pub fn run(&self, arguments: &str) -> Output {
        let output = self.command(arguments).output().unwrap();
        assert_eq!(files_in(self.segments.path()), 0);
        output
    }

    #[track_caller]
    pub fn train(&self, flags: &str) -> (Vectors, Value) {
        let output = self.run(&format!("train corpus -o out.bin --json {flags}"));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        (Vectors::load(self.path("out.bin")).unwrap(), serde_json::from_slice(&output.stdout).unwrap())
    }

    /// Starts a run that would take hours, and waits for its two shards and two workers.
    pub fn start_endless(&self, flags: &str) -> Run {
        let arguments = format!("train corpus -o out.bin --epochs 1000000 --shards 2 --workers 2 {flags}");
        let mut run = Run { trainer: self.command(&arguments).spawn().unwrap(), children: Vec::new() };
        wait_until("all processes run", || {
            run.children = children(run.trainer.id());
            run.children.len() == 4
        });
        run
    }
}

/// The role and the pid of each worker and shard of a trainer.
pub fn children(trainer: u32) -> Vec<(String, i32)> {
    let child = |pid: i32| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        (stat.rsplit(") ").next()?.split(' ').nth(1)? == trainer.to_string()).then_some(())?;
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let role = line.split('\0').skip(1).take(2).collect::<Vec<_>>().join(" ");
        (role.starts_with("shard") || role.starts_with("worker")).then_some((role, pid))
    };
    let pids =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter_map(child).collect()
}

/// Its trainer is killed on drop.
pub struct Run {
    pub trainer: Child,
    pub children: Vec<(String, i32)>,
}

impl Run {
    pub fn pid(&self, role: &str) -> i32 {
        self.children.iter().find(|child| child.0 == role).map_or(self.trainer.id() as i32, |child| child.1)
    }

    /// Waits until every process has ended.
    pub fn end(mut self) -> Output {
        wait_until("the trainer ends", || self.trainer.try_wait().unwrap().is_some());
        // An orphan that nobody reaps has an empty command line.
        let is_gone = |(_, pid): &(String, i32)| {
            fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty()
        };
        wait_until("the children end", || self.children.iter().all(is_gone));
        let stderr = std::io::read_to_string(self.trainer.stderr.take().unwrap()).unwrap().into();
        Output { status: self.trainer.wait().unwrap(), stdout: Vec::new(), stderr }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let _ = self.trainer.kill().and_then(|()| self.trainer.wait());
    }
}
