//! `ringshard export`

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use ringshard::files::Destination;
use ringshard::recording::{Recorded, RecordedType};
use serde_json::json;

use crate::command::error::Usage;
use crate::command::output;
use crate::command::payload::Decoding;
use crate::command::recording::{Decoders, Faults, Part};
use crate::command::rows::{self, Rows};

/// Write a recording as JSON Lines, a NumPy array or MCAP
///
/// A .jsonl file has a line for each message. A .npy file has one type, as a structured array that starts with the columns _time,
/// _sequence, _sender and _stamped. An .mcap file has a topic for each type, with its messages in JSON.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard export ticks.rec -o ticks.npy --type Tick")]
pub struct Export {
    /// The recording's folder
    #[arg(value_name = "DIR")]
    recording: PathBuf,
    /// The file to write or replace: .jsonl, .npy or .mcap
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Take only the messages of this type: its name or its id
    #[arg(long = "type", value_name = "TYPE")]
    of_type: Option<String>,
    #[command(flatten)]
    part: Part,
}

impl Export {
    pub fn run(self) -> Result<()> {
        let write = match self.output.extension().and_then(|extension| extension.to_str()) {
            Some("jsonl") => Self::write_lines,
            Some("npy") => Self::write_array,
            Some("mcap") => Self::write_mcap,
            _ => bail!(Usage(format!("{:?} must end in .jsonl, .npy or .mcap", self.output))),
        };
        let (mut faults, mut failure) = (Faults::default(), None);
        let written = Destination::new(&self.output)?.write(|file| {
            // A failure to write gets the destination's words, and any other keeps its own.
            write(&self, file, &mut faults).map_err(|error| {
                error.downcast().unwrap_or_else(|other| io::Error::other(failure.insert(other).to_string()))
            })
        });
        failure.map_or_else(|| Ok(written?), Err).and_then(|()| faults.finish())
    }

