//! Selectors, alone and beside the other ways to wait.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use ringshard::{Queue, Selector};

use super::*;

/// Waits for a key whose receiver has something other than `Empty` to give.
fn next(selector: &mut Selector, receivers: &mut [Rx]) -> (usize, Result<Vec<u8>>) {
    loop {
        let key = selector.wait(Some(DEADLINE)).unwrap();
        match receivers[key].try_recv() {
            Err(Error::Empty) => {}
            found => return (key, found),
        }
    }
}

/// Lets the timers that follow an arming run out, so that only a wake-up can bring a key.
fn settle(selector: &mut Selector, receivers: &mut [Rx]) {
    let started = Instant::now();
    while let Ok(key) = selector.wait(Some(Duration::from_millis(40))) {
        assert!(matches!(receivers[key].try_recv(), Err(Error::Empty)) && started.elapsed() < DEADLINE);
    }
}

fn selector_of(receivers: &mut [Rx]) -> Selector {
    let mut selector = Selector::new().unwrap();
    receivers.iter_mut().enumerate().for_each(|(key, it)| selector.add(key, it.selectable()).unwrap());
    selector
}

fn fifos_in(folder: &Path) -> Vec<PathBuf> {
    let paths = |folder: &Path| Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    paths(folder).iter().filter(|path| path.is_dir()).flat_map(|sidecar| paths(sidecar)).collect()
}

#[test]
fn a_selector_tells_of_messages_and_deaths_on_every_kind() {
    let folders = KINDS.map(|_| folder());
    let open = |(kind, folder): (&Kind, &tempfile::TempDir)| attach(|| kind.receiver(folder.path())).unwrap();
    let mut receivers = Vec::from_iter(KINDS.iter().zip(&folders).map(open));
    let mut selector = selector_of(&mut receivers);
    for (index, kind) in KINDS.into_iter().enumerate().rev() {
        let child = spawn_sender(kind, folders[index].path());
        settle(&mut selector, &mut receivers);
        child.tell("hello");
        let (key, message) = next(&mut selector, &mut receivers);
        assert_eq!((key, message.unwrap().as_slice()), (index, b"hello".as_slice()));
        settle(&mut selector, &mut receivers);
        let pid = child.kill();
        let (key, death) = next(&mut selector, &mut receivers);
        assert_eq!(key, index);
        assert_died(death, pid);
        receivers.pop();
        assert_eq!(files_in(folders[index].path()), 0);
    }
    assert!(matches!(selector.wait(Some(Duration::from_millis(20))), Err(Error::TimedOut { .. })));
}

#[test]
fn only_the_keys_that_are_ready_come_back_and_they_take_turns() {
    let folders = [(); 4].map(|()| folder());
    let (mut receivers, mut senders): (Vec<_>, Vec<_>) =
        folders.iter().map(|folder| pair(Kind::Queue, folder.path())).unzip();
    let mut selector = selector_of(&mut receivers);
    settle(&mut selector, &mut receivers);
    [3, 1].into_iter().for_each(|index| senders[index].try_send(b"ready").unwrap());
    assert_eq!([(); 4].map(|()| selector.try_wait().unwrap()), [3, 1, 3, 1]);
    selector.remove(3);
    assert_eq!([(); 2].map(|()| selector.try_wait().unwrap()), [1, 1]);
    selector.add(7, receivers[1].selectable()).unwrap();
    assert_eq!([(); 2].map(|()| selector.wait(Some(DEADLINE)).unwrap()), [7, 7]);
}

#[test]
fn a_selector_in_epoll_tells_of_room_and_of_a_cancelled_handle() {
    for trigger in TRIGGERS {
        let folder = folder();
        let (mut receiver, mut sender) = pair(Kind::Queue, folder.path());
        let mut selector = Selector::new().unwrap();
        let poller = Poller::new(selector.as_fd(), trigger);
        sender.with(|sender| selector.add_sender(5, sender)).unwrap();
        assert_eq!(poller.drive(|| selector.try_wait()).unwrap(), 5);
        while sender.try_send(&[1; 200]).is_ok() || selector.try_wait().is_ok() {}
        while receiver.try_recv().is_ok() {}
        assert_eq!(poller.drive(|| selector.try_wait()).unwrap(), 5);
        sender.with(|sender| Ok(sender.canceller())).unwrap().cancel();
        assert!(matches!(selector.wait(None), Err(Error::Cancelled)));
    }
}

