//! An open segment, and the space under it.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use super::Place;
use super::layout::{self, Header};
use super::peer_table::PeerTable;
use super::space::{Request, allocate};
use crate::sys::lock::LockGuard;
use crate::sys::{Origin, Region};
use crate::wait::{EventCount, Liveness, Wait, Waiter};
use crate::{Error, Result};

/// Whether a durable segment that nobody holds has something that must outlive its peers. It is asked of any kind, and
/// says yes to those that it does not know.
pub(crate) type WorthKeeping = fn(&Segment) -> bool;

/// Fresh descriptions of a segment's file, opened by a process that may lose the right to.
pub(crate) type Spares = Arc<std::sync::Mutex<Vec<File>>>;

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
    pub(super) spares: Spares,
    pub(super) worth_keeping: WorthKeeping,
    /// Frees what can be freed in the folder, and returns the bytes of the abandoned segments that stay.
    pub(super) sweep: fn(&Place, WorthKeeping) -> u64,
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
            let _ = self.grown.set(self.map_part(0, bytes)?);
        }
        self.grown.get().filter(|region| region.len() == bytes).ok_or_else(|| self.misfit())
    }

    /// Maps a part of a file that grows. `offset` is a multiple of the page size.
    pub fn map_part(&self, offset: usize, bytes: usize) -> Result<Region> {
        let failed = |cause| self.place.io("map", cause);
        let (expected, found) =
            (offset.saturating_add(bytes) as u64, self.file.metadata().map_err(failed)?.len());
        if found < expected {
            return Err(self.corrupt(layout::Fault::Length { expected, found }));
        }
        Region::shared_at(&self.file, offset, bytes).map_err(failed)
    }

    /// For reading and writing without a mapping.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Maps these bytes again, if they are of this segment.
    #[cfg(feature = "binding")]
    pub fn window(
        &self,
        bytes: *const [u8],
        is_shared: bool,
    ) -> Option<std::io::Result<crate::sys::pages::Window>> {
        let offset_in = |region: &Region| {
            bytes
                .addr()
                .checked_sub(region.address(0).addr())
                .filter(|offset| offset + bytes.len() <= region.len())
        };
        let offset = offset_in(&self.region).or_else(|| offset_in(self.grown.get()?))?;
        Some(crate::sys::pages::Window::new(&self.file, offset..offset + bytes.len(), is_shared))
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
        let request = Request { file: &self.file, place: &self.place, verb: "attach to" };
        allocate(&request, &[(offset, bytes)], || (self.sweep)(&self.place, self.worth_keeping))
    }

    /// Whether the filesystem would still have most of its free space after `bytes` more.
    #[cfg(feature = "binding")]
    pub fn can_spare(&self, bytes: u64) -> bool {
        crate::sys::file::space(&self.file)
            .is_ok_and(|space| space.free_bytes.is_none_or(|free| bytes <= free / 4))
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
