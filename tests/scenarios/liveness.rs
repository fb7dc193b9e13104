//! Death as an event, and waits that cost nothing. These count wake-ups and read life words; none is timed.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ringshard::{Error, Queue, Selectable};

use crate::common::{DEADLINE, Process, folder, hear, say, wait_until};
use crate::fixture::{Channel, Kind, assert_died, lap, numbered, recv, send};

scenarios!(
    an_idle_receiver_is_hardly_ever_woken,
    a_death_is_marked_though_nobody_waits,
    an_exec_is_a_death,
    a_death_is_reported_whatever_the_life_word_says;
    lossless: a_blocked_sender_goes_on_when_one_message_is_released
);

const OWNER_DIED: u32 = 0x4000_0000;

/// The slot that `pid` has or had, by the format alone.
struct Slot(File, u64);

impl Slot {
    fn of(channel: &Channel, pid: u32) -> Self {
        let mut slot = Self(File::options().read(true).write(true).open(channel.path()).unwrap(), 36_864);
        while slot.read(64) != pid {
            slot.1 += 128;
        }
        slot
    }

    fn read(&self, field: u64) -> u32 {
        let mut bytes = [0; 4];
        self.0.read_exact_at(&mut bytes, self.1 + field).unwrap();
        u32::from_le_bytes(bytes)
    }

    fn is_marked_dead(&self) -> bool {
        self.read(0) & 0xff == 3
    }
}

/// A field of the status of each of a process's threads.
fn of_each_thread(pid: u32, field: &str) -> Vec<String> {
    let value =
        |status: String| Some(status.lines().find_map(|line| line.strip_prefix(field))?.trim().to_owned());
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    threads.filter_map(|thread| value(fs::read_to_string(thread.ok()?.path().join("status")).ok()?)).collect()
}

/// How often its threads have gone to sleep.
fn sleeps(process: &Process) -> u64 {
    of_each_thread(process.pid(), "voluntary_ctxt_switches:")
        .iter()
        .map(|count| count.parse::<u64>().unwrap())
        .sum()
}

fn an_idle_receiver_is_hardly_ever_woken(kind: Kind) {
    let channel = Channel::new(kind);
    let (mut sender, receiver) = (channel.sender().unwrap(), channel.puppet(&["receiver"]));
    receiver.tell("recv 0 1");
    receiver.await_sleep();
    let (before, started) = (sleeps(&receiver), Instant::now());
    thread::sleep(Duration::from_millis(700));
    // Probing every 16 ms would make 43.
    let count = sleeps(&receiver) - before;
    assert!(count <= 15 + 3 * started.elapsed().as_secs(), "{count}");
    send(&mut sender, 0..1).unwrap();
    receiver.expect("ok");
}

fn a_death_is_marked_though_nobody_waits(kind: Kind) {
    let channel = Channel::new(kind);
    let (_receiver, sender) = (channel.receiver().unwrap(), channel.puppet(&["sender"]));
    let slot = Slot::of(&channel, sender.pid());
    sender.stop();
    assert!(slot.read(32) != 0 && slot.read(32) & OWNER_DIED == 0);
    sender.kill();
    assert!(slot.read(32) & OWNER_DIED != 0);
    wait_until("the monitor has marked the death", || slot.is_marked_dead());
}

pub fn exec_as_a_sender(args: &[String]) {
    let _sender = Channel::of(args).sender().unwrap();
    say("attached");
    hear();
    panic!("{}", Command::new("sleep").arg("600").exec());
}

fn an_exec_is_a_death(kind: Kind) {
    let channel = Channel::new(kind);
    let (mut receiver, sender) = (channel.receiver().unwrap(), channel.spawn(exec_as_a_sender));
    sender.expect("attached");
    sender.tell("exec");
    assert_died(recv(&mut receiver), kind.roles()[0], sender.pid());
    assert!(Slot::of(&channel, sender.pid()).read(32) & OWNER_DIED != 0);
}

