//! `ringshard metrics`

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use anyhow::Result;
use ringshard::PeerState;
use ringshard::inspect::Folder;

use crate::command::output::printable;

/// Those that end in `_total` are counters, and the rest gauges.
const FAMILIES: [(&str, &str); 31] = [
    ("unreadable_files", "Files in the folder that are foreign, corrupt or of a newer format."),
    ("segment_bytes", "Memory that the segment takes."),
    ("segment_age_seconds", "Time since the segment was created."),
    ("peers", "Peers by role and state."),
    ("deaths_total", "Peers that have ended without closing."),
    ("peer_blocked_seconds_total", "Time that the slot's peers have waited in blocking calls."),
    ("queue_items_total", "Items that have been put on a Python Queue."),
    ("queue_backlog_items", "Items of a Python Queue that nobody has got yet."),
    ("queue_backlog_bytes", "The bytes of those."),
    ("pool_buffers", "A pool's buffers that are held, sent or free."),
    ("pool_bytes", "The bytes of their pages."),
    ("loader_batches_total", "Batches that a data loader's worker has made."),
    ("loader_awaited_seconds_total", "Time that the trainer has waited for the worker."),
    ("ring_capacity_bytes", "Size of the ring."),
    ("ring_written_bytes_total", "Bytes written to the ring, with headers and padding."),
    ("ring_messages_total", "Messages sent on a broadcast, and otherwise released."),
    ("ring_backlog_bytes", "Bytes that the writer cannot reuse yet."),
    ("reader_lag_bytes", "Bytes that the reader has yet to release."),
    ("reader_kept_messages", "Messages that the reader keeps."),
    ("reader_missed_messages_total", "Messages that the slot's lossy receivers have missed."),
    ("reader_oldest_unread_seconds", "Age of the oldest message that the reader has yet to release."),
    (
        "receiver_latency_seconds",
        "Time from commit to receipt in the last 30 to 60 s of activity; quantile 1 is the worst.",
    ),
    ("recorder_lag_bytes", "Bytes that the lossless recorder has yet to write."),
    ("rank_collectives_total", "Collectives that a group's member has completed."),
    ("table_learning_rate", "The learning rate that is in force."),
    ("shard_up", "One if the shard is attached, and neither dead nor stopped."),
    ("shard_updates_total", "Rows that the shard and its predecessors have changed."),
    ("shard_lag_bytes", "Bytes of pushes that wait for the shard."),
    ("worker_lag_bytes", "Bytes that the worker has pushed, and the shards have yet to apply."),
    ("worker_steps_behind", "Steps by which a live worker trails the fastest."),
    ("worker_cut_off", "One if a shard has cut the worker off."),
];

/// Print every segment's figures in Prometheus's text format
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  cd /var/lib/node_exporter && ringshard metrics > ringshard.tmp && mv ringshard.tmp ringshard.prom"
)]
pub struct Metrics {}

