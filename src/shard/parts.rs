//! A table's cells as they lie in memory, which anyone reads and an in-place shard writes.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::layout::{Extent, Shape};
use crate::Result;
use crate::kernel::Matrix;
use crate::segment::{Cells, Segment};

/// The cells order nothing, so all accesses are relaxed, and a row may mix old and new values.
pub(super) struct Parts {
    extents: Vec<Extent>,
    /// The whole file.
    cells: Cells,
}

fn floats(part: &Extent) -> Range<usize> {
    part.offset / size_of::<f32>()..(part.offset + part.bytes) / size_of::<f32>()
}

impl Parts {
    pub fn map(segment: &Segment, shape: &Shape) -> Result<Self> {
        Ok(Self { extents: shape.extents(), cells: Cells::new(segment, 0, shape.allocated_bytes())? })
    }

    pub fn prefault(&self) {
        self.cells.prefault();
    }

    pub fn matrix(&self, part: usize) -> Matrix<'_> {
        Matrix::new(&self.cells.get()[floats(&self.extents[part])], self.extents[part].columns.len())
    }

    /// Each part's columns, with its cells of one row.
    fn row_cells(&self, row: u32) -> impl Iterator<Item = (Range<usize>, &[AtomicU32])> {
        self.extents.iter().map(move |part| {
            let cells = &self.cells.atomics()[floats(part)];
            (part.columns.clone(), &cells[row as usize * part.stride..][..part.columns.len()])
        })
    }

    pub fn values(&self, row: u32) -> impl Iterator<Item = f32> {
        self.row_cells(row).flat_map(|(_, cells)| cells).map(|cell| f32::from_bits(cell.load(Relaxed)))
    }

    #[inline]
    pub fn read(&self, row: u32, into: &mut [f32]) {
        for (columns, cells) in self.row_cells(row) {
            for (value, cell) in into[columns].iter_mut().zip(cells) {
                *value = f32::from_bits(cell.load(Relaxed));
            }
        }
    }

    pub fn write(&self, row: u32, values: &[f32]) {
        for (columns, cells) in self.row_cells(row) {
            for (value, cell) in values[columns].iter().zip(cells) {
                cell.store(value.to_bits(), Relaxed);
            }
        }
    }
}
