//! Finds what keeps a served table's pushes from being applied, from two snapshots of it.

use bytesize::ByteSize;

use super::finding::resume;
use super::{Finding, Peer, Snapshot};
use crate::PeerState;

pub(super) fn find(before: &Snapshot, now: &Snapshot) -> Vec<Finding> {
    // A table that nobody has open is at rest, or abandoned.
    let (Some(then), Some(served), true) = (before.served(), now.served(), now.is_open) else {
        return Vec::new();
    };
    let (name, mut findings) = (&now.name, Vec::new());
    let mut found = |code, cause, remedy| findings.push(Finding::new(code, Some(name), cause, remedy));
    let stays = |peer: &Peer, state| {
        peer.state == state
            && before.peer(peer.slot).is_some_and(|then| (then.pid, then.state) == (peer.pid, state))
    };
    let with_role = |role| now.peers.iter().find(|peer| peer.role == role && peer.state != PeerState::Dead);
    let restart = match with_role("supervisor") {
        Some(peer) if peer.state == PeerState::Stopped => format!("its {peer} is stopped: {}", resume(peer)),
        Some(peer) => format!("see what its {peer} has printed"),
        None => format!(
            "start the shards with `ringshard shard {name:?}`, or the program that has their handlers"
        ),
    };
    for (index, (then, shard)) in then.shards.iter().zip(&served.shards).enumerate() {
        let backlog = ByteSize(shard.lag_bytes);
        let cause = |state| format!("shard {index} of {name:?} is {state}, with {backlog} of pushes waiting");
        match now.peer(index) {
            Some(peer) if stays(peer, PeerState::Dead) => {
                found("shard-dead", cause(format!("dead (pid {})", peer.pid)), restart.clone());
            }
            Some(peer) if stays(peer, PeerState::Stopped) => {
                found("shard-stopped", cause(format!("stopped (pid {})", peer.pid)), resume(peer));
            }
            None if before.peer(index).is_none() && then.lag_bytes > 0 && shard.lag_bytes > 0 => {
                found("shard-absent", cause("not running".into()), restart.clone());
            }
            _ => {}
        }
    }
    if let Some(saver) = with_role("saver").filter(|saver| stays(saver, PeerState::Stopped)) {
        let harm = if now.version < 2 {
            "no worker can push"
        } else {
            "the shards keep a copy of every row that changes"
        };
        let cause = format!("{saver} is stopped in a checkpoint of {name:?}, so {harm}");
        found("saver-stopped", cause, resume(saver));
    }
    for worker in &served.workers {
        let peer = now.peer(worker.slot).filter(|peer| peer.state != PeerState::Dead);
        if let Some(peer) = peer.filter(|peer| worker.is_pushing && stays(peer, PeerState::Stopped)) {
            let cause = format!(
                "{peer} is stopped in the middle of a push, so no checkpoint of {name:?} can be taken"
            );
            found("worker-stopped", cause, resume(peer));
        }
        if let (Some(peer), Some(reason)) = (peer, &worker.cut_off_reason) {
            let remedy = format!("correct what pid {} sends, and make it connect a new worker", peer.pid);
            found("worker-cut-off", format!("{peer} is cut off from {name:?} by {reason}"), remedy);
        }
    }
    for table in now.table.iter().flat_map(|table| &table.members).filter(|table| !table.evicts) {
        if let Some(keys) = table.keys.filter(|keys| *keys >= table.rows) {
            let title = if table.name.is_empty() {
                format!("{name:?}")
            } else {
                format!("{:?} in {name:?}", table.name)
            };
            let remedy = "make the table again with a larger capacity, or with eviction".into();
            found("table-full", format!("{title} holds {keys} keys, and has no room for new ones"), remedy);
        }
    }
    findings
}
