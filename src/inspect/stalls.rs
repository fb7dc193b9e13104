//! Finds why rings are stuck, from two snapshots of each segment.

use bytesize::ByteSize;

use super::finding::{WATCH, resume};
use super::{Cursor, Finding, Peer, Ring, Snapshot, deadlock, holdups, loaders, outages, waits};
use crate::PeerState;
use crate::protocol::spsc::layout::OVERHEAD_BYTES;

/// A full ring is back-pressure, and no fault, if its receiver would empty it within this many watches.
const SLOW_WATCHES: u64 = 4;

pub(super) fn find(pairs: &[[Snapshot; 2]]) -> Vec<Finding> {
    let mut findings = Vec::from_iter(deadlock::find(pairs));
    for [before, now] in pairs {
        let start = findings.len();
        for ring in &now.rings {
            let earlier = before.rings.iter().find(|earlier| earlier.index == ring.index);
            let found = [
                stopped_in_claim(now, ring),
                earlier.and_then(|earlier| unfinished(now, earlier, ring)),
                earlier
                    .and_then(|earlier| unrecorded(now, earlier, ring).or_else(|| full(now, earlier, ring))),
            ];
            // One receiver that holds up many lanes is one fault.
            for finding in found.into_iter().flatten() {
                if findings[start..]
                    .iter()
                    .all(|known| (known.code, &known.remedy) != (finding.code, &finding.remedy))
                {
                    findings.push(finding);
                }
            }
        }
        // A wait behind a fault that has been found is no other fault.
        if findings.iter().all(|known| !known.segments.contains(&now.name)) {
            findings.extend(waits::find(before, now));
        }
        findings.extend(holdups::find(before, now));
        findings.extend(outages::find(before, now));
        findings.extend(loaders::find(before, now));
        let is_worth_keeping = now.is_persistent && (now.table.is_some() || now.backlog_bytes() > 0);
        if !before.is_open
            && !now.is_open
            && now.live_peers() == 0
            && !is_worth_keeping
            && findings.len() == start
        {
            let cause = format!(
                "{:?} takes {}, and every process that used it has died",
                now.name,
                ByteSize(now.bytes)
            );
            findings.push(Finding::new("abandoned", Some(&now.name), cause, "remove it with `ringshard gc`"));
        }
    }
    findings
}

fn stopped_in_claim(segment: &Snapshot, ring: &Ring) -> Option<Finding> {
    let writer = segment
        .peer(ring.writer)
        .filter(|writer| ring.has_open_claim && writer.state == PeerState::Stopped)?;
    let cause =
        format!("{writer} is stopped inside a claim on {:?}, so its message has not been sent", segment.name);
    Some(Finding::new("stopped-in-claim", Some(&segment.name), cause, resume(writer)))
}

fn unfinished(segment: &Snapshot, earlier: &Ring, ring: &Ring) -> Option<Finding> {
    let writer = segment.peer(ring.writer).filter(|writer| writer.state == PeerState::External)?;
    (earlier.has_open_claim && ring.has_open_claim && earlier.tail == ring.tail).then(|| {
        let (name, slot) = (&segment.name, writer.slot);
        let cause = format!("the external sender in slot {slot} of {name:?} has not finished a message, which holds up all later ones");
        let remedy = format!("if that program has died, run `ringshard lane recover --slot {slot}` on this queue");
        Finding::new("external-unfinished", Some(name), cause, remedy)
    })
}

fn unrecorded(segment: &Snapshot, earlier: &Ring, ring: &Ring) -> Option<Finding> {
    let (pid, lag_bytes) = (segment.recorder_pid?, ring.recorder_lag_bytes?);
    let is_stuck = earlier.is_full
        && ring.is_full
        && ring.tail - earlier.tail.min(ring.tail) < ring.capacity_bytes / SLOW_WATCHES;
    (is_stuck && lag_bytes > ring.fill_bytes()).then(|| {
        let cause = format!(
            "{:?} is held back by its recorder (pid {pid}), with {} unwritten",
            segment.name,
            ByteSize(lag_bytes)
        );
        let remedy = format!(
            "see whether pid {pid} is stopped or its disk is slow; or end it, and record with --lossy"
        );
        Finding::new("recorder-slow", Some(&segment.name), cause, remedy)
    })
}

