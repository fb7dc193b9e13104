//! Loom drives the shipped writer, readers, waiter and bell on rings of 256 bytes, a group's lockstep
//! and accord, a table's journal, and a spool's stamps and shelves. A payload that is read or overwritten
//! too early is a race that it reports, and a missed wake-up is a deadlock.

mod accord;
mod broadcast;
mod journal;
mod lane;
mod lockstep;
mod stamps;
mod work;

use super::layout::lane::TRAILER_BYTES;
use super::{Bell, Lane, Patience, Pinned, Reader, Record, Wait, Waiter, Writer};
use crate::Result;
use crate::sys::model::{check, check_asleep};
use crate::sys::{Origin, Region};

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
