//! The bytes that every segment starts with. All numbers are little-endian.
//!
//! ```text
//!       0  header, written once
//!     256  membership: goes up whenever a peer comes, goes or is found dead
//!     264  how many slots have ever been used
//!   1,024  128 type keys of 8 bytes
//!   4,096  128 type descriptions of 256 bytes
//!  36,864  the peer table: 128 bytes for each slot
//!          the body, at the next multiple of 4,096
//!          in a channel of version 2, the [`Appendix`]
//! ```
//!
//! Every open handle holds a shared lock on byte 0 of the file, and the peer in slot `n` an
//! exclusive one on byte `1 + n`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::message::layout::MAX_TEXT_BYTES;

pub(crate) const MAGIC: [u8; 8] = *b"RINGSHRD";
pub(crate) const VERSION: u32 = 2;
pub(crate) const PAGE_BYTES: usize = 4096;

pub(crate) const MEMBERSHIP: usize = 256;
pub(crate) const SLOTS_USED: usize = 264;

pub(crate) const MAX_TYPES: usize = 128;
pub(crate) const TYPE_KEYS: usize = 1024;
pub(crate) const TYPE_DESCRIPTIONS: usize = 4096;

pub(crate) const SLOTS: usize = TYPE_DESCRIPTIONS + MAX_TYPES * size_of::<TypeDescription>();
pub(crate) const SLOT_BYTES: usize = 128;
pub(crate) const MAX_SLOTS: usize = 4096;

pub(crate) const PRESENCE_LOCK: u64 = 0;
/// A channel's lossless recorder holds this.
pub(crate) const RECORDER_LOCK: u64 = 1 << 31;
/// A ledger's keeper first locks as many bytes from here on as its pid says.
pub(crate) const PID_LOCK: u64 = 1 << 32;

const _: () = assert!(size_of::<Header>() == 256 && size_of::<TypeDescription>() == 256 && SLOTS == 36_864);

pub(crate) const fn slot_lock(slot: usize) -> u64 {
    1 + slot as u64
}

pub(crate) const fn slot_offset(slot: usize) -> usize {
    SLOTS + slot * SLOT_BYTES
}

pub(crate) const fn description_offset(index: usize) -> usize {
    TYPE_DESCRIPTIONS + index * size_of::<TypeDescription>()
}

pub(crate) const fn body_offset(slots: usize) -> usize {
    slot_offset(slots).next_multiple_of(PAGE_BYTES)
}

/// What a kind of segment records about its shape.
pub(crate) type Parameters = [u64; 26];

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    pub magic: [u8; 8],
    pub version: u32,
    pub kind: u32,
    /// The file's length when it was made.
    pub bytes: u64,
    /// Random: it tells this segment from an earlier one of the same name.
    pub id: u64,
    /// Since 1970.
    pub created_ns: u64,
    pub slots: u32,
    pub flags: u32,
    pub parameters: Parameters,
}

impl Header {
    /// The segment may hold data that must outlive its peers.
    pub const DURABLE: u32 = 1;
    /// The file grows past `bytes`, once its body says by how much.
    pub const GROWS: u32 = 2;

    /// Reads and checks the start of a file.
    pub fn read(file: &File) -> io::Result<Result<Self, Fault>> {
        let (metadata, mut start) = (file.metadata()?, [0; size_of::<Self>()]);
        let read = if metadata.is_file() { file.read_at(&mut start, 0)? } else { 0 };
        Ok(Self::parse(&start[..read], metadata.len()))
    }

    fn parse(start: &[u8], file_bytes: u64) -> Result<Self, Fault> {
        if !start.starts_with(&MAGIC) {
            return Err(Fault::Foreign);
        }
        let truncated = |expected| Fault::Length { expected, found: file_bytes };
        let (header, _) = Self::read_from_prefix(start).map_err(|_| truncated(body_offset(0) as u64))?;
        if !(1..=VERSION).contains(&header.version) {
            return Err(Fault::Version(header.version));
        }
        if header.bytes != file_bytes && !(header.grows() && header.bytes < file_bytes) {
            return Err(truncated(header.bytes));
        }
        if header.slots() > MAX_SLOTS || header.least_bytes() as u64 > header.bytes {
            return Err(Fault::Slots(header.slots));
        }
        Ok(header)
    }

