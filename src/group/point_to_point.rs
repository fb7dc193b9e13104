//! Messages between two ranks. Each ordered pair has a lane, on which a message travels in parts.

use zerocopy::{FromBytes, IntoBytes};

use super::Group;
use super::lanes::Lanes;
use super::layout::{Envelope, Operation};
use super::membership::Membership;
use crate::segment::Types;
use crate::wait::{Deadline, Poll};
use crate::{Error, Message, Result};

const TYPE_ID: i32 = 1;

/// How far one message has got.
#[derive(Clone, Copy, PartialEq)]
enum Transferred {
    Waiting,
    Moved(usize),
    Done,
}

impl Transferred {
    fn bytes(self) -> usize {
        if let Self::Moved(bytes) = self { bytes } else { 0 }
    }

    fn after(self, bytes: usize, total: usize) -> Self {
        if self.bytes() + bytes == total { Self::Done } else { Self::Moved(self.bytes() + bytes) }
    }
}

struct Outgoing<'a> {
    to: usize,
    bytes: &'a [u8],
    moved: Transferred,
}

impl Outgoing<'_> {
    /// Sends the next part, if there is room.
    fn advance(&mut self, lanes: &mut Lanes, members: &Membership, element: u64) -> Result<()> {
        let writer = lanes.writer(members, self.to)?;
        let rest = &self.bytes[self.moved.bytes()..];
        let part = &rest[..rest.len().min(members.geometry.lane_capacity() / 8)];
        let bytes = size_of::<Envelope>() + part.len();
        if (writer.fits(bytes, 8) || writer.make_room(bytes, 8)?)
            && let Some(mut record) = writer.reserve(TYPE_ID, bytes, 8)
        {
            let envelope = Envelope { epoch: members.epoch, element, bytes: self.bytes.len() as u64 };
            record[..size_of::<Envelope>()].copy_from_slice(envelope.as_bytes());
            record[size_of::<Envelope>()..].copy_from_slice(part);
            record.commit(bytes);
            self.moved = self.moved.after(part.len(), self.bytes.len());
        }
        Ok(())
    }
}

enum Target<'a, T> {
    Slice(&'a mut [T]),
    Vec(&'a mut Vec<T>),
}

struct Incoming<'a, T> {
    from: usize,
    target: Target<'a, T>,
    moved: Transferred,
}

impl<T: Message> Incoming<'_, T> {
    /// Receives the next part, if it has come. Those from before a regroup are dropped.
    fn advance(&mut self, lanes: &mut Lanes, members: &Membership, types: &Types) -> Result<()> {
        let corrupt = |damage| members.segment.corrupt(damage);
        let reader = lanes.reader(members, self.from)?;
        while let Some(record) = reader.seek().map_err(corrupt)? {
            let misfit = || members.segment.corrupt("a part of a message does not fit the whole");
            let payload =
                reader.view::<[u8]>(record).and_then(|payload| Envelope::read_from_prefix(payload).ok());
            let (envelope, part) = payload.ok_or_else(misfit)?;
            let is_current = envelope.epoch == members.epoch;
            if is_current {
                let start = self.moved.bytes();
                let target = self.target(&envelope, members, types)?;
                let total = target.len();
                target.get_mut(start..start + part.len()).ok_or_else(misfit)?.copy_from_slice(part);
                self.moved = self.moved.after(part.len(), total);
            }
            reader.pass(record);
            reader.release();
            members.event.notify();
            if is_current {
                break;
            }
        }
        Ok(())
    }

    fn target(&mut self, envelope: &Envelope, members: &Membership, types: &Types) -> Result<&mut [u8]> {
        let (Envelope { element, bytes, .. }, from) = (*envelope, self.from);
        let count = bytes as usize / size_of::<T>();
        let target = match &mut self.target {
            Target::Slice(slice) => &mut **slice,
            Target::Vec(vec) => {
                if element == T::TYPE.key()
                    && T::extend_vec_zeroed(vec, count.saturating_sub(vec.len())).is_err()
                {
                    return Err(Error::no_space(format!(
                        "this process has no memory for {bytes} bytes from rank {from}"
                    )));
                }
                &mut vec[..]
            }
        };
        if (element, bytes) != (T::TYPE.key(), size_of_val(target) as u64) {
            return Err(Error::wrong_type(format!(
                "rank {from} of {} sent {bytes} bytes of {}, and rank {} asked for {} bytes of {}",
                members.segment.place(),
                types.text(element).escape_debug(),
                members.rank,
                size_of_val(target),
                T::TYPE,
            )));
        }
        Ok(target.as_mut_bytes())
    }
}

