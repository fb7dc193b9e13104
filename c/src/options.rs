//! The options of everything that is opened.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use ringshard::{Broadcast, Queue, Service, Stamps, Wait, WorkQueue};

use crate::arguments::{c_text, input, text};
use crate::error::{Result, invalid};

/// Many senders, and one receiver that gets all.
pub const RS_QUEUE: u32 = 1;
/// One sender, and many receivers that each get all.
pub const RS_BROADCAST: u32 = 2;
/// Many senders, and many receivers of which one gets each message.
pub const RS_WORK_QUEUE: u32 = 3;

/// Never sleep in a wait.
pub const RS_SPIN: u64 = 1 << 0;
/// Wait for new peers where a call would give RS_CLOSED.
pub const RS_KEEP_OPEN: u64 = 1 << 1;
/// Keep the rings in memory, with mlock.
pub const RS_LOCK_MEMORY: u64 = 1 << 2;
/// Let the file's group use a segment that this process creates.
pub const RS_GROUP_ACCESS: u64 = 1 << 3;
/// A broadcast's receiver: never hold the sender back, and count what is missed.
pub const RS_LOSSY: u64 = 1 << 4;
/// A broadcast's sender: admit only such receivers.
pub const RS_LOSSY_ONLY: u64 = 1 << 5;
/// A broadcast's receiver: start at the last message sent, and not the next.
pub const RS_FROM_LATEST: u64 = 1 << 6;
/// A service: never give a request to a second server.
pub const RS_AT_MOST_ONCE: u64 = 1 << 7;
/// A sender: give every message its time, and not only a sample.
pub const RS_STAMP_ALL: u64 = 1 << 8;
/// A sender: give none its time.
pub const RS_STAMP_NONE: u64 = 1 << 9;

/// Start from `rs_options options = RS_OPTIONS;`, or pass null. Zero stands for each default. Later versions may add fields.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct rs_options {
    /// sizeof(rs_options)
    pub size: usize,
    /// The folder of segments. The default is $RINGSHARD_DIR, or else the user's own in /dev/shm.
    pub dir: *const c_char,
    /// A ring's bytes. The default is that of the channel if it exists, or else 1 MiB.
    pub capacity: usize,
    /// Senders, or a service's clients.
    pub max_senders: usize,
    pub max_receivers: usize,
    /// For a channel, how long to wait for a free place. For a group or a table, the bound of each wait.
    pub timeout_ns: u64,
    /// RS_SPIN and the like, joined with |.
    pub flags: u64,
}

/// Options that have been checked.
#[derive(Default)]
pub(crate) struct Options<'a> {
    pub name: &'a str,
    pub dir: Option<&'a Path>,
    pub capacity: Option<usize>,
    senders: Option<usize>,
    receivers: Option<usize>,
    pub timeout: Option<Duration>,
    flags: u64,
}

pub(crate) unsafe fn path<'a>(pointer: *const c_char, name: &str) -> Result<&'a Path> {
    // SAFETY: the contract.
    Ok(OsStr::from_bytes(unsafe { c_text(pointer, name) }?.to_bytes()).as_ref())
}

/// Applies an option if it was given.
pub(crate) fn with<B, T>(builder: B, option: Option<T>, apply: impl FnMut(B, T) -> B) -> B {
    option.into_iter().fold(builder, apply)
}

/// The builders have these methods, and no trait for them.
macro_rules! channel {
    ($kind:ident, $options:ident) => {{
        let builder = with($kind::named($options.name), $options.dir, $kind::dir);
        let builder =
            with(with(builder, $options.capacity, $kind::capacity), $options.timeout, $kind::attach_timeout);
        builder
            .wait($options.wait())
            .stamps($options.stamps())
            .keep_open($options.has(RS_KEEP_OPEN))
            .lock_memory($options.has(RS_LOCK_MEMORY))
            .group_access($options.has(RS_GROUP_ACCESS))
    }};
}

impl Options<'_> {
    pub unsafe fn new(name: *const c_char, given: *const rs_options) -> Result<Self> {
        const MAX_BYTES: usize = 4096;
        const {
            assert!(
                size_of::<rs_options>() == 56,
                "programs of the first ABI pass 56 bytes: read the rest as zeros"
            )
        };
        // SAFETY: the contract.
        let name = unsafe { text(name, "name") }?;
        if given.is_null() {
            return Ok(Self { name, ..Self::default() });
        }
        // SAFETY: the contract. Every version starts with its size.
        let size = unsafe { given.cast::<usize>().read() };
        if !(size_of::<rs_options>()..=MAX_BYTES).contains(&size) {
            return Err(invalid(format!("the options have the size {size}\n  start them from RS_OPTIONS")));
        }
        // SAFETY: the contract, by which they have that many bytes.
        let (given, bytes) = unsafe { (*given, input(given.cast::<u8>(), size, "options")?) };
        if bytes[size_of::<rs_options>()..].iter().any(|byte| *byte != 0) || given.flags >= 2 * RS_STAMP_NONE
        {
            return Err(invalid("an option is set that this library does not know\n  upgrade ringshard"));
        }
        let nonzero = |value: usize| (value > 0).then_some(value);
        Ok(Self {
            name,
            // SAFETY: the contract.
            dir: (!given.dir.is_null()).then(|| unsafe { path(given.dir, "dir") }).transpose()?,
            capacity: nonzero(given.capacity),
            senders: nonzero(given.max_senders),
            receivers: nonzero(given.max_receivers),
            timeout: (given.timeout_ns > 0).then(|| Duration::from_nanos(given.timeout_ns)),
            flags: given.flags,
        })
    }

    pub fn has(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    pub fn wait(&self) -> Wait {
        if self.has(RS_SPIN) { Wait::Spin } else { Wait::Adaptive }
    }

    fn stamps(&self) -> Stamps {
        match (self.has(RS_STAMP_ALL), self.has(RS_STAMP_NONE)) {
            (true, _) => Stamps::All,
            (_, true) => Stamps::Off,
            _ => Stamps::Sampled,
        }
    }

    pub fn queue(&self) -> Queue {
        with(channel!(Queue, self), self.senders, Queue::max_senders)
    }

    pub fn broadcast(&self) -> Broadcast {
        with(channel!(Broadcast, self), self.receivers, Broadcast::max_receivers)
            .lossy(self.has(RS_LOSSY))
            .lossy_only(self.has(RS_LOSSY_ONLY))
            .from_latest(self.has(RS_FROM_LATEST))
    }

    pub fn work_queue(&self) -> WorkQueue {
        let builder = with(channel!(WorkQueue, self), self.senders, WorkQueue::max_senders);
        with(builder, self.receivers, WorkQueue::max_receivers)
    }

    pub fn service(&self) -> Service {
        let builder = with(channel!(Service, self), self.senders, Service::max_clients);
        with(builder, self.has(RS_AT_MOST_ONCE).then_some(true), Service::at_most_once)
    }
}
