//! Cells and tables that several commands show.

use std::io::{self, Write};

use bytesize::ByteSize;
use ringshard::Error;
use ringshard::inspect::{Latency, Peer, Ring, Snapshot};
use unicode_width::UnicodeWidthStr;

use crate::command::output::printable;

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

pub fn age(seconds: f64) -> String {
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "m")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2.0 * length).unwrap_or((1.0, "s"));
    format!("{:.0}{unit}", (seconds / length).floor())
}

/// From 0 to 1.
pub fn fill(ring: &Ring) -> f64 {
    (ring.fill_bytes() as f64 / ring.capacity_bytes as f64).min(1.0)
}

pub const PEER_TITLES: [&str; 6] = ["SLOT", "ROLE", "PID", "PROCESS", "STATE", "WAITS FOR"];

pub fn peer(peer: &Peer) -> [String; 6] {
    let Peer { slot, role, pid, name, state, awaits, .. } = peer;
    [
        slot.to_string(),
        role.clone(),
        pid.to_string(),
        printable(name.as_bytes()),
        state.to_string(),
        awaits.unwrap_or_default().into(),
    ]
}

/// Each shard's updates a second between two snapshots. Only a served table has any.
pub fn update_rates(then: &Snapshot, now: &Snapshot, seconds: f64) -> Vec<u64> {
    let shards = then
        .served()
        .zip(now.served())
        .into_iter()
        .flat_map(|(then, now)| then.shards.iter().zip(&now.shards));
    shards
        .map(|(then, now)| (now.updates.saturating_sub(then.updates) as f64 / seconds).round() as u64)
        .collect()
}

/// What stands for the kind of a file that cannot be read.
pub fn fault(error: &Error) -> &'static str {
    match error {
        Error::Foreign { .. } => "foreign",
        Error::Corrupt { .. } => "corrupt",
        Error::Unsupported { .. } => "newer-version",
        _ => "unreadable",
    }
}

pub fn table<const N: usize>(
    out: &mut impl Write,
    titles: [&str; N],
    rows: &[[String; N]],
) -> io::Result<()> {
    let titles = titles.map(str::to_owned);
    let rows = || [&titles].into_iter().chain(rows);
    let widths: [usize; N] =
        std::array::from_fn(|column| rows().map(|row| row[column].width()).max().unwrap_or(0));
    rows().try_for_each(|row| {
        let line: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.width() + 2))
            .collect();
        writeln!(out, "{}", line.trim_end())
    })
}

/// What is unread: bytes, or a Python `Queue`'s items.
pub fn backlog(segment: &Snapshot) -> String {
    segment
        .spool
        .as_ref()
        .map_or_else(|| size(segment.backlog_bytes()), |spool| format!("{} items", spool.waiting))
}

pub fn buffers(pool: &ringshard::inspect::PoolInfo) -> String {
    let limit = pool.limit_bytes.map_or(String::new(), |limit| format!("; the limit is {}", size(limit)));
    let kinds = [
        ("held", pool.held, pool.held_bytes),
        ("sent", pool.sent, pool.sent_bytes),
        ("free", pool.free, pool.free_bytes),
    ];
    let kinds = kinds.map(|(kind, count, bytes)| format!("{count} {kind} in {}", size(bytes)));
    format!("buffers: {}{limit}", kinds.join(", "))
}

pub const LOADER_TITLES: [&str; 6] = ["WORKER", "PID", "STATE", "BATCHES", "READY", "AWAITED"];

pub fn loader_workers(segment: &Snapshot) -> Vec<[String; 6]> {
    let row = |worker: &ringshard::inspect::LoaderWorker| {
        let peer = segment.peer(worker.slot);
        [
            worker.index.to_string(),
            peer.map_or("-".into(), |peer| peer.pid.to_string()),
            peer.map_or("absent".into(), |peer| {
                peer.awaits.map_or(peer.state.to_string(), |_| "idle".into())
            }),
            worker.batches.to_string(),
            worker.ready.to_string(),
            format!("{:.1} s", worker.awaited_s),
        ]
    };
    segment.loader_workers.iter().map(row).collect()
}

pub const LATENCY_TITLES: [&str; 4] = ["P50", "P99", "WORST", "OLDEST UNREAD"];

/// A cell is empty where there is nothing to show.
pub fn latency(segment: &Snapshot, peer: &Peer) -> [String; 4] {
    let [p50, p99, worst] = [|of: Latency| of.p50_ns, |of: Latency| of.p99_ns, |of: Latency| of.max_ns]
        .map(|figure| peer.latency.map(|latency| figure(latency) as f64 / 1e9));
    let show = |seconds: f64| format!("{:.1?}", std::time::Duration::from_secs_f64(seconds));
    [p50, p99, worst, segment.oldest_unread_s(peer.slot)].map(|seconds| seconds.map(show).unwrap_or_default())
}