    fn visit(&self, faults: &mut Faults, mut visit: impl FnMut(Recorded<'_>) -> Result<()>) -> Result<()> {
        let (mut last, mut found) = (None, self.of_type.is_none());
        self.part.visit(&self.recording, faults, |message| {
            let is_named = |wanted: &String| {
                *wanted == message.type_id.to_string()
                    || message.of_type().is_some_and(|of| rows::name(of) == *wanted)
            };
            last.take_if(|(id, _)| *id != message.type_id);
            let (_, is_wanted) =
                *last.get_or_insert_with(|| (message.type_id, self.of_type.as_ref().is_none_or(is_named)));
            found |= is_wanted;
            if is_wanted { visit(message) } else { Ok(()) }
        })?;
        found
            .then_some(())
            .ok_or_else(|| anyhow!("no message there has that type\n  `ringshard inspect` lists the types"))
    }

    fn write_lines(&self, file: &File, faults: &mut Faults) -> Result<()> {
        let (mut out, decoding) = (BufWriter::new(file), Decoding::whole());
        let mut decoders = Decoders::new(&decoding);
        self.visit(faults, |message| {
            Ok(output::json_line(&mut out, &decoders.element(&message)).and_then(|()| writeln!(out))?)
        })?;
        Ok(out.flush()?)
    }

    /// Finds the one type, and counts its rows.
    fn survey(&self) -> Result<(Rows, usize)> {
        let (mut types, mut bytes) = (Vec::<Option<RecordedType>>::new(), 0);
        let (mut table, mut batch) = (None, Vec::new());
        self.visit(&mut Faults::quiet(), |message| {
            if types.iter().all(|known| known.as_ref() != message.of_type()) {
                types.push(message.of_type().cloned());
                table = message.of_type().and_then(Rows::new);
            }
            batch.clear();
            table.iter().for_each(|table| table.append(&message, &mut batch));
            bytes += batch.len();
            Ok(())
        })?;
        let names =
            Vec::from_iter(types.iter().map(|of| of.as_ref().map_or("unregistered".into(), rows::name)));
        match (table, &names[..]) {
            (Some(table), [_]) => Ok((table, bytes)),
            (_, []) => bail!("there is no message to make an array of"),
            (_, [name]) => bail!("{name:?} has no fixed fields to make an array of\n  export it as .jsonl"),
            _ => bail!(
                "an array has one type with one layout, and there are {names:?}\n  choose with --type, --from and --to"
            ),
        }
    }

    fn write_array(&self, file: &File, faults: &mut Faults) -> Result<()> {
        let ((table, mut left), mut out) = (self.survey()?, BufWriter::with_capacity(256 << 10, file));
        out.write_all(&npy_header(&table, left / table.row_bytes()))?;
        let mut batch = Vec::new();
        self.visit(faults, |message| {
            batch.clear();
            table.append(&message, &mut batch);
            // The recorder may have added more since the survey.
            batch.truncate(if message.of_type() == Some(&table.of) { left } else { 0 });
            left -= batch.len();
            Ok(out.write_all(&batch)?)
        })?;
        if left > 0 { bail!("the recording's old files were dropped meanwhile") } else { Ok(out.flush()?) }
    }

    fn write_mcap(&self, file: &File, faults: &mut Faults) -> Result<()> {
        let channel = ringshard::recording::Recording::open(&self.recording)?.summary()?.channel;
        let (mut writer, decoding) = (mcap::Writer::new(BufWriter::new(file))?, Decoding::whole());
        let (mut decoders, mut topics, mut text) = (Decoders::new(&decoding), Vec::new(), Vec::new());
        self.visit(faults, |message| {
            let of = message.of_type();
            let known = topics.iter().find(|topic: &&(i32, Option<RecordedType>, u16)| (topic.0, topic.1.as_ref()) == (message.type_id, of));
            let channel_id = match known {
                Some(topic) => topic.2,
                None => {
                    let name = of.map_or_else(|| message.type_id.to_string(), rows::name);
                    let schema = json!({ "type": "object", "title": name, "description": of.map(RecordedType::layout) });
                    let schema = writer.add_schema(&name, "jsonschema", schema.to_string().as_bytes())?;
                    let id = writer.add_channel(schema, &format!("{channel}/{name}"), "json", &BTreeMap::new())?;
                    topics.push((message.type_id, of.cloned(), id));
                    id
                }
            };
            text.clear();
            output::json_line(&mut text, &decoders.element(&message))?;
            let (sequence, log_time) = (message.sequence as u32, message.time_ns);
            let header = mcap::records::MessageHeader { channel_id, sequence, log_time, publish_time: message.stamp_ns.unwrap_or(log_time) };
            Ok(writer.write_to_known_channel(&header, &text)?)
        })?;
        writer.finish()?;
        Ok(writer.into_inner().flush()?)
    }
}

/// Version 3 of the format, whose header is UTF-8. The names are those of Rust's fields, and need no escapes.
fn npy_header(table: &Rows, rows: usize) -> Vec<u8> {
    let (mut fields, mut end) = (String::new(), 0);
    let last = (String::new(), table.row_bytes(), "|V0".into());
    for (name, offset, code) in table.columns().iter().chain([&last]) {
        if *offset > end {
            fields += &format!("('', '|V{}'), ", offset - end);
        }
        if !name.is_empty() {
            fields += &format!("('{name}', '{code}'), ");
        }
        end = offset + code[2..].trim_end_matches("[ns]").parse::<usize>().expect("a code ends in its size");
    }
    let mut text =
        format!("{{'descr': [{fields}], 'fortran_order': False, 'shape': ({rows},)}}").into_bytes();
    text.resize((12 + text.len() + 1).next_multiple_of(64) - 13, b' ');
    text.push(b'\n');
    [b"\x93NUMPY\x03\x00", &(text.len() as u32).to_le_bytes()[..], &text].concat()
}