    /// Whether its peers have life words, and wake each other when the peer table changes.
    pub fn has_life_words(&self) -> bool {
        self.version >= 2
    }

    /// Whether its peers say what to write to their wake-up FIFOs, and so can share one.
    pub fn has_wake_routes(&self) -> bool {
        self.version >= 2
    }

    pub fn slots(&self) -> usize {
        self.slots as usize
    }

    pub fn grows(&self) -> bool {
        let always = [Kind::Pool as u32, Kind::List as u32].contains(&self.kind);
        (always || self.has_appendix()) && self.flags & Self::GROWS != 0
    }

    fn has_appendix(&self) -> bool {
        let channels = [Kind::Queue, Kind::Broadcast, Kind::WorkQueue, Kind::Service];
        self.version >= 2 && channels.iter().any(|kind| *kind as u32 == self.kind)
    }

    fn least_bytes(&self) -> usize {
        body_offset(self.slots()) + if self.has_appendix() { Appendix::bytes(self.slots()) } else { 0 }
    }

    pub fn appendix(&self) -> Option<Appendix> {
        self.has_appendix().then(|| Appendix((self.bytes as usize - Appendix::bytes(self.slots())) & !7))
    }
}

/// Where the last part of a channel starts. It has more about its types, each by its index among the keys.
///
/// ```text
///  | 128 present layouts: 8 each | for each slot, the 128 keys that it uses: 8 each | 128 whole texts | for each slot, its latencies |
/// ```
#[derive(Clone, Copy)]
pub(crate) struct Appendix(usize);

impl Appendix {
    pub const ROW_BYTES: usize = 8 * MAX_TYPES;
    /// For a layout and a name.
    pub const TEXT_BYTES: usize = MAX_TEXT_BYTES + 256;
    pub const LATENCY_BYTES: usize = 2048;

    pub const fn bytes(slots: usize) -> usize {
        ((1 + slots) * Self::ROW_BYTES + MAX_TYPES * Self::TEXT_BYTES + slots * Self::LATENCY_BYTES)
            .next_multiple_of(PAGE_BYTES)
    }

    pub fn layouts(self) -> usize {
        self.0
    }

    pub fn row(self, slot: usize) -> usize {
        self.0 + (1 + slot) * Self::ROW_BYTES
    }

    pub fn text(self, slots: usize, index: usize) -> usize {
        self.row(slots) + index * Self::TEXT_BYTES
    }

    pub fn latencies(self, slots: usize, slot: usize) -> usize {
        self.text(slots, MAX_TYPES) + slot * Self::LATENCY_BYTES
    }

    /// The key of a type now. Its `layout` is zero, or has the fingerprint in the low half and a count in the high.
    pub fn present_key(first_key: u64, layout: u64) -> u64 {
        if layout == 0 { first_key } else { first_key >> 32 << 32 | u64::from(layout as u32) }
    }
}

pub(crate) const MISFIT: &str = "the parameters at offset 48 do not fit the file";

/// Why a file's header cannot be used.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("it is not a ringshard segment")]
    Foreign,
    #[error("it has format version {0}, and this program reads up to version {VERSION}")]
    Version(u32),
    #[error("it should be {expected} bytes long, and ends at offset {found}")]
    Length { expected: u64, found: u64 },
    #[error("its header claims {0} peer slots at offset 40, more than it can hold")]
    Slots(u32),
}

/// An enum that is stored as a number and shown as a word.
macro_rules! coded {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $code:literal $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name { $($variant = $code,)* }

        impl $name {
            pub fn from_code(code: u32) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)* })
            }
        }
    };
}

pub(crate) use coded;

coded! {
    /// What a segment's body holds.
    Kind {
        Queue = 1 "queue",
        Broadcast = 2 "broadcast",
        WorkQueue = 3 "work-queue",
        Service = 4 "service",
        Table = 5 "table",
        Group = 6 "group",
        Buffer = 7 "buffer",
        Ledger = 8 "ledger",
        Spool = 9 "spool",
        Pool = 10 "pool",
        Loader = 11 "loader",
        List = 12 "list",
    }
}

