//! Two logs, and producers and consumers that race for the sequence numbers. Nobody waits.

use std::sync::atomic::Ordering::Relaxed;

use loom::thread;

use super::layout::{RecordHeader, consumer, control_bytes, log};
use super::{Consumer, LogBuffer, Logs, MpmcLog, Producer};
use crate::segment::SlotToken;
use crate::sys::Region;
use crate::sys::model::{check_asleep, region};
use crate::{Error, Result};

/// As many senders as receivers.
const PEERS: usize = 2;
const CAPACITY: usize = 256;
const LAP: u64 = CAPACITY as u64;
/// Payloads that take a quarter of a buffer, and a half.
const SMALL: usize = 8;
const LARGE: usize = 56;

#[derive(Clone)]
struct Spool {
    queue: MpmcLog,
    logs: Region,
    buffers: [LogBuffer; PEERS],
    most: u64,
}

impl Spool {
    fn new(most: u64) -> Self {
        let logs = region(2 * PEERS * log::BYTES);
        let queue = MpmcLog::new(region(control_bytes(PEERS)), logs.clone());
        Self { queue, logs, buffers: std::array::from_fn(|_| LogBuffer(region(CAPACITY))), most }
    }

    fn sender(&self, index: usize) -> Sender {
        let token = SlotToken::for_model(PEERS + index);
        Sender {
            spool: self.clone(),
            producer: Producer::new(&self.queue, &token, |index| self.buffers[index].clone()),
        }
    }

    fn receiver(&self, index: usize) -> Receiver {
        Receiver {
            spool: self.clone(),
            consumer: Consumer::new(&self.queue, &SlotToken::for_model(index), false),
        }
    }
}

impl Logs for Spool {
    fn count(&self) -> usize {
        2 * PEERS
    }

    fn buffer(&mut self, log: usize) -> &LogBuffer {
        &self.buffers[log / 2]
    }

    fn header(&mut self, log: usize, position: u64) -> Result<RecordHeader> {
        self.buffer(log).header(position).ok_or(Error::Empty)
    }

    fn passed(&mut self, _: usize, _: u64, _: u64) {}

    fn missing(&self, sequence: u64) -> Error {
        panic!("record {sequence} is in no log")
    }
}

/// What a spool's sender does with a buffer that cannot grow.
struct Sender {
    spool: Spool,
    producer: Producer,
}

impl Sender {
    /// Sends `bytes` copies of `number`, unless the buffer or the spool is full.
    fn send(&mut self, number: u8, bytes: usize) -> bool {
        let producer = &mut self.producer;
        let stride = RecordHeader::stride(bytes as u64);
        let wraps = producer.tail() % LAP + stride >= LAP;
        let start = if wraps { producer.tail().next_multiple_of(LAP) } else { producer.tail() };
        if !producer.is_free(start, stride) {
            producer.reclaim(|_| true);
        }
        producer.is_free(start, stride) && {
            producer.stage(start, &[&vec![number; bytes]]);
            producer.commit_staged(self.spool.most).unwrap()
        }
    }
}

struct Receiver {
    spool: Spool,
    consumer: Consumer,
}

impl Receiver {
    fn take(&mut self) -> Option<u8> {
        let found = self.consumer.take(&mut self.spool).unwrap()?;
        let mut payload = vec![0; found.bytes as usize];
        self.consumer.read(&mut self.spool, 0, &mut payload);
        self.consumer.release();
        assert!(payload.iter().all(|byte| *byte == payload[0]));
        Some(payload[0])
    }

    fn drain(&mut self) -> Vec<u8> {
        std::iter::from_fn(|| self.take()).collect()
    }
}

#[test]
fn two_senders_keep_one_order() {
    check_asleep(2, || {
        let spool = Spool::new(u64::MAX);
        let (mut first, mut second, mut receiver) = (spool.sender(0), spool.sender(1), spool.receiver(0));
        let first = thread::spawn(move || assert!(first.send(1, SMALL) && first.send(2, SMALL)));
        let second = thread::spawn(move || {
            let ahead = second.spool.queue.sent();
            assert!(second.send(9, SMALL));
            ahead as usize
        });
        let early = receiver.take();
        first.join().unwrap();
        let ahead = second.join().unwrap();
        let all = [Vec::from_iter(early), receiver.drain()].concat();
        assert!([[9, 1, 2], [1, 9, 2], [1, 2, 9]][ahead..].iter().any(|order| all == order), "{all:?}");
    });
}

