//! The rings that one receiver reads, and whose turn it is.

use std::sync::Arc;

use super::backlog::CatchUp;
use super::member::Member;
use crate::protocol::broadcast::{CopyingReceiver, Joined};
use crate::protocol::spsc::{Reader, Record};
use crate::segment::{Role, SlotToken, Watch};
use crate::wait::Poll;
use crate::{Error, Message, Result, Untyped};

pub(super) struct Inbox {
    pub readers: Vec<Reader>,
    /// The reader whose turn it is. It is out of range only while there is none.
    pub current: usize,
    /// The reader that the last quick poll checked besides the current one.
    polled: usize,
    /// For each sender's slot, the index of its lane's reader. Empty if there is only ever one.
    reader_of: Vec<Option<usize>>,
    /// For each reader of a lane, its sender's slot.
    slots: Vec<usize>,
    /// A lossy receiver's, which feeds the one reader.
    pub copier: Option<Box<CopyingReceiver>>,
    /// A broadcast's receiver has no reader until a sender has come, with the capacity and its choice of receivers.
    joined: Option<Joined>,
    is_refused: bool,
    /// Until then it may read a backlog, which feeds the one reader.
    catch_up: Option<Box<CatchUp>>,
    /// What that has left: the base of the sequences, and the messages that were missed.
    sequence_base: u64,
    missed: u64,
    pub watch: Watch,
    pub member: Arc<Member>,
}

impl Inbox {
    fn new(member: Arc<Member>, watch: Watch, lanes: usize) -> Self {
        Self {
            readers: Vec::with_capacity(lanes.max(1)),
            current: 0,
            polled: 0,
            reader_of: vec![None; lanes],
            slots: Vec::new(),
            copier: None,
            joined: None,
            is_refused: false,
            catch_up: None,
            sequence_base: 0,
            missed: 0,
            watch,
            member,
        }
    }

    pub fn of_lanes(member: Arc<Member>) -> Result<Self> {
        let (watch, lanes) = (member.channel.watch_senders()?, member.channel.geometry.senders);
        let mut inbox = Self::new(member, watch, lanes);
        inbox.open_new_lanes().map(|()| inbox)
    }

    pub fn of_replies(member: Arc<Member>, watch: Watch, reader: Reader) -> Self {
        let mut inbox = Self::new(member, watch, 0);
        inbox.readers.push(reader);
        inbox
    }

    pub fn of_broadcast(member: Arc<Member>, watch: Watch, joined: Joined) -> Result<Self> {
        let mut inbox = Self::new(member, watch, 0);
        inbox.joined = Some(joined);
        inbox.watch.refresh();
        inbox.open_new_lanes().map(|()| inbox)
    }

    #[cfg(feature = "recording")]
    pub fn catching_up(member: Arc<Member>, watch: Watch, (catch_up, reader): (CatchUp, Reader)) -> Self {
        Self { catch_up: Some(Box::new(catch_up)), ..Self::of_replies(member, watch, reader) }
    }

    /// The next message of the backlog, or once that is over, of the ring.
    #[cold]
    fn seek_past(&mut self) -> Result<Option<Record>> {
        let Some(catch_up) = &mut self.catch_up else { return Ok(None) };
        let found = catch_up.refill(&mut self.readers[0], &self.member)?;
        let Some((joined, base)) = found.is_none().then(|| catch_up.finish()).flatten() else {
            return Ok(found);
        };
        (self.joined, self.sequence_base, self.missed) = (Some(joined), base, catch_up.missed);
        self.catch_up = None;
        self.readers.clear();
        self.watch.refresh();
        self.open_new_lanes()?;
        self.seek(0)
    }

    pub fn missed(&self) -> u64 {
        let copier = self.copier.as_ref().map_or(0, |copier| copier.missed());
        self.missed + copier + self.catch_up.as_ref().map_or(0, |catch_up| catch_up.missed)
    }

    /// That of a broadcast's next message.
    pub fn sequence(&self) -> u64 {
        let passed = self.readers.first().map_or(0, Reader::passed);
        let offset = match (&self.catch_up, &self.copier, &self.joined) {
            (Some(catch_up), ..) => catch_up.sequence_offset,
            (_, Some(copier), _) => copier.sequence_offset(),
            (.., joined) => joined.as_ref().map_or(0, Joined::sequence),
        };
        self.sequence_base.wrapping_add(offset).wrapping_add(passed)
    }

