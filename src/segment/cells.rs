//! Numbers in a segment that any process may change at any time.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::AtomicU32;

use super::Segment;
use crate::Result;
use crate::sys::Region;

pub(crate) struct Cells {
    region: Region,
    /// Makes this type `!Sync`.
    _one_thread: PhantomData<Cell<()>>,
}

impl Cells {
    /// Maps the range afresh, so that nothing else in this process has these addresses.
    pub fn new(segment: &Segment, offset: usize, bytes: usize) -> Result<Self> {
        let whole =
            Region::shared(&segment.file, offset + bytes).map_err(|cause| segment.place.io("map", cause))?;
        Ok(Self { region: whole.part(offset, bytes), _one_thread: PhantomData })
    }

    pub fn prefault(&self) {
        self.region.prefault();
    }

    /// The numbers' bits, for readers that race with a writer.
    #[inline]
    pub fn atomics(&self) -> &[AtomicU32] {
        let cells = self.get();
        // SAFETY: both types are four bytes that are aligned to four, any bits are valid, and both allow shared writes.
        unsafe { std::slice::from_raw_parts(cells.as_ptr().cast(), cells.len()) }
    }

    /// For a shard's kernels.
    #[inline]
    pub fn get(&self) -> &[Cell<f32>] {
        // SAFETY: the mapping is this value's alone, and it cannot be shared between threads. Hogwild shards race
        // through their own mappings by design; what they read is only ever used as a number.
        unsafe { self.region.cells() }
    }
}
