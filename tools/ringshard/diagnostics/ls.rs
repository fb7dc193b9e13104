//! `ringshard ls`

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use ringshard::inspect::Folder;
use serde_json::json;

use super::text;
use crate::command::output::{self, printable};

/// List the segments, with their memory, peers and backlog
#[derive(clap::Args)]
#[command(after_help = "Example:\n  RINGSHARD_DIR=/dev/shm/jobs ringshard ls")]
pub struct Ls {
    /// Print an array, with an element for each file
    #[arg(long)]
    json: bool,
}

impl Ls {
    pub fn run(self, folder: &Folder) -> Result<()> {
        let (mut elements, mut rows, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        for (name, snapshot) in folder.snapshots()? {
            let (shown, path) = (printable(name.as_bytes()), folder.path().join(&name));
            let mut element = match snapshot {
                Ok(segment) => {
                    let (live, dead, backlog) =
                        (segment.live_peers(), segment.dead_peers(), segment.backlog_bytes());
                    let (size, age) = (text::size(segment.bytes), text::age(segment.age_s));
                    rows.push([
                        shown,
                        segment.kind.clone(),
                        size,
                        age,
                        live.to_string(),
                        dead.to_string(),
                        text::backlog(&segment),
                    ]);
                    json!({
                        "kind": segment.kind, "bytes": segment.bytes, "age_s": segment.age_s,
                        "live_peers": live, "dead_peers": dead, "backlog_bytes": backlog,
                        "backlog_items": segment.spool.as_ref().map(|spool| spool.waiting),
                    })
                }
                Err(error) => {
                    let (kind, bytes) =
                        (text::fault(&error), path.symlink_metadata().map_or(0, |file| file.blocks() * 512));
                    rows.push([
                        shown,
                        kind.into(),
                        text::size(bytes),
                        "-".into(),
                        "-".into(),
                        "-".into(),
                        "-".into(),
                    ]);
                    faults.push(error.to_string());
                    json!({ "kind": kind, "bytes": bytes, "error": error.to_string() })
                }
            };
            (element["name"], element["path"]) =
                (name.to_string_lossy().into(), path.to_string_lossy().into());
            elements.push(element);
        }
        if self.json {
            return Ok(output::json(&elements)?);
        }
        let mut out = BufWriter::new(io::stdout().lock());
        writeln!(out, "{} segment(s) in {:?}", rows.len() - faults.len(), folder.path())?;
        if !rows.is_empty() {
            text::table(&mut out, ["NAME", "KIND", "MEMORY", "AGE", "LIVE", "DEAD", "BACKLOG"], &rows)?;
        }
        out.flush()?;
        Ok(faults.iter().try_for_each(|fault| writeln!(io::stderr(), "warning: {fault}"))?)
    }
}