    #[cold]
    fn open_broadcast(&mut self) -> Result<()> {
        let channel = &self.member.channel;
        channel.prepare_rings(channel.geometry.sender_slots().start)?;
        let ring = channel.broadcast_ring();
        let private =
            || SlotToken::private(CopyingReceiver::private_bytes(channel.rings().geometry.capacity));
        let private =
            self.joined.as_ref().is_some_and(|joined| !joined.is_lossless()).then(private).transpose();
        let private = private.map_err(|cause| Error::io("map a private ring", cause))?;
        let Some(joined) = self.joined.take() else { return Ok(()) };
        let reader = match private {
            None => ring.reader(joined).map(|reader| Some(reader?.sampling(self.member.sampler(0)))),
            Some(private) => {
                private.1.prefault();
                CopyingReceiver::new(ring, joined, private).map(|(mut copier, reader)| {
                    copier.sample(self.member.sampler(0));
                    self.copier = Some(Box::new(copier));
                    Some(reader)
                })
            }
        };
        self.readers.extend(reader.map_err(|damage| channel.damaged(damage))?);
        self.is_refused = self.readers.is_empty();
        self.check_admitted()
    }

    fn check_admitted(&self) -> Result<()> {
        if !self.is_refused {
            return Ok(());
        }
        let place = self.member.channel.segment.place();
        Err(Error::mismatch(format!(
            "the sender of {place} admits only lossy receivers\n  open it with the option `lossy`"
        )))
    }

    /// Drops all that is unread but each sender's newest message. Returns how many that was.
    pub fn skip_to_latest(&mut self) -> Result<u64> {
        if self.catch_up.is_some() {
            return Err(Error::Invalid("a receiver that is catching up cannot skip".into()));
        }
        self.watch.refresh();
        self.open_new_lanes()?;
        let skip = |reader| match &mut self.copier {
            Some(copier) => copier.skip_to_latest(reader),
            None => Reader::skip_all_but(reader, 1),
        };
        self.readers
            .iter_mut()
            .map(skip)
            .sum::<Result<u64, _>>()
            .map_err(|damage| self.member.channel.damaged(damage))
    }

    #[inline(always)]
    pub fn reader(&self) -> &Reader {
        &self.readers[self.current]
    }

    /// Fails unless `record` has `T`'s id, and the channel knows that as `T`.
    #[inline(always)]
    pub fn check_type<T: Message + ?Sized>(&self, record: Record) -> Result<()> {
        match T::TYPE.id {
            Untyped::ID => Ok(()),
            id if id == record.type_id() => self.member.types.check(&T::TYPE),
            _ => Err(self.wrong_type::<T>(record)),
        }
    }

    /// The current reader's next record, if it has the size and alignment of a `T`.
    #[inline(always)]
    pub fn view<T: Message + ?Sized>(&self, record: Record) -> Result<&T> {
        self.reader().view(record).ok_or_else(|| self.wrong_type::<T>(record))
    }

    fn wrong_type<T: Message + ?Sized>(&self, record: Record) -> Error {
        self.member.types.wrong_type(&T::TYPE, record.type_id(), record.payload_bytes())
    }

    /// The slot of the sender whose lane has the turn.
    pub fn current_slot(&self) -> usize {
        self.slots[self.current]
    }

    #[inline(always)]
    fn seek(&mut self, index: usize) -> Result<Option<Record>> {
        let Some(reader) = self.readers.get_mut(index) else { return Ok(None) };
        let found = match (reader.seek(), &mut self.copier) {
            (Ok(None), Some(copier)) => copier.refill(reader),
            (Ok(None), None) if self.catch_up.is_some() => return self.seek_past(),
            (found, _) => found,
        };
        found.map_err(|damage| self.member.channel.damaged(damage))
    }

