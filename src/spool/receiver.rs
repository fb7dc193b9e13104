//! The receiving end of a spool.

use std::time::Duration;

use super::Spool;
use super::handle::{RECEIVERS, SENDERS};
use super::layout::{MESSAGE_EVENT, ROOM_EVENT, taken_bytes};
use super::spill::Spill;
use crate::protocol::mpmc_log::layout::RecordHeader;
use crate::protocol::mpmc_log::{Consumer, Found, LogBuffer, Logs};
use crate::protocol::spsc::layout::MAX_POSITION;
use crate::segment::layout::Status;
use crate::segment::{Awaited, Peer, Role, SlotToken};
use crate::wait::{Deadline, EventCount, Waiter};
use crate::{Error, Result};

/// Receives from a [`Spool`].
pub struct SpoolReceiver {
    consumer: Consumer,
    peer: Peer,
    spool: Spool,
    store: Store,
    room: EventCount,
    waiter: Waiter,
}

struct Store {
    spool: Spool,
    /// By sender, as far as they have been needed.
    buffers: Vec<LogBuffer>,
    spill: Spill,
}

impl Logs for Store {
    fn count(&self) -> usize {
        2 * self.spool.segment.used(&SENDERS).len()
    }

    fn buffer(&mut self, log: usize) -> &LogBuffer {
        let Self { spool, buffers, .. } = self;
        buffers.extend((buffers.len()..=log / 2).map(|sender| spool.buffer(sender)));
        &buffers[log / 2]
    }

    fn header(&mut self, log: usize, position: u64) -> Result<RecordHeader> {
        if log % 2 == 1 {
            let Self { spool, spill, .. } = self;
            let header =
                spill.open(&spool.segment, log, position, false).and_then(|()| spill.header(position));
            let is_removed = |cause: &std::io::Error| cause.kind() == std::io::ErrorKind::NotFound;
            if header.as_ref().map_or_else(is_removed, |header| header.sequence == 0) {
                // What is gone counts as padding.
                let next = spill.next_surviving(
                    &spool.segment,
                    log,
                    position,
                    spool.queue.tail(log).min(MAX_POSITION),
                );
                return Ok(
                    match next
                        .map_err(|cause| spool.spill_error(cause))?
                        .checked_sub(position.saturating_add(RecordHeader::BYTES))
                    {
                        Some(bytes) => RecordHeader { sequence: 0, bytes },
                        None => RecordHeader { sequence: u64::MAX, bytes: 0 },
                    },
                );
            }
            return header.map_err(|cause| spool.spill_error(cause));
        }
        let header = self.buffer(log).header(position);
        header
            .ok_or_else(|| self.spool.segment.corrupt(format_args!("log {log} has no record at {position}")))
    }

    fn passed(&mut self, log: usize, from: u64, to: u64) {
        if log % 2 == 1 {
            self.spill.passed(&self.spool.segment, log, from, to);
        }
    }

    fn missing(&self, sequence: u64) -> Error {
        self.spool.event(ROOM_EVENT).notify();
        Error::corrupt(format!(
            "item {sequence} of {} is in no log, and is lost; the next call goes on after it\n  \
             if it had spilled to $TMPDIR, keep cleaners away from ringshard's files there",
            self.spool.segment.place()
        ))
    }
}

impl Spool {
    /// Attaches a receiver.
    pub fn receiver(&self) -> Result<SpoolReceiver> {
        let prepare = |token: &SlotToken| {
            let predecessor_died = self.segment.state(token.slot()).status() == Status::Replaced;
            Ok(Consumer::new(&self.queue, token, predecessor_died))
        };
        let (peer, consumer) =
            Peer::replace(&self.segment, Role::Receiver, RECEIVERS, RECEIVERS, None, prepare)?;
        Ok(SpoolReceiver {
            waiter: self.waiter(MESSAGE_EVENT).reporting(peer.report(Awaited::Message)),
            peer,
            spool: self.clone(),
            consumer,
            store: Store { spool: self.clone(), buffers: Vec::new(), spill: Spill::default() },
            room: self.event(ROOM_EVENT),
        })
    }
}

