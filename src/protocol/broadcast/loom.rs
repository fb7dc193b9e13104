//! The broadcast ring, with lossless and lossy receivers.

use loom::thread;

use super::layout::control_bytes;
use super::{AnyFlow, BroadcastRing, Control, CopyingReceiver};
use crate::protocol::spsc::Reader;
use crate::protocol::spsc::model_ends::{CAPACITY, Receiver, Sender, TYPE_ID, new_event};
use crate::segment::SlotToken;
use crate::sys::model::{check, check_without_fences, region};
use crate::wait::{Deadline, EventCount};

/// The token of the receiver with this cursor.
fn token(index: usize) -> SlotToken {
    SlotToken::for_model(index + 1)
}

fn lossy(ring: BroadcastRing, from_latest: bool) -> (CopyingReceiver, Reader) {
    let private = SlotToken::private(CopyingReceiver::private_bytes(CAPACITY)).unwrap();
    let joined = ring.control.join(&token(0), false, from_latest).unwrap();
    CopyingReceiver::new(ring, joined, private).unwrap()
}

fn lossless(ring: &BroadcastRing, index: usize, from_latest: bool) -> Reader {
    ring.reader(ring.control.join(&token(index), true, from_latest).unwrap()).unwrap().unwrap()
}

fn broadcast(receivers: usize) -> (Sender<AnyFlow>, BroadcastRing, EventCount) {
    let (ring, event) =
        (BroadcastRing::new(region(CAPACITY), Control::new(region(control_bytes(receivers)))), new_event());
    (Sender::new(ring.writer(&SlotToken::for_model(0), event.clone()).unwrap()), ring, event)
}

