//! The handle for tagged messages.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::sorting::{Unexpected, end_of};
use super::stream::Streams;
use crate::group::Group;
use crate::group::layout::PartHeader;
use crate::group::membership::Membership;
use crate::segment::Types;
use crate::wait::{Canceller, Deadline, Poll, Wait, Waiter};
use crate::{Error, Message, Result};

/// How long a sender gives a receiver to make room, before it uses a file. That covers a wake-up.
const GRACE: Duration = Duration::from_micros(300);

/// A member's tagged messages, from [`Group::mailbox`]. A send never waits for its receive, and messages are received by
/// tag in any order. Those of one sender with one tag keep theirs.
///
/// It is apart from the collectives, and may be used on another thread. Its ranks stay as they joined, even after a
/// regroup. It ends with its group.
///
/// ```
/// use ringshard::group::Group;
///
/// let mut group = Group::named("doc-mailbox").join(1)?;
/// let mut mailbox = group.mailbox()?;
/// mailbox.send(0, 7, &[1.5_f32, 2.5])?;
/// mailbox.send(0, 8, b"first")?;
/// let (mut text, mut numbers) = ([0_u8; 16], [0_f32; 2]);
/// assert_eq!(mailbox.recv(None, 8, &mut text)?.bytes, 5);
/// assert_eq!(mailbox.recv(Some(0), 7, &mut numbers)?.from, 0);
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Mailbox {
    streams: Streams,
    /// The next two are by rank.
    unexpected: Vec<Unexpected>,
    outboxes: Vec<Outbox>,
    waiter: Waiter,
    deadline: Deadline,
    types: Types,
    /// Where the next search among all ranks starts, so that none is starved.
    next_source: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Outbox {
    Flowing,
    /// The last part went to a file, so the receiver is not worth waiting for.
    Spilling,
    /// A message was cut short, and would garble the next.
    Broken,
}

/// A message that has come to a [`Mailbox`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Arrival {
    /// The rank that sent it.
    pub from: usize,
    /// Its size.
    pub bytes: usize,
}

impl Group {
    /// This member's one [`Mailbox`], with the group's present timeout.
    pub fn mailbox(&mut self) -> Result<Mailbox> {
        self.admit_any()?;
        let members = self.members.as_joined();
        members.segment.require_version_2("tagged messages")?;
        if self.has_given_mailbox {
            return Err(Error::busy("a member has one mailbox, and this one's is taken".into()));
        }
        let size = members.slots.len();
        let mailbox = Mailbox {
            unexpected: (0..size).map(|_| Unexpected::default()).collect(),
            outboxes: vec![Outbox::Flowing; size],
            waiter: members.segment.waiter(members.event.clone(), Wait::Adaptive),
            deadline: self.deadline,
            types: Types::fixed(&members.segment),
            next_source: 0,
            streams: Streams::new(members)?,
        };
        self.has_given_mailbox = true;
        Ok(mailbox)
    }
}

