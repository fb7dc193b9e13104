//! `ringshard doctor`

use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::Result;
use ringshard::inspect::Folder;
use serde_json::json;

use crate::command::output;

/// Say why a pipeline is stuck, and what to do
///
/// The exit code is 0 if all is well, and 1 with findings.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard doctor ticks")]
pub struct Doctor {
    /// A segment's name, or the path of a copy [default: all in the folder]
    name: Option<OsString>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(self, folder: &Folder) -> Result<()> {
        let (findings, mut out) = (folder.diagnose(self.name.as_deref())?, io::stdout());
        if self.json {
            output::json(&json!({ "folder": folder.path().to_string_lossy(), "findings": findings }))?;
        } else {
            findings
                .iter()
                .try_for_each(|finding| writeln!(out, "{}\n  {}", finding.cause, finding.remedy))?;
            let subject = self.name.map_or(folder.path().to_owned(), |name| folder.locate(name));
            match findings.len() {
                0 => writeln!(out, "all is well in {subject:?}")?,
                count => writeln!(out, "{count} finding(s) in {subject:?}")?,
            }
        }
        std::process::exit(i32::from(!findings.is_empty()))
    }
}
