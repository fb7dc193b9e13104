//! The kernels for tiles whose inputs are pooled, as in CBOW.
//!
//! Rows are reached through raw pointers only, since they may overlap and other processes may write them. A vector that
//! starts in a row ends within its padding.

use std::mem::MaybeUninit;

use fearless_simd::{f32x8, prelude::*};

use super::loss::used_lanes;
use super::matrix::LINE_FLOATS;
use super::train::{Lanes, OUTPUTS, check_scores, gradients, prefetch_share};
use super::vector::{Vector, in_blocks, partial_dots, sum_lanes};
use super::{Loss, Matrix, Tile};

/// The widest row whose mean and step are kept on the stack.
const STACK_FLOATS: usize = 1024;
/// The tiles that are scored before any of them is applied, so that their sigmoids overlap.
const TILES: usize = 4;

#[inline(always)]
pub(super) fn train<S: Simd, V: Vector<S>>(
    simd: S,
    matrix: &Matrix<'_>,
    tiles: &[Tile<'_>],
    loss: &mut Loss,
) {
    let mut stack = MaybeUninit::uninit();
    let mut heap = Vec::new();
    let Some(first) = tiles.first() else { return };
    let Some(bag) = Bag::new::<S, V>(simd, matrix, first.inputs, (&mut stack, &mut heap)) else {
        return;
    };
    for tiles in tiles.chunks(TILES) {
        let mut lanes = [Lanes::default(); TILES];
        for (tile, lanes) in tiles.iter().zip(&mut lanes) {
            *lanes = bag.gradients(simd, tile, bag.score::<S, V>(simd, tile), loss);
        }
        for (tile, lanes) in tiles.iter().zip(lanes) {
            bag.apply::<S, V>(simd, tile, lanes);
        }
    }
    bag.scatter::<S, V>(simd);
}

#[inline(always)]
pub(super) fn scores<S: Simd, V: Vector<S>>(simd: S, matrix: &Matrix<'_>, tile: &Tile<'_>, out: &mut [f32]) {
    check_scores(tile, out.len());
    if let Some(bag) =
        Bag::new::<S, V>(simd, matrix, tile.inputs, (&mut MaybeUninit::uninit(), &mut Vec::new()))
    {
        out.copy_from_slice(&bag.score::<S, V>(simd, tile));
    }
}

#[inline(always)]
pub(super) fn update<S: Simd, V: Vector<S>>(
    simd: S,
    matrix: &Matrix<'_>,
    tile: &Tile<'_>,
    scores: &[f32],
    loss: &mut Loss,
) {
    check_scores(tile, scores.len());
    if let (Some(bag), Some(scores)) = (
        Bag::new::<S, V>(simd, matrix, tile.inputs, (&mut MaybeUninit::uninit(), &mut Vec::new())),
        scores.first_chunk(),
    ) {
        bag.apply::<S, V>(simd, tile, bag.gradients(simd, tile, *scores, loss));
        bag.scatter::<S, V>(simd);
    }
}

/// Apart from the heap's vector, or the compiler zeroes both together.
#[repr(align(64))]
struct Stack {
    _floats: [f32; 2 * STACK_FLOATS],
}

type Room<'a> = (&'a mut MaybeUninit<Stack>, &'a mut Vec<f32>);

/// One or more inputs that are all rows of the matrix.
struct Bag<'a> {
    matrix: Matrix<'a>,
    inputs: &'a [u32],
    /// Their mean, and the step that each is to take. Both are initialised up to the last vector that starts in a row,
    /// in a [`Room`] that is borrowed for `'a`.
    mean: *mut f32,
    step: *mut f32,
}

impl<'a> Bag<'a> {
    #[inline(always)]
    fn new<S: Simd, V: Vector<S>>(
        simd: S,
        matrix: &Matrix<'a>,
        inputs: &'a [u32],
        (stack, heap): Room<'a>,
    ) -> Option<Self> {
        inputs.first()?;
        let stride = Matrix::stride_for(matrix.columns());
        let mean: *mut f32 = if stride <= STACK_FLOATS {
            stack.as_mut_ptr().cast()
        } else {
            heap.reserve_exact(2 * stride);
            heap.as_mut_ptr()
        };
        let step = mean.wrapping_add(stride);
        // SAFETY: each has room for a padded row, which is what `found` is.
        unsafe {
            let found = super::examples::mean::<S, V>(simd, matrix, inputs, mean);
            mean.copy_from(found, if found == mean { 0 } else { stride });
            step.write_bytes(0, stride);
        }
        Some(Self { matrix: *matrix, inputs, mean, step })
    }

