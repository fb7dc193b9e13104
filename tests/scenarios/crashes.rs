//! Peers that are killed, stopped, restarted or forked.

use std::time::Duration;

use nix::unistd::{ForkResult, fork};
use ringshard::{Error, PeerState, Result};

use crate::common::{files_in, hear, say, wait_until};
use crate::fixture::{
    Channel, Kind, Receiver, assert_died, assert_drained, expect, follow, lap, numbered, recv, send,
};

scenarios!(
    m1_a_sender_is_killed_while_idle,
    m1_a_sender_is_killed_mid_write_around_the_wrap,
    m1_a_sender_is_killed_at_full_speed,
    m2_a_receiver_is_killed_and_restarted,
    m3_a_sender_is_stopped_mid_claim,
    m6_a_thousand_kills_leave_nothing_behind,
    m13_a_forked_child_cannot_use_or_prolong_its_parents_handles;
    lossless: m1_a_sender_is_killed_on_a_full_ring, m1_a_receiver_is_killed_on_a_full_ring
);

fn m1_a_sender_is_killed_while_idle(kind: Kind) {
    let channel = Channel::new(kind);
    let mut receiver = channel.receiver().unwrap();
    let pid = channel.puppet(&["sender", "send 0 10"]).kill();
    expect(&mut receiver, 0..10);
    assert_died(recv(&mut receiver), kind.roles()[0], pid);
    assert_drained(&mut receiver);
}

fn m1_a_sender_is_killed_mid_write_around_the_wrap(kind: Kind) {
    let lap = lap(kind);
    for sent in [0, lap - 1, lap, lap + 1] {
        let channel = Channel::new(kind);
        let mut receiver = channel.receiver().unwrap();
        let sender = channel.puppet(&["sender"]);
        sender.tell(format_args!("send 0 {sent}"));
        expect(&mut receiver, 0..sent);
        sender.expect("ok");
        sender.order("claim 999");
        let pid = sender.kill();
        assert_died(recv(&mut receiver), kind.roles()[0], pid);

        let successor = channel.puppet(&["sender"]);
        successor.tell("send 0 500");
        expect(&mut receiver, 0..500);
    }
}

fn m1_a_sender_is_killed_on_a_full_ring(kind: Kind) {
    let lap = lap(kind);
    let channel = Channel::new(kind);
    let mut receiver = channel.receiver().unwrap();
    let sender = channel.puppet(&["sender", &format!("send 0 {lap}")]);
    sender.tell("send 999 1000");
    sender.await_sleep();
    let pid = sender.kill();
    expect(&mut receiver, 0..lap);
    assert_died(recv(&mut receiver), kind.roles()[0], pid);
}

fn m1_a_sender_is_killed_at_full_speed(kind: Kind) {
    let channel = Channel::new(kind).with_capacity(1 << 18);
    let mut receiver = channel.receiver().unwrap();
    for round in 1..=30 {
        let sender = channel.puppet(&["sender"]);
        sender.tell("send 0 1000000000");
        let mut next = 0;
        while next < round * 397 {
            next = follow(&mut receiver, next).unwrap();
        }
        let pid = sender.kill();
        let end = loop {
            match follow(&mut receiver, next) {
                Ok(after) => next = after,
                end => break end,
            }
        };
        assert_died(end, kind.roles()[0], pid);
    }
}

#[test]
fn m1_a_sender_is_killed_while_another_keeps_the_receiver_busy() {
    let ways: [fn(&mut Receiver) -> Result<usize>; 2] =
        [|receiver| recv(receiver).map(|_| 1), |receiver| receiver.skip_batch(4)];
    for (kind, receive) in Kind::ALL.into_iter().flat_map(|kind| ways.map(|way| (kind, way))) {
        if kind.is_broadcast() {
            continue;
        }
        let channel = Channel::new(kind);
        let (mut busy, mut receiver) = (channel.sender().unwrap(), channel.receiver().unwrap());
        let pid = channel.puppet(&["sender", "send 0 50"]).kill();
        send(&mut busy, 0..10).unwrap();
        let (mut received, mut outcome) = (0, Ok(0));
        wait_until("the death is reported", || {
            outcome = receive(&mut receiver);
            let Ok(count) = outcome else { return true };
            received += count;
            // The busy lane is topped up, and never runs dry.
            while busy.try_send(&numbered(0)[..]).is_ok() {}
            false
        });
        assert_died(outcome, kind.roles()[0], pid);
        assert!(received >= 50, "the death came before the sender's last message");
    }
}

