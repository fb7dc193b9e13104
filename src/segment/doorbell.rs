//! FIFOs through which a peer that waits in epoll is woken. They need no descriptor to be passed,
//! and work across namespaces. Those of a segment are in the folder `.ID` beside it.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::layout::slot::DOORBELLS;
use super::{Place, Segment};
use crate::Result;
use crate::sys;

/// What a peer waits for. A service's client has a doorbell for each.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    Message = 1,
    Room = 2,
    Ranks = 4,
    #[cfg(feature = "shard")]
    Shards = 8,
}

pub(super) fn folder(place: &Place, id: u64) -> PathBuf {
    place.folder().join(format!(".{id:016x}"))
}

impl Segment {
    fn open_doorbell(&self, slot: usize, awaited: Awaited) -> io::Result<File> {
        let fifo = sys::file::open(&self.doorbell_path(slot, awaited))?;
        if fifo.metadata()?.file_type().is_fifo() { Ok(fifo) } else { Err(ErrorKind::InvalidData.into()) }
    }

    fn doorbell_path(&self, slot: usize, awaited: Awaited) -> PathBuf {
        folder(&self.place, self.header.id).join(format!("{slot}-{}", awaited as u8))
    }

    /// Opens the doorbell of the caller's own slot, and tells the others to use it.
    pub fn fit_doorbell(&self, slot: usize, awaited: Awaited) -> Result<File> {
        let fit = || {
            // Whoever may use the segment may use these, whatever the umask.
            let mode = self.file.metadata()?.mode() & 0o660;
            let finish = |path: &PathBuf, made: io::Result<()>, mode| match made {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
                made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode))),
            };
            let (folder, path) = (folder(&self.place, self.header.id), self.doorbell_path(slot, awaited));
            finish(&folder, fs::create_dir(&folder), 0o2000 | mode | (mode & 0o440) >> 2)?;
            finish(&path, sys::file::make_fifo(&path), mode)?;
            self.open_doorbell(slot, awaited)
        };
        let fifo = fit().map_err(|cause| self.place.io("make a FIFO beside", cause))?;
        // Relaxed: `Bell::arm` releases it to the `Bell::wake` that then knocks.
        self.slot_word(slot, DOORBELLS).fetch_or(awaited as u64, Relaxed);
        Ok(fifo)
    }
}

/// The doorbells of all the peers that may wait on one bell.
#[derive(Clone)]
pub(crate) struct Doorbells {
    segment: Arc<Segment>,
    slots: Range<usize>,
    awaited: Awaited,
    /// A FIFO stays for its slot's later peers, so it is opened once.
    fifos: Arc<[OnceLock<File>]>,
}

impl Doorbells {
    pub fn new(segment: &Arc<Segment>, slots: Range<usize>, awaited: Awaited) -> Self {
        Self {
            segment: segment.clone(),
            fifos: slots.clone().map(|_| OnceLock::new()).collect(),
            slots,
            awaited,
        }
    }

    /// A knock that fails only leaves that peer to its timer.
    pub fn knock(&self) {
        for (slot, fifo) in self.segment.used(&self.slots).zip(&*self.fifos) {
            if self.segment.slot_word(slot, DOORBELLS).load(Relaxed) & self.awaited as u64 != 0 {
                let open =
                    || self.segment.open_doorbell(slot, self.awaited).map(|file| fifo.get_or_init(|| file));
                let _ = fifo.get().map_or_else(open, Ok).and_then(|mut fifo| fifo.write(&[0]));
            }
        }
    }
}
