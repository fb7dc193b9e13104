//! Loom drives the shipped writer, reader, waiter and bell on rings of 256 bytes. A payload that is
//! read or overwritten too early is a race that it reports, and a missed wake-up is a deadlock.

use loom::thread;

use super::layout::broadcast::control_bytes;
use super::layout::lane::TRAILER_BYTES;
use super::{Bell, BroadcastRing, Lane, Patience, Pinned, Reader, Record, Wait, Waiter, Writer};
use crate::sys::model::check;
use crate::sys::{Origin, Region};
use crate::{Error, Result};

const CAPACITY: usize = 256;
const TYPE_ID: i32 = 1;

fn region(bytes: usize) -> Region {
    Region::anonymous(bytes).unwrap()
}

fn here() -> Origin {
    Origin::here().unwrap()
}

fn new_bell() -> Bell {
    Bell::new(region(8).word(0))
}

struct Sender {
    writer: Writer,
    waiter: Waiter,
}

impl Sender {
    fn new(writer: Writer) -> Self {
        Self { waiter: Waiter::new(writer.room_bell().clone(), Wait::Adaptive, here()), writer }
    }

    fn await_room(&mut self, bytes: usize, align: usize) -> Result<()> {
        if !self.writer.fits(bytes, align) {
            assert!(self.writer.await_room(&mut self.waiter, bytes, align, Patience::Endless, |_| Ok(()))?);
        }
        Ok(())
    }

    /// Sends `bytes` copies of `number`.
    fn send(&mut self, number: u8, bytes: usize) {
        self.await_room(bytes, 8).unwrap();
        assert!(self.writer.write(TYPE_ID, &vec![number; bytes], 8));
    }
}

struct Receiver {
    reader: Reader,
    waiter: Waiter,
}

impl Receiver {
    fn new(reader: Reader, bell: &Bell) -> Self {
        Self { reader, waiter: Waiter::new(bell.clone(), Wait::Adaptive, here()) }
    }

    fn next(&mut self) -> Result<Record> {
        if let Some(record) = self.reader.peek() {
            return Ok(record);
        }
        Ok(self.waiter.until(Patience::Endless, |_| Ok(self.reader.seek().unwrap()))?.unwrap())
    }

    fn recv(&mut self) -> Vec<u8> {
        let record = self.next().unwrap();
        self.reader.take::<[u8]>(record).unwrap().to_vec()
    }

    fn expect(&mut self, number: u8, bytes: usize) {
        assert_eq!(self.recv(), vec![number; bytes]);
    }

    fn keep(&mut self) -> Pinned<[u8]> {
        let record = self.next().unwrap();
        self.reader.take::<[u8]>(record).unwrap().pin()
    }
}

fn lane() -> (Sender, Receiver) {
    let (lane, bell) = (Lane::new(&region(CAPACITY + TRAILER_BYTES)), new_bell());
    let receiver = Receiver::new(lane.reader(here()).unwrap(), &bell);
    (Sender::new(lane.writer(bell, here()).unwrap()), receiver)
}

fn broadcast(receivers: usize) -> (Sender, BroadcastRing, Bell) {
    let (ring, bell) = (BroadcastRing::new(region(CAPACITY), region(control_bytes(receivers))), new_bell());
    (Sender::new(ring.writer(bell.clone(), here()).unwrap()), ring, bell)
}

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
