//! The body of a pool's segment. Its header's one parameter is the limit in bytes, or zero.
//!
//! ```text
//!  | the end of the chunks: 128 | for each class: its hint: 64, and its chunks' offsets: 8 each | chunks, as the file grows |
//!
//!  a chunk: | its buffers | their states: 8 each | their backing: 8 each |
//! ```
//!
//! The buffers of class `c` lie `64 KiB << c` apart, and have pages only as far as they have been used. Its chunk `k` has
//! `1 << k` of them, from index `(1 << k) - 1` on.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::IntoBytes;

use crate::segment::layout::{PAGE_BYTES, body_offset};
use crate::sys::HUGE_PAGE_BYTES;

pub(crate) const PEERS: usize = 1024;
/// The largest page of any host, so that one buffer's pages can be freed alone.
const LEAST_STRIDE: usize = 64 << 10;
pub(crate) const CLASSES: usize = 23;
pub(crate) const MAX_BYTES: usize = stride(CLASSES - 1);
pub(crate) const CHUNKS: usize = 24;

/// The bytes that chunks take after [`FIRST_CHUNK`].
pub(crate) const END: usize = body_offset(PEERS);
const CLASS_BYTES: usize = 64 + 8 * CHUNKS;
pub(crate) const BYTES: usize = hint(CLASSES).next_multiple_of(PAGE_BYTES);
pub(crate) const FIRST_CHUNK: usize = BYTES.next_multiple_of(HUGE_PAGE_BYTES);

const _: () = assert!(MAX_BYTES == 256 << 30 && CLASS_BYTES.is_multiple_of(128));

pub(crate) const fn stride(class: usize) -> usize {
    LEAST_STRIDE << class
}

pub(crate) fn class_of(bytes: usize) -> usize {
    bytes.div_ceil(LEAST_STRIDE).next_power_of_two().ilog2() as usize
}

/// In the low half, an index below which no buffer is free. The high half counts changes.
pub(crate) const fn hint(class: usize) -> usize {
    END + 128 + class * CLASS_BYTES
}

#[derive(Clone, Copy)]
pub(crate) struct Chunk {
    pub class: usize,
    pub number: usize,
}

impl Chunk {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..CLASSES).flat_map(|class| (0..CHUNKS).map(move |number| Self { class, number }))
    }

    /// The chunk that has this buffer, if there can be one.
    pub fn of(class: usize, index: usize) -> Option<Self> {
        let number = (index + 1).ilog2() as usize;
        (class < CLASSES && number < CHUNKS).then_some(Self { class, number })
    }

    pub fn indices(self) -> std::ops::Range<usize> {
        self.len() - 1..2 * self.len() - 1
    }

    pub fn len(self) -> usize {
        1 << self.number
    }

    /// The word that has its offset in the file, or zero.
    pub fn entry(self) -> usize {
        hint(self.class) + 64 + 8 * self.number
    }

    /// The offset of the states in it.
    pub fn states(self) -> usize {
        self.len() * stride(self.class)
    }

    pub fn descriptor_bytes(self) -> usize {
        (16 * self.len()).next_multiple_of(PAGE_BYTES)
    }

    pub fn bytes(self) -> usize {
        self.states() + self.descriptor_bytes()
    }
}

/// A buffer's state: its status in bits 0 and 1, its holder's slot in 2 to 15, and its generation above.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct State(pub u64);

impl State {
    const HELD: u64 = 1;
    const SENT: u64 = 2;

    pub fn generation(self) -> u64 {
        self.0 >> 16
    }

    pub fn is_free(self) -> bool {
        self.0 & 3 == 0
    }

    pub fn holder(self) -> Option<usize> {
        (self.0 & 3 == Self::HELD).then_some(usize::from(self.0 as u16 >> 2))
    }

    pub fn sent(generation: u64) -> Self {
        Self(generation << 16 | Self::SENT)
    }

    pub fn held_by(self, slot: usize) -> Self {
        Self(self.generation() << 16 | (slot as u64) << 2 | Self::HELD)
    }

    pub fn freed(self) -> Self {
        Self((self.generation() + 1) << 16)
    }
}

/// How many of a buffer's bytes have pages, in bits 0 to 39. Above that, how often its pages have been freed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Backing(pub u64);

impl Backing {
    const BYTES: u64 = (1 << 40) - 1;

    pub fn bytes(self) -> usize {
        (self.0 & Self::BYTES) as usize
    }

    pub fn grown_to(self, bytes: usize) -> Self {
        Self(self.0 & !Self::BYTES | bytes as u64)
    }

    pub fn emptied(self) -> Self {
        Self((self.0 | Self::BYTES).wrapping_add(1))
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub buffers: u64,
    pub bytes: u64,
}

/// The buffers that have pages or are in use, read without a mapping.
#[derive(Default)]
pub(crate) struct Census {
    pub free: Tally,
    pub held: Tally,
    pub sent: Tally,
}

impl Census {
    pub fn of(file: &File) -> io::Result<Self> {
        let (mut census, mut body) = (Self::default(), vec![0_u64; (BYTES - END) / 8]);
        file.read_exact_at(body.as_mut_bytes(), END as u64)?;
        for chunk in Chunk::all() {
            let offset = body[(chunk.entry() - END) / 8];
            if offset == 0 {
                continue;
            }
            let start = offset.saturating_add(chunk.states() as u64);
            if start.saturating_add(chunk.descriptor_bytes() as u64) > file.metadata()?.len() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let mut words = vec![0_u64; 2 * chunk.len()];
            file.read_exact_at(words.as_mut_bytes(), start)?;
            let (states, backings) = words.split_at(chunk.len());
            states
                .iter()
                .zip(backings)
                .for_each(|(state, backing)| census.add(State(*state), Backing(*backing)));
        }
        Ok(census)
    }

    fn add(&mut self, state: State, backing: Backing) {
        let tally = match state.holder() {
            Some(_) => &mut self.held,
            None if !state.is_free() => &mut self.sent,
            None if backing.bytes() > 0 => &mut self.free,
            None => return,
        };
        tally.buffers += 1;
        tally.bytes = tally.bytes.saturating_add(backing.bytes() as u64);
    }
}
