//! The body of a group's segment. Its header's parameters are the size and the capacity. The member that joins
//! as rank `n` has slot `n` for good; after a regroup its rank may be lower.
//!
//! ```text
//!  | event count: 128 | control blocks: 384 each | consensus | step buffers | pair buffers | lanes | mail lanes | mail counts
//! ```
//!
//! The lane from slot `a` to slot `b` has the index `a * size + b`, and is a hole until one of them uses it. The mail
//! lanes follow in the same order. Version 1 has no mail.
//!
//! A buffer's segment has the parameters ranks and bytes. Its body is a word that counts the dropped parts,
//! and then each rank's part.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::kernel::reduce::Reduction;
use crate::protocol::barrier::layout as step_buffer;
use crate::protocol::consensus::layout as consensus;
use crate::protocol::spsc::layout::MIN_CAPACITY;
use crate::segment::layout::{Header, PAGE_BYTES, Parameters, body_offset, coded};
use crate::sys::HUGE_PAGE_BYTES;

pub(crate) const MAX_RANKS: usize = consensus::MAX_SLOTS;
pub(crate) const MAX_ID_BYTES: usize = 248;
pub(crate) const MAX_CAPACITY: usize = 1 << 30;
pub(crate) const LINE_BYTES: usize = 64;

/// Offsets within a control block, which only its member writes.
pub(crate) mod control {
    /// The length of the id, which follows.
    pub const ID: usize = 0;
    /// One more than the last epoch in which the member gave up, or zero.
    pub const GAVE_UP: usize = 256;
    /// The epoch that it is in, which counts regroups. Only inspectors read it, and the words below.
    pub const EPOCH: usize = 264;
    /// What it does outside collectives: an [`Operation`](super::Operation), and from bit 8 the other slot.
    pub const OPERATION: usize = 272;
    /// The collectives that it has completed.
    pub const COMPLETED: usize = 320;
    /// The last step of the last collective that it has left.
    pub const LEFT_AT: usize = 328;
    pub const BYTES: usize = 384;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub size: usize,
    /// The payload that a step buffer holds. A power of two.
    pub capacity: usize,
    pub has_mail: bool,
}

impl Geometry {
    /// The geometry that a header describes, if it is a possible one and fits the file.
    pub fn of(header: &Header) -> Option<Self> {
        let geometry = Self {
            size: header.parameters[0] as usize,
            capacity: header.parameters[1] as usize,
            has_mail: header.version >= 2,
        };
        let is_valid = (1..=MAX_RANKS).contains(&geometry.size)
            && geometry.capacity.is_power_of_two()
            && (Self::least_capacity(geometry.size)..=MAX_CAPACITY).contains(&geometry.capacity)
            && (geometry.size, geometry.bytes() as u64) == (header.slots(), header.bytes);
        is_valid.then_some(geometry)
    }

    /// Enough for a cache line to each rank.
    pub fn least_capacity(size: usize) -> usize {
        (size * LINE_BYTES).next_power_of_two().max(MIN_CAPACITY)
    }

    pub fn parameters(&self) -> Parameters {
        let mut parameters = Parameters::default();
        (parameters[0], parameters[1]) = (self.size as u64, self.capacity as u64);
        parameters
    }

    pub fn event(&self) -> usize {
        body_offset(self.size)
    }

    pub fn control(&self, slot: usize) -> usize {
        self.event() + 128 + slot * control::BYTES
    }

    /// Its offset and size.
    pub fn consensus(&self) -> (usize, usize) {
        (self.control(self.size), consensus::record(self.size))
    }

    /// The header, a table of two words for each rank, and the payload.
    pub fn step_buffer_bytes(&self) -> usize {
        (step_buffer::BODY + 16 * self.size).next_multiple_of(2 * LINE_BYTES) + self.capacity
    }

    /// Their offset and size.
    pub fn step_buffers(&self) -> (usize, usize) {
        let (consensus, bytes) = self.consensus();
        ((consensus + bytes).next_multiple_of(PAGE_BYTES), 2 * self.size * self.step_buffer_bytes())
    }

    /// The most that a rank copies in one step, where all ranks send.
    pub fn chunk_bytes(&self) -> usize {
        self.capacity.min(64 << 10)
    }

    /// Each half holds a rank's part of a chunk.
    pub fn pair_buffer_bytes(&self) -> usize {
        2 * (self.chunk_bytes() / self.size / LINE_BYTES * LINE_BYTES)
    }

