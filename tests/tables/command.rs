//! `ringshard shard`, `save` and `load`.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use nix::sys::signal::Signal;
use ringshard::Error;
use ringshard::shard::{Optimizer, Update};

use crate::common::{DEADLINE, files_in, wait_until};
use crate::fixture::{Site, connect, contents, has_ended, signal};

/// A command, killed on drop.
pub struct Running(Child, Receiver<String>);

impl Running {
    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (output, (heard, lines)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| heard.send(line)));
        Self(child, lines)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    #[track_caller]
    fn line(&self) -> String {
        self.1.recv_timeout(DEADLINE).expect("it prints a line")
    }

    /// Waits for it to exit with this code, and returns its standard error.
    #[track_caller]
    fn exits(mut self, code: i32) -> String {
        wait_until("the command ends", || self.0.try_wait().unwrap().is_some());
        let mut errors = String::new();
        self.0.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
        assert_eq!(self.0.wait().unwrap().code(), Some(code), "{errors}");
        errors
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn ready(site: &Site, arguments: &str) -> Running {
    let server = Running::start(site.ringshard(arguments));
    assert!(server.line().starts_with("ready \"t\""));
    server
}

#[test]
fn it_restarts_a_shard_and_on_sigterm_applies_what_was_pushed() {
    let site = Site::new();
    let arguments = "shard t --rows 32 --columns 1 --shards 2 --init constant:5 --lr 0.5 --save last";
    let server = Running::start(site.ringshard(arguments));
    assert!(server.line().starts_with("ready \"t\": 32 rows of 1 in 2 shard(s), with sgd"));
    let table = site.table().open().unwrap();
    let (mut worker, killed) = (connect(&table), site.kill_shard(1));
    worker.push_dense(Update::Gradient, 0, &[2.0; 32]).and_then(|()| worker.flush()).unwrap();
    assert_eq!(contents(&table), [4.0; 32]);

    let (pids, stopped) = ([site.pid(0), site.pid(1)], site.stop_shard(1));
    (0..100).for_each(|_| worker.push_dense(Update::Add, 0, &[1.0; 32]).unwrap());
    signal(server.pid(), Signal::SIGTERM);
    wait_until("the other shard ends", || has_ended(pids[0]));
    drop(stopped);
    let errors = server.exits(0);
    assert!(
        errors.contains(&format!("shard 1 (pid {killed})")) && errors.contains("started again"),
        "{errors}"
    );
    assert!(has_ended(pids[1]));
    assert_eq!(contents(&table), [104.0; 32]);
    assert_eq!(contents(&Site::new().table().load(site.file("last")).unwrap()), [104.0; 32]);
}

#[test]
fn a_hang_up_saves_the_table() {
    // Under `nohup` the command would inherit that the signal is ignored.
    signal_hook::flag::register(
        Signal::SIGHUP as i32,
        std::sync::Arc::<std::sync::atomic::AtomicBool>::default(),
    )
    .unwrap();
    let site = Site::new();
    let server = ready(&site, "shard t --rows 1 --columns 1 --init constant:5 --save last");
    signal(server.pid(), Signal::SIGHUP);
    server.exits(0);
    let table = Site::new().table().load(site.file("last")).unwrap();
    assert_eq!(contents(&table), [5.0]);
    assert!(table.save(site.file("last.npy")).unwrap_err().to_string().contains(".safetensors"));
}

#[test]
fn it_leaves_no_segment() {
    let site = Site::new();
    let server = ready(&site, "shard t --rows 1 --columns 1");
    signal(server.pid(), Signal::SIGTERM);
    assert_eq!(server.exits(0), "");
    assert_eq!(files_in(site.dir().as_ref()), 0);
}

#[test]
fn the_shards_of_a_killed_supervisor_apply_what_was_pushed_and_end() {
    let site = Site::new();
    let server = ready(&site, "shard t --rows 32 --columns 1 --shards 2");
    let table = site.table().open().unwrap();
    let (mut worker, pids, stopped) = (connect(&table), [site.pid(0), site.pid(1)], site.stop_shard(1));
    worker.push_dense(Update::Add, 0, &[1.0; 32]).unwrap();
    drop((server, stopped));
    wait_until("the shards end", || pids.into_iter().all(has_ended));
    assert_eq!(contents(&table), [1.0; 32]);
    let result = worker.push_dense(Update::Add, 0, &[1.0; 32]).and_then(|()| worker.flush());
    assert!(matches!(result, Err(Error::Closed)), "{result:?}");

    let _server = ready(&site, "shard t");
    worker.flush().unwrap();
    assert_eq!(contents(&table), [2.0; 32]);
}

#[test]
fn a_pull_needs_no_live_shard() {
    let site = Site::new();
    let server = ready(&site, "shard t --rows 2 --columns 1");
    let table = site.table().open().unwrap();
    let mut worker = connect(&table);
    worker.push(Update::Add, &[1], &[1.0]).and_then(|()| worker.flush()).unwrap();
    signal(server.pid(), Signal::SIGSTOP);
    let pid = site.kill_shard(0);
    assert_eq!(contents(&table), [0.0, 1.0]);
    drop(server);
    let result = worker.push(Update::Add, &[1], &[1.0]).and_then(|()| worker.flush());
    assert!(matches!(&result, Err(Error::PeerDied(peer)) if peer.pid == pid), "{result:?}");
}

#[test]
fn a_saved_table_is_loaded_and_served_by_one_supervisor() {
    let (first, second) = (Site::new(), Site::new());
    let _server = ready(&first, "shard t --rows 50 --columns 3 --init normal:0,1 --optimizer adam --eps 0.5");
    Running::start(first.ringshard("save t saved")).exits(0);
    let load = format!("load t {} --shards 3", first.file("saved").display());
    let loader = Running::start(second.ringshard(&load));
    assert!(loader.line().starts_with("loaded \"t\": 50 rows of 3 in 3 shard(s), with adam"));
    loader.exits(0);
    assert!(Running::start(second.ringshard(&load)).exits(1).contains("exists already"));

    let _resumed = ready(&second, "shard t --lr 0.25");
    let table = second.table().open().unwrap();
    assert_eq!(table.optimizer(), Optimizer::adam(0.25).eps(0.5));
    assert_eq!(contents(&table), contents(&first.table().open().unwrap()));
    assert!(Running::start(second.ringshard("shard t")).exits(1).contains("supervisor"));
}

#[test]
fn bad_arguments_are_explained_and_leave_nothing() {
    let site = Site::new();
    for (arguments, code, words) in [
        ("shard t", 1, "give --rows and --columns"),
        ("shard t --rows 5", 2, "--columns"),
        ("shard t --rows 0 --columns 1", 1, "rows, not 0"),
        ("shard t --rows 5 --columns 1 --shards 0", 2, "--shards"),
        ("shard t --rows 5 --columns 1 --init normal:1", 2, "two numbers"),
        ("shard t --rows 5 --columns 1 --init uniform:2,1", 1, "cannot fill"),
        ("shard t --rows 5 --columns 1 --lr nan", 2, "learning rate"),
        ("shard t --rows 5 --columns 1 --optimizer adam --momentum 0.5", 2, "adam has no momentum"),
        ("shard t --rows 5 --columns 1 --save nowhere/last", 1, "create its folder"),
        ("shard t --from absent", 1, "absent"),
        ("save t saved", 1, "ringshard ls"),
        ("load t absent", 1, "absent"),
    ] {
        let errors = Running::start(site.ringshard(arguments)).exits(code);
        assert!(errors.contains(words), "{arguments}: {errors}");
        assert_eq!(files_in(site.dir().as_ref()) + files_in(&site.file("")), 0, "{arguments}");
    }
}
