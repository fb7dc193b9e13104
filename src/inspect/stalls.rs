//! Finds why rings are stuck, from two snapshots of each segment.

use std::collections::BTreeMap;
use std::ops::Range;

use bytesize::ByteSize;

use super::finding::{WATCH, resume};
use super::{Cursor, Finding, Peer, Ring, Snapshot, holdups, outages};
use crate::PeerState;
use crate::protocol::spsc::layout::OVERHEAD_BYTES;

/// A full ring is back-pressure, and no fault, if its receiver would empty it within this many watches.
const SLOW_WATCHES: u64 = 4;

pub(super) fn find(pairs: &[[Snapshot; 2]]) -> Vec<Finding> {
    let mut findings = Vec::from_iter(deadlock(pairs));
    for [before, now] in pairs {
        let start = findings.len();
        for ring in &now.rings {
            let earlier = before.rings.iter().find(|earlier| earlier.index == ring.index);
            let found = [stopped_in_claim(now, ring), earlier.and_then(|earlier| full(now, earlier, ring))];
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
        findings.extend(holdups::find(before, now));
        findings.extend(outages::find(before, now));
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

fn peers_in<'a>(segment: &'a Snapshot, slots: &Range<usize>) -> Vec<&'a Peer> {
    segment.peers.iter().filter(|peer| slots.contains(&peer.slot)).collect()
}

fn full(segment: &Snapshot, earlier: &Ring, ring: &Ring) -> Option<Finding> {
    let is_full =
        |ring: &Ring| ring.is_full || ring.fill_bytes() + OVERHEAD_BYTES as u64 >= ring.capacity_bytes;
    let Cursor { readers, head, released, kept, lag_bytes, .. } = ring.slowest()?;
    let then = earlier.cursors.iter().find(|cursor| cursor.readers == *readers)?;
    let (peers, is_full) = (peers_in(segment, readers), is_full(earlier) && is_full(ring));
    // A caller waits for a stopped server long before any ring is full.
    let is_frozen = then.lag_bytes > 0
        && *head == then.head
        && peers.iter().any(|peer| peer.state == PeerState::Stopped)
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

type Process = (u64, u32);

/// One blocked call, and the processes of which any could end it.
struct Wait<'a> {
    segment: &'a Snapshot,
    peer: &'a Peer,
    on: Vec<Process>,
}

fn process(peer: &Peer) -> Process {
    (peer.pid_namespace, peer.pid)
}

fn wait<'a>([before, now]: &'a [Snapshot; 2], peer: &'a Peer) -> Option<Wait<'a>> {
    let awaits =
        peer.awaits.filter(|_| before.peer(peer.slot).is_some_and(|then| then.awaits == peer.awaits))?;
    let places = |segment: &Snapshot| {
        segment.rings.iter().map(|ring| (ring.tail, ring.fill_bytes())).collect::<Vec<_>>()
    };
    if peer.state == PeerState::Stopped || places(before) != places(now) {
        return None;
    }
    let others = now.rings.iter().flat_map(|ring| match (awaits, ring.slowest()) {
        ("room", Some(cursor)) if ring.writer == peer.slot && ring.is_full => peers_in(now, &cursor.readers),
        ("message", _) if ring.cursors.iter().any(|cursor| cursor.readers.contains(&peer.slot)) => {
            now.peer(ring.writer).into_iter().collect()
        }
        _ => Vec::new(),
    });
    let on: Vec<_> = others.filter(|other| other.state != PeerState::Dead).map(process).collect();
    // A process that waits for itself has another thread for that.
    (!on.is_empty() && !on.contains(&process(peer))).then_some(Wait { segment: now, peer, on })
}

/// Whether `peer` may have sent or released anything between the snapshots.
fn has_moved([before, now]: &[Snapshot; 2], peer: &Peer) -> bool {
    let places = |segment: &Snapshot| {
        let tails = segment.rings.iter().filter(|ring| ring.writer == peer.slot).map(|ring| ring.tail);
        let cursors = segment.rings.iter().flat_map(|ring| &ring.cursors);
        let heads = cursors.filter(|cursor| cursor.readers.contains(&peer.slot)).map(|cursor| cursor.head);
        tails.chain(heads).collect::<Vec<_>>()
    };
    places(before) != places(now)
}

fn deadlock(pairs: &[[Snapshot; 2]]) -> Option<Finding> {
    let mut stuck = BTreeMap::<Process, Vec<Wait<'_>>>::new();
    for wait in pairs.iter().flat_map(|pair| pair[1].peers.iter().filter_map(|peer| wait(pair, peer))) {
        stuck.entry(process(wait.peer)).or_default().push(wait);
    }
    // A process with traffic elsewhere is not stuck, though one of its threads waits.
    for pair in pairs {
        for peer in pair[1].peers.iter().filter(|peer| peer.state != PeerState::Dead && has_moved(pair, peer))
        {
            stuck.remove(&process(peer));
        }
    }
    // What is left waits only for the stuck, and is waited for by them.
    while let Some((&free, _)) = stuck.iter().find(|(process, waits)| {
        let can_be_helped = waits.iter().flat_map(|wait| &wait.on).any(|other| !stuck.contains_key(other));
        can_be_helped || !stuck.values().flatten().any(|wait| wait.on.contains(process))
    }) {
        stuck.remove(&free);
    }
    let waits: Vec<_> = stuck.values().flatten().collect();
    let clause = |wait: &&Wait<'_>| {
        let (Peer { pid, name, awaits, .. }, segment) = (wait.peer, &wait.segment.name);
        format!(
            "pid {pid} ({name:?}) waits for {} on {segment:?}, from pid {}",
            if *awaits == Some("room") { "room" } else { "a message" },
            wait.on[0].1
        )
    };
    (!waits.is_empty()).then(|| Finding {
        code: "deadlock",
        segments: waits.iter().map(|wait| wait.segment.name.clone()).collect(),
        cause: format!("these processes wait for each other: {}", waits.iter().map(clause).collect::<Vec<_>>().join("; ")),
        remedy: "unless another thread is about to act, change the order of their calls, or use `select` or a timeout".into(),
    })
}
