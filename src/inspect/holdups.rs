//! Finds who holds up a group, from two snapshots of it.

use super::finding::resume;
use super::{Finding, Rank, Snapshot};
use crate::PeerState;

/// A rank that has not moved between the snapshots.
struct Stuck<'a> {
    rank: &'a Rank,
    call: &'a str,
    pid: u32,
    /// The slots that it waited for in both.
    on: Vec<usize>,
}

/// A finding for each member that others wait for, unless it only waits for a third; and one for a circle.
pub(super) fn find(before: &Snapshot, now: &Snapshot) -> Vec<Finding> {
    let all: Vec<_> =
        before.ranks.iter().zip(&now.ranks).filter_map(|(then, rank)| stuck(now, then, rank)).collect();
    let causes = now.ranks.iter().filter(|rank| all.iter().all(|stuck| stuck.rank.slot != rank.slot));
    causes.filter_map(|rank| late(now, rank, &all)).chain(deadlock(now, &all)).collect()
}

fn stuck<'a>(segment: &Snapshot, then: &Rank, rank: &'a Rank) -> Option<Stuck<'a>> {
    let (peer, call) = (segment.peer(rank.slot)?, rank.operation.as_deref()?);
    let on: Vec<_> = rank.waits_for.iter().copied().filter(|slot| then.waits_for.contains(slot)).collect();
    let has_moved = (then.progress, &then.operation) != (rank.progress, &rank.operation);
    let is_waiting = peer.state != PeerState::Stopped && !on.is_empty();
    (is_waiting && !has_moved).then_some(Stuck { rank, call, pid: peer.pid, on })
}

fn late(segment: &Snapshot, rank: &Rank, all: &[Stuck<'_>]) -> Option<Finding> {
    let mut waiting = all.iter().filter(|stuck| stuck.on.contains(&rank.slot));
    let first = waiting.next()?;
    let who = match waiting.count() {
        0 => format!("{} waits", first.rank),
        more => format!("{} and {more} more wait", first.rank),
    };
    // Those that wait for a rank that is gone find out by themselves.
    let (code, why, remedy) = match segment.peer(rank.slot) {
        None if rank.id.is_some() => return None,
        None => ("rank-absent", "has not joined".into(), "start it, with this name and folder".into()),
        Some(peer) => match (peer.state, peer.pid) {
            (PeerState::Dead, _) => return None,
            (PeerState::Stopped, pid) => ("rank-stopped", format!("is stopped (pid {pid})"), resume(peer)),
            (state, pid) => (
                "rank-late",
                format!("is {state} elsewhere after {} collective(s) (pid {pid})", rank.completed),
                if rank.has_given_up {
                    format!("a call has failed in pid {pid}: make it regroup, or end it")
                } else {
                    format!("find what pid {pid} is busy with or blocked on")
                },
            ),
        },
    };
    let cause = format!("in {:?}, {who} in {} for {rank}, which {why}", segment.name, first.call);
    Some(Finding::new(code, Some(&segment.name), cause, remedy))
}

/// A call needs every rank that it waits for, so any circle is a deadlock.
fn deadlock(segment: &Snapshot, all: &[Stuck<'_>]) -> Option<Finding> {
    let mut left: Vec<_> = all.iter().collect();
    let next = |left: &[&Stuck<'_>], index: usize| {
        left.iter().position(|other| left[index].on.binary_search(&other.rank.slot).is_ok())
    };
    while let Some(free) = (0..left.len()).find(|index| next(&left, *index).is_none()) {
        left.remove(free);
    }
    let (mut path, mut index) = (Vec::new(), left.first().map(|_| 0)?);
    while !path.contains(&index) {
        path.push(index);
        index = next(&left, index)?;
    }
    let clause = |&index: &usize| {
        let Stuck { rank, call, pid, .. } = left[index];
        Some(format!("{rank} (pid {pid}) waits in {call} for {}", left[next(&left, index)?].rank))
    };
    let clauses: Vec<_> = path.iter().skip_while(|step| **step != index).filter_map(clause).collect();
    let cause = format!("in {:?}, {}", segment.name, clauses.join("; "));
    Some(Finding::new(
        "deadlock",
        Some(&segment.name),
        cause,
        "make the ranks' calls match, or use `send_recv`",
    ))
}