#[test]
fn two_receivers_take_each_record_once() {
    check_asleep(2, || {
        let spool = Spool::new(u64::MAX);
        let (mut senders, [mut here, mut there]) =
            ([0, 1].map(|index| spool.sender(index)), [0, 1].map(|index| spool.receiver(index)));
        assert!(senders[0].send(1, SMALL) && senders[0].send(2, SMALL) && senders[1].send(3, SMALL));
        let there = thread::spawn(move || Vec::from_iter(there.take()));
        let shares = [here.drain(), there.join().unwrap()];
        for (index, share) in shares.iter().enumerate() {
            assert!(share.is_sorted());
            assert_eq!(
                spool.queue.consumer_word(index, consumer::UNFINISHED).load(Relaxed),
                share.len() as u64
            );
        }
        let mut all = shares.concat();
        all.sort_unstable();
        assert_eq!(all, [1, 2, 3]);
    });
}

/// The third record goes over the first, whose header the slower receiver may still be looking at.
#[test]
fn a_wrap_spares_the_record_that_is_being_read() {
    check_asleep(2, || {
        let spool = Spool::new(u64::MAX);
        let mut sender = spool.sender(0);
        assert!(sender.send(1, LARGE) && sender.send(2, SMALL));
        let [mut here, mut there] = [0, 1].map(|index| spool.receiver(index));
        // Loom seldom delays a load past a later thread's exchange, so a receiver runs before the sender.
        let sender = thread::spawn(move || (sender.send(3, SMALL), sender));
        let there = thread::spawn(move || there.take().unwrap());
        let taken = [here.take().unwrap(), there.join().unwrap()];
        assert!(matches!(taken, [1, 2] | [2, 1]));
        let (is_sent, mut sender) = sender.join().unwrap();
        assert!(is_sent || sender.send(3, SMALL));
        assert_eq!(here.drain(), [3]);
    });
}

#[test]
fn the_bound_is_exact() {
    check_asleep(2, || {
        let spool = Spool::new(2);
        let (mut senders, mut receiver) = ([0, 1].map(|index| spool.sender(index)), spool.receiver(0));
        assert!(senders[0].send(1, SMALL));
        let senders = senders.map(|mut sender| {
            thread::spawn(move || {
                let had_room = sender.spool.queue.taken() == 1;
                let is_sent = sender.send(2, SMALL);
                assert!(is_sent || !had_room);
                assert!(sender.spool.queue.sent() <= sender.spool.queue.taken() + 2);
                usize::from(is_sent)
            })
        });
        assert_eq!(receiver.take(), Some(1));
        let sent: usize = senders.map(|sender| sender.join().unwrap()).iter().sum();
        assert!(sent > 0);
        assert_eq!(receiver.drain(), vec![2; sent]);
    });
}

/// The sender of record 1 dies with the last `UNDONE` stores of its commit still to do. At 4 it has not committed.
fn succeed<const UNDONE: usize>() {
    let spool = Spool::new(u64::MAX);
    let (mut doomed, mut other, mut receiver) = (spool.sender(0), spool.sender(1), spool.receiver(0));
    let stores = [log::SETTLED, log::TAIL, log::LAST];
    // With a bound of zero, a commit ends before its exchange.
    doomed.spool.most = u64::from(UNDONE <= stores.len());
    let mut expected = Vec::from_iter(doomed.send(1, LARGE).then_some(1));
    spool.buffers[0].set_sequence(0, 1);
    stores.iter().take(UNDONE).for_each(|field| spool.logs.atomic(*field).store(0, Relaxed));
    let successor = thread::spawn(move || assert!(spool.sender(0).send(2, SMALL)));
    let other = thread::spawn(move || assert!(other.send(2, SMALL)));
    let early = receiver.take();
    assert!(early.is_some() || expected.is_empty());
    successor.join().unwrap();
    other.join().unwrap();
    expected.extend([2, 2]);
    assert_eq!([Vec::from_iter(early), receiver.drain()].concat(), expected);
}

