//! A lane's end for a Java or C program.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::member::Member;
use crate::protocol::spsc::layout::lane::ROOM;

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
    member: Arc<Member>,
    path: PathBuf,
    offset: u64,
}

impl ExternalLane {
    /// Hands the member's place over. `sender` is the slot whose lane it uses.
    pub(super) fn new(member: Arc<Member>, sender: usize) -> Self {
        member.peer.hand_over();
        let (geometry, path) = (&member.channel.rings().geometry, member.channel.segment.place().path());
        Self { offset: geometry.ring(geometry.rings_of(sender).start) as u64, path, member }
    }

    /// The segment's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where the lane starts in the file: a multiple of 4,096. Where pages are larger, map from the page before.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The length of the lane's data and Agrona's trailer.
    pub fn bytes(&self) -> usize {
        self.member.channel.rings().geometry.capacity + ROOM
    }

    /// Closes the place. The other program must have finished with the lane.
    pub fn close(self) {
        self.member.peer.take_back();
    }
}

impl std::fmt::Debug for ExternalLane {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ExternalLane at {} of {:?}", self.offset, self.path)
    }
}