impl SpoolReceiver {
    /// Its slot, for [`Spool::finish`].
    pub fn slot(&self) -> usize {
        self.peer.slot()
    }

    /// Takes the oldest item, or fails with [`Error::Empty`]. From here on nobody else gets it, even if this process
    /// dies.
    pub fn take(&mut self, timeout: Option<Duration>) -> Result<()> {
        let Self { spool, consumer, store, waiter, room, peer } = self;
        let deadline = Deadline::from(timeout);
        waiter.admit(deadline)?;
        let mut take = || {
            let found = consumer.take(store)?;
            if found.is_none() {
                // A file that another receiver has finished with must not keep its space.
                store.spill.close();
            }
            Ok(found)
        };
        let found = match take()? {
            None if deadline != Deadline::Now => waiter.until(deadline, |_| take())?,
            found => found,
        };
        spool.count(taken_bytes(peer.slot()), found.ok_or(Error::Empty)?.bytes);
        if spool.bound().is_some() {
            room.notify();
        }
        Ok(())
    }

    /// The item that was just taken.
    pub fn item(&mut self) -> Option<Item<'_>> {
        let found = self.consumer.taken()?;
        let checksum_bytes = if found.log % 2 == 1 { self.spool.scale().checksum_bytes() } else { 0 };
        let hasher = (checksum_bytes > 0).then(crc32fast::Hasher::new);
        Some(Item {
            receiver: self,
            found,
            read: 0,
            bytes: (found.bytes as usize).saturating_sub(checksum_bytes),
            hasher,
        })
    }
}

/// An item that has been taken, to be copied out.
pub struct Item<'a> {
    receiver: &'a mut SpoolReceiver,
    found: Found,
    read: usize,
    /// Without the checksum.
    bytes: usize,
    /// Of what has been read from a file.
    hasher: Option<crc32fast::Hasher>,
}

impl Item<'_> {
    /// The bytes that have not been read.
    pub fn remaining(&self) -> usize {
        self.bytes - self.read
    }

    /// Copies out the next bytes. Damage in a file is found with the last.
    pub fn read(&mut self, into: &mut [u8]) -> Result<()> {
        if into.len() > self.remaining() {
            return Err(self.malformed());
        }
        let SpoolReceiver { consumer, store, .. } = self.receiver;
        if self.found.log % 2 == 1 {
            store
                .spill
                .read(self.found.position, self.read, into)
                .map_err(|cause| store.spool.spill_error(cause))?;
        } else {
            consumer.read(store, self.read, into);
        }
        self.read += into.len();
        self.hasher.iter_mut().for_each(|hasher| hasher.update(into));
        if let Some(hasher) = self.hasher.take_if(|_| self.read == self.bytes) {
            let mut stored = [0; 4];
            store
                .spill
                .read(self.found.position, self.bytes, &mut stored)
                .map_err(|cause| store.spool.spill_error(cause))?;
            if stored != hasher.finalize().to_le_bytes() {
                let place = store.spool.segment.place();
                return Err(Error::corrupt(format!(
                    "an item of {place} was damaged in $TMPDIR, and is lost; the next call goes on after it"
                )));
            }
        }
        Ok(())
    }

    /// The error for an item whose parts do not add up.
    pub fn malformed(&self) -> Error {
        self.receiver.store.spool.segment.corrupt("an item's parts do not fit its length")
    }
}

impl Drop for Item<'_> {
    fn drop(&mut self) {
        let SpoolReceiver { consumer, store, .. } = self.receiver;
        if store.spool.segment.origin().is_here() {
            consumer.release();
        }
        if self.found.log % 2 == 1 {
            store.spill.close_after(self.found.position, self.found.bytes);
        }
    }
}