impl Metrics {
    pub fn run(self, folder: &Folder) -> Result<()> {
        let mut series = BTreeMap::<&str, BTreeMap<String, f64>>::new();
        let mut add = |family, labels: &str, value: f64| {
            *series.entry(family).or_default().entry(labels.into()).or_default() += value
        };
        for (_, snapshot) in folder.snapshots()? {
            add("unreadable_files", "", f64::from(snapshot.is_err()));
            let Ok(segment) = snapshot else { continue };
            let name = segment.name.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            // The format has no escape for other control characters, so they become a literal one.
            let escape = |c: char| match printable(c.to_string().as_bytes()) {
                shown if shown.chars().count() > 1 => format!("\\{shown}"),
                shown => shown,
            };
            let labels = format!(
                "segment=\"{}\",kind=\"{}\"",
                name.chars().map(escape).collect::<String>(),
                segment.kind
            );
            add("segment_bytes", &labels, segment.bytes as f64);
            add("segment_age_seconds", &labels, segment.age_s);
            for peer in &segment.peers {
                add("peers", &format!("{labels},role=\"{}\",state=\"{}\"", peer.role, peer.state), 1.0);
                let labels = format!("{labels},role=\"{}\",slot=\"{}\"", peer.role, peer.slot);
                add("peer_blocked_seconds_total", &labels, peer.blocked_s);
                for (quantile, ns) in
                    peer.latency.iter().flat_map(|of| [(0.5, of.p50_ns), (0.99, of.p99_ns), (1.0, of.max_ns)])
                {
                    add(
                        "receiver_latency_seconds",
                        &format!("{labels},quantile=\"{quantile}\""),
                        ns as f64 / 1e9,
                    );
                }
            }
            add("deaths_total", &labels, segment.deaths as f64);
            if let Some(spool) = &segment.spool {
                add("queue_items_total", &labels, spool.sent as f64);
                add("queue_backlog_items", &labels, spool.waiting as f64);
                add("queue_backlog_bytes", &labels, spool.waiting_bytes as f64);
            }
            if let Some(pool) = &segment.pool {
                let kinds = [
                    ("held", pool.held, pool.held_bytes),
                    ("sent", pool.sent, pool.sent_bytes),
                    ("free", pool.free, pool.free_bytes),
                ];
                for (state, count, bytes) in kinds {
                    add("pool_buffers", &format!("{labels},state=\"{state}\""), count as f64);
                    add("pool_bytes", &format!("{labels},state=\"{state}\""), bytes as f64);
                }
            }
            for worker in &segment.loader_workers {
                let labels = format!("{labels},worker=\"{}\"", worker.index);
                add("loader_batches_total", &labels, worker.batches as f64);
                add("loader_awaited_seconds_total", &labels, worker.awaited_s);
            }
            for rank in &segment.ranks {
                add(
                    "rank_collectives_total",
                    &format!("{labels},slot=\"{}\"", rank.slot),
                    rank.completed as f64,
                );
            }
            if let Some(served) = segment.served() {
                add("table_learning_rate", &labels, served.learning_rate);
                for (slot, shard) in served.shards.iter().enumerate() {
                    let labels = format!("{labels},shard=\"{slot}\"");
                    let is_up = segment
                        .peer(slot)
                        .is_some_and(|peer| !matches!(peer.state, PeerState::Dead | PeerState::Stopped));
                    add("shard_up", &labels, f64::from(is_up));
                    add("shard_updates_total", &labels, shard.updates as f64);
                    add("shard_lag_bytes", &labels, shard.lag_bytes as f64);
                }
                for worker in &served.workers {
                    let labels = format!("{labels},slot=\"{}\"", worker.slot);
                    add("worker_lag_bytes", &labels, worker.lag_bytes as f64);
                    add("worker_cut_off", &labels, f64::from(worker.cut_off_reason.is_some()));
                    if let Some(steps) = worker.steps_behind {
                        add("worker_steps_behind", &labels, steps as f64);
                    }
                }
            }
            for ring in &segment.rings {
                let labels = format!("{labels},ring=\"{}\"", ring.index);
                add("ring_capacity_bytes", &labels, ring.capacity_bytes as f64);
                add("ring_written_bytes_total", &labels, ring.tail as f64);
                add("ring_messages_total", &labels, ring.messages as f64);
                add("ring_backlog_bytes", &labels, ring.fill_bytes() as f64);
                ring.recorder_lag_bytes
                    .into_iter()
                    .for_each(|bytes| add("recorder_lag_bytes", &labels, bytes as f64));
                for cursor in &ring.cursors {
                    let labels = format!("{labels},slot=\"{}\"", cursor.readers.start);
                    add("reader_lag_bytes", &labels, cursor.lag_bytes as f64);
                    add("reader_oldest_unread_seconds", &labels, cursor.oldest_unread_s.unwrap_or(0.0));
                    add("reader_kept_messages", &labels, cursor.kept as f64);
                    add("reader_missed_messages_total", &labels, cursor.missed as f64);
                }
            }
        }
        add("unreadable_files", "", 0.0);

        let mut out = BufWriter::new(io::stdout().lock());
        for (family, help) in FAMILIES {
            let kind = if family.ends_with("_total") { "counter" } else { "gauge" };
            writeln!(out, "# HELP ringshard_{family} {help}\n# TYPE ringshard_{family} {kind}")?;
            for (labels, value) in series.get(family).into_iter().flatten() {
                let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
                writeln!(out, "ringshard_{family}{labels} {value}")?;
            }
        }
        Ok(out.flush()?)
    }
}
