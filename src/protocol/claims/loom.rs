//! The work queue: one lane, and receivers that race for its task states.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::thread;

use super::layout::{Holder, TASK_SPAN, TaskState};
use super::{Candidate, Returns, TaskGuard, TaskReader};
use crate::protocol::spsc::Lane;
use crate::protocol::spsc::model_ends::{CAPACITY, Sender, new_event, new_lane, waiter};
use crate::segment::SlotToken;
use crate::sys::model::{check, check_without_fences, region};
use crate::sys::{Region, Word};
use crate::wait::{Deadline, EventCount, Waiter};

/// The position of the first message, after its padding. It has the first task state.
const FIRST: u64 = 56;
/// The slot of the receiver that dies. It has no thread: a model writes the task state that it left.
const DOOMED: usize = 9;

#[derive(Clone)]
struct Queue {
    lane: Lane,
    task_states: Region,
    returns: Returns,
    /// Stands for the peer table.
    deaths: Word,
    event: EventCount,
}

impl Queue {
    /// It starts with the messages from 1 to `early`, of 8 bytes each.
    fn new(early: u8) -> (Self, Sender) {
        let (lane, event, words) = (new_lane(), new_event(), region(16));
        let mut sender =
            Sender::new(lane.writer(&SlotToken::for_model(0), event.clone()).unwrap().aligned(TASK_SPAN));
        (1..=early).for_each(|number| sender.send(number, 8));
        (
            Self {
                lane,
                task_states: region(CAPACITY / 8),
                returns: Returns(words.word(0)),
                deaths: words.word(8),
                event,
            },
            sender,
        )
    }

    fn worker(&self, slot: usize) -> Worker {
        let Self { lane, task_states, returns, event, .. } = self.clone();
        let reader =
            TaskReader::new(&SlotToken::for_model(slot), 1, &lane, task_states, returns, event.clone());
        let search = Search { reader, queue: self.clone(), seen: (0, 0) };
        Worker { search, waiter: waiter(&event) }
    }

    fn leave_first_state(&self, state: TaskState) {
        self.task_states.atomic(0).store(state.pack(0), Relaxed);
    }

    /// The wake-up stands for the timeout after which a sleeper probes.
    fn announce_death(&self) {
        self.deaths.store(1, Release);
        self.event.wake_all();
    }

    fn assert_drained(&self, sender: &Sender, messages: u64) {
        let read = self.lane.cursor().read_position();
        assert_eq!((read.position, read.messages), (sender.writer.position(), messages));
    }
}

/// What a work queue's receiver does with one lane.
struct Search {
    reader: TaskReader,
    queue: Queue,
    seen: (u64, u64),
}

impl Search {
    fn find(&mut self) -> Option<Candidate> {
        let news = (self.queue.returns.count(), self.queue.deaths.load(Acquire));
        if std::mem::replace(&mut self.seen, news) != news {
            self.reader.rewind();
        }
        self.reader.find(|holder| holder.slot() != DOOMED || news.1 == 0).unwrap()
    }

    fn try_take(&mut self) -> Option<TaskGuard<[u8]>> {
        loop {
            let candidate = self.find()?;
            if let Some(guard) = self.reader.take(candidate) {
                return Some(guard);
            }
        }
    }
}

struct Worker {
    search: Search,
    waiter: Waiter,
}

impl Worker {
    fn take(&mut self) -> TaskGuard<[u8]> {
        self.waiter.until(Deadline::Never, |_| Ok(self.search.try_take())).unwrap().unwrap()
    }
}

/// Acknowledges a message, and returns its number and its deliveries.
fn finish(guard: TaskGuard<[u8]>) -> (u8, u16) {
    let seen = (guard[0], guard.deliveries());
    assert!(guard.iter().all(|&byte| byte == seen.0));
    guard.ack();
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
        let (guard, mut second) = (queue.worker(0).take(), queue.worker(1));
        let other = thread::spawn(move || assert_eq!(finish(second.take()), (1, 2)));
        drop(guard);
        other.join().unwrap();
        queue.assert_drained(&sender, 1);
    });
}

