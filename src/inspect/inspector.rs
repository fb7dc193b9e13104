//! One open file, and reading words from it.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{Ordering, fence};

use zerocopy::{FromBytes, IntoBytes};

use crate::segment::layout::{self, Fault, Header};
use crate::sys::{self, lock};
use crate::{Error, Result};

/// A segment's file, opened read-only. The [module](super) has an example.
pub struct Inspector {
    pub(super) path: PathBuf,
    pub(super) file: File,
    pub(super) header: Header,
}

impl Inspector {
    /// Opens a segment or a copy of one. Fails with [`Error::Foreign`], [`Error::Corrupt`] or, for a
    /// newer format, [`Error::Unsupported`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let failed = |cause| Error::io(format!("read {path:?}"), cause);
        let foreign = || Error::foreign(format!("{path:?} is not a ringshard segment"));
        // Opening a FIFO or a device would disturb its users.
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(foreign());
        }
        let file = sys::file::open_to_read(path).map_err(failed)?;
        let header = Header::read(&file).map_err(failed)?.map_err(|fault| match fault {
            Fault::Foreign => foreign(),
            Fault::Version(found) => Error::unsupported(format_args!("{path:?}"), found, layout::VERSION),
            Fault::Length { .. } | Fault::Slots(_) => corrupt(path, fault),
        })?;
        Ok(Self { path: path.to_owned(), file, header })
    }

    /// Whether the file has lost its name.
    pub fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    pub(super) fn corrupt(&self, what: impl std::fmt::Display) -> Error {
        corrupt(&self.path, what)
    }

    pub(super) fn failed(&self, cause: std::io::Error) -> Error {
        Error::io(format!("read {:?}", self.path), cause)
    }

    pub(super) fn read_into(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        // Pairs with the writers' releases. A system call alone does not keep reads in order.
        fence(Ordering::Acquire);
        self.file.read_exact_at(into, offset as u64).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => {
                self.corrupt(format_args!("it ends before offset {}", offset + into.len()))
            }
            _ => self.failed(cause),
        })
    }

    pub(super) fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_into(offset, value.as_mut_bytes()).map(|()| value)
    }

    pub(super) fn is_locked(&self, byte: u64) -> Result<bool> {
        lock::is_held(&self.file, byte).map_err(|cause| self.failed(cause))
    }
}

fn corrupt(path: &Path, what: impl std::fmt::Display) -> Error {
    Error::corrupt(format!("{path:?} is corrupt: {what}"))
}

impl std::fmt::Debug for Inspector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Inspector of {:?}", self.path)
    }
}
