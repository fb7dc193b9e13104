//! An open segment, and the space under it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use bytesize::ByteSize;

use super::Place;
use super::layout::{self, Header};
use super::peer_table::PeerTable;
use crate::sys::file::Space;
use crate::sys::lock::LockGuard;
use crate::sys::{self, Origin, Region};
use crate::wait::{EventCount, Liveness, Wait, Waiter};
use crate::{Error, Result};

/// One process's hold on a segment.
pub(crate) struct Segment {
    pub(super) place: Place,
    /// Holds no lock, so that it sees everyone's. All of a process's handles on the segment share it.
    pub(super) file: Arc<File>,
    pub(super) region: Region,
    /// A second mapping, of a file that has grown.
    pub(super) grown: Arc<OnceLock<Region>>,
    /// A private copy, checked against the file's length.
    pub(super) header: Header,
    pub peers: PeerTable,
    pub(super) liveness: Arc<Liveness>,
    pub(super) origin: Origin,
    /// The shared lock that keeps the name from being removed.
    pub(super) presence: Option<LockGuard>,
    /// Whether a durable segment holds something that must outlive its peers.
    pub(super) worth_keeping: fn(&Segment) -> bool,
}

impl Segment {
    pub fn place(&self) -> &Place {
        &self.place
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// The whole file, as it was made. On tmpfs even a read allocates, so touch only what has been allocated.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The first `bytes` of a file that [grows](Header::GROWS), as it is first asked for. The caller has seen to its length.
    pub fn grown(&self, bytes: usize) -> Result<&Region> {
        if self.grown.get().is_none() {
            let failed = |cause| self.place.io("map", cause);
            let found = self.file.metadata().map_err(failed)?.len();
            if found < bytes as u64 {
                return Err(self.corrupt(layout::Fault::Length { expected: bytes as u64, found }));
            }
            let _ = self.grown.set(Region::shared(&self.file, bytes).map_err(failed)?);
        }
        self.grown.get().filter(|region| region.len() == bytes).ok_or_else(|| self.misfit())
    }

    /// Maps these bytes again, if they are of this segment.
    #[cfg(feature = "binding")]
    pub fn window(&self, bytes: *const [u8], is_shared: bool) -> Option<io::Result<sys::pages::Window>> {
        let offset_in = |region: &Region| {
            bytes
                .addr()
                .checked_sub(region.address(0).addr())
                .filter(|offset| offset + bytes.len() <= region.len())
        };
        let offset = offset_in(&self.region).or_else(|| offset_in(self.grown.get()?))?;
        Some(sys::pages::Window::new(&self.file, offset..offset + bytes.len(), is_shared))
    }

    /// Fails in a segment of version 1, whose peers may not know the `option`.
    pub fn require_version_2(&self, option: &str) -> Result<()> {
        if self.header.version >= 2 {
            return Ok(());
        }
        Err(self
            .place
            .mismatch(format_args!("was made by an older ringshard, in version 1, which lacks {option}")))
    }

    /// A waiter that hears of this segment's deaths.
    pub fn waiter(&self, event: EventCount, mode: Wait) -> Waiter {
        Waiter::new(event, mode, self.origin).hearing(&self.liveness)
    }

    /// The file's device and inode.
    pub(super) fn file_id(&self) -> Option<(u64, u64)> {
        self.file.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
    }

    /// Backs a range with real pages.
    pub fn allocate(&self, offset: usize, bytes: usize) -> Result<()> {
        allocate(&self.file, &self.place, "attach to", &[(offset, bytes)])
    }

    /// Whether the filesystem would still have most of its free space after `bytes` more.
    #[cfg(feature = "binding")]
    pub fn can_spare(&self, bytes: u64) -> bool {
        sys::file::space(&self.file).is_ok_and(|space| space.free_bytes.is_none_or(|free| bytes <= free / 4))
    }

    /// An error for bytes that no correct peer would have written.
    pub fn corrupt(&self, what: impl std::fmt::Display) -> Error {
        self.place.corrupt(what)
    }

    /// An error for a header whose parameters are impossible.
    pub fn misfit(&self) -> Error {
        self.corrupt(layout::MISFIT)
    }

    /// An error for a file that has lost its name.
    pub fn removed(&self) -> Error {
        Error::removed(format!(
            "{} was deleted while in use, so no new peer can reach this one\n  \
             open the name again; under systemd, RemoveIPC=no keeps the file at logout",
            self.place
        ))
    }
}

/// Allocates each (offset, bytes), or says how much is needed and how much there is.
pub(super) fn allocate(file: &File, place: &Place, verb: &str, ranges: &[(usize, usize)]) -> Result<()> {
    let needed: u64 = ranges.iter().map(|range| range.1 as u64).sum();
    let Space { free_bytes: free, is_memory, .. } =
        sys::file::space(file).map_err(|cause| place.io(verb, cause))?;
    let no_space = || {
        Error::no_space(format!(
            "cannot {verb} {:?}: it needs {} and {:?} has {} free\n  \
             set RINGSHARD_DIR to another filesystem, or start the container with a larger --shm-size",
            place.name(),
            ByteSize(needed),
            place.folder(),
            ByteSize(free.unwrap_or(0)),
        ))
    };
    // Trying would fill the filesystem for everyone before it failed. What the file has already
    // may be part of the request.
    let owned = file.metadata().map_or(0, |metadata| metadata.blocks() * 512);
    if free.is_some_and(|free| free + owned < needed) {
        return Err(no_space());
    }
    // Past the memory's limit there is no error, and the kernel kills something instead.
    let is_untouched = |&(offset, bytes): &(usize, usize)| sys::file::is_untouched(file, offset, bytes);
    if needed > 16 << 20 && is_memory {
        // What the file has is then another peer's ring.
        let owned = if ranges.iter().all(is_untouched) { 0 } else { owned };
        let available = sys::limits::available_memory();
        if needed.saturating_sub(owned) > available {
            return Err(Error::no_space(format!(
                "cannot {verb} {:?}: it needs {} of memory, and the host and this process's cgroup leave {}\n  \
                 make it smaller, or raise the memory limit",
                place.name(),
                ByteSize(needed),
                ByteSize(available),
            )));
        }
    }
    let done = ranges.iter().try_for_each(|&(offset, bytes)| sys::file::allocate(file, offset, bytes));
    done.map_err(|cause| match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => no_space(),
        _ => place.io(verb, cause),
    })
}
