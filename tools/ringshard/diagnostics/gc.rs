//! `ringshard gc`

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};

use anyhow::{Result, ensure};
use ringshard::Error;
use ringshard::inspect::{Collect, Folder, Verdict};

/// Remove the segments that no live process holds
///
/// It never removes a live segment, or a file that is not ringshard's. The exit code is 1 if a segment
/// that was named is still there.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard gc --dry-run")]
pub struct Gc {
    /// Segments' names or paths [default: all in the folder]
    #[arg(value_name = "NAME")]
    names: Vec<OsString>,
    /// Only say what would be removed
    #[arg(long)]
    dry_run: bool,
    /// Remove unread messages, persistent tables and damaged segments too
    #[arg(long)]
    force: bool,
}

impl Gc {
    pub fn run(self, folder: &Folder) -> Result<()> {
        let (are_named, mut out, mut left) = (!self.names.is_empty(), io::stdout().lock(), 0);
        let paths: Vec<_> = match are_named {
            true => self.names.iter().map(|name| folder.locate(name)).collect(),
            false => folder.names()?.iter().map(|name| folder.path().join(name)).collect(),
        };
        for path in &paths {
            let why = match folder.collect(path, Collect::default().force(self.force).dry_run(self.dry_run)) {
                Ok(Verdict::Removed) => {
                    writeln!(out, "{} {path:?}", if self.dry_run { "would remove" } else { "removed" })?;
                    continue;
                }
                Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => {
                    writeln!(out, "there is no {path:?}")?;
                    continue;
                }
                Ok(Verdict::Kept { reason, .. }) => format!("{reason}; --force removes it"),
                Ok(Verdict::NotOurs { reason, .. }) => reason,
                Ok(_) => "a live process has it open".to_owned(),
                Err(error) => error.to_string(),
            };
            writeln!(out, "kept {path:?}: {why}")?;
            left += 1;
        }
        if paths.is_empty() {
            writeln!(out, "there is nothing in {:?}", folder.path())?;
        }
        if !are_named && !self.dry_run {
            folder.collect_leftovers()?;
        }
        ensure!(!are_named || left == 0, "{left} of the named segments could not be removed");
        Ok(())
    }
}
