//! `ringshard doctor`

use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::Result;
use ringshard::inspect::{Folder, Pace};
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
    fn loaders(&self, folder: &Folder) -> Vec<(String, Pace)> {
        // The findings say what cannot be read.
        let segments = folder.snapshots().into_iter().flatten().filter_map(|(_, segment)| segment.ok());
        let is_chosen = |path: &_| self.name.as_ref().is_none_or(|name| folder.locate(name) == *path);
        let open = segments.filter(|segment| segment.is_open && is_chosen(&segment.path));
        open.filter_map(|segment| Some((segment.name.clone(), segment.pace(None)?))).collect()
    }

    pub fn run(self, folder: &Folder) -> Result<()> {
        let (mut findings, mut out) = (folder.diagnose(self.name.as_deref())?, io::stdout());
        if self.name.is_none() {
            let mut child = crate::own_command();
            child.arg("--version").stdout(std::process::Stdio::null());
            findings.extend(folder.rehearse(child));
        }
        let loaders = self.loaders(folder);
        if self.json {
            let loaders =
                Vec::from_iter(loaders.iter().map(|(name, pace)| json!({ "name": name, "pace": pace })));
            output::json(
                &json!({ "folder": folder.path().to_string_lossy(), "findings": findings, "loaders": loaders }),
            )?;
        } else {
            for (name, pace) in &loaders {
                writeln!(out, "since the loader {name:?} began, {pace}")?;
            }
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