    /// Output 0 stands in for the missing ones, with a gradient of zero.
    #[inline(always)]
    fn outputs(&self, tile: &Tile<'_>) -> [*mut f32; OUTPUTS] {
        std::array::from_fn(|j| self.matrix.checked(tile.outputs.get(j).unwrap_or(&tile.outputs[0])))
    }

    #[inline(always)]
    fn score<S: Simd, V: Vector<S>>(&self, simd: S, tile: &Tile<'_>) -> Lanes {
        let outputs = self.outputs(tile);
        let dots = partial_dots::<S, V, OUTPUTS>(
            simd,
            self.matrix.columns(),
            #[inline(always)]
            |column, sums| {
                // SAFETY: the ids are checked, and the vector starts in the row.
                unsafe {
                    let mean = V::read(simd, self.mean.add(column));
                    for (sum, row) in sums.iter_mut().zip(outputs) {
                        *sum = mean.mul_add(V::read(simd, row.add(column)), *sum);
                    }
                }
            },
        );
        *f32x8::from_bits(sum_lanes(simd, dots).to_bits() & used_lanes(simd, tile))
    }

    #[inline(always)]
    fn gradients<S: Simd>(&self, simd: S, tile: &Tile<'_>, mut lanes: Lanes, loss: &mut Loss) -> Lanes {
        let (tile, place) = (Tile { inputs: &self.inputs[..1], ..*tile }, &raw mut lanes);
        // SAFETY: that tile has one input, and `place` is one `Lanes`.
        unsafe { gradients(simd, &tile, place, place, loss) };
        lanes
    }

    #[inline(always)]
    fn apply<S: Simd, V: Vector<S>>(&self, simd: S, tile: &Tile<'_>, gradients: Lanes) {
        let (outputs, upcoming, mut column) =
            (self.outputs(tile), tile.upcoming.map(|id| self.matrix.address(id)), 0);
        let gradients: [V; OUTPUTS] = std::array::from_fn(
            #[inline(always)]
            |j| V::splat(simd, gradients[j]),
        );
        while column < self.matrix.columns() {
            prefetch_share(&upcoming, column, V::LEN);
            // SAFETY: the ids are checked, and the vector starts in the row.
            unsafe {
                let (mean, mut step) =
                    (V::read(simd, self.mean.add(column)), V::read(simd, self.step.add(column)));
                for (row, gradient) in outputs.into_iter().zip(gradients) {
                    step = V::read(simd, row.add(column)).mul_add(gradient, step);
                }
                step.write(self.step.add(column));
                // Each output is read again, in case the tile names its row twice.
                for (row, gradient) in outputs.into_iter().zip(gradients) {
                    mean.mul_add(gradient, V::read(simd, row.add(column))).write(row.add(column));
                }
            }
            column += V::LEN;
        }
        while !column.is_multiple_of(LINE_FLOATS) {
            prefetch_share(&upcoming, column, V::LEN);
            column += V::LEN;
        }
    }

    #[inline(always)]
    fn scatter<S: Simd, V: Vector<S>>(&self, simd: S) {
        in_blocks!(self.matrix, |column, N| {
            // SAFETY: the rows are checked, and each vector starts in the row.
            unsafe {
                let mut steps = [V::splat(simd, 0.0); N];
                for (index, step) in steps.iter_mut().enumerate() {
                    *step = V::read(simd, self.step.add(column + index * V::LEN));
                }
                for id in self.inputs {
                    let row = self.matrix.checked(id);
                    for (index, step) in steps.into_iter().enumerate() {
                        let place = row.add(column + index * V::LEN);
                        (V::read(simd, place) + step).write(place);
                    }
                }
            }
        });
    }
}
