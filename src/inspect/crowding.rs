//! Finds busy peers that are pinned to the same core.

use std::collections::{BTreeMap, BTreeSet};

use super::{Finding, Peer, Snapshot};
use crate::PeerState;
use crate::sys::process;

pub(super) fn find(pairs: &[[Snapshot; 2]]) -> Vec<Finding> {
    let mut by_core = BTreeMap::<usize, (BTreeMap<u32, &Peer>, BTreeSet<String>)>::new();
    for [before, now] in pairs.iter().filter(|pair| pair[1].kind != "ledger") {
        let is_running = |peer: &&Peer| {
            matches!(peer.state, PeerState::Running | PeerState::Sleeping)
                && (peer.state == PeerState::Running
                    || peer.awaits.is_some() && process::has_running_thread(peer.pid))
        };
        for peer in now
            .peers
            .iter()
            .filter(is_running)
            .filter(|peer| before.peer(peer.slot).filter(is_running).is_some())
        {
            if let Some(core) = process::only_core(peer.pid) {
                let (peers, segments) = by_core.entry(core).or_default();
                peers.entry(peer.pid).or_insert(peer);
                segments.insert(now.name.clone());
            }
        }
    }
    let finding = |(core, (peers, segments)): (usize, (BTreeMap<u32, &Peer>, BTreeSet<String>))| {
        let names: Vec<_> = peers.values().map(|peer| peer.to_string()).collect();
        (names.len() > 1).then(|| Finding {
            code: "core-shared",
            segments: segments.into_iter().collect(),
            cause: format!("{} are spinning or busy, and pinned to the same core, {core}, so each waits out the other's time slice", names.join(" and ")),
            remedy: "give each its own core with `ringshard run --resources cpus:1`, or leave them unpinned".into(),
        })
    };
    by_core.into_iter().filter_map(finding).collect()
}
