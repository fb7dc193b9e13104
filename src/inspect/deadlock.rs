//! Finds processes that wait for each other on channels, from two snapshots of each segment.

use std::collections::BTreeMap;

use super::{Finding, Peer, Snapshot};
use crate::PeerState;
use crate::segment::MONITOR_THREAD;
use crate::sys;
use crate::wait::report::flag;

type Process = (u64, u32);

/// One blocked call, and the processes of which any could end it.
struct Wait<'a> {
    segment: &'a Snapshot,
    peer: &'a Peer,
    on: Vec<Process>,
}

pub(super) fn process(peer: &Peer) -> Process {
    (peer.pid_namespace, peer.pid)
}

fn wait<'a>([before, now]: &'a [Snapshot; 2], peer: &'a Peer) -> Option<Wait<'a>> {
    let awaits =
        peer.awaits.filter(|_| before.peer(peer.slot).is_some_and(|then| then.awaits == peer.awaits))?;
    let places = |segment: &Snapshot| {
        segment.rings.iter().map(|ring| (ring.tail, ring.fill_bytes())).collect::<Vec<_>>()
    };
    if peer.state == PeerState::Stopped
        || peer.wait_flags & flag::POLLING != 0
        || places(before) != places(now)
    {
        return None;
    }
    // A new client may come at any time.
    if (peer.role.as_str(), awaits) == ("server", "message") {
        return None;
    }
    let others = now.rings.iter().flat_map(|ring| match (awaits, ring.slowest()) {
        ("room", Some(cursor)) if ring.writer == peer.slot && ring.is_full => now.in_slots(&cursor.readers),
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

/// Whether only a message can make the process of these blocked peers go on: their waits have no timeout, and it has no other thread.
pub(super) fn can_only_wait(waiting: &[&Peer]) -> bool {
    let threads = |pid| sys::process::thread_names(pid).filter(|name| name != MONITOR_THREAD).count();
    waiting.iter().all(|peer| peer.wait_flags & flag::TIMED == 0)
        && waiting.first().is_some_and(|peer| {
            peer.pid_namespace == sys::process::pid_namespace() && threads(peer.pid) == waiting.len()
        })
}

/// What is left waits only for the stuck, and is waited for by them.
fn keep_circles(stuck: &mut BTreeMap<Process, Vec<Wait<'_>>>) {
    while let Some((&free, _)) = stuck.iter().find(|(process, waits)| {
        let can_be_helped = waits.iter().flat_map(|wait| &wait.on).any(|other| !stuck.contains_key(other));
        can_be_helped || !stuck.values().flatten().any(|wait| wait.on.contains(process))
    }) {
        stuck.remove(&free);
    }
}

pub(super) fn find(pairs: &[[Snapshot; 2]]) -> Option<Finding> {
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
    // To wait for a message that nobody owes is to be idle, unless none of the circle can do anything else.
    let has_work =
        |wait: &Wait<'_>| wait.peer.awaits == Some("room") || wait.peer.wait_flags & flag::OWED != 0;
    keep_circles(&mut stuck);
    if !stuck.values().flatten().any(has_work) {
        stuck.retain(|_, waits| can_only_wait(&Vec::from_iter(waits.iter().map(|wait| wait.peer))));
        keep_circles(&mut stuck);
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
