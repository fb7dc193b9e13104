//! Reads what each member of a group is doing, and whom it waits for.

use super::{Inspector, Rank, Snapshot};
use crate::Result;
use crate::group::layout::{Geometry, Heading, MAX_ID_BYTES, Operation, card};
use crate::ring::layout::{accord, cursor, lane, sheet};
use crate::segment::layout::MISFIT;

/// One slot's words.
struct Member {
    card: [u64; card::BYTES / 8],
    declared: u64,
    /// The last that it posted.
    step: u64,
    heading: Heading,
}

impl Member {
    fn read(file: &Inspector, geometry: &Geometry, slot: usize) -> Result<Self> {
        let sheet = |parity: usize| geometry.sheets().0 + (2 * slot + parity) * geometry.sheet_bytes();
        let [even, odd] = [0, 1].map(|parity| file.read::<u64>(sheet(parity) + sheet::STEP));
        let step = even?.max(odd?);
        Ok(Self {
            step,
            heading: file.read(sheet(step as usize & 1) + sheet::HEADING)?,
            card: file.read(geometry.card(slot))?,
            declared: file.read(geometry.accord().0 + accord::record(slot) + accord::DECLARED)?,
        })
    }

    fn word(&self, offset: usize) -> u64 {
        self.card[offset / 8]
    }

    fn id(&self) -> String {
        let text = &zerocopy::IntoBytes::as_bytes(&self.card)[card::ID + 8..];
        String::from_utf8_lossy(&text[..(self.word(card::ID) as usize).min(MAX_ID_BYTES)]).into_owned()
    }
}

/// The slot of each rank, by the last verdict. A member's own card lags while it is stopped in a regroup.
fn slots(file: &Inspector, geometry: &Geometry) -> Result<Vec<usize>> {
    let start = geometry.accord().0;
    let bits: [u64; accord::MAX_SLOTS / 64] = match accord::unpack(file.read(start + accord::DECISION)?) {
        (0, _) => [u64::MAX; _],
        (_, winner) if winner < geometry.size => {
            file.read(start + accord::record(winner) + accord::MEMBERS)?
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
        let has_given_up = member.word(card::GAVE_UP) > member.word(card::EPOCH);
        let other = (member.word(card::ERRAND) >> 8) as usize;
        let errand = Operation::from_code(member.word(card::ERRAND) as u32 & 0xff);
        let [tail, head] = match errand.filter(|_| other < geometry.size) {
            Some(Operation::Send) => positions(file, &geometry, slot, other)?,
            Some(Operation::Recv) => positions(file, &geometry, other, slot)?,
            _ => [0; 2],
        };
        let (operation, waits_for) = match errand {
            Some(Operation::Regroup) => (
                Some("regroup".into()),
                those(&|other| is_alive(other) && members[other].declared < member.declared),
            ),
            Some(errand) => (Some(errand.to_string()), those(&|slot| slot == other)),
            None if member.step > member.word(card::LEFT_AT) && !has_given_up => {
                let element =
                    segment.types.iter().find(|info| info.id == (member.heading.element >> 32) as i32);
                let call = member.heading.describe(element.map_or("?", |info| &info.layout));
                (Some(call.to_string()), those(&|other| members[other].step < member.step))
            }
            None => (None, Vec::new()),
        };
        Ok(Rank {
            slot,
            rank: slots.iter().position(|one| *one == slot),
            id: taken.contains(&slot).then(|| member.id()),
            completed: member.word(card::COMPLETED),
            operation,
            has_given_up,
            waits_for: if is_alive(slot) { waits_for } else { Vec::new() },
            progress: [member.step, tail, head],
        })
    };
    members.iter().enumerate().map(rank).collect()
}
