//! A folder with a table, its shard processes, a handler, and seeded choices.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rand::{RngExt, SeedableRng};
use ringshard::inspect::Inspector;
use ringshard::shard::{Handler, Rows, Supervisor, Table, TableBuilder, Worker};
use ringshard::{Error, PeerState, Result};
use tempfile::TempDir;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::common::{self, DEADLINE, wait_until};

pub type Random = rand_xoshiro::Xoshiro256PlusPlus;

pub fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().expect("a whole number"))
}

pub fn seeded() -> Random {
    let seed = setting("RINGSHARD_SEED").unwrap_or_else(|| RandomState::new().hash_one(0));
    println!("RINGSHARD_SEED={seed}");
    Random::seed_from_u64(seed)
}

/// Ids below `rows`, which may repeat, and a gradient for each.
pub fn gradients(random: &mut Random, count: usize, rows: u32, columns: usize) -> (Vec<u32>, Vec<f32>) {
    let ids = (0..count).map(|_| random.random_range(0..rows)).collect();
    // Multiples of a power of two, so that sums of them are exact in any order.
    (ids, (0..count * columns).map(|_| random.random_range(-256..=256) as f32 / 256.0).collect())
}

/// Adds an amount to every column of three rows.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Spread {
    pub rows: [u32; 3],
    pub amount: i32,
}
ringshard::message!(Spread { rows, amount }, type_id = 1);

/// The row at which [`Spreader`] panics.
pub const PANIC: u32 = u32::MAX;
/// This row makes the handler end its process.
pub const EXIT: u32 = PANIC - 1;

pub struct Spreader;

impl Handler for Spreader {
    type Message = Spread;

    fn apply(&mut self, rows: &mut Rows<'_>, spread: &Spread) -> Result<()> {
        spread.rows.into_iter().try_for_each(|row| {
            assert!(row != PANIC, "as it was asked to");
            if row == EXIT {
                std::process::exit(7);
            }
            rows.update(row, |values| values.iter_mut().for_each(|value| *value += spread.amount as f32))
        })
    }
}

/// A folder for the table "t", and another for files.
pub struct Site {
    segments: TempDir,
    files: TempDir,
}

impl Site {
    pub fn new() -> Self {
        Self { segments: common::folder(), files: common::folder() }
    }

    pub fn dir(&self) -> &str {
        self.segments.path().to_str().unwrap()
    }

    pub fn segment(&self) -> PathBuf {
        self.segments.path().join("t")
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.files.path().join(name)
    }

    pub fn table(&self) -> TableBuilder {
        Table::named("t").dir(self.dir())
    }

    pub fn checkpoint(&self, table: &Table) -> Vec<u8> {
        table.save(self.file("saved")).unwrap();
        fs::read(self.file("saved")).unwrap()
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env("RINGSHARD_DIR", self.dir()).current_dir(&self.files).stdin(Stdio::null());
        command
    }

    pub fn ringshard(&self, arguments: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_ringshard"));
        command.args(arguments.split(' '));
        command
    }

    /// Waits for a live peer in this slot. Shard `n` has slot `n`.
    pub fn pid(&self, slot: usize) -> u32 {
        let (inspector, mut pid) = (Inspector::open(self.segment()).unwrap(), None);
        wait_until(&format!("slot {slot} is taken"), || {
            let snapshot = inspector.snapshot().unwrap();
            pid = snapshot.peer(slot).filter(|peer| peer.state != PeerState::Dead).map(|peer| peer.pid);
            pid.is_some_and(|pid| !has_ended(pid))
        });
        pid.unwrap()
    }

    pub fn kill_shard(&self, shard: usize) -> u32 {
        let pid = self.pid(shard);
        signal(pid, Signal::SIGKILL);
        wait_until("the shard has died", || has_ended(pid));
        pid
    }

    pub fn stop_shard(&self, shard: usize) -> Stopped {
        let pid = self.pid(shard);
        signal(pid, Signal::SIGSTOP);
        wait_until("the shard has stopped", || states(pid).iter().all(|state| *state == 'T'));
        Stopped(pid)
    }
}

/// A process that goes on when this is dropped.
pub struct Stopped(pub u32);

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.0 as i32), Signal::SIGCONT);
    }
}

pub fn signal(pid: u32, signal: Signal) {
    assert!(pid > 1);
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

/// The state of each thread.
fn states(pid: u32) -> Vec<char> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let stats = tasks.filter_map(|task| fs::read_to_string(task.path().join("stat")).ok());
    stats.filter_map(|stat| stat.rsplit(") ").next()?.chars().next()).collect()
}

pub fn has_ended(pid: u32) -> bool {
    states(pid).iter().all(|state| "ZX".contains(*state))
}

/// Starts shards that know [`Spread`].
pub fn serve(table: &Table) -> Supervisor {
    let command = |_| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["shard", "--exact", "--ignored", "--nocapture"]).stdout(Stdio::null());
        command
    };
    Supervisor::builder().command(command).start(table).unwrap()
}

/// Waits for a free slot: one that was given up stays taken while another test's child is between fork and exec.
pub fn connect(table: &Table) -> Worker {
    let mut worker = None;
    wait_until("a worker's slot is free", || match table.worker() {
        Err(Error::Busy { .. }) => false,
        connected => worker.replace(connected.unwrap()).is_none(),
    });
    let mut worker = worker.unwrap();
    worker.set_timeout(Some(DEADLINE));
    worker
}

pub fn contents(table: &Table) -> Vec<f32> {
    let mut values = vec![f32::NAN; table.rows() * table.columns()];
    table.pull(&Vec::from_iter(0..table.rows() as u32), &mut values).unwrap();
    values
}

#[track_caller]
pub fn assert_invalid<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    assert!(matches!(&result, Err(Error::Invalid(text)) if text.contains(words)), "{result:?}");
}