impl Mailbox {
    /// Bounds each later wait. Nothing means no bound. With zero, a call that would wait gives [`Error::Empty`].
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.deadline = timeout.into();
    }

    /// A handle that ends this mailbox's waits for good, from another thread or a signal handler.
    pub fn canceller(&self) -> Canceller {
        self.waiter.canceller()
    }

    fn admit(&mut self, rank: Option<usize>) -> Result<()> {
        self.waiter.admit(self.deadline)?;
        let members = &self.streams.members;
        if members.is_gone(members.rank) {
            return Err(Error::Invalid(format!("this member has left {}", members.segment.place())));
        }
        rank.map_or(Ok(()), |rank| members.check_rank(rank))
    }

    /// Sends a copy of `data`. What the pair's lane cannot hold waits in a file in `$TMPDIR`. If it is cancelled
    /// meanwhile, the message goes whole or not at all.
    pub fn send<T: Message>(&mut self, to: usize, tag: u64, data: &[T]) -> Result<()> {
        self.admit(Some(to))?;
        if self.streams.members.is_gone(to) {
            return Err(self.streams.members.blame(&[to]));
        } else if self.outboxes[to] == Outbox::Broken {
            return Err(Error::Invalid(format!(
                "an earlier message to rank {to} failed half way, so no other can follow"
            )));
        }
        // The segment gets the description, for the receiver's error.
        let _ = self.types.check(&T::TYPE);
        let header = PartHeader { number: 0, tag, element: T::TYPE.key(), bytes: size_of_val(data) as u64 };
        let mut rest = data.as_bytes();
        loop {
            let (part, after) = rest.split_at(rest.len().min(self.streams.part_bytes()));
            let is_sent = self.send_on_lane(to, header, part);
            let is_first = rest.len() == size_of_val(data);
            if is_first && is_sent.is_err() {
                return is_sent.map(drop);
            } else if !matches!(is_sent, Ok(true)) {
                let spilled = self.streams.spill(to, header, rest);
                let is_cut_short = spilled.is_err() && !is_first;
                self.outboxes[to] = if is_cut_short { Outbox::Broken } else { Outbox::Spilling };
                return spilled.and(is_sent.map(drop));
            }
            self.outboxes[to] = Outbox::Flowing;
            if after.is_empty() {
                return Ok(());
            }
            rest = after;
        }
    }

    fn send_on_lane(&mut self, to: usize, header: PartHeader, part: &[u8]) -> Result<bool> {
        if self.streams.try_send(to, header, part)? {
            return Ok(true);
        }
        let poll = |_| Ok(self.streams.try_send(to, header, part)?.then_some(()));
        Ok(self.outboxes[to] == Outbox::Flowing && self.waiter.until(Deadline::After(GRACE), poll)?.is_some())
    }

    /// Waits for a message with this tag, from one rank or from any, and leaves it where it is. With none there, it fails
    /// once that rank has gone; or, for any rank, once one has died or all others have left.
    pub fn probe(&mut self, from: Option<usize>, tag: u64) -> Result<Arrival> {
        self.find(from, tag).map(|(from, header)| Arrival { from, bytes: header.bytes as usize })
    }

    fn find(&mut self, from: Option<usize>, tag: u64) -> Result<(usize, PartHeader)> {
        self.admit(from)?;
        let Self { streams, unexpected, waiter, .. } = self;
        let (size, first) = (unexpected.len(), from.unwrap_or(self.next_source));
        let sources = (first..first + from.map_or(size, |_| 1)).map(|rank| rank % size);
        let found = waiter.until(self.deadline, |poll| {
            // Asked first, since what a rank sent before it went still counts.
            let gone = gone(&streams.members, from, poll)?;
            for source in sources.clone() {
                if let Some(header) = unexpected[source].find(streams, source, tag)? {
                    return Ok(Some((source, header)));
                }
            }
            gone.map_or(Ok(None), |rank| Err(streams.members.blame(&[rank])))
        })?;
        found.ok_or_else(|| self.late(from, tag))
    }

    /// As [`probe`](Self::probe), and copies the message to the start of `into`. If it has another type or is longer, the
    /// error is [`Error::WrongType`]. After any error it stays where it is.
    pub fn recv<T: Message>(&mut self, from: Option<usize>, tag: u64, into: &mut [T]) -> Result<Arrival> {
        let (from, PartHeader { element, bytes, .. }) = self.find(from, tag)?;
        let room = size_of_val(into);
        let into = into.as_mut_bytes().get_mut(..bytes as usize).filter(|_| element == T::TYPE.key());
        let into = into.ok_or_else(|| {
            Error::wrong_type(format!(
                "rank {from} of {} sent {bytes} bytes of {} with the tag {tag}, and there is room for {room} bytes of {}",
                self.streams.members.segment.place(),
                self.types.text(element).escape_debug(),
                T::TYPE,
            ))
        })?;
        match self.unexpected[from].take_whole(tag) {
            Some(letter) => into.copy_from_slice(&letter.data),
            None => self.receive_arriving(from, tag, into)?,
        }
        self.next_source = (from + 1) % self.unexpected.len();
        Ok(Arrival { from, bytes: into.len() })
    }

    /// Copies the rest of a message straight from the stream.
    fn receive_arriving(&mut self, from: usize, tag: u64, into: &mut [u8]) -> Result<()> {
        let mut letter = self.unexpected[from].arriving.take().expect("it was just found");
        let mut filled = letter.data.len();
        into[..filled].copy_from_slice(&letter.data);
        loop {
            match self.receive_part(from, tag, filled, into) {
                Ok(end) if end == into.len() => return Ok(()),
                Ok(end) => filled = end,
                Err(error) => {
                    letter.data.extend(&into[letter.data.len()..filled]);
                    self.unexpected[from].arriving = Some(letter);
                    return Err(error);
                }
            }
        }
    }

    /// Returns where the part ends.
    fn receive_part(&mut self, from: usize, tag: u64, start: usize, into: &mut [u8]) -> Result<usize> {
        let streams = &mut self.streams;
        let part = self.waiter.until(self.deadline, |poll| {
            let gone = gone(&streams.members, Some(from), poll)?;
            match (streams.peek(from)?, gone) {
                (None, Some(rank)) => Err(streams.members.blame(&[rank])),
                (part, _) => Ok(part),
            }
        })?;
        let part = part.ok_or_else(|| self.late(Some(from), tag))?;
        let end = end_of(&self.streams, &part, start, into.len())?;
        self.streams.take(from, part, &mut into[start..end]).map(|()| end)
    }

    fn late(&self, from: Option<usize>, tag: u64) -> Error {
        let (Deadline::After(timeout), members) = (self.deadline, &self.streams.members) else {
            return Error::Empty;
        };
        let others =
            (0..members.slots.len()).filter(|rank| from.map_or(*rank != members.rank, |from| *rank == from));
        members.timed_out(timeout, format_args!("recv of the tag {tag}"), &Vec::from_iter(others))
    }
}

/// The rank to blame if no message is there.
fn gone(members: &Membership, from: Option<usize>, poll: Poll) -> Result<Option<usize>> {
    if poll == Poll::Quick {
        return Ok(None);
    }
    members.check_peers(poll)?;
    let mut others = (0..members.slots.len()).filter(|rank| *rank != members.rank);
    Ok(match from {
        Some(rank) => members.is_gone(rank).then_some(rank),
        None if others.clone().all(|rank| members.is_gone(rank)) => others.next(),
        None => others.find(|rank| members.is_dead(*rank)),
    })
}

impl std::fmt::Debug for Mailbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let members = &self.streams.members;
        write!(f, "Mailbox of rank {} in group {}", members.rank, members.segment.place())
    }
}
