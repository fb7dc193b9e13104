//! What the models of rings share: the shipped writer, reader and waiter on 256 bytes. A payload that is read or
//! overwritten too early is a race that loom reports, and a missed wake-up is a deadlock.

use super::layout::lane::TRAILER_BYTES;
use super::{FlowControl, Lane, LaneFlow, Pinned, Reader, Record, Writer};
use crate::Result;

use crate::segment::SlotToken;
use crate::sys::Origin;
use crate::sys::model::region;
use crate::wait::{Deadline, EventCount, Wait, Waiter};

pub const CAPACITY: usize = 256;
pub const TYPE_ID: i32 = 1;

pub fn new_event() -> EventCount {
    EventCount::new(region(8).word(0))
}

pub fn waiter(event: &EventCount) -> Waiter {
    Waiter::new(event.clone(), Wait::Adaptive, Origin::here().unwrap())
}

/// Its sender has slot 0, and its receiver slot 1.
pub fn new_lane() -> Lane {
    Lane::new(&region(CAPACITY + TRAILER_BYTES), 0, 1)
}

pub struct Sender<F = LaneFlow> {
    pub writer: Writer<F>,
    pub waiter: Waiter,
}

impl<F: FlowControl> Sender<F> {
    pub fn new(writer: Writer<F>) -> Self {
        Self { waiter: waiter(writer.room_event()), writer }
    }

    pub fn await_room(&mut self, bytes: usize, align: usize) -> Result<()> {
        if !self.writer.fits(bytes, align) {
            assert!(self.writer.await_room(&mut self.waiter, bytes, align, Deadline::Never, |_| Ok(()))?);
        }
        Ok(())
    }

    /// Sends `bytes` copies of `number`.
    pub fn send(&mut self, number: u8, bytes: usize) {
        self.await_room(bytes, 8).unwrap();
        assert!(self.writer.write(TYPE_ID, &vec![number; bytes], 8));
    }
}

pub struct Receiver {
    pub reader: Reader,
    pub waiter: Waiter,
}

impl Receiver {
    pub fn new(reader: Reader, event: &EventCount) -> Self {
        Self { reader, waiter: waiter(event) }
    }

    pub fn next(&mut self) -> Result<Record> {
        if let Some(record) = self.reader.peek() {
            return Ok(record);
        }
        Ok(self.waiter.until(Deadline::Never, |_| Ok(self.reader.seek().unwrap()))?.unwrap())
    }

    pub fn recv(&mut self) -> Vec<u8> {
        let record = self.next().unwrap();
        self.reader.take::<[u8]>(record).unwrap().to_vec()
    }

    pub fn expect(&mut self, number: u8, bytes: usize) {
        assert_eq!(self.recv(), vec![number; bytes]);
    }

    pub fn keep(&mut self) -> Pinned<[u8]> {
        let record = self.next().unwrap();
        self.reader.take::<[u8]>(record).unwrap().pin()
    }
}

pub fn lane() -> (Sender, Receiver) {
    let (lane, event) = (new_lane(), new_event());
    let receiver = Receiver::new(lane.reader(&SlotToken::for_model(1)).unwrap(), &event);
    (Sender::new(lane.writer(&SlotToken::for_model(0), event).unwrap()), receiver)
}
