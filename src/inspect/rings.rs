//! Reads the positions of a channel's rings.

use std::ops::Range;

use super::site::Site;
use super::{Cursor, Inspector, Peer, Ring};
use crate::channel::layout::{Geometry, RECORDER_HEAD, STAMPS};
use crate::message::record::{Header, PADDING};
use crate::protocol::broadcast::layout::{self as broadcast, Admits};
use crate::protocol::claims::layout::{Holder, TASK_SPAN, TaskState};
use crate::protocol::spsc::layout::{BLOCK_BYTES, cursor, lane, room};
use crate::segment::Kind;
use crate::{Error, PeerState, Result};

impl Site {
    fn cursor(&self, file: &Inspector, offset: usize, readers: Range<usize>) -> Result<Cursor> {
        let (words, head): ([u64; 5], _) = (file.read(offset)?, self.position(file, offset + cursor::HEAD)?);
        let is_gated = || {
            Ok::<_, Error>(file.read::<u64>(self.control + broadcast::ADMITS)? != Admits::LossyOnly as u64)
        };
        Ok(Cursor {
            readers,
            head,
            missed: words[cursor::MISSED / 8],
            holder: self.holder(file, head)?,
            lag_bytes: 0,
            oldest_unread_s: None,
            released: words[cursor::RELEASED / 8],
            kept: words[cursor::KEPT / 8],
            is_lossless: !self.is_broadcast || words[cursor::LOSSLESS / 8] & 1 == 1 && is_gated()?,
        })
    }

    /// The slot of the receiver that has the first task from `position` on.
    fn holder(&self, file: &Inspector, mut position: u64) -> Result<Option<usize>> {
        let Some(task_states) = self.task_states else { return Ok(None) };
        // One padding may end a lap, and one align the task.
        for _ in 0..2 {
            let header = Header(file.read(self.offset(position))?);
            position +=
                if header.is_ready() && header.type_id() == PADDING { header.stride() as u64 } else { 0 };
        }
        Ok(
            match TaskState::unpack(
                file.read(task_states + position as usize % self.capacity / TASK_SPAN * 8)?,
            ) {
                TaskState::Taken { holder, .. } => holder.map(Holder::slot),
                TaskState::Done(_) => None,
            },
        )
    }
}

/// `taken` has the slots that have ever had a peer. The other rings are holes.
pub(super) fn read(
    file: &Inspector,
    geometry: &Geometry,
    taken: &[usize],
    peers: &[Peer],
    is_recorded: bool,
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
            let age_at = file.ages(data + capacity + STAMPS)?;
            for cursor in &mut cursors {
                cursor.lag_bytes = tail.saturating_sub(cursor.head);
                cursor.oldest_unread_s = age_at(cursor.head).filter(|_| cursor.lag_bytes > 0);
            }
            let recorded =
                is_recorded.then(|| file.read::<u64>(data + capacity + RECORDER_HEAD)).transpose()?;
            if !is_broadcast {
                site.check_lag(file, cursors[0].lag_bytes)?;
            }
            let messages = match is_broadcast {
                true => site.latest(file).map(|mark| mark.sequence.wrapping_add(mark.is_message.into()))?,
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
                is_full: is_full || recorded.is_some_and(|head| head < wanted),
                recorder_lag_bytes: recorded.map(|head| tail.saturating_sub(head)),
                cursors,
                site,
            });
        }
    }
    Ok(rings)
}
