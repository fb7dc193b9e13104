//! A view of padded rows.

use std::{cell::Cell, fmt};

/// Floats in a cache line, and in the widest vector.
pub(super) const LINE_FLOATS: usize = 16;

/// Rows of `f32`, each padded to a multiple of 64 bytes.
///
/// The padding must be zero, and stays so while learning rates are finite. Any alignment works, and 64
/// bytes is fastest. The floats are [`Cell`]s because a [`Tile`](super::Tile) may name a row twice.
///
/// ```
/// use std::cell::Cell;
/// use ringshard::kernel::Matrix;
///
/// let cells = vec![Cell::new(0.0); 3 * Matrix::stride_for(100)];
/// let matrix = Matrix::new(&cells, 100);
/// matrix.row(2)[0].set(1.5);
/// assert_eq!((matrix.rows(), matrix.row(2).len()), (3, 100));
/// assert_eq!(cells[2 * 112].get(), 1.5);
/// ```
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    /// At least `rows * stride` long.
    cells: &'a [Cell<f32>],
    rows: usize,
    /// From 1 to `stride`.
    columns: usize,
    /// A multiple of [`LINE_FLOATS`].
    stride: usize,
}

impl<'a> Matrix<'a> {
    /// The number of floats from one row to the next: `columns` rounded up to 16.
    #[inline]
    pub const fn stride_for(columns: usize) -> usize {
        columns.checked_next_multiple_of(LINE_FLOATS).expect("a row cannot have this many columns")
    }

    /// Views as many whole rows as `cells` holds.
    ///
    /// # Panics
    ///
    /// If `columns` is zero.
    #[inline]
    #[track_caller]
    pub fn new(cells: &'a [Cell<f32>], columns: usize) -> Self {
        assert!(columns > 0, "a matrix needs at least one column");
        let stride = Self::stride_for(columns);
        Self { cells, rows: cells.len() / stride, columns, stride }
    }

    /// The number of rows.
    #[inline]
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns, without the padding.
    #[inline]
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// One row, without its padding.
    ///
    /// # Panics
    ///
    /// If there is no such row.
    #[inline]
    pub fn row(&self, id: u32) -> &'a [Cell<f32>] {
        self.check(id);
        &self.cells[id as usize * self.stride..][..self.columns]
    }

    /// Panics if there is no such row.
    #[inline(always)]
    pub(super) fn check(&self, id: u32) {
        if id as usize >= self.rows {
            no_such_row(id, self.rows);
        }
    }

    /// The [`address`](Self::address) of a row, or a panic. The id is loaded once, since it may lie in a message that a
    /// hostile peer is changing.
    #[inline(always)]
    pub(super) fn checked(&self, id: &u32) -> *mut f32 {
        // SAFETY: it is a reference.
        let id = unsafe { std::ptr::from_ref(id).read_volatile() };
        self.check(id);
        self.address(id)
    }

    /// Where a row starts. If `id` passes [`check`](Self::check), the pointer is valid for reading and
    /// writing `columns` floats rounded up to whole vectors, since cells are mutable through `&`.
    #[inline(always)]
    pub(super) fn address(&self, id: u32) -> *mut f32 {
        self.cells.as_ptr().cast::<f32>().cast_mut().wrapping_add((id as usize).wrapping_mul(self.stride))
    }
}

impl fmt::Debug for Matrix<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Matrix").field("rows", &self.rows).field("columns", &self.columns).finish()
    }
}

#[cold]
fn no_such_row(id: u32, rows: usize) -> ! {
    panic!("row {id} is outside a matrix of {rows} rows")
}
