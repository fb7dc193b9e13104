//! One lane, and the pair of them that carries requests and replies.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use loom::thread;

use super::layout::lane::{TAIL, TRAILER_BYTES};
use super::layout::stamps;
use super::model_ends::{CAPACITY, Sender, TYPE_ID, lane, new_event};
use super::stamps::Stamper;
use super::{Hold, Lane, LaneFlow, RecorderHead, Stamp, StampList};
use crate::Error;
use crate::segment::SlotToken;
use crate::sys::Region;
use crate::sys::model::{check, check_without_fences, region};

/// Passes a message of each size through a lane. The first `early` are sent before the race begins.
fn stream(early: usize, sizes: &'static [usize]) {
    let (mut sender, mut receiver) = lane();
    let messages = (1..).zip(sizes.iter().copied());
    let mut unsent = messages.clone();
    unsent.by_ref().take(early).for_each(|(number, bytes)| sender.send(number, bytes));
    let sending = thread::spawn(move || unsent.for_each(|(number, bytes)| sender.send(number, bytes)));
    messages.for_each(|(number, bytes)| receiver.expect(number, bytes));
    assert!(!receiver.reader.is_ready());
    sending.join().unwrap();
}

#[test]
fn each_message_wakes_the_receiver() {
    check(2, || stream(0, &[8, 8]));
}

#[test]
fn a_lane_wraps_under_back_pressure() {
    // The header after the last message lands on the first one's payload, and must never look ready.
    check(1, || stream(2, &[96, 96, 48]));
}

#[test]
fn a_large_record_waits_for_the_padding_before_it() {
    // It takes three preemptions to pass the padding just before the sender asks for that.
    check(2, || stream(1, &[120, 128]));
}

#[test]
fn only_a_committed_claim_is_seen() {
    check(2, || {
        let (mut sender, mut receiver) = lane();
        let sending = thread::spawn(move || {
            sender.await_room(64, 64).unwrap();
            sender.writer.reserve(TYPE_ID, 64, 64).unwrap().fill(1);
            sender.await_room(48, 8).unwrap();
            let mut claim = sender.writer.reserve(TYPE_ID, 48, 8).unwrap();
            claim.fill(2);
            claim.commit(16);
        });
        receiver.expect(2, 16);
        sending.join().unwrap();
        assert!(receiver.reader.seek().unwrap().is_none());
    });
}

#[test]
fn kept_messages_are_released_from_another_thread() {
    check(1, || {
        let (mut sender, mut receiver) = lane();
        sender.send(1, 96);
        sender.send(2, 96);
        let first = receiver.keep();
        let sending = thread::spawn(move || sender.send(3, 96));
        let releasing = thread::spawn(move || assert_eq!(*first, [1; 96]));
        assert_eq!(*receiver.keep(), [2; 96]);
        releasing.join().unwrap();
        sending.join().unwrap();
        receiver.expect(3, 96);
    });
}

#[test]
fn cancelling_ends_a_wait_for_a_message() {
    check(4, || {
        let (_sender, mut receiver) = lane();
        let canceller = receiver.waiter.canceller();
        let waiting = thread::spawn(move || assert!(matches!(receiver.next(), Err(Error::Cancelled))));
        canceller.cancel();
        waiting.join().unwrap();
    });
}

#[test]
fn cancelling_ends_a_wait_for_room() {
    check(4, || {
        let (mut sender, _receiver) = lane();
        sender.send(1, 128);
        let canceller = sender.waiter.canceller();
        let waiting =
            thread::spawn(move || assert!(matches!(sender.await_room(128, 8), Err(Error::Cancelled))));
        canceller.cancel();
        waiting.join().unwrap();
    });
}

#[test]
fn each_side_of_a_call_wakes_the_other() {
    check(0, || {
        let ((mut requests, mut server), (mut replies, mut client)) = (lane(), lane());
        let serving = thread::spawn(move || (0..2).for_each(|_| replies.send(server.recv()[0] + 10, 8)));
        for number in [1, 2] {
            requests.send(number, 8);
            client.expect(number + 10, 8);
        }
        serving.join().unwrap();
    });
}

#[test]
fn requests_in_flight_fill_both_lanes() {
    check(0, || {
        let ((mut requests, mut server), (mut replies, mut client)) = (lane(), lane());
        requests.send(1, 128);
        let serving = thread::spawn(move || {
            for bytes in [128, 112] {
                // As a server does, it holds the request while it answers.
                let record = server.next().unwrap();
                let request = server.reader.take::<[u8]>(record).unwrap();
                replies.send(request[0] + 10, bytes);
            }
        });
        requests.send(2, 112);
        client.expect(11, 128);
        client.expect(12, 112);
        serving.join().unwrap();
    });
}

