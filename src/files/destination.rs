//! Writing a file so that it is either the earlier one or the whole new one.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use crate::sys::file::{check_writable, is_a_folder_error};
use crate::{Error, Result};

/// A place for a file, checked before the work of making it.
///
/// ```
/// use std::io::Write;
///
/// # let folder = tempfile::tempdir()?;
/// let destination = ringshard::files::Destination::new(folder.path().join("result"))?;
/// destination.write(|mut file| file.write_all(b"all or nothing"))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Destination {
    path: PathBuf,
    /// The absolute path of the file to replace, or `None` for a stream, which is written directly.
    target: Option<PathBuf>,
}

impl Destination {
    /// Checks that `path` can be written. Nothing is created or changed yet.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self { path: path.into(), target: probe(path).map_err(|cause| write_error(path, cause))? })
    }

    /// Replaces the file, or the file that it links to, in one step, once all that `encode` wrote is on disk. A failure
    /// or a kill leaves an earlier one whole. A device or a pipe is written directly.
    pub fn write(&self, encode: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        match &self.target {
            Some(target) => AtomicWriteFile::open(target)
                .and_then(|file| encode(file.as_file()).and_then(|()| file.commit())),
            None => File::options().append(true).open(&self.path).and_then(|file| encode(&file)),
        }
        .map_err(|cause| write_error(&self.path, cause))
    }
}

/// Checks that `path` can be written, and finds the file to replace, if it is not a stream.
fn probe(path: &Path) -> io::Result<Option<PathBuf>> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => return Err(is_a_folder_error()),
        Ok(found) => {
            check_writable(path)?;
            if !found.is_file() {
                return Ok(None);
            }
        }
        Err(cause) if cause.kind() == ErrorKind::NotFound => {}
        Err(cause) => return Err(cause),
    }
    // Links are followed by hand, as the last may name a file that is yet to be made. The look-up above
    // has ruled out a cycle.
    let mut target = std::path::absolute(path)?;
    while let Ok(link) = fs::read_link(&target) {
        let folder = folder_of(&target).canonicalize()?;
        // `/dev/stdout` leads here, to a file that is open already and must keep its identity.
        if folder.starts_with("/proc") {
            return Ok(None);
        }
        target = folder.join(link);
    }
    if target.as_os_str().as_bytes().ends_with(b"/") {
        return Err(is_a_folder_error());
    }
    // One byte shows a disk that is full already.
    AtomicWriteFile::open(&target)?.write_all(b"\n")?;
    Ok(Some(target))
}

fn folder_of(absolute: &Path) -> &Path {
    absolute.parent().unwrap_or(absolute)
}

fn write_error(path: &Path, cause: io::Error) -> Error {
    let remedy = match cause.kind() {
        ErrorKind::NotFound => "create its folder first, or choose another path",
        ErrorKind::IsADirectory => "name a file, not a folder",
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some space, or choose another filesystem",
        _ => "choose a path that can be written",
    };
    Error::io(format!("write {path:?}"), io::Error::new(cause.kind(), format!("{cause}\n  {remedy}")))
}
