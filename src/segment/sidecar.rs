//! The folder `.ID` beside a segment, for what cannot be in its file: wake-up FIFOs, a checkpoint's undo logs, and the
//! link to spilled items and messages. It goes with the segment.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::{Place, Segment};

const SPILL_LINK: &str = "spill";
const UNDO_PREFIX: &str = "undo-";

pub(super) fn folder(place: &Place, id: u64) -> PathBuf {
    place.folder().join(format!(".{id:016x}"))
}

/// What the folder of spilled items is called. A link to any other is never followed.
fn spill_name(sidecar: &Path) -> String {
    format!("ringshard-spill{}", sidecar.file_name().unwrap_or_default().display())
}

fn spill_folder(sidecar: &Path) -> io::Result<PathBuf> {
    let target = sidecar.join(SPILL_LINK).read_link()?;
    if target.ends_with(spill_name(sidecar)) { Ok(target) } else { Err(ErrorKind::InvalidData.into()) }
}

/// Removes a sidecar folder and what it links to. Whatever ringshard did not put there stays.
pub(crate) fn remove(sidecar: &Path) {
    if let Ok(spilled) = spill_folder(sidecar) {
        let _ = fs::remove_dir_all(spilled);
        let _ = fs::remove_file(sidecar.join(SPILL_LINK));
    }
    let entries = sidecar.read_dir().into_iter().flatten().flatten();
    let is_ours = |entry: &fs::DirEntry| {
        entry.file_type().is_ok_and(|kind| kind.is_fifo())
            || entry.file_name().as_encoded_bytes().starts_with(UNDO_PREFIX.as_bytes())
    };
    entries.filter(is_ours).for_each(|entry| drop(fs::remove_file(entry.path())));
    let _ = fs::remove_dir(sidecar);
}

/// Gives what was just `made` this mode, whatever the umask. That it was there already is as good.
pub(super) fn set_mode(path: &Path, made: io::Result<()>, mode: u32) -> io::Result<()> {
    match made {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode))),
    }
}

impl Segment {
    /// Whoever may write the segment may use what is in its sidecar folder. A reader of a FIFO would take wake-ups away.
    pub(super) fn sidecar_mode(&self) -> io::Result<u32> {
        let mode = self.file.metadata()?.mode();
        Ok(mode & if mode & 0o020 == 0 { 0o600 } else { 0o660 })
    }

    pub(super) fn make_sidecar(&self) -> io::Result<PathBuf> {
        let (sidecar, mode) = (folder(&self.place, self.header.id), self.sidecar_mode()?);
        set_mode(&sidecar, fs::create_dir(&sidecar), 0o2000 | mode | (mode & 0o440) >> 2).map(|()| sidecar)
    }

    #[cfg(feature = "shard")]
    pub fn undo_log(&self, shard: usize) -> PathBuf {
        folder(&self.place, self.header.id).join(format!("{UNDO_PREFIX}{shard}"))
    }

    /// Makes an empty undo log, in place of any earlier one.
    #[cfg(feature = "shard")]
    pub fn create_undo_log(&self, shard: usize) -> io::Result<fs::File> {
        let path = self.make_sidecar().map(|_| self.undo_log(shard))?;
        let _ = fs::remove_file(&path);
        let file = fs::File::create_new(&path)?;
        set_mode(&path, Ok(()), self.sidecar_mode()?).map(|()| file)
    }

    /// A table has nothing else in its sidecar folder, so that goes too.
    #[cfg(feature = "shard")]
    pub fn remove_undo_logs(&self) {
        remove(&folder(&self.place, self.header.id));
    }

    /// The folder for spilled items. The first peer that needs it puts it in its own `$TMPDIR`.
    pub fn spill_folder(&self) -> io::Result<PathBuf> {
        use std::os::unix::fs::{DirBuilderExt, symlink};

        let sidecar = self.make_sidecar()?;
        // The link comes first, so that no kill leaves a folder that nobody knows of.
        let wanted = std::path::absolute(std::env::temp_dir())?.join(spill_name(&sidecar));
        let linked = symlink(wanted, sidecar.join(SPILL_LINK));
        let spilled = spill_folder(&sidecar).map_err(|cause| linked.err().unwrap_or(cause))?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&spilled)?;
        // Anyone can plant a name in /tmp.
        let found = spilled.symlink_metadata()?;
        let is_ours = found.is_dir() && found.uid() == self.file.metadata()?.uid();
        if is_ours { Ok(spilled) } else { Err(ErrorKind::PermissionDenied.into()) }
    }
}
