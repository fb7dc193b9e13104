//! What only a broadcast promises, to lossless and to lossy receivers.

use std::thread;
use std::time::Duration;

use ringshard::{Broadcast, Error};

use crate::common::{DEADLINE, attach};
use crate::fixture::{
    Channel, Kind, Receiver, assert_died, assert_drained, expect, follow, lap, numbered, recv, send,
};

const BOTH: [Kind; 2] = [Kind::Broadcast, Kind::Lossy];
const BRIEF: Duration = Duration::from_millis(20);

fn receiver(builder: Broadcast) -> Receiver {
    Receiver::Plain(attach(|| builder.receiver()).unwrap().into())
}

#[test]
fn a_late_receiver_starts_from_the_next_or_the_latest_message() {
    for kind in BOTH {
        for sent in [0, 1, lap(kind), lap(kind) + 1, 1000] {
            let channel = Channel::new(kind);
            let sender = channel.puppet(&["sender", &format!("send 0 {sent}")]);
            let [mut next, mut latest] =
                [false, true].map(|yes| receiver(channel.broadcast().from_latest(yes)));
            sender.order(&format!("send {sent} {}", sent + 3));
            expect(&mut next, sent..sent + 3);
            expect(&mut latest, sent.saturating_sub(1)..sent + 3);
            assert_eq!((next.missed(), latest.missed()), (0, 0));
        }
    }
}

#[test]
fn a_receiver_carries_on_when_the_sender_restarts() {
    for kind in BOTH {
        let channel = Channel::new(kind);
        let mut patient = receiver(channel.broadcast().keep_open(true));
        for start in (0..600).step_by(60) {
            let sender = channel.puppet(&["sender", &format!("send {start} {}", start + 60)]);
            expect(&mut patient, start..start + 60);
            if start % 120 == 0 {
                sender.order("claim 9999");
                let pid = sender.kill();
                assert_died(recv(&mut patient), "sender", pid);
            } else {
                sender.finish();
            }
            assert_fails!(patient.try_recv::<[u64]>(), Error::Empty);
            expect(&mut receiver(channel.broadcast().from_latest(true)), start + 59..start + 60);
        }
        assert_eq!(patient.missed(), 0);
    }
}

#[test]
fn the_sender_waits_for_live_receivers_of_both_sorts() {
    let channel = Channel::new(Kind::Broadcast);
    let mut sender = attach(|| channel.broadcast().max_receivers(4).sender()).unwrap();
    assert_fails!(sender.wait_for_receivers(5, None), Error::Invalid(_), "can have 4");
    let first = channel.puppet(&["receiver"]);
    channel.puppet(&["receiver"]).kill();
    assert_fails!(sender.wait_for_receivers(2, Some(BRIEF)), Error::TimedOut { .. }, "1 are attached");
    let waiting = thread::spawn(move || {
        sender.wait_for_receivers(2, Some(DEADLINE)).and_then(|()| sender.send(&numbered(0)[..]))
    });
    channel.with_kind(Kind::Lossy).puppet(&["receiver", "recv 0 1"]);
    first.order("recv 0 1");
    waiting.join().unwrap().unwrap();
}

#[test]
fn m10_the_slowest_lossless_receiver_sets_the_pace() {
    let (channel, lap) = (Channel::new(Kind::Broadcast), lap(Kind::Broadcast));
    let lossy = channel.with_kind(Kind::Lossy).puppet(&["receiver"]);
    let [quick, slow] = [(); 2].map(|()| channel.puppet(&["receiver"]));
    let mut sender = channel.sender().unwrap();
    lossy.stop();
    send(&mut sender, 0..lap).unwrap();
    quick.order(&format!("recv 0 {lap}"));
    let stalled = sender.send_timeout(&numbered(lap)[..], BRIEF);
    assert_fails!(stalled, Error::TimedOut { .. }, &format!("pid {}", slow.pid()));
    slow.kill();
    quick.tell(format_args!("recv {lap} 1000"));
    send(&mut sender, lap..1000).unwrap();
    quick.expect("ok");
}

#[test]
fn m1_m3_a_lossy_receiver_never_holds_the_sender_up() {
    let channel = Channel::new(Kind::Lossy);
    let mut sender = channel.sender().unwrap();
    // The dead one leaves a lossless cursor in the slot that the first lossy one takes.
    channel.with_kind(Kind::Broadcast).puppet(&["receiver"]).kill();
    let [stopped, killed] = [(); 2].map(|()| channel.puppet(&["receiver"]));
    assert_fails!(sender.check(), Error::PeerDied(_));
    stopped.stop();
    let pid = killed.kill();
    (0..1000).for_each(|number| sender.try_send(&numbered(number)[..]).unwrap());
    assert_died(sender.check(), "receiver", pid);
    stopped.resume();
    stopped.order("recv 0 1000");
}

#[test]
fn missed_counts_are_exact_across_laps_and_senders() {
    let channel = Channel::new(Kind::Lossy);
    let mut sender = channel.puppet(&["sender", "send 0 7"]);
    // What was sent before it came is not missed.
    let (mut receiver, mut next, mut missed) = (channel.receiver().unwrap(), 7, 0);
    for burst in [1000, 1, 60, 86, 87, 40, 12_345] {
        sender.order(&format!("send {next} {}", next + burst / 2));
        sender.finish();
        sender = channel.puppet(&["sender", &format!("send {} {}", next + burst / 2, next + burst)]);
        if burst > lap(Kind::Lossy) {
            missed += burst - 1;
            assert_eq!(recv(&mut receiver).unwrap(), next + burst - 1);
        } else {
            expect(&mut receiver, next..next + burst);
        }
        assert_eq!(receiver.missed(), missed);
        next += burst;
    }
    sender.finish();
    assert_drained(&mut receiver);
}

#[test]
fn m18_a_lossy_receiver_keeps_messages_while_the_sender_laps_it() {
    let channel = Channel::new(Kind::Lossy);
    let mut receiver = channel.receiver().unwrap();
    let sender = channel.puppet(&["sender", "send 0 2"]);
    let [first, second] = [(); 2].map(|()| receiver.try_recv::<[u64]>().unwrap().keep());
    let lap = lap(Kind::Lossy);
    for number in 2..lap {
        sender.order(&format!("send {number} {}", number + 1));
        expect(&mut receiver, number..number + 1);
    }
    // Its private ring is now full.
    sender.order(&format!("send {lap} 1000"));
    assert_fails!(receiver.recv_timeout::<[u64]>(BRIEF), Error::TimedOut { .. }, "keeps 2");
    assert_eq!([&**first, &**second], [numbered(0), numbered(1)]);
    drop((second, first));
    // The gap may have been counted by the call that failed.
    let next = lap + receiver.missed();
    assert_eq!(follow(&mut receiver, next).unwrap(), 1000);
}