/// Zero is a process that could start no thread, and another thread's id a file that was copied.
fn a_death_is_reported_whatever_the_life_word_says(kind: Kind) {
    for word in [0, 0x8000_0001, 0x8000_0000 | OWNER_DIED] {
        let channel = Channel::new(kind);
        let sender = channel.puppet(&["sender"]);
        let slot = Slot::of(&channel, sender.pid());
        slot.0.write_all_at(&word.to_le_bytes(), slot.1 + 32).unwrap();
        let mut receiver = channel.receiver().unwrap();
        let waited = receiver.recv_timeout::<u64>(Duration::from_millis(30)).map(drop);
        assert!(matches!(waited, Err(Error::TimedOut { .. })), "a word alone is no proof: {waited:?}");
        let pid = sender.kill();
        assert_died(recv(&mut receiver), kind.roles()[0], pid);
    }
}

fn a_blocked_sender_goes_on_when_one_message_is_released(kind: Kind) {
    let channel = Channel::new(kind);
    let (mut receiver, mut sender) = (channel.receiver().unwrap(), channel.sender().unwrap());
    send(&mut sender, 0..lap(kind)).unwrap();
    let sending = thread::spawn(move || sender.send_timeout(&numbered(0)[..], DEADLINE));
    thread::sleep(Duration::from_millis(40));
    // Far less than the half ring that it asked for at first. The second makes up for any padding.
    assert_eq!([(); 2].map(|()| recv(&mut receiver).unwrap()), [0, 1]);
    sending.join().unwrap().unwrap();
}

#[test]
fn a_death_is_reported_while_all_who_watch_it_are_stopped() {
    let channel = Channel::new(Kind::Queue);
    let mut receiver = channel.receiver().unwrap();
    let mut senders = Vec::from_iter((0..18).map(|_| channel.puppet(&["sender"])));
    let victim = senders.pop().unwrap();
    senders.iter().for_each(Process::stop);
    let pid = victim.kill();
    assert_died(recv(&mut receiver), "sender", pid);
}

#[test]
fn the_monitor_blocks_every_signal() {
    let channel = Channel::new(Kind::Queue);
    let receiver = channel.puppet(&["receiver"]);
    let names = of_each_thread(receiver.pid(), "Name:");
    let monitor = names.iter().position(|name| name == "ringshard-watch").unwrap();
    let blocked = u64::from_str_radix(&of_each_thread(receiver.pid(), "SigBlk:")[monitor], 16).unwrap();
    // All of the standard ones but SIGKILL and SIGSTOP.
    assert_eq!(blocked as u32 & 0x7fff_ffff, 0x7ffb_feff);
}

#[test]
fn a_task_wakes_one_of_many_idle_receivers() {
    const RECEIVERS: u64 = 12;
    const TASKS: u64 = 10;
    let channel = Channel::new(Kind::WorkQueue);
    let mut sender = channel.sender().unwrap();
    let receivers = Vec::from_iter((0..RECEIVERS).map(|_| channel.spawn(take_tasks)));
    receivers.iter().for_each(|receiver| receiver.expect("attached"));
    thread::sleep(Duration::from_millis(100));
    let all_sleeps = || receivers.iter().map(sleeps).sum::<u64>();
    let (before, started) = (all_sleeps(), Instant::now());
    for number in 0..TASKS {
        send(&mut sender, number..number + 1).unwrap();
        thread::sleep(Duration::from_millis(3));
    }
    // Waking all would make at least `RECEIVERS` for each task.
    let count = all_sleeps() - before;
    assert!(count < 4 * TASKS + RECEIVERS * (3 + 3 * started.elapsed().as_secs()), "{count}");
}

pub fn take_tasks(args: &[String]) {
    let mut receiver = Channel::of(args).work_queue().receiver().unwrap();
    say("attached");
    while let Ok(task) = receiver.recv::<[u64]>() {
        task.ack();
    }
}

#[test]
fn cancelling_makes_a_descriptor_readable() {
    let folder = folder();
    let mut receiver = Queue::named("quiet").dir(folder.path()).receiver().unwrap();
    let descriptor = receiver.pollable().unwrap().try_clone_to_owned().unwrap();
    let is_readable = |timeout: Duration| {
        let mut watched = [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)];
        poll(&mut watched, PollTimeout::try_from(timeout).unwrap()).unwrap() == 1
    };
    wait_until("the descriptor stays quiet", || {
        !receiver.is_ready() && !is_readable(Duration::from_millis(50))
    });
    receiver.canceller().cancel();
    assert!(is_readable(Duration::ZERO));
}
