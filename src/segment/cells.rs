//! Numbers in a segment that any process may change at any time.

use std::cell::Cell;
use std::marker::PhantomData;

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

    #[inline]
    pub fn get(&self) -> &[Cell<f32>] {
        // SAFETY: the mapping is this value's alone, and it cannot be shared between threads.
        unsafe { self.region.cells() }
    }
}