coded! {
    /// What a peer does in a segment.
    Role {
        Sender = 1 "sender",
        Receiver = 2 "receiver",
        Client = 3 "client",
        Server = 4 "server",
        Supervisor = 5 "supervisor",
        Shard = 6 "shard",
        Rank = 7 "rank",
        Worker = 8 "worker",
        Saver = 9 "saver",
        Keeper = 10 "keeper",
        Holder = 11 "holder",
        Trainer = 12 "trainer",
    }
}

coded! {
    /// Where a slot is in its life.
    Status {
        Unused = 0 "unused",
        Attached = 1 "attached",
        Closed = 2 "closed",
        Dead = 3 "dead",
        // Dead, and its identity has been moved aside for a successor's.
        Replaced = 4 "dead",
        External = 5 "external",
    }
}

/// Offsets within a slot.
pub(crate) mod slot {
    /// A [`State`](super::State).
    pub const STATE: usize = 0;
    /// How many of this slot's deaths a receiver has reported.
    pub const DEATHS_REPORTED: usize = 8;
    /// A bit for each wake-up FIFO that the peer listens to.
    pub const WAKE_FIFOS: usize = 16;
    /// The bit of what the peer is asleep for, with [flags](crate::wait::report::flag), or zero. Only inspectors read it.
    pub const AWAITED: usize = 24;
    /// From version 2, in the low half: a robust futex that a thread of the peer's process owns, or zero.
    pub const LIFE: usize = 32;
    /// From version 2, a word for each of the first two wake-up FIFOs: in the low half the token to write to it, and in
    /// the high half how often the FIFO has been replaced.
    pub const WAKE_ROUTES: usize = 40;
    /// From version 2: the nanoseconds for which its peers have waited. Only inspectors read it.
    pub const BLOCKED_NS: usize = 56;
    /// The [`Identity`](super::Identity) of the present or last peer.
    pub const IDENTITY: usize = 64;
    /// That of the last one that died, once a successor has come.
    pub const DEAD_IDENTITY: usize = 96;
}

/// A slot's state. It is one word, so that no kill can leave a change half done: the status in
/// bits 0 to 7, deaths in bits 8 to 31, and the generation in the high half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct State(pub u64);

impl State {
    const DEATHS: u64 = 0xffff_ff00;

    /// An unknown code reads as closed: nobody to wait for.
    pub fn status(self) -> Status {
        Status::from_code(self.0 as u32 & 0xff).unwrap_or(Status::Closed)
    }

    pub fn is_present(self) -> bool {
        matches!(self.status(), Status::Attached | Status::External)
    }

    /// How many peers have died in this slot. It wraps.
    pub fn deaths(self) -> u32 {
        (self.0 & Self::DEATHS) as u32 >> 8
    }

    /// How many peers have taken this slot. It wraps, skipping zero.
    pub fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn with(self, status: Status) -> Self {
        Self(self.0 & !0xff | status as u64)
    }

    pub fn died(self) -> Self {
        Self(self.0 & !Self::DEATHS | self.0.wrapping_add(0x100) & Self::DEATHS).with(Status::Dead)
    }

    pub fn taken(self, status: Status) -> Self {
        Self(u64::from(self.generation().wrapping_add(1).max(1)) << 32 | self.0 & Self::DEATHS).with(status)
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct Identity {
    pub pid: u32,
    pub role: u32,
    /// The number in the link `/proc/self/ns/pid`, or zero.
    pub pid_namespace: u64,
    pub name: [u8; 16],
}

/// What a registered type looks like, for error messages and the inspector. Only its key, the type
/// id in the high half of a word and the fingerprint in the low, decides anything.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct TypeDescription {
    pub size: u32,
    pub align: u32,
    /// Such as `Tick{id:u64,price:f64}`, cut to fit.
    pub text: [u8; 248],
}

/// Text that is padded with zeros.
pub(crate) fn text(padded: &[u8]) -> String {
    String::from_utf8_lossy(padded.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
