//! The receiving end of a spool.

use std::time::Duration;

use super::Spool;
use super::handle::{RECEIVERS, SENDERS};
use super::layout::{MESSAGE_BELL, ROOM_BELL};
use super::spill::Spill;
use crate::ring::{Bell, Found, Hand, Look, Patience, Shelf, Stamped, Trails, Waiter};
use crate::segment::layout::Status;
use crate::segment::{Awaited, Peer, Role};
use crate::{Error, Result};

/// Receives from a [`Spool`].
pub struct SpoolReceiver {
    peer: Peer,
    spool: Spool,
    hand: Hand,
    taken: Option<Found>,
    store: Store,
    room: Bell,
    waiter: Waiter,
}

struct Store {
    spool: Spool,
    /// By sender, as far as they have been needed.
    shelves: Vec<Shelf>,
    spill: Spill,
}

impl Trails for Store {
    fn header(&mut self, trail: usize, position: u64) -> Result<Stamped> {
        let Self { spool, shelves, spill } = self;
        if trail % 2 == 1 {
            let header =
                spill.open(&spool.segment, trail, position, false).and_then(|()| spill.header(position));
            return header.map_err(|cause| spool.spill_error(cause));
        }
        shelves.extend((shelves.len()..=trail / 2).map(|sender| spool.shelf(sender)));
        let header = shelves[trail / 2].header(position);
        header.ok_or_else(|| spool.segment.corrupt(format_args!("trail {trail} has no record at {position}")))
    }

    fn passed(&mut self, trail: usize, from: u64, to: u64) {
        if trail % 2 == 1 {
            self.spill.passed(&self.spool.segment, trail, from, to);
        }
    }

    fn missing(&self, stamp: u64) -> Error {
        self.spool.segment.corrupt(format_args!("item {stamp} is in no trail"))
    }
}

impl Spool {
    /// Attaches a receiver.
    pub fn receiver(&self) -> Result<SpoolReceiver> {
        let prepare = |slot| Ok(self.stamps.hand(slot, self.segment.state(slot).status() == Status::Buried));
        let (peer, hand) = Peer::join(&self.segment, Role::Receiver, RECEIVERS, prepare)?;
        Ok(SpoolReceiver {
            waiter: self.waiter(MESSAGE_BELL).signing(peer.sign(), Awaited::Message as u64),
            peer,
            spool: self.clone(),
            hand,
            taken: None,
            store: Store { spool: self.clone(), shelves: Vec::new(), spill: Spill::default() },
            room: self.bell(ROOM_BELL),
        })
    }
}

impl SpoolReceiver {
    /// Its slot, for [`Spool::finish`].
    pub fn slot(&self) -> usize {
        self.peer.slot()
    }

    /// Takes the oldest item, or fails with [`Error::Empty`]. From here on nobody else gets it, even if this process dies.
    pub fn take(&mut self, timeout: Option<Duration>) -> Result<()> {
        let (Self { spool, hand, store, waiter, taken, room, .. }, patience) =
            (&mut *self, Patience::from(timeout));
        waiter.admit(patience)?;
        if taken.take().is_some() {
            spool.stamps.release(hand);
        }
        let mut take = |_| {
            let found = spool.stamps.take(hand, || 2 * spool.segment.used(&SENDERS).len(), store)?;
            // A file that another receiver has finished with must not keep its space.
            found.is_none().then(|| store.spill.close());
            Ok(found)
        };
        let found = match take(Look::Glance)? {
            None if patience != Patience::None => waiter.until(patience, take)?,
            found => found,
        };
        *taken = Some(found.ok_or(Error::Empty)?);
        if spool.bound().is_some() {
            room.ring();
        }
        Ok(())
    }

    /// The item that was just taken.
    pub fn item(&mut self) -> Option<Item<'_>> {
        self.taken.take().map(|found| Item { receiver: self, found, read: 0 })
    }
}

/// An item that has been taken, to be copied out.
pub struct Item<'a> {
    receiver: &'a mut SpoolReceiver,
    found: Found,
    read: usize,
}

impl Item<'_> {
    /// The bytes that have not been read.
    pub fn remaining(&self) -> usize {
        self.found.bytes as usize - self.read
    }

    /// Copies out the next bytes.
    pub fn read(&mut self, into: &mut [u8]) -> Result<()> {
        let (Store { spool, shelves, spill }, Found { trail, position, .. }) =
            (&self.receiver.store, self.found);
        if into.len() > self.remaining() {
            return Err(self.malformed());
        } else if trail % 2 == 1 {
            spill.read(position, self.read, into).map_err(|cause| spool.spill_error(cause))?;
        } else {
            shelves[trail / 2].read(position, self.read, into);
        }
        self.read += into.len();
        Ok(())
    }

    /// The error for an item whose parts do not add up.
    pub fn malformed(&self) -> Error {
        self.receiver.store.spool.segment.corrupt("an item's parts do not fit its length")
    }
}

impl Drop for Item<'_> {
    fn drop(&mut self) {
        let SpoolReceiver { hand, store, .. } = self.receiver;
        if store.spool.segment.origin().is_here() {
            store.spool.stamps.release(hand);
        }
        if self.found.trail % 2 == 1 {
            store.spill.close_after(self.found.position, self.found.bytes);
        }
    }
}
