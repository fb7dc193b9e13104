//! Wake-up FIFOs, through which a peer that waits in epoll is woken. They lie in the segment's sidecar folder, so they
//! need no descriptor to be passed, and work across namespaces.
//!
//! One FIFO may serve many peers of a process, through a hard link in each sidecar folder. A waker writes the token that it
//! finds in the peer's *route*, a word of its slot. In version 1 there is no route, and a slot's FIFO is never replaced.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;

use super::layout::slot::{WAKE_FIFOS, WAKE_ROUTES};
use super::{Segment, sidecar};
use crate::sys;
use crate::sys::sync::AtomicU64;
use crate::wait::{WakeFifo, WakePollers};

/// What a peer waits for. A service's client has a wake-up FIFO for each of the first two.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    Message = 1,
    Room = 2,
    /// That all items of a spool be declared done.
    #[cfg(any(feature = "binding", feature = "inspect"))]
    Tasks = 3,
    Ranks = 4,
    #[cfg(feature = "shard")]
    Shards = 8,
}

impl Segment {
    fn wake_fifo_path(&self, slot: usize, awaited: Awaited) -> PathBuf {
        sidecar::folder(&self.place, self.header.id).join(format!("{slot}-{}", awaited as u8))
    }

    fn route(&self, slot: usize, awaited: Awaited) -> Option<&AtomicU64> {
        let offset = WAKE_ROUTES + 8 * usize::from(matches!(awaited, Awaited::Room));
        self.header.has_wake_routes().then(|| self.peers.word(slot, offset))
    }

    /// Links the first of `candidates` that suits this segment, or else makes a FIFO, and tells the others the token.
    fn install_wake_fifo(
        &self,
        slot: usize,
        awaited: Awaited,
        candidates: &[Arc<File>],
        token: u32,
    ) -> io::Result<Arc<File>> {
        let (group, mode) = (self.make_sidecar()?.metadata()?.gid(), self.sidecar_mode()?);
        let (path, route) = (self.wake_fifo_path(slot, awaited), self.route(slot, awaited));
        let Some(route) = route else {
            sidecar::set_mode(&path, sys::file::make_fifo(&path), mode)?;
            return open(&path).and_then(sys::file::share);
        };
        // The one before stays in place until nothing can fail any more. A dead predecessor may have left this name.
        let new = path.with_extension("new");
        let _ = fs::remove_file(&new);
        let suits =
            |fifo: &File| fifo.metadata().is_ok_and(|it| (it.gid(), it.mode() & 0o777) == (group, mode));
        let fifo = match candidates.iter().find(|fifo| suits(fifo) && sys::file::link(fifo, &new).is_ok()) {
            Some(linked) => linked.clone(),
            None => {
                sidecar::set_mode(&new, sys::file::make_fifo(&new), mode)?;
                sys::file::share(open(&new)?)?
            }
        };
        fs::rename(&new, &path)?;
        // If both were links to one FIFO, both are still there.
        let _ = fs::remove_file(&new);
        let replacements = (route.load(Relaxed) >> 32) + 1;
        // Release: pairs with `wake_pollers`, which then opens this FIFO and not the one before.
        route.store(replacements << 32 | u64::from(token), Release);
        Ok(fifo)
    }
}

fn open(path: &Path) -> io::Result<File> {
    let fifo = sys::file::open(path)?;
    if fifo.metadata()?.file_type().is_fifo() { Ok(fifo) } else { Err(ErrorKind::InvalidData.into()) }
}

/// How the caller, whose slot this is, gets its FIFO.
pub(crate) fn wake_fifo(segment: &Arc<Segment>, slot: usize, awaited: Awaited) -> WakeFifo {
    let segment = segment.clone();
    WakeFifo {
        is_shareable: segment.header.has_wake_routes(),
        install: Box::new(move |candidates, token| {
            let installed = segment.install_wake_fifo(slot, awaited, candidates, token);
            let fifo = installed.map_err(|cause| segment.place.io("make a FIFO beside", cause))?;
            // Relaxed: `EventCount::prepare_poll` releases it to the waker that then writes to the FIFO.
            segment.peers.word(slot, WAKE_FIFOS).fetch_or(awaited as u64, Relaxed);
            Ok(fifo)
        }),
    }
}

/// Writes to the FIFOs of those peers in `slots` that have one. If that fails, the peer's own monitor or timer wakes it.
pub(crate) fn wake_pollers(segment: &Arc<Segment>, slots: Range<usize>, awaited: Awaited) -> WakePollers {
    let segment = segment.clone();
    // Each slot's FIFO, and the route for which it was opened.
    let opened = Mutex::new(vec![None::<(u64, Arc<File>)>; slots.len()]);
    WakePollers(Arc::new(move || {
        for (slot, opened) in segment.used(&slots).zip(opened.lock().iter_mut()) {
            let is_listening = segment.peers.word(slot, WAKE_FIFOS).load(Relaxed) & awaited as u64 != 0;
            if !is_listening || !segment.state(slot).is_present() {
                *opened = None;
                continue;
            }
            // Acquire: pairs with `install_wake_fifo`.
            let route = segment.route(slot, awaited).map_or(0, |route| route.load(Acquire));
            opened.take_if(|(opened_for, _)| *opened_for != route);
            if opened.is_none() {
                let fifo = open(&segment.wake_fifo_path(slot, awaited)).and_then(sys::file::share);
                *opened = fifo.ok().map(|fifo| (route, fifo));
            }
            if let Some((_, fifo)) = opened {
                let _ = (&**fifo).write(&(route as u32).to_le_bytes());
            }
        }
    }))
}
