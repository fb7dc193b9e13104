//! `ringshard dump`

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use ringshard::inspect::{Fields, Folder, Inspector, Record, TypeInfo};
use serde::Serialize;

use crate::command::interrupt;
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
    /// Decode payloads, or a frame's entries, as these fields: numbers, bool, [char;N], [T;N], {...} and a last [T]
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
    /// Print an array, with a whole record on each line
    #[arg(long)]
    json: bool,
}

/// A type's name, and how to decode it.
type Decoder = (String, Option<Fields>);

/// A record in the output of `--json`. It has one of the last three.
#[derive(Serialize)]
struct Element<'a, V> {
    ring: usize,
    position: u64,
    type_id: i32,
    type_name: &'a str,
    length: usize,
    deliveries: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<V>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hex: Option<String>,
}

impl Dump {
    pub fn run(self, folder: &Folder) -> Result<()> {
        let (file, mut out) = (folder.open(&self.name)?, BufWriter::new(io::stdout().lock()));
        let segment = file.snapshot()?;
        ensure!(
            !matches!(&*segment.kind, "table" | "group" | "ledger" | "spool"),
            "{:?} is a {}, and only a channel has records to dump\n  use `ringshard inspect`",
            segment.path,
            segment.kind
        );
        if !self.json {
            return self
                .visit(&file, &mut out, |out, ring, record, decoder| self.print(out, ring, record, decoder));
        }
        // The array is closed however this ends.
        interrupt::listen()?;
        interrupt::defer();
        let mut separator = "";
        write!(out, "[")?;
        let visited = self.visit(&file, &mut out, |out, ring, record, decoder| {
            writeln!(out, "{}", std::mem::replace(&mut separator, ","))?;
            self.print_json(out, ring, record, decoder)
        });
        writeln!(out, "\n]").and_then(|()| out.flush())?;
        visited
    }

    fn visit<W: Write>(
        &self,
        file: &Inspector,
        out: &mut W,
        mut print: impl FnMut(&mut W, usize, &Record, &Decoder) -> io::Result<()>,
    ) -> Result<()> {
        let (mut taps, unregistered, mut is_first) =
            (BTreeMap::new(), (String::new(), self.layout.clone()), true);
        let mut decoders = BTreeMap::new();
        loop {
            let is_last = !self.follow || file.is_removed() || interrupt::check().is_err();
            let (segment, mut has_moved) = (file.snapshot()?, false);
            for ring in &segment.rings {
                // A ring that appears later is followed from its first record.
                let tap = taps
                    .entry(ring.index)
                    .or_insert_with(|| if is_first { file.tap(ring) } else { file.tap_at(ring, 0) });
                let mut before = None;
                while tap.position() < ring.tail && before.replace(tap.position()) != Some(tap.position()) {
                    let batch = tap.read()?;
                    has_moved |= !batch.records.is_empty();
                    // A type may be new, or have a new layout.
                    if !batch.records.is_empty() {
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
                        print(
                            out,
                            ring.index,
                            record,
                            decoders.get(&record.type_id).unwrap_or(&unregistered),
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

    fn print(
        &self,
        out: &mut impl Write,
        ring: usize,
        record: &Record,
        (name, fields): &Decoder,
    ) -> io::Result<()> {
        write!(out, "ring {ring} position {} type {}", record.position, record.type_id)?;
        if !name.is_empty() {
            write!(out, " ({})", printable(name.as_bytes()))?;
        }
        write!(out, " length {}", record.payload.len())?;
        if let Some(count @ 1..) = record.deliveries {
            write!(out, " deliveries {count}")?;
        }
        writeln!(out, ": {}", self.show(&record.payload, fields.as_ref()))
    }

    fn print_json(
        &self,
        out: &mut impl Write,
        ring: usize,
        record: &Record,
        (name, fields): &Decoder,
    ) -> io::Result<()> {
        let (payload, fields) = (&record.payload, self.usable(fields.as_ref(), &record.payload));
        let value = fields.and_then(|fields| fields.decode(payload));
        let text = self.as_text(payload).filter(|_| fields.is_none());
        let hex = (value.is_none() && text.is_none())
            .then(|| payload.iter().map(|byte| format!("{byte:02x}")).collect());
        let Record { position, type_id, deliveries, .. } = *record;
        let element = Element {
            ring,
            position,
            type_id,
            type_name: name,
            length: payload.len(),
            deliveries,
            value,
            text,
            hex,
        };
        Ok(serde_json::to_writer(out, &element)?)
    }

    fn usable<'a>(&self, fields: Option<&'a Fields>, payload: &[u8]) -> Option<&'a Fields> {
        fields.filter(|_| !self.hex && payload.len() <= DECODED_BYTES * if self.full { 4 } else { 1 })
    }

    fn as_text<'a>(&self, payload: &'a [u8]) -> Option<&'a str> {
        str::from_utf8(payload).ok().filter(|text| !self.hex && !text.contains('\0'))
    }

    fn decoder(&self, info: &TypeInfo) -> Decoder {
        let name = info.layout.split(['{', '<']).next().unwrap_or_default();
        let fields = match self.layout.clone() {
            Some(fields) if info.layout.contains("<frame of ") => Some(fields.framed(info.align)),
            None if info.layout != "u8" => Fields::of(info),
            given => given,
        };
        (name.to_owned(), fields)
    }

    fn show(&self, payload: &[u8], fields: Option<&Fields>) -> String {
        let fields = self.usable(fields, payload);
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
        let text = self.as_text(payload).filter(|_| fields.is_none());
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
