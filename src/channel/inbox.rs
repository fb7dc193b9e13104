//! The rings that one receiver reads, and whose turn it is.

use std::sync::Arc;

use super::member::Member;
use crate::ring::{Look, Reader, Record};
use crate::segment::{Kind, Watch};
use crate::{Error, Result};

pub(super) struct Inbox {
    pub readers: Vec<Reader>,
    /// The reader whose turn it is. It is out of range only while there is none.
    pub current: usize,
    /// The reader that the last glance took in besides the current one.
    glanced: usize,
    /// For each sender's slot, the index of its lane's reader. Empty for a broadcast.
    reader_of: Vec<Option<usize>>,
    pub watch: Watch,
    pub member: Arc<Member>,
}

impl Inbox {
    pub fn of_lanes(member: Arc<Member>) -> Result<Self> {
        let (watch, reader_of) =
            (member.channel.watch_senders()?, vec![None; member.channel.geometry.senders]);
        let readers = Vec::with_capacity(reader_of.len());
        let mut inbox = Self { readers, current: 0, glanced: 0, reader_of, watch, member };
        inbox.open_new_lanes()?;
        Ok(inbox)
    }

    pub fn of_broadcast(member: Arc<Member>, watch: Watch, reader: Reader) -> Self {
        Self { readers: vec![reader], current: 0, glanced: 0, reader_of: Vec::new(), watch, member }
    }

    fn open_new_lanes(&mut self) -> Result<()> {
        let channel = &self.member.channel;
        if channel.geometry.kind == Kind::Broadcast {
            return Ok(());
        }
        for (slot, _) in self.watch.states() {
            let index = slot - channel.geometry.sender_slots().start;
            if self.reader_of[index].is_none() {
                // The first lane was prepared on attaching, so that the first message finds it mapped.
                if index > 0 {
                    channel.prepare_rings(slot)?;
                }
                let reader = channel.lane(slot).reader(channel.segment.origin());
                self.readers.push(reader.map_err(|damage| channel.damaged(damage))?);
                self.reader_of[index] = Some(self.readers.len() - 1);
            }
        }
        Ok(())
    }

    /// Finds a message, and makes its reader the current one. Fails, rather than find none, if the
    /// senders have gone or one has died.
    #[inline(always)]
    pub fn look(&mut self, look: Look) -> Result<Option<Record>> {
        if look != Look::Glance || self.watch.is_stale() {
            return self.look_thoroughly(look);
        }
        // One other lane at a time, so that idle senders do not slow down a busy one.
        if self.readers.len() > 1 {
            self.glanced = if self.glanced + 1 < self.readers.len() { self.glanced + 1 } else { 0 };
            if self.readers[self.glanced].is_ready() {
                self.current = self.glanced;
            }
        }
        match self.readers.get_mut(self.current) {
            Some(reader) => reader.seek().map_err(|damage| self.member.channel.damaged(damage)),
            None => Ok(None),
        }
    }

    #[inline(never)]
    fn look_thoroughly(&mut self, look: Look) -> Result<Option<Record>> {
        if look == Look::Probe {
            self.watch.probe()?;
            self.open_new_lanes()?;
            // The other lanes may never run dry, so a death waits only for its own.
            if self.watch.unreported().is_some_and(|slot| self.is_drained(slot)) {
                self.watch.report()?;
            }
        }
        // The rings are read after the census, so a sender's messages all come before its end.
        let found = self.next_turn()?;
        if found.is_none() {
            self.watch.report()?;
            if self.watch.is_deserted() && !self.member.channel.options.keep_open {
                return Err(Error::Closed);
            }
        }
        Ok(found)
    }

    /// Whether the sender in `slot` has a lane of its own, with nothing left to read.
    fn is_drained(&self, slot: usize) -> bool {
        let reader = self.reader_of.get(slot - self.member.channel.geometry.sender_slots().start);
        reader.copied().flatten().is_some_and(|index| !self.readers[index].is_ready())
    }

    /// Gives the turn to the next reader that has a message.
    pub fn next_turn(&mut self) -> Result<Option<Record>> {
        if self.watch.refresh() {
            self.open_new_lanes()?;
        }
        let after = (self.current + 1).min(self.readers.len());
        for index in (after..self.readers.len()).chain(0..after) {
            if let Some(record) =
                self.readers[index].seek().map_err(|damage| self.member.channel.damaged(damage))?
            {
                self.current = index;
                return Ok(Some(record));
            }
        }
        Ok(None)
    }
}
