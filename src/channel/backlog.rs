//! Messages from the past, which a broadcast's receiver gets before the live ones.
//!
//! They are copied to a private lane, so the receiver reads them as it reads any. Meanwhile it has a slot and no cursor, and holds nobody
//! back. It joins once the backlog has reached the ring's tail, copies what came before its join too, and then turns to the ring.

#![cfg_attr(not(feature = "recording"), allow(dead_code))]

use std::panic::{RefUnwindSafe, UnwindSafe};

use super::member::Member;
use crate::message::description::Description;
use crate::protocol::broadcast::{CopyingReceiver, Joined};
use crate::protocol::spsc::{Lane, LaneFlow, Reader, Record, Writer};
use crate::segment::SlotToken;
use crate::{Error, Result};

/// How much is copied at a time, beyond one message.
const BATCH_BYTES: u64 = 16 << 10;

pub(crate) enum Past<'a> {
    Message {
        type_id: i32,
        layout: Option<&'a Description>,
        align: usize,
        payload: &'a [u8],
    },
    /// This many are lost, if that is known.
    Gap(Option<u64>),
    /// It has given all that has been sent so far.
    CaughtUp,
}

/// The one implementation is a recording's, which lies above this module.
pub(crate) trait Backlog: Send + Sync + UnwindSafe + RefUnwindSafe {
    /// What comes next. It stays so until [`pass`](Self::pass).
    fn peek(&mut self) -> Result<Past<'_>>;

    fn pass(&mut self);

    /// That of the next message.
    fn sequence(&self) -> u64;

    /// By how much that is more than the live ring's own count, once it has caught up.
    fn base(&self) -> u64;
}

pub(super) struct CatchUp {
    backlog: Box<dyn Backlog>,
    copies: Writer<LaneFlow>,
    is_lossless: bool,
    joined: Option<Joined>,
    /// A gap that a lossless receiver has yet to be told of.
    gap: Option<Error>,
    pub missed: u64,
    /// What turns the count of messages that its reader has passed into a sequence.
    pub sequence_offset: u64,
    /// The key of the last type that was checked.
    checked: u64,
}

impl CatchUp {
    /// With the reader of its copies.
    pub fn new(backlog: Box<dyn Backlog>, capacity: usize, is_lossless: bool) -> Result<(Self, Reader)> {
        let private = SlotToken::private(CopyingReceiver::private_bytes(capacity));
        let (token, memory) = private.map_err(|cause| Error::io("map a private ring", cause))?;
        let lane = Lane::new(&memory, token.slot(), token.slot());
        let (copies, reader) = (lane.writer(&token, lane.room_event()), lane.reader(&token));
        let (copies, reader) = (copies.expect("it is empty"), reader.expect("it is empty"));
        let sequence_offset = backlog.sequence();
        Ok((
            Self {
                backlog,
                copies,
                is_lossless,
                joined: None,
                gap: None,
                missed: 0,
                sequence_offset,
                checked: 0,
            },
            reader,
        ))
    }

    /// Fails once for each gap.
    pub fn report(&mut self) -> Result<()> {
        self.gap.take().map_or(Ok(()), Err)
    }

    /// Its place in the ring and the base of its sequences, once all before that place has been read.
    pub fn finish(&mut self) -> Option<(Joined, u64)> {
        let (is_done, base) = (self.gap.is_none() && self.has_reached_join(), self.backlog.base());
        self.joined.take_if(|_| is_done).map(|joined| (joined, base))
    }

    fn join_sequence(&self) -> Option<u64> {
        self.joined.as_ref().map(|joined| self.backlog.base().wrapping_add(joined.sequence()))
    }

    fn has_reached_join(&self) -> bool {
        self.join_sequence().is_some_and(|join| self.backlog.sequence() >= join)
    }

    /// Copies some more, and finds the first copy. `reader` has read all earlier ones.
    pub fn refill(&mut self, reader: &mut Reader, member: &Member) -> Result<Option<Record>> {
        loop {
            let start = self.copies.position();
            let copied = self.copy(member, reader.passed());
            // An error comes again, after the messages before it.
            match reader.seek().expect("nobody else writes it") {
                None if self.copies.position() == start => return copied.map(|()| None),
                None => {}
                found => return Ok(found),
            }
        }
    }

    fn copy(&mut self, member: &Member, passed: u64) -> Result<()> {
        let start = self.copies.position();
        while self.copies.position() - start < BATCH_BYTES && self.gap.is_none() && !self.has_reached_join() {
            let (sequence, is_first) = (self.backlog.sequence(), self.copies.position() == start);
            match self.backlog.peek()? {
                Past::Message { type_id, layout, align, payload } => {
                    if let Some(layout) = layout.filter(|layout| layout.key != self.checked) {
                        check_layout(member, layout)?;
                        self.checked = layout.key;
                    }
                    if !self.copies.fits(payload.len(), align)
                        && !self.copies.make_room(payload.len(), align)?
                    {
                        break;
                    }
                    self.copies.write_here(type_id, payload);
                    self.backlog.pass();
                }
                // So that it is told exactly where the gap is.
                Past::Gap(_) if !is_first => break,
                Past::Gap(count) => {
                    self.backlog.pass();
                    // The ring has all from the join on.
                    let count = count
                        .map(|count| count.min(self.join_sequence().map_or(count, |join| join - sequence)));
                    self.missed += count.unwrap_or(0);
                    self.sequence_offset = (sequence + count.unwrap_or(0)).wrapping_sub(passed);
                    let count = count.map_or("an unknown number of".into(), |count| count.to_string());
                    let message = format!(
                        "the recording lacks {count} message(s) from sequence {sequence} on\n  receive again to go on without them"
                    );
                    self.gap = self.is_lossless.then(|| Error::corrupt(message));
                }
                Past::CaughtUp => {
                    if self.joined.is_some() || !self.try_join(member)? {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// It must not join before the ring has come as far as the backlog.
    fn try_join(&mut self, member: &Member) -> Result<bool> {
        let (channel, control) = (&member.channel, member.channel.broadcast_control());
        let latest = control.latest().map_err(|damage| channel.damaged(damage))?;
        if self.backlog.base() + latest.sequence + u64::from(latest.is_message) >= self.backlog.sequence() {
            let joined = control.join(member.peer.token(), self.is_lossless, false);
            self.joined = Some(joined.map_err(|damage| channel.damaged(damage))?);
        }
        Ok(self.joined.is_some())
    }
}

/// Makes the channel know a recorded type, so that the receiver's own checks cover it.
fn check_layout(member: &Member, layout: &Description) -> Result<()> {
    match member.types.key_of(layout.id()) {
        None => member.types.register_forwarded(layout),
        Some(key) if key == layout.key => Ok(()),
        Some(key) => Err(member.channel.segment.place().mismatch(format_args!(
            "knows type {} as {}, and it was recorded as {}\n  catch up from a later sequence",
            layout.id(),
            member.types.text(key).escape_debug(),
            layout.text.escape_debug(),
        ))),
    }
}
