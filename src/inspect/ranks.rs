//! Reads what each member of a group is doing, and whom it waits for.

use super::{Inspector, Rank, Snapshot};
use crate::Result;
use crate::group::layout::{Geometry, MAX_ID_BYTES, Operation, StepHeader, control};
use crate::protocol::barrier::layout as step_buffer;
use crate::protocol::consensus::layout as consensus;
use crate::protocol::spsc::layout::{cursor, lane};
use crate::segment::layout::MISFIT;

/// One slot's words.
struct Member {
    control: [u64; control::BYTES / 8],
    declared: u64,
    /// The last that it posted.
    step: u64,
    header: StepHeader,
}

impl Member {
    fn read(file: &Inspector, geometry: &Geometry, slot: usize) -> Result<Self> {
        let step_buffer =
            |parity: usize| geometry.step_buffers().0 + (2 * slot + parity) * geometry.step_buffer_bytes();
        let [even, odd] = [0, 1].map(|parity| file.read::<u64>(step_buffer(parity) + step_buffer::STEP));
        let step = even?.max(odd?);
        Ok(Self {
            step,
            header: file.read(step_buffer(step as usize & 1) + step_buffer::HEADER)?,
            control: file.read(geometry.control(slot))?,
            declared: file.read(geometry.consensus().0 + consensus::record(slot) + consensus::DECLARED)?,
        })
    }

    fn word(&self, offset: usize) -> u64 {
        self.control[offset / 8]
    }

    fn id(&self) -> String {
        let text = &zerocopy::IntoBytes::as_bytes(&self.control)[control::ID + 8..];
        String::from_utf8_lossy(&text[..(self.word(control::ID) as usize).min(MAX_ID_BYTES)]).into_owned()
    }
}

/// The slot of each rank, by the last decision. A member's own control block lags while it is stopped in a regroup.
fn slots(file: &Inspector, geometry: &Geometry) -> Result<Vec<usize>> {
    let start = geometry.consensus().0;
    let bits: [u64; consensus::MAX_SLOTS / 64] =
        match consensus::unpack(file.read(start + consensus::DECISION)?) {
            (0, _) => [u64::MAX; _],
            (_, winner) if winner < geometry.size => {
                file.read(start + consensus::record(winner) + consensus::PROPOSED_MEMBERS)?
            }
            (_, winner) => {
                return Err(file.corrupt(format_args!("the decision at offset {start} names slot {winner}")));
            }
        };
    Ok((0..geometry.size).filter(|slot| bits[slot / 64] >> (slot % 64) & 1 == 1).collect())
}

/// The tail and head of the lane between two slots.
fn positions(file: &Inspector, geometry: &Geometry, from: usize, to: usize) -> Result<[u64; 2]> {
    let trailer = geometry.lane(from * geometry.size + to) + geometry.lane_capacity();
    Ok([file.read(trailer + lane::TAIL)?, file.read(trailer + lane::CURSOR + cursor::HEAD)?])
}

/// `taken` has the slots that anyone has joined.
pub(super) fn read(file: &Inspector, taken: &[usize], segment: &Snapshot) -> Result<Vec<Rank>> {
    let geometry = Geometry::of(&file.header).ok_or_else(|| file.corrupt(MISFIT))?;
    let members: Vec<_> =
        (0..geometry.size).map(|slot| Member::read(file, &geometry, slot)).collect::<Result<_>>()?;
    let slots = slots(file, &geometry)?;
    let is_alive = |slot| segment.peer(slot).is_some_and(|peer| peer.state != crate::PeerState::Dead);
    let those =
        |is_late: &dyn Fn(usize) -> bool| slots.iter().copied().filter(|slot| is_late(*slot)).collect();

    let rank = |(slot, member): (usize, &Member)| {
        let has_given_up = member.word(control::GAVE_UP) > member.word(control::EPOCH);
        let other = (member.word(control::OPERATION) >> 8) as usize;
        let current = Operation::from_code(member.word(control::OPERATION) as u32 & 0xff);
        let [tail, head] = match current.filter(|_| other < geometry.size) {
            Some(Operation::Send) => positions(file, &geometry, slot, other)?,
            Some(Operation::Recv) => positions(file, &geometry, other, slot)?,
            _ => [0; 2],
        };
        let (operation, waits_for) = match current {
            Some(Operation::Regroup) => (
                Some("regroup".into()),
                those(&|other| is_alive(other) && members[other].declared < member.declared),
            ),
            Some(current) => (Some(current.to_string()), those(&|slot| slot == other)),
            None if member.step > member.word(control::LEFT_AT) && !has_given_up => {
                let element =
                    segment.types.iter().find(|info| info.id == (member.header.element >> 32) as i32);
                let call = member.header.describe(element.map_or("?", |info| &info.layout));
                (Some(call.to_string()), those(&|other| members[other].step < member.step))
            }
            None => (None, Vec::new()),
        };
        Ok(Rank {
            slot,
            rank: slots.iter().position(|one| *one == slot),
            id: taken.contains(&slot).then(|| member.id()),
            completed: member.word(control::COMPLETED),
            operation,
            has_given_up,
            waits_for: if is_alive(slot) { waits_for } else { Vec::new() },
            progress: [member.step, tail, head],
        })
    };
    members.iter().enumerate().map(rank).collect()
}
