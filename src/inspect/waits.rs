//! Finds why a peer is blocked where no ring is full, from two snapshots of its segment. If the other end could act and has
//! nothing that it owes, the peer is only idle.

use super::deadlock::{can_only_wait, process};
use super::finding::resume;
use super::snapshot::{RECEIVING, SENDING};
use super::{Finding, Peer, Snapshot};
use crate::PeerState;
use crate::wait::report::flag;

/// The best that can be said of one end of a channel.
enum End<'a> {
    Able(&'a Peer),
    Stopped(&'a Peer),
    Dead(&'a Peer),
    Absent,
}

fn end<'a>(segment: &'a Snapshot, roles: [&'static str; 2]) -> End<'a> {
    let best = segment
        .in_roles(roles)
        .min_by_key(|peer| (peer.state == PeerState::Dead, peer.state == PeerState::Stopped));
    match best {
        None => End::Absent,
        Some(peer) if peer.state == PeerState::Dead => End::Dead(peer),
        Some(peer) if peer.state == PeerState::Stopped => End::Stopped(peer),
        Some(peer) => End::Able(peer),
    }
}

fn progress(segment: &Snapshot) -> Vec<(u64, u64)> {
    let items = segment.spool.iter().map(|spool| (spool.sent, spool.waiting));
    segment.rings.iter().map(|ring| (ring.tail, ring.fill_bytes())).chain(items).collect()
}

/// A peer in this role that waits for `awaited` in both snapshots, with all these `flags`.
fn blocked<'a>([before, now]: [&'a Snapshot; 2], role: &str, awaited: &str, flags: u64) -> Option<&'a Peer> {
    let waits = |peer: &Peer| {
        peer.role == role
            && peer.awaits == Some(awaited)
            && peer.wait_flags & flags == flags
            && peer.state != PeerState::Stopped
    };
    now.peers.iter().find(|peer| waits(peer) && before.peer(peer.slot).is_some_and(waits))
}

pub(super) fn find(before: &Snapshot, now: &Snapshot) -> Option<Finding> {
    let pair = [before, now];
    let taken = |segment: &Snapshot| segment.spool.as_ref().map(|spool| spool.sent - spool.waiting);
    let (code, cause, remedy) = match &now.spool {
        Some(spool) if spool.waiting > 0 && taken(before) == taken(now) => {
            untaken_items(pair, spool.waiting)?
        }
        Some(_) if progress(before) == progress(now) => {
            unfinished_tasks(pair).or_else(|| starved_receiver(pair))?
        }
        _ if now.kind == "service" => unanswered_client(pair)?,
        _ if progress(before) == progress(now) => starved_receiver(pair)?,
        _ => return None,
    };
    Some(Finding::new(code, Some(&now.name), cause, remedy))
}

/// A finding's code, cause and remedy.
type Found = (&'static str, String, String);

fn starved_receiver(pair @ [_, now]: [&Snapshot; 2]) -> Option<Found> {
    let receiver = blocked(pair, "receiver", "message", 0)?;
    let (code, why, remedy) = match end(now, SENDING) {
        End::Stopped(sender) => ("sender-stopped", format!("{sender} is stopped"), resume(sender)),
        End::Dead(sender) => ("sender-dead", format!("{sender} is dead"), "start another sender".into()),
        // A process that holds a Python `Queue` becomes a sender only with its first item.
        End::Absent if !now.has_had(SENDING) && now.spool.is_none() => {
            ("sender-absent", "no sender has ever come".into(), "start one, with this name and folder".into())
        }
        End::Absent | End::Able(_) => return None,
    };
    Some((code, format!("{receiver} waits for a message on {:?}, and {why}", now.name), remedy))
}

fn unanswered_client(pair @ [before, now]: [&Snapshot; 2]) -> Option<Found> {
    // Version 1 does not show what a client is owed, so only a request that is still there counts.
    let is_owed = if now.version >= 2 { flag::OWED } else { 0 };
    let client = blocked(pair, "client", "message", is_owed)
        .filter(|_| now.version >= 2 || now.backlog_bytes() > 0)?;
    let replies = |segment: &Snapshot| {
        let rings = segment.rings.iter().filter(|ring| ring.index % 2 == 1);
        rings.map(|ring| ring.tail).fold(0, u64::wrapping_add)
    };
    let start = || "start one, with this name and folder".to_owned();
    let (code, why, remedy) = match end(now, RECEIVING) {
        _ if replies(before) != replies(now) => return None,
        End::Absent => ("server-absent", "no server is attached".into(), start()),
        End::Dead(server) => ("receiver-dead", format!("{server} is dead"), start()),
        End::Stopped(server) => ("receiver-stopped", format!("{server} is stopped"), resume(server)),
        End::Able(server) => (
            "server-silent",
            format!("{server} answers nobody: it is {}", server.state),
            format!(
                "find what pid {} is busy with or blocked on, and that it replies to every request",
                server.pid
            ),
        ),
    };
    Some((code, format!("{client} waits for a reply on {:?}, and {why}", now.name), remedy))
}

fn untaken_items(pair @ [_, now]: [&Snapshot; 2], waiting: u64) -> Option<Found> {
    let is_full = blocked(pair, "sender", "room", 0).is_some();
    let start = || "start a process that gets from it".to_owned();
    let (code, why, remedy) = match end(now, RECEIVING) {
        _ if !now.is_open => return None,
        End::Stopped(receiver) => ("receiver-stopped", format!("{receiver} is stopped"), resume(receiver)),
        End::Dead(receiver) => ("receiver-dead", format!("{receiver} is dead"), start()),
        End::Absent if is_full || blocked(pair, "sender", "tasks", 0).is_some() => {
            ("receiver-absent", "no receiver is attached".into(), start())
        }
        End::Able(receiver) if is_full => (
            "receiver-slow",
            format!("{receiver} gets none: it is {}", receiver.state),
            format!("find what pid {} is busy with or blocked on", receiver.pid),
        ),
        End::Absent | End::Able(_) => return None,
    };
    let state = if is_full { "is full" } else { "is not being read" };
    Some((
        code,
        format!("the queue {:?} {state}, with {waiting} item(s) waiting, because {why}", now.name),
        remedy,
    ))
}

/// Why `JoinableQueue.join` does not return, though every item has been got.
fn unfinished_tasks(pair @ [before, now]: [&Snapshot; 2]) -> Option<Found> {
    let joiner = blocked(pair, "sender", "tasks", 0)?;
    let (earlier, unfinished) = (&before.spool.as_ref()?.unfinished, &now.spool.as_ref()?.unfinished);
    unfinished.iter().filter(|held| earlier.contains(held)).find_map(|&(slot, count)| {
        let holder = now.peer(slot)?;
        let is_own_wait = |peer: &&Peer| process(peer) == process(holder) && peer.awaits.is_some();
        let (code, why, remedy) = if holder.state == PeerState::Stopped {
            ("receiver-stopped", "is stopped", resume(holder))
        } else if can_only_wait(&Vec::from_iter(now.peers.iter().filter(is_own_wait))) {
            let remedy = format!(
                "make pid {} call task_done() once for each get(), even after an exception",
                holder.pid
            );
            ("receiver-keeps", "waits on the queue itself", remedy)
        } else {
            return None;
        };
        let cause = format!(
            "{joiner} joins the queue {:?}, and {holder}, which has {count} unfinished task(s), {why}",
            now.name
        );
        Some((code, cause, remedy))
    })
}
