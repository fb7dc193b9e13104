//! The work queue: one lane, and receivers that race for its tickets.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::thread;

use super::{CAPACITY, Sender, TRAILER_BYTES, check, here, new_bell, region};
use crate::ring::layout::{Holder, TICKET_SPAN, Ticket};
use crate::ring::{Bell, Held, Lane, Offer, Patience, Seeker, Wait, Waiter};
use crate::sys::{Region, Word};

/// The position of the first message, after its padding. It has the first ticket.
const FIRST: u64 = 56;
/// The slot of the receiver that dies. It has no thread: a model writes the ticket that it left.
const DOOMED: usize = 9;

#[derive(Clone)]
struct Queue {
    lane: Lane,
    tickets: Region,
    returns: Word,
    /// Stands for the peer table.
    deaths: Word,
    bell: Bell,
}

impl Queue {
    /// It starts with the messages from 1 to `early`, of 8 bytes each.
    fn new(early: u8) -> (Self, Sender) {
        let (lane, bell, words) = (Lane::new(&region(CAPACITY + TRAILER_BYTES)), new_bell(), region(16));
        let mut sender = Sender::new(lane.writer(bell.clone(), here()).unwrap().aligned(TICKET_SPAN));
        (1..=early).for_each(|number| sender.send(number, 8));
        (
            Self { lane, tickets: region(CAPACITY / 8), returns: words.word(0), deaths: words.word(8), bell },
            sender,
        )
    }

    fn worker(&self, slot: usize) -> Worker {
        let Self { lane, tickets, returns, bell, .. } = self.clone();
        let seeker = Seeker::new(&lane, tickets, returns, bell.clone(), Holder::new(slot, 1), here());
        let search = Search { seeker, queue: self.clone(), seen: (0, 0) };
        Worker { search, waiter: Waiter::new(bell, Wait::Adaptive, here()) }
    }

    fn leave_first_ticket(&self, ticket: Ticket) {
        self.tickets.atomic(0).store(ticket.pack(0), Relaxed);
    }

    /// The ring stands for the timeout after which a sleeper probes.
    fn announce_death(&self) {
        self.deaths.store(1, Release);
        self.bell.wake();
    }

    fn assert_drained(&self, sender: &Sender, messages: u64) {
        let progress = self.lane.cursor().progress();
        assert_eq!((progress.position, progress.messages), (sender.writer.position(), messages));
    }
}

/// What a work queue's receiver does with one lane.
struct Search {
    seeker: Seeker,
    queue: Queue,
    seen: (u64, u64),
}

impl Search {
    fn find(&mut self) -> Option<Offer> {
        let news = (self.queue.returns.load(Acquire), self.queue.deaths.load(Acquire));
        if std::mem::replace(&mut self.seen, news) != news {
            self.seeker.rewind();
        }
        self.seeker.find(|holder| holder.slot() != DOOMED || news.1 == 0).unwrap()
    }

    fn try_take(&mut self) -> Option<Held<[u8]>> {
        loop {
            let offer = self.find()?;
            if let Some(held) = self.seeker.take(offer) {
                return Some(held);
            }
        }
    }
}

struct Worker {
    search: Search,
    waiter: Waiter,
}

impl Worker {
    fn take(&mut self) -> Held<[u8]> {
        self.waiter.until(Patience::Endless, |_| Ok(self.search.try_take())).unwrap().unwrap()
    }
}

/// Acknowledges a message, and returns its number and its deliveries.
fn finish(held: Held<[u8]>) -> (u8, u16) {
    let seen = (held[0], held.deliveries());
    assert!(held.iter().all(|&byte| byte == seen.0));
    held.ack();
    seen
}

#[test]
fn two_receivers_take_one_message_each() {
    check(2, || {
        let (queue, sender) = Queue::new(2);
        let [mut first, mut second] = [0, 1].map(|slot| queue.worker(slot));
        let other = thread::spawn(move || finish(second.take()));
        let mut seen = [finish(first.take()), other.join().unwrap()];
        seen.sort();
        assert_eq!(seen, [(1, 1), (2, 1)]);
        queue.assert_drained(&sender, 2);
    });
}