fn m1_a_receiver_is_killed_on_a_full_ring(kind: Kind) {
    let lap = lap(kind);
    let channel = Channel::new(kind);
    let (mut sender, receiver) = (channel.sender().unwrap(), channel.puppet(&["receiver"]));
    send(&mut sender, 0..lap).unwrap();
    assert_fails!(sender.try_send(&numbered(lap)[..]), Error::Full { kept: 0, .. });
    let pid = receiver.kill();
    if !kind.is_broadcast() {
        assert_died(send(&mut sender, lap..lap + 1), kind.roles()[1], pid);
    } else {
        send(&mut sender, lap..10 * lap).unwrap();
        assert_died(sender.check(), kind.roles()[1], pid);
    }
    sender.check().unwrap();
}

fn m2_a_receiver_is_killed_and_restarted(kind: Kind) {
    let channel = Channel::new(kind);
    let (mut sender, receiver) = (channel.sender().unwrap(), channel.puppet(&["receiver"]));
    send(&mut sender, 0..10).unwrap();
    receiver.order("recv 0 4");
    receiver.order("hold");
    receiver.kill();
    let successor = channel.puppet(&["receiver"]);
    send(&mut sender, 10..20).unwrap();
    successor.order(if kind.is_broadcast() { "recv 10 20" } else { "recv 4 20" });
}

fn m3_a_sender_is_stopped_mid_claim(kind: Kind) {
    let channel = Channel::new(kind);
    let mut receiver = channel.receiver().unwrap();
    let stopped = channel.puppet(&["sender", "claim 7777"]);
    stopped.stop();
    if !kind.is_broadcast() {
        let other = channel.puppet(&["sender"]);
        other.tell("send 0 1000");
        expect(&mut receiver, 0..1000);
        other.finish();
    } else {
        assert_fails!(channel.sender(), Error::Busy { .. }, &stopped.pid().to_string());
    }
    // Long enough for many probes.
    assert_fails!(receiver.recv_timeout::<[u64]>(Duration::from_millis(200)), Error::TimedOut { .. });
    let peers: Vec<_> = receiver.peers().iter().map(|peer| (peer.pid, peer.state)).collect();
    assert_eq!(peers, [(stopped.pid(), PeerState::Stopped)]);
    stopped.resume();
    stopped.order("go on");
    expect(&mut receiver, 7777..7778);
}

fn m6_a_thousand_kills_leave_nothing_behind(kind: Kind) {
    let channel = Channel::new(kind);
    let mut receiver = channel.receiver().unwrap();
    // Far more than there are slots.
    for cycle in 0..1000 {
        let pid = channel.puppet(&["sender", &format!("send {cycle} {}", cycle + 1)]).kill();
        expect(&mut receiver, cycle..cycle + 1);
        // Unlike a wait, this asks the kernel at once.
        wait_until("the sender is gone", || receiver.peers().is_empty());
        assert_died(recv(&mut receiver), kind.roles()[0], pid);
    }
    drop(receiver);
    for _ in 0..10 {
        channel.puppet(&["sender", "receiver"]).kill();
        assert_eq!(files_in(&channel.folder), 1);
    }
    drop(channel.receiver().unwrap());
    assert_eq!(files_in(&channel.folder), 0);
}

fn m13_a_forked_child_cannot_use_or_prolong_its_parents_handles(kind: Kind) {
    let channel = Channel::new(kind);
    let mut receiver = channel.receiver().unwrap();
    let parent = channel.spawn(fork_with_handles);
    parent.expect("the child has dropped its handle");
    parent.order("send");
    expect(&mut receiver, 0..2);
    parent.signal(nix::sys::signal::Signal::SIGKILL);
    assert_died(recv(&mut receiver), kind.roles()[0], parent.pid());
    parent.tell("are you there?");
    parent.expect("the child lives");
}

#[allow(unsafe_code)]
pub fn fork_with_handles(args: &[String]) {
    let mut sender = Channel::of(args).sender().unwrap();
    send(&mut sender, 0..1).unwrap();
    let (mut parent_gone, parent_alive) = std::io::pipe().unwrap();
    // SAFETY: the only other thread is the test runner's, which waits and holds no lock.
    if let ForkResult::Parent { .. } = unsafe { fork() }.unwrap() {
        hear();
        send(&mut sender, 1..2).unwrap();
        say("ok");
        loop {
            std::thread::park();
        }
    }
    assert_fails!(send(&mut sender, 99..100), Error::Forked);
    assert_fails!(sender.with(|sender| sender.claim::<u64>().map(drop)), Error::Forked);
    drop((sender, parent_alive));
    say("the child has dropped its handle");
    std::io::copy(&mut parent_gone, &mut std::io::sink()).unwrap();
    if hear().is_some() {
        say("the child lives");
    }
    std::process::exit(0);
}