impl Group {
    /// Sends to one rank, in order, and apart from all collectives. It returns once the last of `data` is in the
    /// pair's lane, which holds a quarter of the group's capacity and at most 256 KiB.
    pub fn send<T: Message>(&mut self, to: usize, data: &[T]) -> Result<()> {
        self.exchange(Some((to, data)), None)
    }

    /// Receives the next message from one rank. If it has another type or length, the error is
    /// [`Error::WrongType`], and it stays where it is. A timeout before its first byte leaves the group usable.
    pub fn recv<T: Message>(&mut self, from: usize, into: &mut [T]) -> Result<()> {
        self.exchange(None, Some((from, Target::Slice(into))))
    }

    /// As [`recv`](Self::recv), for a message of any length.
    pub fn recv_vec<T: Message>(&mut self, from: usize) -> Result<Vec<T>> {
        let mut elements = Vec::new();
        self.exchange(None, Some((from, Target::Vec(&mut elements)))).map(|()| elements)
    }

    /// Sends and receives at once, so that ranks in a ring cannot block each other. If it fails, its own
    /// message may have gone.
    pub fn send_recv<T: Message>(
        &mut self,
        to: usize,
        data: &[T],
        from: usize,
        into: &mut [T],
    ) -> Result<()> {
        self.exchange(Some((to, data)), Some((from, Target::Slice(into))))
    }

    fn exchange<T: Message>(
        &mut self,
        send: Option<(usize, &[T])>,
        receive: Option<(usize, Target<'_, T>)>,
    ) -> Result<()> {
        self.admit()?;
        let (element, rank) = (self.key::<T>(), self.rank());
        let start = |is_wanted: bool| if is_wanted { Transferred::Waiting } else { Transferred::Done };
        let (sending, receiving) = (start(send.is_some()), start(receive.is_some()));
        let ((to, data), (from, target)) =
            (send.unwrap_or((rank, &[])), receive.unwrap_or((rank, Target::Slice(&mut []))));
        self.members.check_rank(to).and(self.members.check_rank(from))?;
        if self.members.is_out(to) {
            return Err(self.members.blame(&[to]));
        }
        let mut outgoing = Outgoing { to, bytes: data.as_bytes(), moved: sending };
        let mut incoming = Incoming { from, target, moved: receiving };
        let mut done = Ok(());
        while done.is_ok() && [outgoing.moved, incoming.moved] != [Transferred::Done; 2] {
            done = self.advance(&mut outgoing, &mut incoming, element);
        }
        self.members.show_operation(None);
        // Half a message would garble the next one on its lane, if the rank at its other end goes on.
        let is_cut_short = |moved, rank| matches!(moved, Transferred::Moved(_)) && !self.members.is_out(rank);
        if matches!(done, Err(Error::Cancelled))
            || is_cut_short(outgoing.moved, to)
            || is_cut_short(incoming.moved, from)
        {
            self.give_up(Vec::new());
        }
        done
    }

    /// Waits until a part of either message has moved.
    fn advance<T: Message>(
        &mut self,
        outgoing: &mut Outgoing<'_>,
        incoming: &mut Incoming<'_, T>,
        element: u64,
    ) -> Result<()> {
        let Self { members, lanes, waiter, types, .. } = self;
        let before = [outgoing.moved, incoming.moved];
        let ends = [(Operation::Send, outgoing.to), (Operation::Recv, incoming.from)];
        let awaited = || {
            ends.into_iter().zip(before).filter(|(_, moved)| *moved != Transferred::Done).map(|(end, _)| end)
        };
        let (operation, late) = awaited().next_back().expect("one is not done");
        members.show_operation(Some((operation, late)));
        let moved = waiter.until(self.deadline, |poll| {
            members.check_peers(poll)?;
            // Asked first, since what a rank sent before it went still counts.
            let out = awaited().map(|end| end.1).find(|&rank| poll != Poll::Quick && members.is_out(rank));
            if incoming.moved != Transferred::Done {
                incoming.advance(lanes, members, types)?;
            }
            if outgoing.moved != Transferred::Done {
                outgoing.advance(lanes, members, element)?;
            }
            match out {
                _ if [outgoing.moved, incoming.moved] != before => Ok(Some(())),
                Some(rank) => Err(members.blame(&[rank])),
                None => Ok(None),
            }
        })?;
        match (moved, self.deadline) {
            (None, Deadline::After(timeout)) => Err(members.timed_out(timeout, operation, &[late])),
            _ => Ok(()),
        }
    }
}
