//! Waits that sleep, time out, are interrupted or are cancelled.

use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use ringshard::{Canceller, Error, PeerState};

use crate::common::{DEADLINE, say};
use crate::fixture::{Channel, Kind, expect, lap, numbered, recv, send};

scenarios!(
    m7_an_idle_receiver_sleeps,
    m10_a_timeout_names_the_silent_sender,
    m14_m15_signals_leave_a_wait_alone_unless_their_handler_cancels,
    m15_another_thread_cancels_a_wait_for_a_message;
    lossless: m10_a_timeout_names_the_receiver_in_the_way, m15_another_thread_cancels_a_wait_for_room
);

const BRIEF: Duration = Duration::from_millis(20);

fn m7_an_idle_receiver_sleeps(kind: Kind) {
    let channel = Channel::new(kind);
    let (mut sender, receiver) = (channel.sender().unwrap(), channel.puppet(&["receiver"]));
    send(&mut sender, 0..1).unwrap();
    receiver.order("recv 0 1");
    receiver.tell("recv 1 11");
    for number in 1..11 {
        thread::sleep(Duration::from_millis(5));
        receiver.await_sleep();
        send(&mut sender, number..number + 1).unwrap();
    }
    receiver.expect("ok");
}

fn m10_a_timeout_names_the_receiver_in_the_way(kind: Kind) {
    let lap = lap(kind);
    let channel = Channel::new(kind);
    let (mut sender, receiver) = (channel.sender().unwrap(), channel.puppet(&["receiver"]));
    receiver.stop();
    send(&mut sender, 0..lap).unwrap();
    let (stalled, pid) = (sender.send_timeout(&numbered(lap)[..], BRIEF), receiver.pid().to_string());
    assert_fails!(stalled, Error::TimedOut { .. }, kind.roles()[1], &pid, "is stopped", "KiB unreleased");
}

fn m10_a_timeout_names_the_silent_sender(kind: Kind) {
    let channel = Channel::new(kind);
    let mut receiver = channel.receiver().unwrap();
    assert_fails!(
        receiver.recv_timeout::<u64>(BRIEF),
        Error::TimedOut { peer: None, .. },
        &format!("no {}", kind.roles()[0])
    );
    let sender = channel.puppet(&["sender"]);
    sender.stop();
    let Err(Error::TimedOut { peer: Some(peer), .. }) = receiver.recv_timeout::<u64>(BRIEF) else { panic!() };
    assert_eq!((peer.pid, peer.state), (sender.pid(), PeerState::Stopped));
}

fn m14_m15_signals_leave_a_wait_alone_unless_their_handler_cancels(kind: Kind) {
    let channel = Channel::new(kind);
    let (mut sender, receiver) = (channel.sender().unwrap(), channel.spawn(wait_with_handlers));
    let waiter: i32 = receiver.hear().parse().unwrap();
    // Given a thread's id, `kill` prefers that thread.
    let signal = |signal| nix::sys::signal::kill(nix::unistd::Pid::from_raw(waiter), signal).unwrap();
    for _ in 0..20 {
        receiver.await_sleep();
        signal(Signal::SIGUSR1);
    }
    send(&mut sender, 0..1).unwrap();
    receiver.expect("received");
    receiver.await_sleep();
    signal(Signal::SIGUSR2);
    receiver.finish();
}

#[allow(unsafe_code)]
pub fn wait_with_handlers(args: &[String]) {
    static CANCELLER: OnceLock<Canceller> = OnceLock::new();
    extern "C" fn handle(signal: i32) {
        if let Some(canceller) = CANCELLER.get().filter(|_| signal == Signal::SIGUSR2 as i32) {
            canceller.cancel();
        }
    }
    let dispositions = || -> Vec<String> {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        status
            .lines()
            .filter(|line| line.starts_with("SigCgt") || line.starts_with("SigIgn"))
            .map(Into::into)
            .collect()
    };
    for signal in [Signal::SIGUSR1, Signal::SIGUSR2] {
        let action = SigAction::new(SigHandler::Handler(handle), SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler takes no lock and allocates nothing.
        unsafe { sigaction(signal, &action) }.unwrap();
    }
    let before = dispositions();
    let mut receiver = Channel::of(args).receiver().unwrap();
    CANCELLER.get_or_init(|| receiver.canceller());
    say(nix::unistd::gettid());
    expect(&mut receiver, 0..1);
    say("received");
    assert_fails!(recv(&mut receiver), Error::Cancelled);
    assert_eq!(dispositions(), before);
}

fn m15_another_thread_cancels_a_wait_for_a_message(kind: Kind) {
    let channel = Channel::new(kind);
    let (_sender, mut receiver) = (channel.puppet(&["sender"]), channel.receiver().unwrap());
    let canceller = receiver.canceller();
    let blocked = thread::spawn(move || recv(&mut receiver));
    thread::sleep(BRIEF);
    canceller.cancel();
    assert_fails!(blocked.join().unwrap(), Error::Cancelled);
}

fn m15_another_thread_cancels_a_wait_for_room(kind: Kind) {
    let lap = lap(kind);
    let channel = Channel::new(kind);
    let (mut sender, _receiver) = (channel.sender().unwrap(), channel.puppet(&["receiver"]));
    send(&mut sender, 0..lap).unwrap();
    let canceller = sender.canceller();
    let blocked = thread::spawn(move || sender.send_timeout(&numbered(lap)[..], DEADLINE));
    thread::sleep(BRIEF);
    canceller.cancel();
    assert_fails!(blocked.join().unwrap(), Error::Cancelled);
}
