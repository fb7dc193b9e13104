//! A replacement that comes before its predecessor has gone.

use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use ringshard::{Error, Queue};

use crate::common::{DEADLINE, attach, hear, say};
use crate::fixture::{Channel, Kind, expect, send};

/// The last place of its role.
fn take_place(channel: &Channel) -> ringshard::Result<Box<dyn std::any::Any>> {
    Ok(match channel.kind {
        Kind::Broadcast => Box::new(channel.sender()?),
        Kind::WorkQueue => Box::new(attach(|| channel.work_queue().max_senders(2).sender())?),
        _ => Box::new(channel.receiver()?),
    })
}

pub fn hold_a_place_and_much_memory(args: &[String]) {
    let _held = (take_place(&Channel::of(args)).unwrap(), std::hint::black_box(vec![1_u8; 300 << 20]));
    say("ready");
    hear();
}

#[test]
fn a_replacement_waits_for_a_peer_that_is_dying() {
    for (kind, signal) in [
        (Kind::Queue, Signal::SIGKILL),
        (Kind::Service, Signal::SIGTERM),
        (Kind::Broadcast, Signal::SIGKILL),
        (Kind::WorkQueue, Signal::SIGKILL),
    ] {
        let channel = Channel::new(kind);
        let _other = (kind == Kind::WorkQueue).then(|| take_place(&channel).unwrap());
        let holder = channel.spawn(hold_a_place_and_much_memory);
        holder.expect("ready");
        assert_fails!(take_place(&channel), Error::Busy { .. });
        holder.signal(signal);
        take_place(&channel).unwrap();
    }
}

#[test]
fn attaching_can_wait_for_a_place() {
    let channel = Channel::new(Kind::Queue);
    let (holder, queue) =
        (channel.spawn(hold_a_place_and_much_memory), Queue::named("ticks").dir(&channel.folder));
    holder.expect("ready");
    let brief = queue.clone().attach_timeout(Duration::from_millis(30));
    assert_fails!(attach(|| brief.receiver()), Error::TimedOut { .. }, "a place", &holder.pid().to_string());
    let waiting = thread::spawn(move || queue.attach_timeout(DEADLINE).receiver());
    thread::sleep(Duration::from_millis(50));
    assert!(!waiting.is_finished());
    holder.finish();
    waiting.join().unwrap().unwrap();
}

pub fn send_and_hold_much_memory(args: &[String]) {
    let mut sender = Channel::of(args).sender().unwrap();
    send(&mut sender, 0..10).unwrap();
    let _held = std::hint::black_box(vec![1_u8; 300 << 20]);
    say("ready");
    hear();
}

#[test]
fn the_successor_of_a_dying_sender_does_not_overtake_it() {
    let channel = Channel::new(Kind::Queue);
    let (mut receiver, other) = (channel.receiver().unwrap(), channel.sender().unwrap());
    let predecessor = channel.spawn(send_and_hold_much_memory);
    predecessor.expect("ready");
    drop(other);
    predecessor.signal(Signal::SIGKILL);
    send(&mut channel.sender().unwrap(), 10..20).unwrap();
    expect(&mut receiver, 0..20);
}