#[test]
fn a_detached_claim_is_sent_whole() {
    check(2, || {
        let (mut sender, mut receiver) = lane();
        let sending = thread::spawn(move || {
            sender.await_room(16, 8).unwrap();
            let mut claim = sender.writer.reserve(TYPE_ID, 16, 8).unwrap().detach();
            assert!(matches!(sender.await_room(8, 8), Err(Error::Busy { .. })));
            claim.fill(2);
            sender.writer.attach(claim).unwrap().commit(16);
        });
        receiver.expect(2, 16);
        sending.join().unwrap();
    });
}

/// A lane's memory, for a program that reads it by the format alone.
fn bare_lane() -> (Region, Lane, Sender<LaneFlow>) {
    let memory = region(CAPACITY + TRAILER_BYTES);
    let lane = Lane::new(&memory, 0, 1);
    let sender = Sender::new(lane.writer(&SlotToken::for_model(0), new_event()).unwrap());
    (memory, lane, sender)
}

#[test]
fn agronas_reader_finds_a_record_wherever_the_tail_has_passed() {
    check_without_fences(2, || {
        let (memory, _lane, mut sender) = bare_lane();
        let sending = thread::spawn(move || sender.send(1, 8));
        let reading = thread::spawn(move || {
            if memory.atomic(CAPACITY + TAIL).load(Acquire) > 0 {
                assert_eq!(memory.atomic(0).load(Relaxed) as u32, 16);
            }
        });
        [sending, reading].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_tap_that_sees_an_overwritten_byte_sees_the_head_that_allowed_it() {
    check_without_fences(2, || {
        let (memory, lane, mut sender) = bare_lane();
        let mut reader = lane.reader(&SlotToken::for_model(1)).unwrap();
        sender.send(1, 128);
        reader.skip_all_but(0).unwrap();
        let sending = thread::spawn(move || {
            assert!(!sender.writer.make_room(128, 8).unwrap());
        });
        let tap = lane.tap();
        let copying =
            thread::spawn(move || assert!(memory.atomic(0).load(Relaxed) != 0 || !tap.is_intact(0)));
        [sending, copying].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

fn recorder_head() -> RecorderHead {
    RecorderHead { hold: Hold(region(8).word(0)), head: region(8).word(0) }
}

#[test]
fn a_recorder_has_copied_a_record_before_that_is_overwritten() {
    check_without_fences(3, || {
        let ((memory, lane, sender), recorder) = (bare_lane(), recorder_head());
        let mut sender = Sender::new(sender.writer.obeying(Some(recorder.clone())));
        recorder.hold.turn_on(1);
        sender.send(1, 96);
        sender.send(2, 96);
        lane.reader(&SlotToken::for_model(1)).unwrap().skip_all_but(0).unwrap();
        let tap = lane.tap();
        let recording = thread::spawn(move || {
            let span = tap.scan(0, 1, 1, drop).unwrap().expect("the hold keeps it whole");
            // SAFETY: the record is in the ring, and loom reports a write that races with this.
            assert_eq!(unsafe { memory.for_reading(8, 96).as_ref() }, [1; 96]);
            tap.release(&recorder, span.end);
        });
        let sending = thread::spawn(move || {
            if sender.writer.make_room(48, 8).unwrap() {
                sender.send(3, 48);
            }
        });
        [recording, sending].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_writer_that_sees_a_hold_sees_that_recorders_head() {
    check_without_fences(2, || {
        let recorder = recorder_head();
        let seen = recorder.clone();
        let recording = thread::spawn(move || {
            recorder.head.store(64, Relaxed);
            recorder.hold.turn_on(1);
        });
        let writing = thread::spawn(move || assert!(matches!(seen.get(), None | Some(64))));
        [recording, writing].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// One stamp fills the list's last entry, and the next replaces its first. A reader looks from the entry `first` on.
fn race_for_a_stamp(first: u64) {
    let stamp = |position| Stamp { position, time_ns: position + 1 };
    let list = StampList(region(stamps::BYTES));
    let mut stamper = Stamper::new(list.clone(), 0);
    (0..stamps::KEPT - 1).for_each(|position| stamper.stamp(stamp(position), |_| true));
    let stamping = thread::spawn(move || {
        (stamps::KEPT - 1..=stamps::KEPT).for_each(|position| stamper.stamp(stamp(position), |_| true));
    });
    let reading = thread::spawn(move || {
        let mut next = first;
        if let Some(found) = list.find(&mut next, 0) {
            assert_eq!((found.position, found.time_ns), (next, next + 1));
        }
    });
    [stamping, reading].into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn a_stamp_is_whole_once_it_is_counted() {
    check_without_fences(2, || race_for_a_stamp(stamps::KEPT - 1));
}

#[test]
fn a_stamp_that_is_being_replaced_is_passed_over() {
    check_without_fences(2, || race_for_a_stamp(0));
}
