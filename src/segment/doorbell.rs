//! FIFOs through which a peer that waits in epoll is woken. They need no descriptor to be passed,
//! and work across namespaces. They are in the segment's annex.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::layout::slot::DOORBELLS;
use super::{Segment, annex};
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

impl Segment {
    fn open_doorbell(&self, slot: usize, awaited: Awaited) -> io::Result<File> {
        let fifo = sys::file::open(&self.doorbell_path(slot, awaited))?;
        if fifo.metadata()?.file_type().is_fifo() { Ok(fifo) } else { Err(ErrorKind::InvalidData.into()) }
    }

    fn doorbell_path(&self, slot: usize, awaited: Awaited) -> PathBuf {
        annex::folder(&self.place, self.header.id).join(format!("{slot}-{}", awaited as u8))
    }

    /// Opens the doorbell of the caller's own slot, and tells the others to use it.
    pub fn fit_doorbell(&self, slot: usize, awaited: Awaited) -> Result<File> {
        let fit = || {
            let path = self.make_annex().map(|_| self.doorbell_path(slot, awaited))?;
            annex::settle(&path, sys::file::make_fifo(&path), self.annex_mode()?)?;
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