#[test]
fn a_message_wakes_a_receiver_that_lost_the_one_before() {
    check(1, || {
        let (queue, mut sender) = Queue::new(1);
        let [mut first, mut second] = [0, 1].map(|slot| queue.worker(slot));
        let other = thread::spawn(move || finish(second.take()).0);
        let mine = first.search.try_take().map(finish);
        sender.send(2, 8);
        assert_eq!(mine.unwrap_or_else(|| finish(first.take())).0 + other.join().unwrap(), 3);
        queue.assert_drained(&sender, 2);
    });
}

#[test]
fn a_message_that_is_given_back_wakes_another_receiver() {
    check(2, || {
        let (queue, sender) = Queue::new(1);
        let (held, mut second) = (queue.worker(0).take(), queue.worker(1));
        let other = thread::spawn(move || assert_eq!(finish(second.take()), (1, 2)));
        drop(held);
        other.join().unwrap();
        queue.assert_drained(&sender, 1);
    });
}

#[test]
fn one_survivor_gets_a_dead_holders_message() {
    check(2, || {
        let (queue, sender) = Queue::new(1);
        queue.leave_first_ticket(Ticket::Taken { holder: Some(Holder::new(DOOMED, 1)), deliveries: 1 });
        let [mut first, mut second] = [0, 1].map(|slot| queue.worker(slot).search);
        assert!(first.try_take().is_none());
        let other = thread::spawn(move || second.try_take().map(finish));
        queue.announce_death();
        let seen = [first.try_take().map(finish), other.join().unwrap()];
        assert_eq!(seen.into_iter().flatten().collect::<Vec<_>>(), [(1, 2)]);
        queue.assert_drained(&sender, 1);
    });
}

#[test]
fn a_survivor_frees_what_a_dead_receiver_acknowledged() {
    check(1, || {
        let (queue, mut sender) = Queue::new(0);
        sender.send(1, 128);
        queue.leave_first_ticket(Ticket::Done(FIRST));
        let mut survivor = queue.worker(0);
        let sending = thread::spawn(move || sender.send(2, 64));
        queue.announce_death();
        assert_eq!(finish(survivor.take()), (2, 1));
        sending.join().unwrap();
    });
}

#[test]
fn two_acknowledgements_at_once_wake_the_sender() {
    check(1, || {
        let (queue, mut sender) = Queue::new(2);
        let [mut first, mut second] = [0, 1].map(|slot| queue.worker(slot));
        let held = [first.take(), second.take()];
        let finishing = held.map(|held| thread::spawn(move || finish(held)));
        sender.send(3, 64);
        assert_eq!(finishing.map(|thread| thread.join().unwrap()), [(1, 1), (2, 1)]);
        assert_eq!(finish(first.take()), (3, 1));
        queue.assert_drained(&sender, 3);
    });
}

#[test]
fn a_receiver_that_fell_a_lap_behind_takes_no_payload_for_a_header() {
    check(1, || {
        let (queue, mut sender) = Queue::new(2);
        let [mut busy, mut slow] = [0, 1].map(|slot| queue.worker(slot));
        let first = busy.take();
        let stale = slow.search.find().unwrap();
        let second = busy.take();
        finish(first);
        let sending = thread::spawn(move || {
            // Its payload covers the header at which the slow one has stopped.
            sender.send(3, 64);
            sender
        });
        let looking = thread::spawn(move || {
            assert!(slow.search.seeker.take(stale).is_none());
            slow.search.try_take().map(finish)
        });
        finish(second);
        let (sender, seen) = (sending.join().unwrap(), looking.join().unwrap());
        assert_eq!(seen.unwrap_or_else(|| finish(busy.take())), (3, 1));
        queue.assert_drained(&sender, 3);
    });
}

#[test]
fn a_message_is_overwritten_only_after_its_receiver_has_read() {
    check(1, || {
        let (queue, mut sender) = Queue::new(0);
        sender.send(1, 128);
        let mut worker = queue.worker(0);
        let sending = thread::spawn(move || sender.send(2, 64));
        assert_eq!([(); 2].map(|()| finish(worker.take())), [(1, 1), (2, 1)]);
        sending.join().unwrap();
    });
}
