//! The broadcast ring, with lossless and lossy receivers.

use loom::thread;

use super::{CAPACITY, Receiver, Sender, check, here, new_bell, region};
use crate::ring::layout::broadcast::control_bytes;
use crate::ring::{Bell, BroadcastRing, Follower, Patience};

fn broadcast(receivers: usize) -> (Sender, BroadcastRing, Bell) {
    let (ring, bell) = (BroadcastRing::new(region(CAPACITY), region(control_bytes(receivers))), new_bell());
    (Sender::new(ring.writer(bell.clone(), here()).unwrap()), ring, bell)
}

#[test]
fn a_broadcast_waits_for_both_receivers() {
    check(1, || {
        let (mut sender, ring, bell) = broadcast(2);
        let receivers = [0, 1].map(|index| Receiver::new(ring.reader(index, false, here()).unwrap(), &bell));
        sender.send(1, 128);
        let receiving = receivers.map(|mut receiver| {
            thread::spawn(move || {
                receiver.expect(1, 128);
                receiver
            })
        });
        sender.send(2, 112);
        receiving.into_iter().for_each(|thread| thread.join().unwrap().expect(2, 112));
    });
}

#[test]
fn a_broadcast_wakes_both_receivers() {
    check(1, || {
        let (mut sender, ring, bell) = broadcast(2);
        let receivers = [0, 1].map(|index| Receiver::new(ring.reader(index, false, here()).unwrap(), &bell));
        let receiving = receivers.map(|mut receiver| thread::spawn(move || receiver.expect(1, 8)));
        sender.send(1, 8);
        receiving.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_receiver_that_joins_a_running_broadcast_misses_nothing_after_its_first() {
    check(1, || {
        let (mut sender, ring, bell) = broadcast(1);
        sender.send(1, 128);
        let receiving = thread::spawn(move || {
            let mut receiver = Receiver::new(ring.reader(0, true, here()).unwrap(), &bell);
            // As a channel does once a receiver has attached.
            ring.room_bell().wake();
            let first = receiver.recv();
            if first != [2; 112] {
                assert_eq!(first, [1; 128]);
                receiver.expect(2, 112);
            }
        });
        // This overwrites the message at which the newcomer would start.
        sender.send(2, 112);
        receiving.join().unwrap();
    });
}

/// Two words, so that a copy can be torn. Aligned to 64, three such messages make a lap.
const LOSSY_BYTES: usize = 16;

/// A lossy receiver joins after message `joins`. Those up to `early` are sent before the race begins.
fn follow(joins: u8, early: u8, last: u8, last_bytes: usize) {
    let bytes = move |number| if number == last { last_bytes } else { LOSSY_BYTES };
    let (sender, ring, bell) = broadcast(1);
    let mut sender = Sender::new(sender.writer.aligned(64));
    (1..=joins).for_each(|number| sender.send(number, LOSSY_BYTES));
    let private = region(Follower::private_bytes(CAPACITY));
    let (mut follower, reader) = Follower::new(ring, 0, false, &private, here()).unwrap();
    let Receiver { mut reader, mut waiter } = Receiver::new(reader, &bell);
    (joins + 1..=early).for_each(|number| sender.send(number, LOSSY_BYTES));
    let sending =
        thread::spawn(move || (early + 1..=last).for_each(|number| sender.send(number, bytes(number))));
    for received in 1.. {
        let record = waiter.until(Patience::Endless, |_| match reader.seek().unwrap() {
            None => Ok(follower.refill(&mut reader).unwrap()),
            found => Ok(found),
        });
        let number = u8::try_from(u64::from(joins) + received + follower.missed()).unwrap();
        assert_eq!(*reader.take::<[u8]>(record.unwrap().unwrap()).unwrap(), vec![number; bytes(number)]);
        if number == last {
            break;
        }
    }
    sending.join().unwrap();
}

#[test]
fn a_message_wakes_a_lossy_receiver() {
    check(1, || follow(0, 0, 1, 8));
}

#[test]
fn a_lossy_receiver_sees_nothing_torn_and_counts_what_it_missed() {
    check(0, || follow(0, 3, 4, LOSSY_BYTES));
}

#[test]
fn a_lossy_receiver_does_not_count_what_was_sent_before_it_came() {
    check(0, || follow(1, 3, 4, LOSSY_BYTES));
    // This one laps the receiver by itself, so the mark and the horizon move in the race.
    check(0, || follow(1, 1, 2, 128));
}
