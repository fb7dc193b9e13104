//! Reads the positions of a channel's rings.

use std::ops::Range;

use super::{Cursor, Inspector, Peer, Ring};
use crate::channel::layout::Geometry;
use crate::message::record::{Header, PADDING};
use crate::protocol::broadcast::layout as broadcast;
use crate::protocol::broadcast::layout::Latest;
use crate::protocol::spsc::layout::{BLOCK_BYTES, MAX_POSITION, cursor, lane, room};
use crate::segment::Kind;
use crate::{PeerState, Result};

/// Where a ring lies in the file.
#[derive(Clone, Copy, Debug)]
pub(super) struct Site {
    pub data: usize,
    pub capacity: usize,
    /// A broadcast's control, or else a lane's trailer.
    control: usize,
    is_broadcast: bool,
    /// Agrona's readers zero what they release.
    is_wiped: bool,
    /// Agrona's writers move the tail before they commit.
    pub has_early_tail: bool,
    pub task_states: Option<usize>,
}

impl Site {
    /// A lane that only ringshard uses.
    pub fn lane(data: usize, capacity: usize) -> Self {
        let control = data + capacity;
        Self {
            data,
            capacity,
            control,
            is_broadcast: false,
            is_wiped: false,
            has_early_tail: false,
            task_states: None,
        }
    }

    /// The bytes that a lane's reader has yet to release.
    pub fn lag(&self, file: &Inspector) -> Result<u64> {
        self.check_head(file)?;
        let (tail, _) = self.tail(file)?;
        self.check_lag(file, tail.saturating_sub(self.position(file, self.control + lane::CURSOR)?))
    }

    fn check_lag(&self, file: &Inspector, bytes: u64) -> Result<u64> {
        if bytes <= self.capacity as u64 {
            return Ok(bytes);
        }
        let offset = self.control + lane::TAIL;
        Err(file.corrupt(format_args!("the tail at offset {offset} is over a ring ahead of the head")))
    }

    pub fn offset(&self, position: u64) -> usize {
        self.data + position as usize % self.capacity
    }

    fn position(&self, file: &Inspector, offset: usize) -> Result<u64> {
        match file.read::<u64>(offset)? {
            position if position.is_multiple_of(8) && position < MAX_POSITION => Ok(position),
            position => Err(file.corrupt(format_args!("{position} at offset {offset} cannot be a position"))),
        }
    }

    /// What lies before this position may have been overwritten by now.
    pub fn intact_from(&self, file: &Inspector) -> Result<u64> {
        if self.is_broadcast {
            return Ok(self
                .position(file, self.control + broadcast::TAIL_INTENT)?
                .saturating_sub(self.capacity as u64));
        }
        self.position(file, self.control + if self.is_wiped { lane::CURSOR } else { lane::HEAD_CACHE })
    }

    fn mark(&self, file: &Inspector) -> Result<Latest> {
        let tail_intent = self.position(file, self.control + broadcast::TAIL_INTENT)?;
        let mark = Latest::unpack(
            file.read(self.control + broadcast::LATEST)?,
            tail_intent,
            file.read(self.control + broadcast::SENT)?,
        );
        if mark.position < MAX_POSITION {
            Ok(mark)
        } else {
            Err(file.corrupt(format_args!("the mark at offset {} is no position", self.control)))
        }
    }

    /// Where the committed records end, and whether a claim is open there.
    pub fn tail(&self, file: &Inspector) -> Result<(u64, bool)> {
        let mut tail = if self.is_broadcast {
            self.mark(file)?.position
        } else {
            self.position(file, self.control + lane::TAIL)?
        };
        // Both are hints, which a message or two and their padding may have passed.
        for _ in 0..6 {
            let header = Header(file.read(self.offset(tail))?);
            if !header.is_ready()
                || !header.is_valid(self.data + self.capacity - self.offset(tail))
                || self.intact_from(file)? > tail
            {
                return Ok((tail, header.length() < 0 && header.type_id() != PADDING));
            }
            tail += header.stride() as u64;
        }
        Ok((tail, false))
    }