#[test]
fn a_successor_resumes_after_a_death_at_each_step_of_a_commit() {
    for model in [succeed::<1>, succeed::<2>, succeed::<3>, succeed::<4>] {
        check_asleep(2, model);
    }
}

/// The consumer that moves the head is not the one that took the record, whose hazard pointer it must hand on.
#[test]
fn a_record_is_safe_even_if_another_consumer_passes_it() {
    check_asleep(2, || {
        let spool = Spool::new(u64::MAX);
        let mut sender = spool.sender(0);
        assert!(sender.send(1, LARGE) && sender.send(2, SMALL));
        let receivers = [0, 1].map(|index| spool.receiver(index)).map(|mut receiver| {
            thread::spawn(move || receiver.consumer.take(&mut receiver.spool).unwrap().unwrap().position)
        });
        let sending = thread::spawn(move || sender.producer.reclaim(|_| true));
        // Neither releases its record, so the whole log is still needed.
        assert_eq!(sending.join().unwrap(), 192);
        assert_eq!(receivers.map(|receiver| receiver.join().unwrap()).iter().sum::<u64>(), 128);
    });
}

#[test]
fn a_record_that_was_taken_counts_as_unfinished_until_it_is_finished() {
    check_asleep(3, || {
        let spool = Spool::new(u64::MAX);
        assert!(spool.sender(0).send(1, SMALL));
        let mut receiver = spool.receiver(0);
        let work = region(8).word(0);
        let result = work.clone();
        let working = thread::spawn(move || {
            receiver.take().unwrap();
            work.store(1, Relaxed);
            assert!(receiver.spool.queue.finish_one(0));
        });
        let joining = thread::spawn(move || {
            assert!(spool.queue.taken() == 0 || spool.queue.has_unfinished(0) || result.load(Relaxed) == 1);
        });
        [working, joining].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_record_is_whole_whoever_publishes_its_number() {
    check_asleep(2, || {
        let spool = Spool::new(u64::MAX);
        let (mut sender, mut receiver) = (spool.sender(0), spool.receiver(0));
        let sending = thread::spawn(move || assert!(sender.send(1, SMALL)));
        let helping = thread::spawn(move || assert!(spool.queue.sent() <= 1));
        let taking = thread::spawn(move || assert!(receiver.take().is_none_or(|number| number == 1)));
        [sending, helping, taking].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// On its way to the first record, the consumer searches a log whose record is later than any that it has heard of.
#[test]
fn a_later_record_is_never_taken_for_padding() {
    check_asleep(3, || {
        let spool = Spool::new(u64::MAX);
        assert!(spool.sender(1).send(1, SMALL));
        let (mut sender, mut receiver) = (spool.sender(0), spool.receiver(0));
        let queue = spool.queue.clone();
        let sending = thread::spawn(move || assert!(sender.send(2, LARGE)));
        let helping = thread::spawn(move || assert!(queue.sent() >= 1));
        let taking = thread::spawn(move || assert_eq!(receiver.take(), Some(1)));
        [sending, helping, taking].into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(spool.queue.log_word(0, log::HEAD).load(Relaxed), 0);
    });
}

/// The producer may see only the hazard pointer's second value, and not the zero between.
#[test]
fn a_consumer_that_has_moved_on_has_finished_reading() {
    check_asleep(3, || {
        let spool = Spool::new(u64::MAX);
        let (mut sender, mut receiver) = (spool.sender(0), spool.receiver(0));
        assert!(sender.send(1, LARGE) && sender.send(2, SMALL));
        let taking =
            thread::spawn(move || assert_eq!([receiver.take(), receiver.take()], [Some(1), Some(2)]));
        let sending = thread::spawn(move || _ = sender.send(3, SMALL));
        [taking, sending].into_iter().for_each(|thread| thread.join().unwrap());
    });
}
