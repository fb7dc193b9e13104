//! `select`, selectors, the pollable descriptors and tokio, for each kind of channel.

#[cfg(feature = "tokio")]
mod asynchronous;
#[path = "../common/mod.rs"]
mod common;
#[path = "../kinds/mod.rs"]
mod kinds;
mod selector;
mod thousand;

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use common::{DEADLINE, Process, attach, files_in, folder};
use kinds::{KINDS, Kind, Rx, Tx};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use ringshard::{Error, Result, Selectable, select};

common::roles!(send_lines, echo, thousand::wait_every_way, thousand::send_when_told);

const TRIGGERS: [EpollFlags; 2] = [EpollFlags::empty(), EpollFlags::EPOLLET];

/// Sends each line that it hears.
fn send_lines(args: &[String]) {
    let kind = KINDS.into_iter().find(|kind| format!("{kind:?}") == args[0]).unwrap();
    let mut sender = kind.sender(Path::new(&args[1])).unwrap();
    common::say("attached");
    while let Some(line) = common::hear() {
        sender.try_send(line.as_bytes()).unwrap();
    }
}

fn echo(args: &[String]) {
    let mut server = kinds::service(Path::new(&args[0])).server().unwrap();
    loop {
        let (request, replier) = server.recv::<[u8]>().unwrap();
        replier.send(&*request).unwrap();
    }
}

fn spawn_sender(kind: Kind, folder: &Path) -> Process {
    let child = Process::spawn(send_lines, &[&format!("{kind:?}"), folder.to_str().unwrap()]);
    child.expect("attached");
    child
}

fn pair(kind: Kind, folder: &Path) -> (Rx, Tx) {
    attach(|| (kind.receiver(folder).unwrap(), kind.sender(folder).unwrap()))
}

struct Poller(Epoll);

impl Poller {
    fn new(descriptor: BorrowedFd<'_>, trigger: EpollFlags) -> Self {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
        epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN | trigger, 0)).unwrap();
        Self(epoll)
    }

    fn has_event(&self, timeout_ms: u16) -> bool {
        match self.0.wait(&mut [EpollEvent::empty()], timeout_ms) {
            Err(Errno::EINTR) => self.has_event(timeout_ms),
            events => events.unwrap() == 1,
        }
    }

    /// Tries once for each event, until the call would not have waited.
    fn drive<T>(&self, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            assert!(self.has_event(DEADLINE.as_millis() as u16) && started.elapsed() < DEADLINE);
            match call() {
                Err(Error::Empty | Error::Full { .. }) => {}
                result => return result,
            }
        }
    }
}

#[track_caller]
fn assert_died<T>(result: Result<T>, pid: u32) {
    assert!(matches!(result, Err(Error::PeerDied(ref peer)) if peer.pid == pid), "{:?}", result.err());
}

#[test]
fn epoll_tells_of_messages_and_then_of_the_senders_death() {
    for (kind, trigger) in KINDS.into_iter().flat_map(|kind| TRIGGERS.map(|trigger| (kind, trigger))) {
        let folder = folder();
        let mut receiver = attach(|| kind.receiver(folder.path())).unwrap();
        let poller = Poller::new(receiver.selectable().pollable().unwrap(), trigger);
        let child = spawn_sender(kind, folder.path());
        for line in ["one", "two", "three"] {
            child.tell(line);
            assert_eq!(poller.drive(|| receiver.try_recv()).unwrap(), line.as_bytes());
            assert!(matches!(receiver.try_recv(), Err(Error::Empty)));
        }
        let pid = child.kill();
        assert_died(poller.drive(|| receiver.try_recv()), pid);
        assert_eq!(files_in(folder.path()), 2, "the segment, and the folder of FIFOs");
        drop(receiver);
        assert_eq!(files_in(folder.path()), 0, "{kind:?}");
    }
}

#[test]
fn epoll_tells_a_client_of_replies_and_then_of_the_servers_death() {
    for trigger in TRIGGERS {
        let folder = folder();
        let mut client = attach(|| kinds::service(folder.path()).client()).unwrap();
        let poller = Poller::new(client.pollable().unwrap(), trigger);
        let child = Process::spawn(echo, &[folder.path().to_str().unwrap()]);
        for request in [b"one".as_slice(), b"two"] {
            let id = client.send(request).unwrap();
            let reply = poller.drive(|| client.try_recv::<[u8]>().map(|(id, reply)| (id, reply.to_vec())));
            assert_eq!(reply.unwrap(), (id, request.to_vec()));
            assert!(!client.is_ready());
        }
        let pid = child.kill();
        assert_died(poller.drive(|| client.try_recv::<[u8]>().map(drop)), pid);
        drop(client);
        assert_eq!(files_in(folder.path()), 0);
    }
}