#[test]
fn a_handle_in_two_selectors_and_select_and_epoll_wakes_them_all() {
    let folder = folder();
    let (receiver, mut sender) = pair(Kind::Queue, folder.path());
    let mut receivers = [receiver];
    let mut selectors = Vec::new();
    for _ in 0..2 {
        selectors.push(selector_of(&mut receivers));
        let timed_out = select(&mut [receivers[0].selectable()], Some(Duration::ZERO));
        assert!(matches!(timed_out, Err(Error::TimedOut { .. })));
    }
    let poller = Poller::new(receivers[0].selectable().pollable().unwrap(), EpollFlags::empty());
    for _ in 0..3 {
        selectors.iter_mut().for_each(|selector| settle(selector, &mut receivers));
        assert!(!receivers[0].selectable().is_ready());
        sender.try_send(b"all").unwrap();
        assert!(poller.has_event(0));
        selectors.iter_mut().for_each(|selector| assert_eq!(selector.try_wait().unwrap(), 0));
        assert_eq!(receivers[0].try_recv().unwrap(), b"all");
    }
}

#[test]
fn a_sender_follows_a_receiver_from_one_fifo_to_the_next() {
    let folder = folder();
    let (receiver, mut sender) = pair(Kind::Queue, folder.path());
    let mut receivers = [receiver];
    for _ in 0..3 {
        let mut selector = selector_of(&mut receivers);
        settle(&mut selector, &mut receivers);
        sender.try_send(b"here").unwrap();
        assert_eq!(selector.try_wait().unwrap(), 0);
        assert_eq!(receivers[0].try_recv().unwrap(), b"here");
    }
}

#[test]
fn segments_share_a_fifo_only_if_the_same_users_may_open_them() {
    let folder = folder();
    let queue = |index: usize| Queue::named(format!("q{index}")).dir(folder.path());
    let queues = [queue(0), queue(1), queue(2).group_access(true)];
    let mut receivers = queues.map(|queue| Rx::Receiver(attach(|| queue.receiver()).unwrap()));
    let _selector = selector_of(&mut receivers);
    let describe = |path: &PathBuf| path.metadata().map(|it| (it.mode() & 0o777, it.nlink())).unwrap();
    let mut found = Vec::from_iter(fifos_in(folder.path()).iter().map(describe));
    found.sort();
    assert_eq!(found, [(0o600, 2), (0o600, 2), (0o660, 1)]);
}

#[test]
fn a_fifo_that_is_full_or_holds_rubbish_loses_no_message() {
    for rubbish in [vec![0xff; 3], vec![0xff; 1 << 20]] {
        let folder = folder();
        let (receiver, mut sender) = pair(Kind::Queue, folder.path());
        let mut receivers = [receiver];
        let mut selector = selector_of(&mut receivers);
        settle(&mut selector, &mut receivers);
        let mut options = OpenOptions::new();
        std::os::unix::fs::OpenOptionsExt::custom_flags(options.write(true), libc::O_NONBLOCK);
        assert!(options.open(&fifos_in(folder.path())[0]).unwrap().write(&rubbish).unwrap() > 0);
        sender.try_send(b"kept").unwrap();
        assert_eq!(selector.try_wait().unwrap(), 0);
    }
}

/// A sender clears the pollers' flag, and then writes to the FIFO. Here the flag goes and no write follows.
#[test]
fn a_sender_that_stops_before_its_wake_up_strands_nobody() {
    const MESSAGE_EVENT: u64 = 40_960;
    let folder = folder();
    let queue = Queue::named("q").dir(folder.path()).max_senders(1);
    let (receiver, mut sender) = attach(|| (queue.receiver().unwrap(), queue.sender().unwrap()));
    let mut receivers = [Rx::Receiver(receiver)];
    let mut selector = selector_of(&mut receivers);
    settle(&mut selector, &mut receivers);
    let file = OpenOptions::new().read(true).write(true).open(folder.path().join("q")).unwrap();
    let mut word = [0; 8];
    file.read_exact_at(&mut word, MESSAGE_EVENT).unwrap();
    assert_eq!(word[0] & 2, 2, "somebody polls");
    file.write_all_at(&((u64::from_le_bytes(word) & !7) + 256).to_le_bytes(), MESSAGE_EVENT).unwrap();
    sender.send(b"late".as_slice()).unwrap();
    assert_eq!(next(&mut selector, &mut receivers).1.unwrap(), b"late");
}
