//! A folder of segments: listing it, and removing what nobody needs.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

use super::{Inspector, Snapshot};
use crate::segment::layout::{Fault, PRESENCE_LOCK};
use crate::segment::{Place, Segment, sidecar};
use crate::{Error, PeerState, Result};

/// Where segments live. The [module](super) has an example.
#[derive(Clone, Debug)]
pub struct Folder(PathBuf);

/// The options of [`Folder::collect`]. By default it keeps what may be of value.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Collect {
    force: bool,
    dry_run: bool,
}

impl Collect {
    /// Removes unread messages, persistent tables and damaged segments too.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Only gives the verdict.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }
}

/// What [`Folder::collect`] did with a file, or would do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// No live process held it.
    Removed,
    /// A live process holds it.
    Live,
    /// Only force removes it.
    #[non_exhaustive]
    Kept {
        /// What it holds.
        reason: String,
    },
    /// Nothing removes it.
    #[non_exhaustive]
    NotOurs {
        /// What it is instead.
        reason: String,
    },
}

fn is_missing(error: &Error) -> bool {
    matches!(error, Error::Io { cause, .. } if cause.kind() == ErrorKind::NotFound)
}

impl Folder {
    /// This folder, or else `$RINGSHARD_DIR`, or else the user's own in `/dev/shm`. It need not exist.
    pub fn new(dir: Option<&Path>) -> Result<Self> {
        Ok(Self(Place::new(dir, "any")?.folder().to_owned()))
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    fn entries(&self) -> Result<Vec<OsString>> {
        match self.0.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect()) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            names => names.map_err(|cause| Error::io(format!("list {:?}", self.0), cause)),
        }
    }

    /// The names in it, sorted. No segment's starts with a dot, so those are left out.
    pub fn names(&self) -> Result<Vec<OsString>> {
        let mut names = self.entries()?;
        names.retain(|name| !name.as_bytes().starts_with(b"."));
        names.sort_unstable();
        Ok(names)
    }

    /// The path that `name` means: itself if it has a slash, and otherwise one in the folder.
    pub fn locate(&self, name: impl AsRef<OsStr>) -> PathBuf {
        let name = name.as_ref();
        if name.as_bytes().contains(&b'/') { name.into() } else { self.0.join(name) }
    }

    /// Opens the segment that `name` [means](Self::locate).
    pub fn open(&self, name: impl AsRef<OsStr>) -> Result<Inspector> {
        Inspector::open(self.locate(name))
    }

    /// Each file's name with its snapshot, or with why there is none. Files that vanish are left out.
    pub fn snapshots(&self) -> Result<Vec<(OsString, Result<Snapshot>)>> {
        let snapshot =
            |name: OsString| match Inspector::open(self.0.join(&name)).and_then(|file| file.snapshot()) {
                Err(error) if is_missing(&error) => None,
                snapshot => Some((name, snapshot)),
            };
        Ok(self.names()?.into_iter().filter_map(snapshot).collect())
    }

    /// Removes the segment that `name` [means](Self::locate), unless a live process holds it.
    pub fn collect(&self, name: impl AsRef<OsStr>, options: Collect) -> Result<Verdict> {
        let Collect { force, dry_run } = options;
        let path =
            std::path::absolute(self.locate(name)).map_err(|cause| Error::io("find a segment", cause))?;
        let Some(place) = path.file_name().and_then(|name| Place::new(path.parent(), name.to_str()?).ok())
        else {
            return Ok(Verdict::NotOurs { reason: "no segment has such a name".into() });
        };
        let judge = || {
            (!force)
                .then(|| value(&path))
                .flatten()
                .map_or(Verdict::Removed, |reason| Verdict::Kept { reason })
        };
        // The lock keeps newcomers waiting, so it is not taken for a segment that stays.
        if !path.is_symlink()
            && let Ok(file) = Inspector::open(&path)
        {
            let verdict = if file.is_locked(PRESENCE_LOCK)? { Verdict::Live } else { judge() };
            if dry_run || verdict != Verdict::Removed {
                return Ok(verdict);
            }
        }
        let mut verdict = Verdict::Live;
        // This runs while nobody can open the segment, so the verdict cannot go stale.
        let judged = Segment::remove_unless(&place, || {
            verdict = judge();
            dry_run || verdict != Verdict::Removed
        })?;
        Ok(judged.map_or_else(|fault: Fault| Verdict::NotOurs { reason: fault.to_string() }, |()| verdict))
    }

    /// Removes the FIFOs and spilled items of segments that were deleted by hand.
    pub fn collect_leftovers(&self) -> Result<()> {
        // Listed first: a segment is older than its wake-up FIFOs, so the second listing has it.
        let hidden = self.entries()?;
        let ids = self.names()?.into_iter().map(|name| match Inspector::open(self.0.join(name)) {
            Ok(file) => Some(format!(".{:016x}", file.header.id)),
            Err(Error::Foreign { .. }) => Some(String::new()),
            Err(_) => None,
        });
        // A segment that cannot be read might own any of them.
        let Some(owned) = ids.collect::<Option<HashSet<_>>>() else { return Ok(()) };
        for name in hidden.iter().filter_map(|name| name.to_str()).filter(|name| !owned.contains(*name)) {
            if name
                .strip_prefix('.')
                .is_some_and(|id| id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
                && !self.0.join(name).is_symlink()
            {
                sidecar::remove(&self.0.join(name));
            }
        }
        Ok(())
    }
}

/// Why an abandoned segment may be worth keeping.
fn value(path: &Path) -> Option<String> {
    let reason = Inspector::open(path).and_then(|file| {
        let snapshot = file.snapshot()?;
        if snapshot.peers.iter().any(|peer| peer.state == PeerState::External) {
            return Ok(Some("a Java or C program may be using it".to_owned()));
        }
        if snapshot.table.is_some() && snapshot.is_persistent {
            return Ok(Some("it is a persistent table".to_owned()));
        }
        if let Some(pool) = snapshot.pool.as_ref().filter(|pool| pool.sent > 0) {
            return Ok(Some(format!("it has {} sent buffer(s) in {}", pool.sent, ByteSize(pool.sent_bytes))));
        }
        let rings = snapshot.rings.iter().filter(|_| snapshot.is_persistent);
        let unread = rings.map(|ring| file.count_unread(ring)).sum::<Result<u64>>()?;
        Ok((unread > 0)
            .then(|| format!("it has {unread} unread message(s) in {}", ByteSize(snapshot.backlog_bytes()))))
    });
    reason.unwrap_or_else(|error| Some(error.to_string()))
}