    fn open_new_lanes(&mut self) -> Result<()> {
        if self.joined.is_some() && self.watch.states().next().is_some() {
            return self.open_broadcast();
        }
        let channel = &self.member.channel;
        if self.reader_of.is_empty() {
            return Ok(());
        }
        for (slot, _) in self.watch.states() {
            let index = slot - channel.geometry.sender_slots().start;
            if self.reader_of[index].is_none() {
                // The first lane was prepared on attaching, if it was there.
                if index > 0 || channel.geometry.grows {
                    channel.prepare_rings(slot)?;
                }
                let reader = channel.lane(slot).reader(self.member.peer.token());
                let sampler = self.member.sampler(channel.geometry.rings_of(slot).start);
                let mut reader = reader.map_err(|damage| channel.damaged(damage))?.sampling(sampler);
                if channel.options.manual_release {
                    reader.release_manually();
                }
                self.readers.push(reader);
                self.slots.push(slot);
                self.reader_of[index] = Some(self.readers.len() - 1);
            }
        }
        Ok(())
    }

    /// Prepares to wait, having read all that the current reader had.
    #[inline]
    pub fn prepare_to_wait(&mut self, backs_off: bool) {
        let Some(reader) = self.readers.get_mut(self.current) else { return };
        reader.begin_turn();
        let pauses = reader.back_off();
        let is_idle = |(index, reader): (usize, &Reader)| index == self.current || !reader.is_ready();
        if pauses > 0 && backs_off && self.readers.iter().enumerate().all(is_idle) {
            (0..pauses).for_each(|_| std::hint::spin_loop());
        }
    }

    #[inline(always)]
    fn reads_copies(&self) -> bool {
        self.copier.is_some() || self.catch_up.is_some()
    }

    /// Whether a quick poll would look at the current reader and nothing else.
    #[inline]
    pub fn has_one_lane(&self) -> bool {
        self.readers.len() == 1 && !self.reads_copies() && !self.watch.is_stale()
    }

    /// Whether a record has come. If so, its reader is the current one.
    #[inline(always)]
    pub fn has_record(&mut self, poll: Poll) -> Result<bool> {
        if poll != Poll::Quick || self.watch.is_stale() || self.reads_copies() {
            return Ok(self.poll(poll)?.is_some());
        }
        // One other lane at a time, so that idle senders do not slow down a busy one.
        if self.readers.len() > 1 {
            self.polled = if self.polled + 1 < self.readers.len() { self.polled + 1 } else { 0 };
            if self.readers[self.polled].is_ready() {
                self.current = self.polled;
                self.readers[self.current].begin_turn();
            }
        }
        Ok(self.readers.get(self.current).is_some_and(Reader::poll))
    }

    /// Finds a message, and makes its reader the current one. Fails, rather than find none, if the
    /// senders have gone or one has died.
    #[inline(never)]
    pub fn poll(&mut self, poll: Poll) -> Result<Option<Record>> {
        if poll == Poll::Probe {
            self.watch.update(poll)?;
            self.open_new_lanes()?;
        }
        // The other lanes may never run dry, so a death waits only for its own.
        if self.watch.unreported().is_some_and(|slot| self.is_drained(slot)) {
            self.watch.report()?;
        }
        // The rings are read after the scan, so a sender's messages all come before its end.
        let found = self.next_turn()?;
        if found.is_none() {
            self.catch_up.as_mut().map_or(Ok(()), |catch_up| catch_up.report())?;
            self.check_admitted()?;
            self.watch.report()?;
            match (self.member.channel.options.keep_open, self.member.other_role()) {
                (false, Role::Server) => self.watch.require_peer()?,
                (false, _) if self.watch.is_deserted() => return Err(Error::Closed),
                _ => {}
            }
        }
        Ok(found)
    }

    /// Whether the sender in `slot` has a lane of its own, with nothing left to read.
    fn is_drained(&self, slot: usize) -> bool {
        let reader = self.reader_of.get(slot.wrapping_sub(self.member.channel.geometry.sender_slots().start));
        reader.copied().flatten().is_some_and(|index| !self.readers[index].is_ready())
    }

    /// Gives the turn to the next reader that has a message.
    pub fn next_turn(&mut self) -> Result<Option<Record>> {
        if self.watch.refresh() {
            self.open_new_lanes()?;
        }
        let is_paused = self.readers.get(self.current).is_some_and(Reader::is_paused);
        let after = (self.current + usize::from(!is_paused)).min(self.readers.len());
        for index in (after..self.readers.len()).chain(0..after) {
            if let Some(record) = self.seek(index)? {
                self.current = index;
                return Ok(Some(record));
            }
        }
        Ok(None)
    }
}
