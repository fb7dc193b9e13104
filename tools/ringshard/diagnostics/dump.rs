//! `ringshard dump`

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use ringshard::inspect::{Fields, Folder, Record, TypeInfo};

use crate::command::output::printable;

const POLL: Duration = Duration::from_millis(2);
/// Without `--full`, how much of a payload is shown.
const SHOWN_BYTES: usize = 256;
/// A decoded value takes many times the memory of its bytes.
const DECODED_BYTES: usize = 1 << 20;

/// Print the unread records of a channel, without consuming them
///
/// Messages are decoded by the fields that their sender registered. Plain bytes are shown as text, or else in hex.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard dump ticks --follow --layout id:u64,price:f64")]
pub struct Dump {
    /// A segment's name, or the path of a copy
    name: OsString,
    /// Go on with live traffic, until the segment is removed
    #[arg(short, long)]
    follow: bool,
    /// Decode payloads, or a frame's entries, as these fields: numbers, [T;N], {...} and a last [T]
    #[arg(long, value_name = "FIELDS")]
    layout: Option<Fields>,
    /// Show only records of this type id
    #[arg(long = "type", value_name = "ID")]
    type_id: Option<i32>,
    /// Show every payload in hex
    #[arg(long, conflicts_with = "layout")]
    hex: bool,
    /// Do not cut long payloads short
    #[arg(long)]
    full: bool,
}

impl Dump {
    pub fn run(self, folder: &Folder) -> Result<()> {
        let (file, mut out) = (folder.open(&self.name)?, BufWriter::new(io::stdout().lock()));
        let (mut taps, mut decoders, mut is_first) = (BTreeMap::new(), BTreeMap::new(), true);
        loop {
            let is_last = !self.follow || file.is_removed();
            let (segment, mut has_moved) = (file.snapshot()?, false);
            ensure!(
                !matches!(&*segment.kind, "table" | "group" | "ledger" | "spool"),
                "{:?} is a {}, and only a channel has records to dump\n  use `ringshard inspect`",
                segment.path,
                segment.kind
            );
            for ring in &segment.rings {
                // A ring that appears later is followed from its first record.
                let tap = taps
                    .entry(ring.index)
                    .or_insert_with(|| if is_first { file.tap(ring) } else { file.tap_at(ring, 0) });
                let mut before = None;
                while tap.position() < ring.tail && before.replace(tap.position()) != Some(tap.position()) {
                    let batch = tap.read()?;
                    has_moved |= !batch.records.is_empty();
                    // A type may be newer than the snapshot.
                    if batch.records.iter().any(|record| !decoders.contains_key(&record.type_id)) {
                        let types = file.types()?.into_iter().filter(|info| !info.layout.is_empty());
                        decoders.extend(types.map(|info| (info.id, self.decoder(&info))));
                    }
                    if batch.missed_bytes > 0 {
                        out.flush()?;
                        writeln!(
                            io::stderr(),
                            "warning: missed {} bytes of ring {}, which were overwritten",
                            batch.missed_bytes,
                            ring.index
                        )?;
                    }
                    // To leave out acknowledged tasks while following would make gaps with no warning.
                    let is_wanted = |record: &&Record| {
                        self.type_id.is_none_or(|id| id == record.type_id)
                            && (record.deliveries.is_some() || self.follow)
                    };
                    for record in batch.records.iter().filter(is_wanted) {
                        let (name, fields) = match decoders.get(&record.type_id) {
                            Some((name, fields)) => (name.as_str(), fields),
                            None => ("", &self.layout),
                        };
                        write!(
                            out,
                            "ring {} position {} type {}",
                            ring.index, record.position, record.type_id
                        )?;
                        let deliveries = record
                            .deliveries
                            .filter(|&count| count > 0)
                            .map(|count| format!(" deliveries {count}"));
                        writeln!(
                            out,
                            "{name} length {}{}: {}",
                            record.payload.len(),
                            deliveries.unwrap_or_default(),
                            self.show(&record.payload, fields.as_ref())
                        )?;
                    }
                }
            }
            out.flush()?;
            if is_last {
                return Ok(());
            }
            is_first = false;
            if !has_moved {
                std::thread::sleep(POLL);
            }
        }
    }

    /// A type's name as it is shown, and how to decode it.
    fn decoder(&self, info: &TypeInfo) -> (String, Option<Fields>) {
        let name = info.layout.split(['{', '<']).next().unwrap_or_default();
        let fields = match self.layout.clone() {
            Some(fields) if info.layout.contains("<frame of ") => Some(fields.framed(info.align)),
            None if info.layout != "u8" => Fields::of(info),
            given => given,
        };
        (if name.is_empty() { String::new() } else { format!(" ({})", printable(name.as_bytes())) }, fields)
    }

    fn show(&self, payload: &[u8], fields: Option<&Fields>) -> String {
        let fields =
            fields.filter(|_| !self.hex && payload.len() <= DECODED_BYTES * if self.full { 4 } else { 1 });
        if let Some(value) = fields.and_then(|fields| fields.decode(payload)) {
            let cut = |line: &str| match line.floor_char_boundary(if self.full {
                line.len()
            } else {
                4 * SHOWN_BYTES
            }) {
                end if end < line.len() => format!("{} ...", &line[..end]),
                _ => line.to_owned(),
            };
            return value.to_string().lines().map(cut).collect::<Vec<_>>().join("\n");
        }
        let end = if self.full { payload.len() } else { payload.len().min(SHOWN_BYTES) };
        let text =
            str::from_utf8(payload).ok().filter(|text| !self.hex && !text.contains('\0') && fields.is_none());
        let shown = match text {
            Some(text) => format!("\"{}\"", printable(&payload[..text.floor_char_boundary(end)])),
            None => payload[..end].iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(" "),
        };
        format!(
            "{shown}{}{}",
            if end < payload.len() { " ..." } else { "" },
            if fields.is_some() { " (does not fit the layout)" } else { "" }
        )
    }
}