    /// Their offset and size. There is one for each ordered pair of slots.
    pub fn pair_buffers(&self) -> (usize, usize) {
        let (step_buffers, bytes) = self.step_buffers();
        (step_buffers + bytes, self.size * self.size * self.pair_buffer_bytes())
    }

    pub fn lane_capacity(&self) -> usize {
        (self.capacity / 4).clamp(MIN_CAPACITY, 256 << 10)
    }

    /// The offset of the lane with this index. All before the first is allocated at creation.
    pub fn lane(&self, index: usize) -> usize {
        let (pair_buffers, bytes) = self.pair_buffers();
        (pair_buffers + bytes).next_multiple_of(HUGE_PAGE_BYTES.min(self.capacity * 2))
            + index * (self.lane_capacity() + PAGE_BYTES)
    }

    pub fn bytes(&self) -> usize {
        let (counts, bytes) = self.mail_counts();
        if self.has_mail { counts + bytes } else { self.lane(self.size * self.size) }
    }

    /// Their offset and size. Word `b * size + a` counts the parts that slot `a` has sent to the mailbox of slot `b`.
    pub fn mail_counts(&self) -> (usize, usize) {
        (self.lane(2 * self.size * self.size), (8 * self.size * self.size).next_multiple_of(PAGE_BYTES))
    }
}

coded! {
    /// What a rank has called.
    Operation {
        Join = 1 "join",
        Barrier = 2 "barrier",
        Broadcast = 3 "broadcast",
        Scatter = 4 "scatter",
        ScatterBytes = 5 "scatter_bytes",
        Gather = 6 "gather",
        GatherUneven = 7 "gather_uneven",
        AllGather = 8 "all_gather",
        AllGatherUneven = 9 "all_gather_uneven",
        AllToAll = 10 "all_to_all",
        AllToAllUneven = 11 "all_to_all_uneven",
        Reduce = 12 "reduce",
        AllReduce = 13 "all_reduce",
        ReduceScatter = 14 "reduce_scatter",
        Alloc = 15 "alloc",
        Send = 16 "send",
        Recv = 17 "recv",
        Regroup = 18 "regroup",
    }
}

impl Operation {
    /// Whether every rank must give the same number of elements.
    #[inline(always)]
    pub fn has_one_count(self) -> bool {
        use Operation::*;
        !matches!(self, Scatter | ScatterBytes | GatherUneven | AllGatherUneven | AllToAllUneven)
    }

    fn has_root(self) -> bool {
        use Operation::*;
        matches!(self, Broadcast | Scatter | ScatterBytes | Gather | GatherUneven | Reduce)
    }
}

/// What a rank arrives with at every step of a collective.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct StepHeader {
    pub operation: u8,
    pub reduction: u8,
    pub root: u16,
    /// The core that it ran on.
    pub core: u16,
    /// The number of the buffer that it lends instead of filling its step buffer, or zero.
    pub zero_copy: u16,
    /// The key of the elements' type, or zero.
    pub element: u64,
    pub count: u64,
}

impl StepHeader {
    /// Such as `all_reduce (sum) of 4 f32`, given the text of the elements' type.
    pub fn describe(&self, element: &str) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            let Some(operation) = Operation::from_code(self.operation.into()) else {
                return write!(f, "operation {}", self.operation);
            };
            write!(f, "{operation}")?;
            Reduction::from_code(self.reduction).map_or(Ok(()), |reduction| write!(f, " ({reduction})"))?;
            match (self.element, operation.has_one_count()) {
                (0, _) => {}
                (_, true) => write!(f, " of {} {}", self.count, element.escape_debug())?,
                (_, false) => write!(f, " of {}", element.escape_debug())?,
            }
            if operation.has_root() { write!(f, " with root {}", self.root) } else { Ok(()) }
        })
    }
}

/// What starts each record on a lane. The rest is the next part of the message.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct Envelope {
    pub epoch: u64,
    /// The key of the elements' type.
    pub element: u64,
    /// Of the whole message.
    pub bytes: u64,
}

/// What starts each part of a tagged message, on a mail lane or in a file.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct PartHeader {
    /// Among all parts between these two slots, from 0.
    pub number: u64,
    pub tag: u64,
    /// The key of the elements' type.
    pub element: u64,
    /// Of the whole message.
    pub bytes: u64,
}

/// Such as `rank 2 "loader"`. An id that only repeats the rank is left out.
pub(crate) fn title(rank: usize, id: Option<&str>) -> String {
    match id.filter(|id| id.parse() != Ok(rank)) {
        Some(id) => format!("rank {rank} {id:?}"),
        None => format!("rank {rank}"),
    }
}