#[test]
fn a_broadcast_waits_for_both_receivers() {
    check(1, || {
        let (mut sender, ring, event) = broadcast(2);
        let receivers = [0, 1].map(|index| Receiver::new(lossless(&ring, index, false), &event));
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
        let (mut sender, ring, event) = broadcast(2);
        let receivers = [0, 1].map(|index| Receiver::new(lossless(&ring, index, false), &event));
        let receiving = receivers.map(|mut receiver| thread::spawn(move || receiver.expect(1, 8)));
        sender.send(1, 8);
        receiving.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_receiver_that_joins_a_running_broadcast_misses_nothing_after_its_first() {
    check(1, || {
        let (mut sender, ring, event) = broadcast(1);
        sender.send(1, 128);
        let receiving = thread::spawn(move || {
            let mut receiver = Receiver::new(lossless(&ring, 0, true), &event);
            // As a channel does once a receiver has attached.
            ring.control.room_event().wake_all();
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
    let (sender, ring, event) = broadcast(1);
    let mut sender = Sender::new(sender.writer.aligned(64));
    (1..=joins).for_each(|number| sender.send(number, LOSSY_BYTES));
    let (mut copier, reader) = lossy(ring, false);
    let Receiver { mut reader, mut waiter } = Receiver::new(reader, &event);
    (joins + 1..=early).for_each(|number| sender.send(number, LOSSY_BYTES));
    let sending =
        thread::spawn(move || (early + 1..=last).for_each(|number| sender.send(number, bytes(number))));
    for received in 1.. {
        let record = waiter.until(Deadline::Never, |_| match reader.seek().unwrap() {
            None => Ok(copier.refill(&mut reader).unwrap()),
            found => Ok(found),
        });
        let number = u8::try_from(u64::from(joins) + received + copier.missed()).unwrap();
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
    // This one laps the receiver by itself, so the latest counter and the tail intent move in the race.
    check(0, || follow(1, 1, 2, 128));
}

/// The receiver polls once while the sender overwrites the very message that it copies. With nobody waiting, the model
/// stays small enough for several preemptions.
fn copy_while_lapped(last_bytes: usize) {
    let (sender, ring, _) = broadcast(1);
    let mut sender = Sender::new(sender.writer.aligned(64));
    let (mut copier, mut reader) = lossy(ring, false);
    (1..=3).for_each(|number| sender.send(number, LOSSY_BYTES));
    let sending = thread::spawn(move || sender.send(4, last_bytes));
    let copying = thread::spawn(move || {
        if let Some(record) = copier.refill_one(&mut reader).unwrap() {
            let number = 1 + copier.missed() as u8;
            let bytes = if number == 4 { last_bytes } else { LOSSY_BYTES };
            assert_eq!(*reader.take::<[u8]>(record).unwrap(), vec![number; bytes]);
        }
    });
    [sending, copying].into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn a_lossy_copy_is_whole_however_it_is_preempted() {
    check_without_fences(3, || copy_while_lapped(LOSSY_BYTES));
    check_without_fences(2, || copy_while_lapped(64));
}

#[test]
fn a_newcomer_finds_the_message_that_the_latest_counter_names() {
    check_without_fences(2, || {
        let (mut sender, ring, _) = broadcast(1);
        let sending = thread::spawn(move || sender.send(1, 8));
        let joining = thread::spawn(move || {
            let latest = ring.control.latest().unwrap();
            assert!(!latest.is_message || ring.data.record(latest.position).unwrap().is_some());
        });
        [sending, joining].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_newcomer_and_the_sender_never_both_miss_each_other() {
    check_without_fences(2, || {
        let (mut sender, ring, _) = broadcast(1);
        sender.send(1, 128);
        let sending = thread::spawn(move || {
            let has_room = sender.writer.make_room(112, 8).unwrap();
            assert!(!has_room || sender.writer.write(1, &[2; 112], 8));
        });
        let joining = thread::spawn(move || {
            let mut reader = lossless(&ring, 0, true);
            if let Some(record) = reader.seek().unwrap() {
                let message = reader.view::<[u8]>(record).unwrap();
                assert!(message == [1; 128] || message == [2; 112]);
            }
        });
        [sending, joining].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_receiver_that_leaves_has_finished_reading() {
    check_without_fences(2, || {
        let (mut sender, ring, _) = broadcast(1);
        let mut reader = lossless(&ring, 0, false);
        sender.send(1, 128);
        let leaving = thread::spawn(move || {
            let record = reader.seek().unwrap().unwrap();
            assert_eq!(reader.view::<[u8]>(record).unwrap(), [1; 128]);
            drop(reader);
            ring.control.leave(&token(0));
        });
        let sending = thread::spawn(move || {
            let has_room = sender.writer.make_room(112, 8).unwrap();
            assert!(!has_room || sender.writer.write(1, &[2; 112], 8));
        });
        [leaving, sending].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// The last send needs no padding, so it asks for room only once.
#[test]
fn a_sender_that_sees_a_receiver_gone_may_overwrite_at_once() {
    check_without_fences(2, || {
        let (mut sender, ring, _) = broadcast(1);
        let mut reader = lossless(&ring, 0, false);
        sender.send(1, 72);
        reader.skip_all_but(0).unwrap();
        (2..=4).for_each(|number| sender.send(number, 56));
        let leaving = thread::spawn(move || {
            let record = reader.seek().unwrap().unwrap();
            assert_eq!(reader.view::<[u8]>(record).unwrap(), [2; 56]);
            drop(reader);
            ring.control.leave(&token(0));
        });
        let sending = thread::spawn(move || {
            assert!(!sender.writer.make_room(56, 8).unwrap() || sender.writer.write(1, &[5; 56], 8));
        });
        [leaving, sending].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_newcomer_gets_no_message_of_a_type_that_has_been_retired() {
    check(2, || {
        let (mut sender, ring, _) = broadcast(1);
        sender.send(1, 8);
        let theirs = ring.clone();
        let newcomer = thread::spawn(move || lossless(&theirs, 0, true));
        let is_retired = ring.retire(TYPE_ID, |_| true).unwrap();
        assert!(!is_retired || newcomer.join().unwrap().seek().unwrap().is_none());
    });
}
