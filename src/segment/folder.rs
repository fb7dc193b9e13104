//! Where segments live, and what they may be called.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, fmt, io};

use crate::sys::process::user_id;
use crate::{Error, Result};

const MAX_NAME_BYTES: usize = 200;

/// The folder that is used when none is given: `$RINGSHARD_DIR`, or the user's own in `/dev/shm`.
pub(crate) fn default_folder() -> PathBuf {
    env::var_os("RINGSHARD_DIR")
        .filter(|folder| !folder.is_empty())
        .map_or_else(private_folder, PathBuf::from)
}

/// Whether new segments let their group read them, as a monitoring account needs.
pub(super) fn is_group_readable() -> bool {
    env::var_os("RINGSHARD_GROUP_READ").is_some_and(|value| value == "1")
}

fn private_folder() -> PathBuf {
    format!("/dev/shm/ringshard-{}", user_id()).into()
}

/// A segment's folder and name.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    /// Absolute, so that it outlasts a change of directory.
    folder: PathBuf,
    name: String,
}

impl Place {
    pub fn new(folder: Option<&Path>, name: &str) -> Result<Self> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.starts_with('.') || name.contains(['/', '\0'])
        {
            return Err(Error::Invalid(format!(
                "{name:?} cannot name a segment\n  \
                 a name has 1 to {MAX_NAME_BYTES} bytes, no slash, and no dot at its start"
            )));
        }
        let folder = folder.map_or_else(default_folder, Path::to_owned);
        let folder =
            std::path::absolute(&folder).map_err(|cause| Error::io(format!("find {folder:?}"), cause))?;
        Ok(Self { folder, name: name.to_owned() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    /// The names in the folder. One that is missing or unreadable has none.
    pub fn neighbours(&self) -> impl Iterator<Item = String> + use<> {
        let entries = self.folder.read_dir().into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
    }

    /// Makes the folder if it is missing.
    pub fn prepare_folder(&self) -> Result<()> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        made.map_err(|cause| Error::io(format!("make the segment folder {:?}", self.folder), cause))?;
        self.check_folder()
    }

    /// Anyone can plant a name in `/dev/shm`, so the default folder must be this user's alone. One that
    /// the user chose is trusted.
    pub fn check_folder(&self) -> Result<()> {
        let found = self
            .folder
            .symlink_metadata()
            .map_err(|cause| Error::io(format!("find {:?}", self.folder), cause))?;
        if self.folder == private_folder()
            && (!found.is_dir() || found.uid() != user_id() || found.mode() & 0o022 != 0)
        {
            return Err(Error::Invalid(format!(
                "{:?} is not a folder that only user {} can write (owner {}, mode {:o})\n  \
                 remove it, or set RINGSHARD_DIR to another folder",
                self.folder,
                user_id(),
                found.uid(),
                found.mode(),
            )));
        }
        Ok(())
    }

    pub fn io(&self, verb: &str, cause: io::Error) -> Error {
        let remedy = "the filesystem needs fallocate; set RINGSHARD_DIR to a folder on tmpfs";
        let is_unfit = cause.kind() == io::ErrorKind::Unsupported && cause.raw_os_error().is_some();
        Error::io(
            format!("{verb} {self}"),
            if is_unfit { io::Error::new(cause.kind(), format!("{cause}\n  {remedy}")) } else { cause },
        )
    }

    pub fn corrupt(&self, what: impl fmt::Display) -> Error {
        Error::corrupt(format!("{self} is corrupt: {what}\n  {}", self.how_to_reset()))
    }

    pub fn mismatch(&self, what: impl fmt::Display) -> Error {
        Error::mismatch(format!("{self} {what}\n  {}", self.how_to_reset()))
    }

    fn how_to_reset(&self) -> String {
        format!("use another name, or stop its users and run: ringshard gc --force {:?}", self.path())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {:?}", self.name, self.folder)
    }
}
