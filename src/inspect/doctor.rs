//! Finds what is wrong with a folder and its files.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bytesize::ByteSize;

use super::finding::{WATCH, ownership};
use super::{Finding, Folder, Inspector, Snapshot, crowding, stalls, strangers};
use crate::segment::Place;
use crate::sys::file;
use crate::sys::process::user_id;
use crate::{Error, Result};

impl Folder {
    /// What is wrong with this folder and its segments, or with the one that `name` means. If a live
    /// process has any of them open, it watches them for half a second.
    pub fn diagnose(&self, name: Option<&OsStr>) -> Result<Vec<Finding>> {
        let chosen = name.map(|name| self.locate(name));
        // A copy elsewhere has nothing to do with this folder.
        let is_here = chosen.as_ref().is_none_or(|path| path.parent() == Some(self.path()));
        let mut findings = if is_here { self.check_folder() } else { Vec::new() };
        let mut paths: Vec<_> = self
            .names()
            .unwrap_or_default()
            .iter()
            .filter(|_| is_here)
            .map(|name| self.path().join(name))
            .collect();
        paths.extend(chosen.clone().filter(|path| !paths.contains(path)));

        // The other segments still count: a deadlock runs through several.
        let mut before = Vec::new();
        for path in &paths {
            let is_chosen = chosen.as_ref().is_none_or(|chosen| chosen == path);
            match examine(path, is_chosen) {
                Ok(snapshot) => before.push(snapshot),
                Err(error) if is_chosen => findings.extend(self.explain(path, &error, name.is_some())),
                Err(_) => {}
            }
            findings.extend(check_permissions(path).filter(|_| is_chosen && is_here));
        }
        if before.iter().any(|snapshot| snapshot.is_open) {
            std::thread::sleep(WATCH);
        }
        let again = |before: Snapshot| {
            Some((examine(&before.path, false).ok().filter(|after| after.id == before.id)?, before))
        };
        let pairs: Vec<_> =
            before.into_iter().filter_map(again).map(|(after, before)| [before, after]).collect();
        let name = chosen.as_ref().and_then(|path| path.file_name()).map(OsStr::to_string_lossy);
        let concerns = |finding: &Finding| {
            name.as_ref().is_none_or(|name| finding.segments.iter().any(|segment| segment == name))
        };
        let mut stalls = stalls::find(&pairs);
        let segments = Vec::from_iter(pairs.iter().map(|[_, now]| now));
        strangers::explain(self.path(), &segments, &mut stalls);
        findings.extend(stalls.into_iter().chain(crowding::find(&pairs)).filter(concerns));
        Ok(findings)
    }

    fn check_folder(&self) -> Vec<Finding> {
        let (path, mut findings) = (self.path(), Vec::new());
        let mut found = |code, cause, remedy: &str| findings.push(Finding::new(code, None, cause, remedy));
        let existing = path.ancestors().find(|folder| folder.exists()).unwrap_or(path);
        if !existing.is_dir() {
            found("not-a-folder", format!("{existing:?} is not a folder"), "set RINGSHARD_DIR to a folder");
        } else if is_out_of_reach(existing) || !path.exists() && !file::can_use(existing) {
            let cause =
                format!("user {} cannot read and write {existing:?}, {}", user_id(), ownership(existing));
            found("permissions", cause, "change its owner or mode, or set RINGSHARD_DIR to another folder");
        } else if let Err(Error::Invalid(refusal)) =
            Place::new(Some(path), "any").and_then(|place| place.check_folder())
        {
            let (cause, remedy) = refusal.split_once("\n  ").unwrap_or((&refusal, ""));
            found("permissions", cause.to_owned(), remedy);
        }
        let Ok(space) = std::fs::File::open(existing).and_then(|folder| file::space(&folder)) else {
            return findings;
        };
        if !space.is_memory {
            let cause =
                format!("{path:?} is not in memory, so messages are written to disk and senders can stall");
            found("not-in-memory", cause, "set RINGSHARD_DIR to a folder on tmpfs, such as one in /dev/shm");
        }
        if let Some((free, total)) = space.free_bytes.zip(space.total_bytes)
            && free < (total / 10).min(1 << 30)
        {
            let cause = format!(
                "the filesystem of {path:?} is nearly full: {} of {} is free",
                ByteSize(free),
                ByteSize(total)
            );
            found(
                "nearly-full",
                cause,
                "run `ringshard gc`, see `ringshard ls` for what is large, or raise the container's --shm-size",
            );
        }
        findings
    }

    fn explain(&self, path: &Path, error: &Error, is_named: bool) -> Option<Finding> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let (code, remedy) = match error {
            Error::Io { cause, .. } if cause.kind() == ErrorKind::NotFound => {
                return is_named.then(|| strangers::missing(path, &name));
            }
            // `check_permissions` says more.
            Error::Io { cause, .. }
                if cause.kind() == ErrorKind::PermissionDenied
                    && path.exists()
                    && path.starts_with(self.path()) =>
            {
                return None;
            }
            Error::Foreign { .. } => ("foreign", "move it away, or its name cannot be used"),
            Error::Corrupt { .. } => {
                ("corrupt", "stop its users, and remove it with `ringshard gc --force NAME`")
            }
            Error::Unsupported { .. } => ("newer-version", "upgrade ringshard"),
            _ => ("unreadable", "check the path and its permissions"),
        };
        Some(Finding::new(code, Some(&name), error.to_string(), remedy))
    }
}

fn examine(path: &Path, checks_records: bool) -> Result<Snapshot> {
    let file = Inspector::open(path)?;
    let snapshot = file.snapshot()?;
    snapshot
        .rings
        .iter()
        .filter(|_| checks_records)
        .try_for_each(|ring| file.count_unread(ring).map(drop))?;
    Ok(snapshot)
}

/// An account that may only read another user's files is there to watch them.
fn is_out_of_reach(path: &Path) -> bool {
    let is_watching = file::can_read(path) && path.metadata().is_ok_and(|found| found.uid() != user_id());
    !file::can_use(path) && !is_watching
}

fn check_permissions(path: &Path) -> Option<Finding> {
    let (metadata, name) =
        (path.metadata().ok().filter(|metadata| metadata.is_file())?, path.file_name()?.to_string_lossy());
    let (cause, remedy) = if is_out_of_reach(path) {
        (
            format!("user {} cannot read and write {path:?}", user_id()),
            "run as its owner, or join its group and create it with `group_access`; to watch it, RINGSHARD_GROUP_READ=1 will do",
        )
    } else if metadata.mode() & 0o002 != 0 {
        (format!("any user can write {path:?}"), "run `chmod o-rw` on it, and share it through a group")
    } else {
        return None;
    };
    Some(Finding::new("permissions", Some(&name), format!("{cause}, {}", ownership(path)), remedy))
}