    /// A lane's head lies between its cache and the tail. Peers move on, so they are read in that order.
    fn check_head(&self, file: &Inspector) -> Result<()> {
        let (cache, offset) = (self.intact_from(file)?, self.control + lane::CURSOR);
        let head = self.position(file, offset)?;
        // The tail's word leaves out the latest message and padding.
        let most = self.position(file, self.control + lane::TAIL)? + 4 * self.capacity as u64;
        if (cache..=most).contains(&head) {
            return Ok(());
        }
        Err(file
            .corrupt(format_args!("the head at offset {offset} is behind its cache, or ahead of the tail")))
    }

    fn cursor(&self, file: &Inspector, offset: usize, readers: Range<usize>) -> Result<Cursor> {
        let words: [u64; 4] = file.read(offset)?;
        Ok(Cursor {
            readers,
            head: self.position(file, offset + cursor::HEAD)?,
            lag_bytes: 0,
            released: words[cursor::RELEASED / 8],
            kept: words[cursor::KEPT / 8],
            is_lossless: !self.is_broadcast || words[cursor::LOSSLESS / 8] & 1 == 1,
        })
    }
}

/// `taken` has the slots that have ever had a peer. The other rings are holes.
pub(super) fn read(
    file: &Inspector,
    geometry: &Geometry,
    taken: &[usize],
    peers: &[Peer],
) -> Result<Vec<Ring>> {
    let (senders, receivers) = (geometry.sender_slots(), geometry.receiver_slots());
    let is_broadcast = geometry.kind == Kind::Broadcast;
    let is_external = |slot| peers.iter().any(|peer| peer.slot == slot && peer.state == PeerState::External);
    let is_wiped = is_external(receivers.start);
    let mut rings = Vec::new();
    for &sender in taken.iter().filter(|slot| senders.contains(slot)) {
        for (is_reply, index) in [false, true].into_iter().zip(geometry.rings_of(sender)) {
            let (data, capacity) = (geometry.ring(index), geometry.capacity);
            let control = if is_broadcast { geometry.broadcast_control().0 } else { data + capacity };
            let task_states = (geometry.kind == Kind::WorkQueue).then(|| geometry.task_states(index).0);
            let has_early_tail = is_external(sender);
            let site = Site { data, capacity, control, is_broadcast, is_wiped, has_early_tail, task_states };
            let (writer, readers) =
                if is_reply { (receivers.start, sender..sender + 1) } else { (sender, receivers.clone()) };

            if !is_broadcast {
                site.check_head(file)?;
            }
            // The tail comes first, so that a lag is never more than it has been.
            let (tail, has_open_claim) = site.tail(file)?;
            let mut cursors = if is_broadcast {
                let slots = peers.iter().map(|peer| peer.slot).filter(|slot| readers.contains(slot));
                let offset = |slot| control + broadcast::CURSORS + (slot - readers.start) * BLOCK_BYTES;
                slots.map(|slot| site.cursor(file, offset(slot), slot..slot + 1)).collect::<Result<_>>()?
            } else {
                vec![site.cursor(file, control + lane::CURSOR, readers)?]
            };
            cursors.iter_mut().for_each(|cursor| cursor.lag_bytes = tail.saturating_sub(cursor.head));
            if !is_broadcast {
                site.check_lag(file, cursors[0].lag_bytes)?;
            }
            let messages = match is_broadcast {
                true => site.mark(file).map(|mark| mark.sequence.wrapping_add(mark.is_message.into()))?,
                false => cursors[0].released,
            };
            let wanted: u64 =
                file.read(control + room::WANTED + if is_broadcast { broadcast::ROOM } else { lane::ROOM })?;
            let is_full = cursors.iter().any(|cursor| cursor.is_lossless && cursor.head < wanted);
            rings.push(Ring {
                index,
                writer,
                capacity_bytes: capacity as u64,
                tail,
                messages,
                has_open_claim,
                is_full,
                cursors,
                site,
            });
        }
    }
    Ok(rings)
}
