//! `ringshard dump`

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use ringshard::inspect::{Folder, Inspector, Record};
use serde::Serialize;

use crate::command::error::Usage;
use crate::command::interrupt;
use crate::command::output::{self, printable};
use crate::command::payload::{Both, Decoder, Decoding};
use crate::command::recording::{self, Decoders, Faults, Part};

const POLL: Duration = Duration::from_millis(2);

/// Print the unread records of a channel, without consuming them; or a recording
///
/// Messages are decoded by the fields that their sender registered. Plain bytes are shown as text, or else in hex.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard dump ticks --follow --layout id:u64,price:f64")]
pub struct Dump {
    /// A segment's name, the path of a copy, or a recording's folder
    name: OsString,
    /// Go on with live traffic, until the segment is removed
    #[arg(short, long)]
    follow: bool,
    /// Show only records of this type id
    #[arg(long = "type", value_name = "ID")]
    type_id: Option<i32>,
    #[command(flatten)]
    decoding: Decoding,
    #[command(flatten)]
    part: Part,
    /// Print an array, with a whole record on each line
    #[arg(long)]
    json: bool,
}

/// What `--json` says of a record, before its content.
#[derive(Serialize)]
struct About<'a> {
    ring: usize,
    position: u64,
    type_id: i32,
    type_name: &'a str,
    length: usize,
    deliveries: Option<u32>,
}

impl Dump {
    pub fn run(self, folder: &Folder) -> Result<()> {
        if let Some(path) = recording::named(folder, &self.name) {
            return self.run_on_recording(path);
        }
        ensure!(self.part.is_whole(), Usage("--from and --to are for a recording".into()));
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

    fn run_on_recording(&self, path: &Path) -> Result<()> {
        ensure!(!self.follow, Usage("--follow is for a channel".into()));
        let (mut out, mut faults, mut separator) =
            (BufWriter::new(io::stdout().lock()), Faults::default(), "[");
        let mut decoders = Decoders::new(&self.decoding);
        let visited = self.part.visit(path, &mut faults, |message| {
            if self.type_id.is_some_and(|id| id != message.type_id) {
                return Ok(());
            } else if self.json {
                writeln!(out, "{}", std::mem::replace(&mut separator, ","))?;
                return Ok(output::json_line(&mut out, &decoders.element(&message))?);
            }
            let (time, mark) =
                (recording::date(message.time_ns), if message.stamp_ns.is_some() { "" } else { "~" });
            write!(out, "sequence {} at {mark}{time} sender {}", message.sequence, message.sender)?;
            Ok(self.print_payload(&mut out, message.type_id, message.payload, None, decoders.of(&message))?)
        });
        if self.json {
            writeln!(out, "{}]", if separator == "[" { separator } else { "\n" })?;
        }
        out.flush()?;
        visited.and_then(|()| faults.finish())
    }

    fn visit<W: Write>(
        &self,
        file: &Inspector,
        out: &mut W,
        mut print: impl FnMut(&mut W, usize, &Record, &Decoder) -> io::Result<()>,
    ) -> Result<()> {
        let (mut taps, unregistered, mut is_first) = (BTreeMap::new(), self.decoding.decoder("", 1), true);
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
                        decoders.extend(
                            types.map(|info| (info.id, self.decoding.decoder(&info.layout, info.align))),
                        );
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

    fn print(&self, out: &mut impl Write, ring: usize, record: &Record, decoder: &Decoder) -> io::Result<()> {
        write!(out, "ring {ring} position {}", record.position)?;
        self.print_payload(out, record.type_id, &record.payload, record.deliveries, decoder)
    }

    fn print_payload(
        &self,
        out: &mut impl Write,
        type_id: i32,
        payload: &[u8],
        deliveries: Option<u32>,
        (name, fields): &Decoder,
    ) -> io::Result<()> {
        write!(out, " type {type_id}")?;
        if !name.is_empty() {
            write!(out, " ({})", printable(name.as_bytes()))?;
        }
        write!(out, " length {}", payload.len())?;
        if let Some(count @ 1..) = deliveries {
            write!(out, " deliveries {count}")?;
        }
        writeln!(out, ": {}", self.decoding.show(payload, fields.as_ref()))
    }

    fn print_json(
        &self,
        out: &mut impl Write,
        ring: usize,
        record: &Record,
        (name, fields): &Decoder,
    ) -> io::Result<()> {
        let Record { position, type_id, deliveries, ref payload, .. } = *record;
        let about = About { ring, position, type_id, type_name: name, length: payload.len(), deliveries };
        output::json_line(out, &Both { about, content: self.decoding.content(payload, fields.as_ref()) })
    }
}
