//! What the commands that read a recording share: which part to take, and reporting its faults.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use ringshard::inspect::Folder;
use ringshard::recording::{Entry, Recorded, RecordedType, Recording};
use serde::Serialize;

use crate::command::payload::{Both, Decoder, Decoding};
use crate::command::units;

#[derive(Clone, Copy)]
enum Point {
    Sequence(u64),
    Time(u64),
    /// Since the first message.
    After(Duration),
}

fn point(text: &str) -> Result<Point, &'static str> {
    let time = humantime::parse_rfc3339_weak(text)
        .ok()
        .and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    let time = time.and_then(|time| time.as_nanos().try_into().ok()).map(Point::Time);
    let found = text
        .parse()
        .ok()
        .map(Point::Sequence)
        .or(time)
        .or_else(|| units::duration(text).ok().map(Point::After));
    found.ok_or("expected a sequence, a time in UTC such as 2026-03-01T09:30:00.5Z, or one since the start such as 90s")
}

#[derive(clap::Args)]
pub struct Part {
    /// Start at this sequence, this time in UTC (2026-03-01T09:30:00.5Z), or this long after the first message (90s)
    #[arg(long, value_name = "POINT", value_parser = point)]
    from: Option<Point>,
    /// End there, and include it
    #[arg(long, value_name = "POINT", value_parser = point)]
    to: Option<Point>,
}

impl Part {
    pub fn is_whole(&self) -> bool {
        self.from.is_none() && self.to.is_none()
    }

    /// Returns the recording at the part's start, and the part's last sequence and time.
    pub fn open(&self, folder: &Path) -> Result<(Recording, [u64; 2])> {
        let mut recording = Recording::open(folder)?;
        let first_ns = recording.summary()?.times_ns[0];
        let resolve = |point| match point {
            Point::Sequence(sequence) => (Some(sequence), None),
            Point::Time(time_ns) => (None, Some(time_ns)),
            Point::After(time) => {
                (None, Some(first_ns.saturating_add(time.as_nanos().try_into().unwrap_or(u64::MAX))))
            }
        };
        match self.from.map(resolve) {
            Some((Some(sequence), _)) => recording.seek_sequence(sequence)?,
            Some((_, Some(time_ns))) => recording.seek_time(time_ns)?,
            _ => {}
        }
        let (sequence, time_ns) = self.to.map(resolve).unwrap_or_default();
        Ok((recording, [sequence, time_ns].map(|last| last.unwrap_or(u64::MAX))))
    }

    /// Hands each message to `visit`, and each gap and damaged place to `faults`.
    pub fn visit(
        &self,
        folder: &Path,
        faults: &mut Faults,
        mut visit: impl FnMut(Recorded<'_>) -> Result<()>,
    ) -> Result<()> {
        let (mut recording, [last, last_ns]) = self.open(folder)?;
        while let Some(entry) = recording.read()? {
            match entry {
                Entry::Message(message) if message.sequence > last || message.time_ns > last_ns => break,
                Entry::Message(message) => visit(message)?,
                fault => faults.report(fault),
            }
        }
        Ok(())
    }
}

/// Warns of gaps and damage as they are met.
#[derive(Default)]
pub struct Faults {
    is_quiet: bool,
    damaged: usize,
}

impl Faults {
    /// For a first pass, which a second repeats.
    pub fn quiet() -> Self {
        Self { is_quiet: true, damaged: 0 }
    }

    pub fn report(&mut self, fault: Entry<'_>) {
        self.damaged += usize::from(matches!(fault, Entry::Damage(_)));
        let _ = match fault {
            Entry::Gap(gap) if !self.is_quiet => writeln!(io::stderr(), "warning: {gap}"),
            Entry::Damage(damage) if !self.is_quiet => writeln!(io::stderr(), "warning: {damage}"),
            _ => Ok(()),
        };
    }

    /// Damage fails the command, once all else is done.
    pub fn finish(self) -> Result<()> {
        match self.damaged {
            0 => Ok(()),
            places => bail!("the recording is damaged in {places} place(s); all the rest was read"),
        }
    }
}

pub fn date(time_ns: u64) -> String {
    humantime::format_rfc3339_nanos(SystemTime::UNIX_EPOCH + Duration::from_nanos(time_ns)).to_string()
}

/// The recording that a name on the command line means, unless it means a segment.
pub fn named<'a>(folder: &Folder, name: &'a OsStr) -> Option<&'a Path> {
    Some(Path::new(name)).filter(|path| path.is_dir() && !folder.locate(name).is_file())
}

/// A decoder for each type that has been met.
pub struct Decoders<'a> {
    decoding: &'a Decoding,
    known: Vec<(Option<RecordedType>, Decoder)>,
}

#[derive(Serialize)]
struct About<'a> {
    sequence: u64,
    time_ns: u64,
    stamp_ns: Option<u64>,
    sender: usize,
    sender_pid: u32,
    type_id: i32,
    type_name: &'a str,
    length: usize,
}

impl<'a> Decoders<'a> {
    pub fn new(decoding: &'a Decoding) -> Self {
        Self { decoding, known: Vec::new() }
    }

    pub fn of(&mut self, message: &Recorded<'_>) -> &Decoder {
        let of = message.of_type();
        let index = self.known.iter().position(|known| known.0.as_ref() == of).unwrap_or_else(|| {
            let decoder =
                self.decoding.decoder(of.map_or("", RecordedType::layout), of.map_or(1, RecordedType::align));
            self.known.push((of.cloned(), decoder));
            self.known.len() - 1
        });
        &self.known[index].1
    }

    /// A message in JSON.
    pub fn element<'m>(&'m mut self, message: &Recorded<'m>) -> impl Serialize {
        let Recorded { sequence, time_ns, stamp_ns, sender, sender_pid, type_id, payload, .. } = *message;
        let (decoding, (name, fields)) = (self.decoding, self.of(message));
        let about = About {
            sequence,
            time_ns,
            stamp_ns,
            sender,
            sender_pid,
            type_id,
            type_name: name,
            length: payload.len(),
        };
        Both { about, content: decoding.content(payload, fields.as_ref()) }
    }
}
