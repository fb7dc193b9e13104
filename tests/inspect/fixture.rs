//! A folder of segments, its actors, and the command.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::actor;
use crate::common::{self, Process};

pub const COMMAND: &str = env!("CARGO_BIN_EXE_ringshard");
/// Where the first ring of an actor's queue starts, and its trailer.
pub const RING: u64 = 61_440;
pub const TRAILER: u64 = RING + actor::CAPACITY as u64;

pub struct Stage(pub TempDir);

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!out.chars().chain(err.chars()).any(|c| c.is_control() && c != '\n'), "{out:?} {err:?}");
        Self { code: output.status.code(), out, err }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{self:?}"))
    }
}

impl Stage {
    pub fn new() -> Self {
        Self(common::folder())
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// A process that has taken these steps.
    #[track_caller]
    pub fn actor(&self, steps: &str) -> Process {
        let process = Process::spawn(actor::act, &[self.0.path().to_str().unwrap()]);
        direct(&process, steps);
        process
    }

    pub fn command(&self, args: &[impl AsRef<OsStr>]) -> Command {
        let mut command = Command::new(COMMAND);
        command.args(args).env("RINGSHARD_DIR", self.0.path()).env_remove("RUST_BACKTRACE");
        command
    }

    pub fn run(&self, line: &str) -> Outcome {
        Outcome::of(&mut self.command(&line.split(' ').collect::<Vec<_>>()))
    }

    /// The output of a command that succeeds.
    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        let outcome = self.run(line);
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        outcome.out
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json"))).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned()).collect();
        names.sort();
        names
    }

    /// Copies a segment, and lets `change` damage the copy.
    pub fn copy(&self, from: &str, to: &str, change: impl FnOnce(&File) -> std::io::Result<()>) {
        fs::copy(self.path(from), self.path(to)).unwrap();
        change(&File::options().write(true).open(self.path(to)).unwrap()).unwrap();
    }

    pub fn copy_with(&self, from: &str, to: &str, offset: u64, word: u32) {
        self.copy(from, to, |file| file.write_all_at(&word.to_le_bytes(), offset));
    }
}

#[track_caller]
pub fn direct(actor: &Process, steps: &str) {
    for step in steps.split_terminator(", ") {
        actor.tell(step);
        actor.expect("done");
    }
}

/// Any run of spaces counts as one.
#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    let squeezed = text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(squeezed.contains(part), "no {part:?} in:\n{text}");
    }
}

/// One field of each element.
pub fn column(array: &Value, field: &str) -> Value {
    array.as_array().unwrap().iter().map(|element| element[field].clone()).collect()
}