#[test]
fn one_survivor_gets_a_dead_holders_message() {
    check(2, || {
        let (queue, sender) = Queue::new(1);
        queue.leave_first_state(TaskState::Taken { holder: Some(Holder::new(DOOMED, 1)), deliveries: 1 });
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
        queue.leave_first_state(TaskState::Done(FIRST));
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
        let guard = [first.take(), second.take()];
        let finishing = guard.map(|guard| thread::spawn(move || finish(guard)));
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
            assert!(slow.search.reader.take(stale).is_none());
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

#[test]
fn whoever_sees_a_holder_sees_it_in_the_peer_table() {
    check_without_fences(2, || {
        let (queue, _sender) = Queue::new(1);
        let [mut newcomer, mut other] = [0, 1].map(|slot| queue.worker(slot).search);
        let has_attached = region(8).word(0);
        let is_alive = has_attached.clone();
        let taking = thread::spawn(move || {
            has_attached.store(1, Relaxed);
            newcomer.try_take()
        });
        let searching = thread::spawn(move || {
            other.reader.find(|_| is_alive.load(Relaxed) == 1 || panic!("a live holder looks dead")).unwrap();
        });
        searching.join().unwrap();
        taking.join().unwrap();
    });
}

#[test]
fn a_receiver_that_hears_of_a_return_finds_the_task() {
    check_without_fences(2, || {
        let (queue, _sender) = Queue::new(1);
        let (guard, mut other) = (queue.worker(0).take(), queue.worker(1).search);
        let returning = thread::spawn(move || drop(guard));
        let searching = thread::spawn(move || assert!(other.find().is_some() || other.seen.0 == 0));
        [returning, searching].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// One receiver reads a task, and another moves the head over it, or takes it next.
fn hand_on(first_is_done: bool) {
    let (queue, mut sender) = Queue::new(2);
    let [mut first, mut second] = [0, 1].map(|slot| queue.worker(slot));
    let guards = [first.take(), second.take()];
    let [one, two] = guards;
    let reading = thread::spawn(move || {
        assert_eq!(one[0], 1);
        if first_is_done {
            one.ack();
        }
    });
    let finishing = thread::spawn(move || {
        two.ack();
        second.search.reader.rewind();
        second.search.try_take().map(TaskGuard::ack);
    });
    let sending = thread::spawn(move || {
        let has_room = sender.writer.make_room(64, 8).unwrap();
        assert!(!has_room || sender.writer.write(1, &[3; 64], 8));
    });
    [reading, finishing, sending].into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn a_holders_reads_are_over_whoever_moves_the_head() {
    check_without_fences(1, || hand_on(true));
    check_without_fences(1, || hand_on(false));
}

#[test]
fn of_two_acknowledgements_at_once_one_moves_the_head_over_both() {
    check_without_fences(3, || {
        let (queue, sender) = Queue::new(2);
        // Over the first padding. Otherwise each would move the head, and so see the other's state anyway.
        queue.worker(2).search.reader.rewind();
        let guards = [0, 1].map(|slot| queue.worker(slot).search.try_take().unwrap());
        guards
            .map(|guard| thread::spawn(move || guard.ack()))
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        queue.assert_drained(&sender, 2);
    });
}

/// The holder is preempted between its acknowledgement and moving the head, which the other thread does for it.
#[test]
fn an_acknowledgement_alone_says_that_the_reads_are_over() {
    check_without_fences(3, || {
        let (queue, mut sender) = Queue::new(0);
        sender.send(1, 128);
        let guard = queue.worker(0).search.try_take().unwrap();
        let (mut other, memory) = (queue.worker(1).search, queue.lane.data.clone());
        let holding = thread::spawn(move || {
            // SAFETY: the task's payload, which the guard keeps. This tells loom of a read on this thread.
            unsafe { memory.region().for_reading(FIRST as usize + 8, 8) };
            guard.ack();
        });
        let sending = thread::spawn(move || {
            other.reader.rewind();
            if !sender.writer.make_room(64, 8).unwrap() {
                other.reader.rewind();
            }
            assert!(!sender.writer.make_room(64, 8).unwrap() || sender.writer.write(1, &[2; 64], 8));
        });
        [holding, sending].into_iter().for_each(|thread| thread.join().unwrap());
    });
}
