//! `ringshard inspect`

use std::ffi::OsString;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use ringshard::inspect::{Folder, Rank, Ring, Serving, Snapshot};

use super::text::{self, size};
use crate::command::output::{self, printable};

/// How long a served table is watched for its rates.
const WATCH: Duration = Duration::from_millis(200);

/// Show one segment: its header, peers, ranks, shards, rings, latencies and types; or a recording
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard inspect ticks")]
pub struct Inspect {
    /// A segment's name, the path of a copy, or a recording's folder
    name: OsString,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Inspect {
    pub fn run(self, folder: &Folder) -> Result<()> {
        if let Some(path) = crate::command::recording::named(folder, &self.name) {
            return super::recorded::inspect(path, self.json);
        }
        let file = folder.open(&self.name)?;
        let (started, first) = (Instant::now(), file.snapshot()?);
        if first.is_open && first.served().is_some() {
            std::thread::sleep(WATCH);
        }
        let seconds = started.elapsed().as_secs_f64();
        let segment = if first.served().is_some() { file.snapshot()? } else { first.clone() };
        let rates = text::update_rates(&first, &segment, seconds);
        // A damaged record is no reason to hide the rest.
        let counts: Vec<_> = segment.rings.iter().map(|ring| file.count_unread(ring)).collect();
        let unread: Vec<_> = counts.iter().map(|count| count.as_ref().ok().copied()).collect();
        if self.json {
            let mut document = serde_json::to_value(&segment)?;
            unread
                .iter()
                .enumerate()
                .for_each(|(index, count)| document["rings"][index]["unread"] = (*count).into());
            for (shard, rate) in rates.into_iter().enumerate() {
                document["table"]["served"]["shards"][shard]["updates_per_s"] = rate.into();
            }
            output::json(&document)?;
        } else {
            print(&mut io::stdout().lock(), &segment, &unread, &rates)?;
        }
        Ok(counts.into_iter().try_for_each(|count| count.map(drop))?)
    }
}

fn print_served(out: &mut impl Write, segment: &Snapshot, served: &Serving, rates: &[u64]) -> io::Result<()> {
    let state =
        |slot, otherwise: &str| segment.peer(slot).map_or(otherwise.into(), |peer| peer.state.to_string());
    let shards = served.shards.iter().zip(rates).enumerate().map(|(slot, (shard, rate))| {
        [
            slot.to_string(),
            state(slot, "absent"),
            shard.updates.to_string(),
            rate.to_string(),
            size(shard.lag_bytes),
        ]
    });
    writeln!(out, "optimizer: {}\n", served.optimizer)?;
    text::table(out, ["SHARD", "STATE", "UPDATES", "UPDATES/S", "LAG"], &shards.collect::<Vec<_>>())?;
    if served.workers.is_empty() {
        return Ok(());
    }
    let workers = served.workers.iter().map(|worker| {
        [
            format!("slot {}", worker.slot),
            state(worker.slot, "has left"),
            size(worker.lag_bytes),
            worker.steps.to_string(),
            worker.steps_behind.map_or("-".into(), |steps| steps.to_string()),
            printable(worker.cut_off_reason.as_deref().unwrap_or_default().as_bytes()),
        ]
    });
    writeln!(out)?;
    text::table(
        out,
        ["WORKER", "STATE", "LAG", "STEPS", "BEHIND", "CUT OFF BY"],
        &workers.collect::<Vec<_>>(),
    )
}

fn print(out: &mut impl Write, segment: &Snapshot, unread: &[Option<u64>], rates: &[u64]) -> io::Result<()> {
    let Snapshot { path, kind, version, id, bytes, file_bytes, .. } = segment;
    writeln!(
        out,
        "{path:?}: {kind}, format version {version}, id {id}, created {} ago",
        text::age(segment.age_s)
    )?;
    let holder = if segment.is_open { "open" } else { "held by no live process" };
    writeln!(out, "{} in memory, of a file of {}; {holder}", size(*bytes), size(*file_bytes))?;
    if let Some(table) = &segment.table {
        writeln!(out)?;
        if table.members.is_empty() {
            writeln!(out, "{} rows by {} columns of f32, split: {}", table.rows, table.columns, table.split)?;
        } else {
            let members = table.members.iter().map(|member| {
                let (name, keys) =
                    (printable(member.name.as_bytes()), member.keys.map(|keys| keys.to_string()));
                let (rows, columns) = (member.rows.to_string(), member.columns.to_string());
                [name, rows, columns, member.precision.clone(), keys.unwrap_or("-".into())]
            });
            text::table(
                out,
                ["TABLE", "ROWS", "COLUMNS", "PRECISION", "KEYS"],
                &members.collect::<Vec<_>>(),
            )?;
            writeln!(out)?;
        }
        match &table.served {
            Some(served) => print_served(out, segment, served, rates)?,
            None => {
                table.shard_columns.iter().enumerate().try_for_each(|(shard, columns)| {
                    writeln!(out, "shard {shard} writes columns {columns:?}")
                })?
            }
        }
    }
    if let Some(spool) = &segment.spool {
        let bound = spool.max_items.map_or(String::new(), |most| format!(", of at most {most}"));
        writeln!(out, "\n{} item(s) sent; {} waiting{bound}", spool.sent, spool.waiting)?;
    }
    if let Some(pool) = &segment.pool {
        writeln!(out, "\n{}", text::buffers(pool))?;
    }
    if let Some(pace) = segment.pace(None) {
        writeln!(out, "\n{pace}\n")?;
        text::table(out, text::LOADER_TITLES, &text::loader_workers(segment))?;
    }
    if !segment.peers.is_empty() {
        writeln!(out)?;
        text::table(out, text::PEER_TITLES, &segment.peers.iter().map(text::peer).collect::<Vec<_>>())?;
    }
    if !segment.ranks.is_empty() {
        let row = |rank: &Rank| {
            let awaited = rank.waits_for.iter().map(|slot| segment.ranks[*slot].to_string());
            let idle = match (&rank.id, rank.has_given_up, segment.peer(rank.slot)) {
                (None, ..) => "has not joined",
                (.., None) => "has left",
                (_, true, _) => "has given up",
                _ => "-",
            };
            [
                rank.rank.map_or("-".into(), |rank| rank.to_string()),
                printable(rank.id.as_deref().unwrap_or_default().as_bytes()),
                rank.slot.to_string(),
                rank.completed.to_string(),
                rank.operation.clone().unwrap_or(idle.into()),
                awaited.collect::<Vec<_>>().join(", "),
            ]
        };
        writeln!(out)?;
        let rows: Vec<_> = segment.ranks.iter().map(row).collect();
        text::table(out, ["RANK", "ID", "SLOT", "COMPLETED", "OPERATION", "WAITS FOR"], &rows)?;
    }
    if !segment.rings.is_empty() {
        let row = |(ring, unread): (&Ring, &Option<u64>)| {
            let notes = [(ring.is_full, "full"), (ring.has_open_claim, "claim open")]
                .into_iter()
                .filter(|note| note.0);
            [
                ring.index.to_string(),
                format!("slot {}", ring.writer),
                size(ring.capacity_bytes),
                ring.tail.to_string(),
                format!("{:.0}%", 100.0 * text::fill(ring)),
                unread.map_or("damaged".into(), |count| count.to_string()),
                notes.map(|note| note.1).collect::<Vec<_>>().join(", "),
            ]
        };
        writeln!(out)?;
        let rows: Vec<_> = segment.rings.iter().zip(unread).map(row).collect();
        text::table(out, ["RING", "WRITER", "CAPACITY", "TAIL", "FILL", "UNREAD", ""], &rows)?;

        let cursors =
            segment.rings.iter().flat_map(|ring| ring.cursors.iter().map(|cursor| (ring.index, cursor)));
        let rows = cursors.map(|(ring, cursor)| {
            let reader = if cursor.readers.len() == 1 {
                format!("slot {}", cursor.readers.start)
            } else {
                "any".into()
            };
            let [head, released, kept] =
                [cursor.head, cursor.released, cursor.kept].map(|number| number.to_string());
            [
                ring.to_string(),
                reader,
                head,
                size(cursor.lag_bytes),
                released,
                kept,
                if cursor.is_lossless { "" } else { "lossy" }.into(),
            ]
        });
        writeln!(out)?;
        text::table(
            out,
            ["RING", "READER", "HEAD", "LAG", "RELEASED", "KEPT", ""],
            &rows.collect::<Vec<_>>(),
        )?;
    }
    let timed = segment.peers.iter().map(|peer| (peer, text::latency(segment, peer)));
    let timed = timed.filter(|(_, cells)| cells.iter().any(|cell| !cell.is_empty())).map(
        |(peer, [p50, p99, worst, oldest])| {
            [
                format!("slot {}", peer.slot),
                peer.latency.map_or(0, |latency| latency.samples).to_string(),
                p50,
                p99,
                worst,
                oldest,
            ]
        },
    );
    if let timed @ [_, ..] = &Vec::from_iter(timed)[..] {
        let [p50, p99, worst, oldest] = text::LATENCY_TITLES;
        writeln!(out)?;
        text::table(out, ["RECEIVER", "TIMED", p50, p99, worst, oldest], timed)?;
    }
    if let Some(pid) = segment.recorder_pid {
        let lag =
            segment.rings.iter().filter_map(|ring| ring.recorder_lag_bytes).fold(0, u64::saturating_add);
        writeln!(out, "\nrecorded by pid {pid}, which has {} to write", size(lag))?;
    }
    if !segment.types.is_empty() {
        let rows = segment.types.iter().map(|info| [info.id.to_string(), printable(info.layout.as_bytes())]);
        writeln!(out)?;
        text::table(out, ["TYPE", "LAYOUT"], &rows.collect::<Vec<_>>())?;
    }
    Ok(())
}
