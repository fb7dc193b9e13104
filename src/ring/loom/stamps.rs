//! The spool: two shelves, and senders and receivers that race for its stamps. Nobody waits.

use std::sync::atomic::Ordering::Relaxed;

use loom::thread;

use super::{CAPACITY, check_asleep, region};
use crate::ring::layout::stamps::{control_bytes, trail};
use crate::ring::{Found, Hand, Shelf, Stamped, Stamps, Trails};
use crate::sys::Region;
use crate::{Error, Result};

/// As many senders as receivers.
const PEERS: usize = 2;
const LAP: u64 = CAPACITY as u64;
/// Payloads that take a quarter of a shelf, and a half.
const SMALL: usize = 8;
const LARGE: usize = 56;

#[derive(Clone)]
struct Spool {
    stamps: Stamps,
    trails: Region,
    shelves: [Shelf; PEERS],
    most: u64,
}

impl Spool {
    fn new(most: u64) -> Self {
        let trails = region(PEERS * trail::BYTES);
        let stamps = Stamps::new(region(control_bytes(PEERS)), trails.clone());
        Self { stamps, trails, shelves: std::array::from_fn(|_| Shelf(region(CAPACITY))), most }
    }

    fn sender(&self, index: usize) -> Sender {
        Sender { spool: self.clone(), index, tail: self.stamps.resume(index) }
    }

    fn receiver(&self, index: usize) -> Receiver {
        Receiver { spool: self.clone(), hand: self.stamps.hand(index, false) }
    }
}

impl Trails for Spool {
    fn header(&mut self, trail: usize, position: u64) -> Result<Stamped> {
        self.shelves[trail].header(position).ok_or(Error::Empty)
    }

    fn passed(&mut self, _: usize, _: u64, _: u64) {}

    fn missing(&self, stamp: u64) -> Error {
        panic!("record {stamp} is in no trail")
    }
}

/// What a spool's sender does with a shelf that cannot grow.
struct Sender {
    spool: Spool,
    index: usize,
    tail: u64,
}

impl Sender {
    /// Sends `bytes` copies of `number`, unless the shelf or the spool is full.
    fn send(&mut self, number: u8, bytes: usize) -> bool {
        let Spool { stamps, shelves, most, .. } = &mut self.spool;
        let (shelf, stride) = (&mut shelves[self.index], Stamped::stride(bytes as u64));
        let wraps = shelf.offset(self.tail) + stride >= LAP;
        let start = if wraps { self.tail.next_multiple_of(LAP) } else { self.tail };
        if start >= LAP && start + stride > stamps.free(self.index, 0..PEERS) + LAP {
            return false;
        } else if wraps {
            shelf.pad(self.tail, start);
        }
        shelf.write(start, &[&vec![number; bytes]]);
        let stamp = |stamp| {
            shelf.stamp(start, stamp);
            Ok(())
        };
        let is_sent = stamps.commit(self.index, start + stride, *most, stamp).unwrap();
        if is_sent {
            self.tail = start + stride;
        }
        is_sent
    }
}

struct Receiver {
    spool: Spool,
    hand: Hand,
}

impl Receiver {
    fn take(&mut self) -> Option<u8> {
        let stamps = self.spool.stamps.clone();
        let Found { trail, position, bytes } =
            stamps.take(&mut self.hand, || PEERS, &mut self.spool).unwrap()?;
        let mut payload = vec![0; bytes as usize];
        self.spool.shelves[trail].read(position, 0, &mut payload);
        stamps.release(&self.hand);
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
            let ahead = second.spool.stamps.sent();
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
            assert_eq!(spool.stamps.owed(index).load(Relaxed), share.len() as u64);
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
                let had_room = sender.spool.stamps.taken() == 1;
                let is_sent = sender.send(2, SMALL);
                assert!(is_sent || !had_room);
                assert!(sender.spool.stamps.sent() <= sender.spool.stamps.taken() + 2);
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
    let stores = [trail::SETTLED, trail::TAIL, trail::LAST];
    // With a bound of zero, a commit ends before its exchange.
    doomed.spool.most = u64::from(UNDONE <= stores.len());
    let mut expected = Vec::from_iter(doomed.send(1, LARGE).then_some(1));
    spool.shelves[0].stamp(0, 1);
    stores.iter().take(UNDONE).for_each(|field| spool.trails.atomic(*field).store(0, Relaxed));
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
