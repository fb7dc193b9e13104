//! This rank's ends of the lanes to and from other ranks. Each is opened when it is first used.

use super::membership::Membership;
use crate::Result;
use crate::protocol::spsc::layout::lane::TRAILER_BYTES;
use crate::protocol::spsc::{Lane, LaneFlow, Reader, Writer};

/// Both lists are by the other rank's slot.
pub(super) struct Lanes {
    writers: Vec<Option<Writer<LaneFlow>>>,
    readers: Vec<Option<Reader>>,
    /// The index of the first of this set of lanes.
    first: usize,
}

impl Lanes {
    pub fn new(slots: usize, first: usize) -> Self {
        Self {
            first,
            writers: (0..slots).map(|_| None).collect(),
            readers: (0..slots).map(|_| None).collect(),
        }
    }

    #[inline]
    pub fn writer(&mut self, members: &Membership, to: usize) -> Result<&mut Writer<LaneFlow>> {
        match &mut self.writers[members.slots[to]] {
            Some(writer) => Ok(writer),
            empty => {
                let writer = lane(members, self.first, members.rank, to)?
                    .writer(members.peer.token(), members.event.clone());
                Ok(empty.insert(writer.map_err(|damage| members.segment.corrupt(damage))?))
            }
        }
    }

    #[inline]
    pub fn reader(&mut self, members: &Membership, from: usize) -> Result<&mut Reader> {
        match &mut self.readers[members.slots[from]] {
            Some(reader) => Ok(reader),
            empty => {
                let reader = lane(members, self.first, from, members.rank)?.reader(members.peer.token());
                Ok(empty.insert(reader.map_err(|damage| members.segment.corrupt(damage))?))
            }
        }
    }
}

fn lane(members: &Membership, first: usize, from: usize, to: usize) -> Result<Lane> {
    let (from, to) = (members.slots[from], members.slots[to]);
    let offset = members.geometry.lane(first + from * members.geometry.size + to);
    let bytes = members.geometry.lane_capacity() + TRAILER_BYTES;
    members.segment.allocate(offset, bytes)?;
    let region = members.segment.region().part(offset, bytes);
    region.prefault();
    Ok(Lane::new(&region, from, to))
}
