//! A lane's end for a Java or C program.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::member::{Channel, Member};
use crate::protocol::spsc::layout::lane::ROOM;
use crate::segment::layout::{State, Status};
use crate::wait::{Deadline, retry};
use crate::{Error, Result};

const STUCK: std::time::Duration = std::time::Duration::from_millis(200);

/// A place on a [`Queue`](crate::Queue) that is kept for a program that uses Agrona's
/// `OneToOneRingBuffer` or Aeron's `aeron_spsc_rb`. That program maps [`bytes`](Self::bytes) at
/// [`offset`](Self::offset) of [`path`](Self::path).
///
/// It holds no lock and wakes nobody. So its death goes unnoticed, and a sleeping ringshard peer sees
/// its progress only after up to 16 ms. The place, and the queue, stay until [`close`](Self::close).
///
/// ```
/// let lane = ringshard::Queue::named("doc-external").capacity(1 << 16).external_sender()?;
/// assert_eq!(lane.bytes(), (1 << 16) + 768);
/// lane.close();
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct ExternalLane {
    channel: Channel,
    slot: usize,
    state: State,
    /// The slot whose lane it uses.
    sender: usize,
    path: PathBuf,
}

impl ExternalLane {
    /// Hands the member's place over.
    pub(super) fn new(member: Arc<Member>) -> Self {
        member.peer.hand_over();
        Self::at(member.channel.clone(), member.peer.slot())
    }

    fn at(channel: Channel, slot: usize) -> Self {
        let senders = channel.geometry.sender_slots();
        let sender = if senders.contains(&slot) { slot } else { senders.start };
        Self {
            slot,
            state: channel.segment.state(slot),
            sender,
            path: channel.segment.place().path(),
            channel,
        }
    }

    pub(super) fn all(channel: &Channel) -> Result<Vec<Self>> {
        let slots = (0..channel.geometry.slots())
            .filter(|slot| channel.segment.state(*slot).status() == Status::External);
        slots.map(|slot| channel.map_rings().map(|_| Self::at(channel.clone(), slot))).collect()
    }

    /// The number of its place, as `ringshard inspect` shows it.
    pub fn slot(&self) -> usize {
        self.slot
    }

    /// Whether the other program writes the lane.
    pub fn is_sender(&self) -> bool {
        self.slot == self.sender
    }

    /// The segment's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where the lane starts in the file: a multiple of 4,096. Where pages are larger, map from the page before.
    pub fn offset(&self) -> u64 {
        let geometry = &self.channel.rings().geometry;
        geometry.ring(geometry.rings_of(self.sender).start) as u64
    }

    /// The length of the lane's data and Agrona's trailer.
    pub fn bytes(&self) -> usize {
        self.channel.rings().geometry.capacity + ROOM
    }

    /// Drops the message that a sender was writing when it died, which would hold up all later ones. Returns whether there was one.
    ///
    /// Call it before that sender's successor starts. Later, it would also drop a message that the successor leaves unfinished for 200 ms; and
    /// after a death inside `write`, which leaves no length, all that the successor has sent.
    pub fn recover(&self) -> Result<bool> {
        if !self.channel.segment.origin().is_here() {
            return Err(Error::Forked);
        }
        let is_external = self.is_sender() && self.channel.segment.state(self.slot) == self.state;
        if !is_external {
            return Ok(false);
        }
        let (lane, damaged) = (self.channel.lane(self.sender), |damage| self.channel.damaged(damage));
        let mut has_dropped = false;
        while let Some(found) = lane.unfinished().map_err(damaged)? {
            // A successor's message is soon finished.
            let has_moved = retry(Deadline::After(STUCK), || {
                Ok((lane.unfinished().map_err(damaged)? != Some(found)).then_some(()))
            })?;
            if has_moved.is_some() {
                break;
            }
            lane.drop_unfinished(found).map_err(damaged)?;
            has_dropped = true;
        }
        Ok(has_dropped)
    }

    /// Closes the place. The other program must have finished with the lane.
    pub fn close(self) {
        // What follows an unfinished message is then still delivered.
        let _ = self.recover();
        self.channel.segment.close_external(self.slot, self.state);
    }
}

impl std::fmt::Debug for ExternalLane {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ExternalLane at {} of {:?}", self.offset(), self.path)
    }
}
