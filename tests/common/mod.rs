//! A harness for tests with real processes. A child is this test binary again, running one of the
//! functions listed in [`roles!`]. It and its parent exchange lines over pipes.

#![allow(dead_code, unused_imports, unused_macros, reason = "each test binary uses a part")]

pub mod ends;
pub mod journal;

use std::any::type_name_of_val;
use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::RwLock;
use tempfile::TempDir;

/// Only a test that has hung takes this long.
pub const DEADLINE: Duration = Duration::from_secs(30);

/// Holds the role's name and its arguments, one to a line.
const ROLE: &str = "RINGSHARD_TEST_ROLE";
/// Sets a child's lines apart from what the test runner prints.
const SAID: &str = "said: ";

static SPAWNING: RwLock<()> = RwLock::new(());

/// Lists the functions that children may run. Use it once, at the root of the test binary.
macro_rules! roles {
    ($($role:path),* $(,)?) => {
        #[test]
        #[ignore = "the entry point of child processes"]
        fn child() {
            common::play(&[$((std::any::type_name_of_val(&$role), $role)),*]);
        }
    };
}
pub(crate) use roles;

pub type Role = fn(&[String]);

pub fn play(roles: &[(&str, Role)]) {
    let Ok(role) = env::var(ROLE) else { return };
    let lines: Vec<String> = role.lines().map(str::to_owned).collect();
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
    say("started");
    roles.iter().find(|(name, _)| *name == lines[0]).expect("the role is listed in `roles!`").1(&lines[1..]);
}

/// Sends a line to the parent.
pub fn say(line: impl Display) {
    println!("{SAID}{line}");
}

/// The parent's next line, or nothing once it has no more to say.
pub fn hear() -> Option<String> {
    std::io::stdin().lines().next().map(Result::unwrap)
}

/// A fresh folder for segments, deleted on drop.
pub fn folder() -> TempDir {
    TempDir::with_prefix_in("ringshard-test-", "/dev/shm").or_else(|_| TempDir::new()).unwrap()
}

pub fn files_in(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

/// Attaches while no other test is starting a child. Until it execs, a child shares every
/// descriptor, and could make a lock outlast its handle by a moment.
pub fn attach<T>(open: impl FnOnce() -> T) -> T {
    let _no_spawning = SPAWNING.read();
    open()
}

/// The other side of [`attach`], for a child that is not a [`Process`].
pub fn spawning<T>(spawn: impl FnOnce() -> T) -> T {
    let _no_attaching = SPAWNING.write();
    spawn()
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < DEADLINE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Whether `wrapper`, such as `unshare`, can run a command here. If not, says that a test is skipped.
pub fn is_permitted(wrapper: &[&str]) -> bool {
    let output = spawning(|| Command::new(wrapper[0]).args(&wrapper[1..]).arg("true").output());
    let permitted = output.is_ok_and(|output| output.status.success());
    if !permitted {
        skip(format_args!("`{}` fails", wrapper.join(" ")));
    }
    permitted
}

/// Says that a test is skipped, past the test runner's capture. Under CI, where every test must run, it fails.
#[expect(clippy::explicit_write, reason = "`eprintln!` is captured")]
pub fn skip(why: impl Display) {
    assert!(std::env::var_os("CI").is_none(), "this test cannot run here: {why}");
    writeln!(std::io::stderr(), "skipped {}: {why}", thread::current().name().unwrap_or("a test")).unwrap();
}

/// A child process, killed on drop.
pub struct Process {
    child: Child,
    lines: mpsc::Receiver<String>,
}

impl Process {
    pub fn spawn(role: impl Fn(&[String]), args: &[&str]) -> Self {
        Self::spawn_under(&[], role, args)
    }

    /// Runs the child through a command such as `unshare`. Signals then go to that command.
    pub fn spawn_under(wrapper: &[&str], role: impl Fn(&[String]), args: &[&str]) -> Self {
        let binary = env::current_exe().unwrap();
        let runner = [binary.to_str().unwrap(), "child", "--exact", "--ignored", "--nocapture"];
        let words = [wrapper, &runner].concat();
        let _spawning = SPAWNING.write();
        let mut child = Command::new(words[0])
            .args(&words[1..])
            .env(ROLE, [&[type_name_of_val(&role)], args].concat().join("\n"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (output, (heard, lines)) = (BufReader::new(child.stdout.take().unwrap()), mpsc::channel());
        thread::spawn(move || {
            let said = |line: String| Some(line.split_once(SAID)?.1.to_owned());
            output.lines().map_while(Result::ok).filter_map(said).try_for_each(|line| heard.send(line))
        });
        let process = Self { child, lines };
        process.expect("started");
        process
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn tell(&self, line: impl Display) {
        self.child.stdin.as_ref().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn hear(&self) -> String {
        self.lines.recv_timeout(DEADLINE).expect("the child says something")
    }

    #[track_caller]
    pub fn expect(&self, line: &str) {
        assert_eq!(self.hear(), line);
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// A file of `/proc`, such as `stat`, for each of its threads.
    fn threads(&self, file: &str) -> Vec<String> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join(file)).ok()).collect()
    }

    fn await_state(&self, state: &str) {
        let is_in_state = |stat: &String| stat.rsplit(") ").next().unwrap().starts_with(state);
        wait_until(&format!("the child is in state {state}"), || {
            self.threads("stat").iter().all(is_in_state)
        });
    }

    /// Waits until every thread is blocked in the kernel. Spinning and yielding do not count.
    pub fn await_sleep(&self) {
        self.await_state("S");
    }

    pub fn stop(&self) {
        self.signal(Signal::SIGSTOP);
        self.await_state("T");
    }

    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// Sends SIGKILL, waits for the end, and returns the pid that it had.
    pub fn kill(self) -> u32 {
        self.pid()
    }

    /// Closes its input, and waits for it to succeed.
    #[track_caller]
    pub fn finish(mut self) {
        self.child.stdin = None;
        wait_until("the child exits", || self.child.try_wait().unwrap().is_some());
        assert!(self.child.wait().unwrap().success(), "the child failed");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
