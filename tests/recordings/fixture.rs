//! A folder for the channel "c", another for its recording, and numbered messages.

use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::thread::JoinHandle;

use ringshard::recording::{Entry, Recorder, RecorderBuilder, Recording};
use ringshard::{Broadcast, Canceller, Queue, Receiver, Sender};
use tempfile::TempDir;

use crate::common::{self, DEADLINE};

pub struct Site {
    segments: TempDir,
    files: TempDir,
}

#[derive(Debug, PartialEq)]
pub enum Seen {
    /// Its sequence and its number.
    Message(u64, u64),
    Gap(u64, Option<u64>),
    Damage(u64),
}

/// Its number, repeated for a length that varies.
pub fn message(number: u64) -> Vec<u64> {
    vec![number; 1 + (number * 7 % 23) as usize]
}

pub fn send(sender: &mut Sender, numbers: std::ops::Range<u64>) {
    numbers.for_each(|number| sender.send_timeout(&message(number)[..], DEADLINE).unwrap());
}

pub fn number_of(words: &[u64]) -> u64 {
    assert_eq!(words, message(words[0]));
    words[0]
}

pub fn receive(receiver: &mut Receiver) -> u64 {
    number_of(&receiver.recv_timeout::<[u64]>(DEADLINE).unwrap())
}

pub fn numbered(numbers: std::ops::Range<u64>) -> Vec<Seen> {
    numbers.map(|number| Seen::Message(number, number)).collect()
}

pub fn read(recording: &mut Recording) -> Vec<Seen> {
    let (mut seen, mut time_ns) = (Vec::new(), 0);
    while let Some(entry) = recording.read().unwrap() {
        seen.push(match entry {
            Entry::Message(message) => {
                assert!(std::mem::replace(&mut time_ns, message.time_ns) <= time_ns);
                Seen::Message(message.sequence, number_of(message.get().unwrap()))
            }
            Entry::Gap(gap) => Seen::Gap(gap.sequence, gap.messages),
            Entry::Damage(damage) => Seen::Damage(damage.offset),
            _ => unreachable!(),
        });
    }
    seen
}

/// A recorder on a thread.
pub struct Running(Canceller, pub JoinHandle<()>);

impl Running {
    pub fn stop(self) {
        self.0.cancel();
        self.1.join().unwrap();
    }
}

/// A command that is killed when this is dropped.
pub struct Started(pub Child);

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Site {
    pub fn new() -> Self {
        Self { segments: common::folder(), files: common::folder() }
    }

    pub fn dir(&self) -> &str {
        self.segments.path().to_str().unwrap()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.files.path().join(name)
    }

    pub fn queue(&self) -> Queue {
        Queue::named("c").dir(self.dir()).capacity(4096)
    }

    pub fn broadcast(&self) -> Broadcast {
        Broadcast::named("c").dir(self.dir()).capacity(4096)
    }

    pub fn recorder(&self) -> RecorderBuilder {
        Recorder::named("c").dir(self.dir())
    }

    pub fn attach(&self, builder: RecorderBuilder) -> Recorder {
        builder.dir(self.dir()).attach(self.file("rec")).unwrap()
    }

    pub fn record(&self, builder: RecorderBuilder) -> Running {
        let mut recorder = self.attach(builder);
        Running(recorder.canceller(), std::thread::spawn(move || recorder.run().unwrap()))
    }

    /// Makes a whole recording of a broadcast.
    pub fn recorded(options: impl FnOnce(RecorderBuilder) -> RecorderBuilder, messages: u64) -> Self {
        let site = Self::new();
        let running = site.record(options(Recorder::of_broadcast("c")));
        send(&mut site.broadcast().sender().unwrap(), 0..messages);
        running.1.join().unwrap();
        site
    }

    pub fn recording(&self) -> Recording {
        Recording::open(self.file("rec")).unwrap()
    }

    pub fn read(&self) -> Vec<Seen> {
        read(&mut self.recording())
    }

    /// The recording's, in order.
    pub fn paths(&self) -> Vec<PathBuf> {
        let mut paths =
            Vec::from_iter(self.file("rec").read_dir().unwrap().map(|entry| entry.unwrap().path()));
        paths.sort();
        paths
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("RINGSHARD_DIR", self.dir()).current_dir(&self.files).stdin(Stdio::null());
        command
    }

    pub fn ringshard(&self, arguments: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_ringshard"));
        command.args(arguments.split(' '));
        command
    }

    pub fn output(&self, arguments: &str) -> (Option<i32>, String, String) {
        let Output { status, stdout, stderr } = self.ringshard(arguments).output().unwrap();
        (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
    }

    /// Returns once it has said that it is ready.
    pub fn start_recorder(&self, options: &str) -> Started {
        let mut command = self.ringshard(&format!("record c -o rec{options}"));
        let mut started = Started(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
        let mut line = [0; 6];
        std::io::Read::read_exact(started.0.stdout.as_mut().unwrap(), &mut line).unwrap();
        assert_eq!(&line, b"ready\n");
        started
    }
}