/// A wake-up is in the FIFO before the call that makes it returns, so this need not wait for the timer.
#[test]
fn a_message_or_room_makes_an_armed_descriptor_readable_at_once() {
    for (kind, trigger) in KINDS.into_iter().flat_map(|kind| TRIGGERS.map(|trigger| (kind, trigger))) {
        let folder = folder();
        let (mut receiver, mut sender) = pair(kind, folder.path());
        let messages = Poller::new(receiver.selectable().pollable().unwrap(), trigger);
        let room = sender.with(|sender| Ok(Poller::new(sender.pollable()?, trigger))).unwrap();
        for _ in 0..20 {
            assert!(!receiver.selectable().is_ready());
            sender.try_send(&[1; 200]).unwrap();
            assert!(messages.has_event(0), "{kind:?}");
            while kind != Kind::Lossy && sender.try_send(&[1; 200]).is_ok() {}
            while receiver.try_recv().is_ok() {}
            assert!(kind == Kind::Lossy || room.has_event(0), "{kind:?}");
        }
        drop((receiver, sender));
        assert_eq!(files_in(folder.path()), 0, "{kind:?}");
    }
}

#[test]
fn an_idle_descriptor_falls_silent() {
    for kind in KINDS {
        let folder = folder();
        let (mut receiver, mut sender) = pair(kind, folder.path());
        let poller = Poller::new(receiver.selectable().pollable().unwrap(), EpollFlags::empty());
        assert!(!receiver.selectable().is_ready());
        sender.try_send(b"knock").unwrap();
        receiver.try_recv().unwrap();
        common::wait_until("it is silent", || !receiver.selectable().is_ready() && !poller.has_event(0));
    }
}

#[test]
fn select_finds_the_one_that_has_a_message_or_a_death() {
    let folders = KINDS.map(|_| folder());
    let mut receivers: Vec<_> = KINDS
        .iter()
        .zip(&folders)
        .map(|(kind, folder)| attach(|| kind.receiver(folder.path())).unwrap())
        .collect();
    let choose = |receivers: &mut [Rx], timeout| {
        select(&mut receivers.iter_mut().map(Rx::selectable).collect::<Vec<_>>(), Some(timeout))
    };
    assert!(matches!(choose(&mut receivers, Duration::from_millis(5)), Err(Error::TimedOut { .. })));
    for (index, kind) in KINDS.into_iter().enumerate().rev() {
        let child = spawn_sender(kind, folders[index].path());
        child.tell("hello");
        assert_eq!(choose(&mut receivers, DEADLINE).unwrap(), index);
        assert_eq!(receivers[index].try_recv().unwrap(), b"hello");
        let pid = child.kill();
        assert_eq!(choose(&mut receivers, DEADLINE).unwrap(), index);
        assert_died(receivers.pop().unwrap().try_recv(), pid);
        assert_eq!(files_in(folders[index].path()), 0);
    }
    assert!(matches!(choose(&mut [], DEADLINE), Err(Error::Invalid(_))));
}

#[test]
fn select_gives_every_ready_handle_turns_and_consumes_nothing() {
    let folders = KINDS.map(|_| folder());
    let mut pairs: Vec<_> =
        KINDS.iter().zip(&folders).map(|(&kind, folder)| pair(kind, folder.path())).collect();
    pairs.iter_mut().for_each(|(_, sender)| sender.try_send(b"ready").unwrap());
    let mut handles: Vec<_> = pairs.iter_mut().map(|(receiver, _)| receiver.selectable()).collect();
    let mut turns = [0; KINDS.len()];
    (0..100).for_each(|_| turns[select(&mut handles, None).unwrap()] += 1);
    assert!(turns.iter().all(|&turns| turns >= 10), "{turns:?}");
    pairs.iter_mut().for_each(|(receiver, _)| assert_eq!(receiver.try_recv().unwrap(), b"ready"));
}

#[test]
fn cancelling_a_handle_ends_select() {
    let folder = folder();
    let mut server = attach(|| kinds::service(folder.path()).server()).unwrap();
    let canceller = server.canceller();
    thread::spawn(move || canceller.cancel());
    assert!(matches!(select(&mut [&mut server], Some(DEADLINE)), Err(Error::Cancelled)));
}

#[test]
fn a_dead_clients_successor_loses_no_reply_when_its_lane_is_full() {
    let folder = folder();
    let service = kinds::service(folder.path());
    let mut server = attach(|| service.server()).unwrap();
    let child = spawn_sender(Kind::Service, folder.path());
    child.tell("first");
    server.recv::<[u8]>().unwrap().1.send(&0_u64).unwrap();
    let pid = child.kill();
    assert_died(server.recv_timeout::<[u8]>(DEADLINE), pid);

    let mut client = attach(|| service.client()).unwrap();
    client.send(&0_u64).unwrap();
    let caller = server.recv::<u64>().unwrap().1.caller();
    let sent = (0..1000_u64).take_while(|number| server.replier(caller).try_send(number).is_ok()).count();
    assert_eq!(std::iter::from_fn(|| client.try_recv::<u64>().ok().map(drop)).count(), sent);
}