fn full(segment: &Snapshot, earlier: &Ring, ring: &Ring) -> Option<Finding> {
    let is_full =
        |ring: &Ring| ring.is_full || ring.fill_bytes() + OVERHEAD_BYTES as u64 >= ring.capacity_bytes;
    let Cursor { readers, head, released, kept, lag_bytes, holder, .. } = ring.slowest()?;
    let then = earlier.cursors.iter().find(|cursor| cursor.readers == *readers)?;
    let is_full = is_full(earlier) && is_full(ring);
    let holder = holder.and_then(|slot| segment.peer(slot)).filter(|peer| peer.state != PeerState::Dead);
    let peers = holder.map_or_else(|| segment.in_slots(readers), |holder| vec![holder]);
    // Messages wait for such a receiver long before any ring is full.
    let is_frozen = then.lag_bytes > 0
        && *head == then.head
        && !peers.is_empty()
        && peers.iter().all(|peer| matches!(peer.state, PeerState::Stopped | PeerState::Dead));
    if !(is_full || is_frozen) || head.saturating_sub(then.head) >= ring.capacity_bytes / SLOW_WATCHES {
        return None;
    }
    let rank = |peer: &&&Peer| (peer.state != PeerState::Stopped, peer.state == PeerState::Dead);
    let start_one = "start a receiver; it goes on from the first unread message";
    let (code, why, remedy) = match peers.iter().min_by_key(rank) {
        None => ("receiver-absent", "no receiver is attached".to_owned(), start_one.to_owned()),
        // A broadcast's sender drops it by itself, and a server the replies to it.
        Some(peer)
            if peer.state == PeerState::Dead && (segment.kind == "broadcast" || peer.role == "client") =>
        {
            return None;
        }
        Some(peer) if peer.state == PeerState::Dead => {
            ("receiver-dead", format!("{peer} is dead"), start_one.to_owned())
        }
        Some(peer) if peer.state == PeerState::Stopped => {
            ("receiver-stopped", format!("{peer} is stopped"), resume(peer))
        }
        Some(peer) if holder.is_some() && *head == then.head => (
            "receiver-keeps",
            format!("{peer} has not acknowledged the oldest task"),
            format!("find what pid {} is busy with, or give the work queue a larger capacity", peer.pid),
        ),
        Some(peer) if *kept > 0 => (
            "receiver-keeps",
            format!("{peer} keeps {kept} message(s)"),
            format!("make pid {} drop the oldest, or copy them", peer.pid),
        ),
        Some(peer) => {
            let rate = released.saturating_sub(then.released) as f64 / WATCH.as_secs_f64();
            let instead = if segment.kind == "broadcast" { ", or make it lossy" } else { "" };
            let remedy = format!("find what pid {} is busy with or blocked on{instead}", peer.pid);
            (
                "receiver-slow",
                format!("{peer} is slow: it is {}, and releases {rate:.0} messages a second", peer.state),
                remedy,
            )
        }
    };
    if code == "receiver-absent" && segment.peer(ring.writer).is_some_and(|writer| writer.role == "server") {
        return None;
    }
    let what = if segment.kind == "broadcast" { "the broadcast" } else { "a ring of" };
    let state = match (is_full, segment.kind == "broadcast") {
        (true, true) => "is held back",
        (true, false) => "is full",
        (false, _) => "is not being read",
    };
    let cause =
        format!("{what} {:?} {state}, with {} unread, because {why}", segment.name, ByteSize(*lag_bytes));
    Some(Finding::new(code, Some(&segment.name), cause, remedy))
}
