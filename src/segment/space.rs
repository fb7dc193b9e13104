//! Allocating a file's pages, so that a full filesystem is an error and never a SIGBUS.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use bytesize::ByteSize;

use super::Place;
use crate::sys::file::Space;
use crate::sys::lock::Intent;
use crate::wait::{Deadline, retry};
use crate::{Error, Result, sys};

/// Below this, a request is not compared with the memory that is left.
const LARGE_BYTES: u64 = 16 << 20;

pub(super) struct Request<'a> {
    pub file: &'a File,
    pub place: &'a Place,
    /// What cannot be done without the pages.
    pub verb: &'a str,
}

/// Processes that create one name together would each allocate a copy, so where that could matter they take turns. The wait is bounded
/// by a generous time for filling `bytes`, since the other may be stopped.
pub(super) fn await_turn(place: &Place, bytes: u64) -> Result<Option<Intent>> {
    const MANY: u64 = 1024;
    let free = File::open(place.folder())
        .and_then(|folder| sys::file::space(&folder))
        .ok()
        .and_then(|space| space.free_bytes);
    if bytes <= LARGE_BYTES && free.is_none_or(|free| bytes <= free / MANY) {
        return Ok(None);
    }
    let byte = place.name().bytes().fold(0_u64, |hash, byte| (hash * 257 + u64::from(byte)) % (1 << 48));
    let patience = Duration::from_secs(2 + bytes / (50 << 20));
    let turn = retry(Deadline::After(patience), || {
        Ok(match Intent::declare(place.folder(), byte) {
            Ok(None) if !place.path().exists() => None,
            declared => Some(declared.ok().flatten()),
        })
    });
    Ok(turn?.flatten())
}

/// Allocates each (offset, bytes), or says how much is needed and how much there is. If room is short, it first
/// calls `sweep`, which returns the bytes that only force would free.
pub(super) fn allocate(
    request: &Request<'_>,
    ranges: &[(usize, usize)],
    sweep: impl FnOnce() -> u64,
) -> Result<()> {
    match try_allocate(request, ranges) {
        Err(Error::NoSpace { .. }) => {}
        done => return done,
    }
    let kept = sweep();
    try_allocate(request, ranges).map_err(|error| match (error, kept) {
        (Error::NoSpace { message }, 0) => {
            Error::no_space(message + "\n  `ringshard gc` would free 0 B: no abandoned segment is left there")
        }
        (Error::NoSpace { message }, kept) => Error::no_space(format!(
            "{message}\n  `ringshard gc --force` would free {}, of unread messages and persistent tables",
            ByteSize(kept)
        )),
        (error, _) => error,
    })
}

fn try_allocate(&Request { file, place, verb }: &Request<'_>, ranges: &[(usize, usize)]) -> Result<()> {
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
    if needed > LARGE_BYTES && is_memory {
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
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => no_space(),
        _ => place.io(verb, cause),
    })
}
