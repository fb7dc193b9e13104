//! A file that nobody else finds until it is whole.
//!
//! It has no name, so a kill leaves nothing. Where `O_TMPFILE` is lacking, as under gVisor, it has a hidden one, and a lock that tells
//! [`remove_if_dead`] that its maker lives.

use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::file;
use super::lock::{self, LockGuard, Locker, Mode};

const PREFIX: &str = ".draft.";
/// Past the locks of any segment.
const LOCK: u64 = i64::MAX as u64 - 1;

pub(crate) struct Draft {
    hidden: Option<(PathBuf, Option<LockGuard>)>,
}

impl Draft {
    /// The file has exactly these permissions, whatever the umask.
    pub fn create(folder: &Path, mode: u32) -> io::Result<(Self, File)> {
        let mut draft = Self { hidden: None };
        let file = match file::read_write(libc::O_TMPFILE).mode(mode).open(folder) {
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EISDIR)) => {
                let path =
                    folder.join(format!("{PREFIX}{:016x}", RandomState::new().hash_one(std::process::id())));
                let file = file::read_write(0).create_new(true).mode(mode).open(&path)?;
                let (_, guard) = draft.hidden.insert((path, None));
                let locker = Locker::new(&file)?;
                locker.try_lock(LOCK, Mode::Exclusive)?;
                *guard = Some(locker.hold()?);
                file
            }
            opened => opened?,
        };
        file.set_permissions(Permissions::from_mode(mode))?;
        Ok((draft, file))
    }

    /// Returns false if `path` is taken, or the draft was removed in the instant before its lock.
    pub fn publish(self, file: &File, path: &Path) -> io::Result<bool> {
        match self
            .hidden
            .as_ref()
            .map_or_else(|| file::link(file, path), |hidden| fs::hard_link(&hidden.0, path))
        {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && self.hidden.is_some() => Ok(false),
            linked => linked.map(|()| true),
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.hidden.iter().for_each(|hidden| drop(fs::remove_file(&hidden.0)));
    }
}

/// Removes this file if it is a draft whose maker has died.
pub(crate) fn remove_if_dead(folder: &Path, name: &str) {
    let path = folder.join(name);
    if name.starts_with(PREFIX)
        && matches!(file::open(&path).and_then(|file| lock::is_held(&file, LOCK)), Ok(false))
    {
        let _ = fs::remove_file(path);
    }
}
