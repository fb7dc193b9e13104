//! Wake-up FIFOs, through which a peer that waits in epoll is woken. They lie in the segment's sidecar folder, so they
//! need no descriptor to be passed, and work across namespaces.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::layout::slot::WAKE_FIFOS;
use super::{Segment, sidecar};
use crate::Result;
use crate::sys;
use crate::wait::WakePollers;

/// What a peer waits for. A service's client has a wake-up FIFO for each.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    Message = 1,
    Room = 2,
    Ranks = 4,
    #[cfg(feature = "shard")]
    Shards = 8,
}

impl Segment {
    fn open_wake_fifo(&self, slot: usize, awaited: Awaited) -> io::Result<File> {
        let fifo = sys::file::open(&self.wake_fifo_path(slot, awaited))?;
        if fifo.metadata()?.file_type().is_fifo() { Ok(fifo) } else { Err(ErrorKind::InvalidData.into()) }
    }

    fn wake_fifo_path(&self, slot: usize, awaited: Awaited) -> PathBuf {
        sidecar::folder(&self.place, self.header.id).join(format!("{slot}-{}", awaited as u8))
    }

    /// Opens the wake-up FIFO of the caller's own slot, and tells the others to use it.
    pub fn make_wake_fifo(&self, slot: usize, awaited: Awaited) -> Result<File> {
        let fit = || {
            let path = self.make_sidecar().map(|_| self.wake_fifo_path(slot, awaited))?;
            sidecar::set_mode(&path, sys::file::make_fifo(&path), self.sidecar_mode()?)?;
            self.open_wake_fifo(slot, awaited)
        };
        let fifo = fit().map_err(|cause| self.place.io("make a FIFO beside", cause))?;
        // Relaxed: `EventCount::prepare_poll` releases it to the waker that then writes to the FIFO.
        self.peers.word(slot, WAKE_FIFOS).fetch_or(awaited as u64, Relaxed);
        Ok(fifo)
    }
}

/// Writes to the FIFOs of those peers in `slots` that have one. A write that fails only leaves that peer to its timer.
pub(crate) fn wake_pollers(segment: &Arc<Segment>, slots: Range<usize>, awaited: Awaited) -> WakePollers {
    let segment = segment.clone();
    // A FIFO stays for its slot's later peers, so it is opened once.
    let fifos: Vec<OnceLock<File>> = slots.clone().map(|_| OnceLock::new()).collect();
    WakePollers(Arc::new(move || {
        for (slot, fifo) in segment.used(&slots).zip(&fifos) {
            if segment.peers.word(slot, WAKE_FIFOS).load(Relaxed) & awaited as u64 == 0 {
                continue;
            }
            if fifo.get().is_none()
                && let Ok(opened) = segment.open_wake_fifo(slot, awaited)
            {
                let _ = fifo.set(opened);
            }
            if let Some(mut fifo) = fifo.get() {
                let _ = fifo.write(&[0]);
            }
        }
    }))
}
