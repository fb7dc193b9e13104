//! The tile kernels: two small matrix products, blocked for 16 registers.
//!
//! Rows are reached through raw pointers only, since they may overlap and other processes may write them.

use std::mem::MaybeUninit;

use fearless_simd::{f32x8, prelude::*};

use super::{
    Loss, Matrix, Tile,
    loss::{Gradients, Labels, used_lanes},
    matrix::LINE_FLOATS,
    vector::{Vector, partial_dots, sum_lanes},
};
use crate::sys::cache::prefetch;

pub(super) const OUTPUTS: usize = Tile::MAX_OUTPUTS;

/// One input's scores or gradients.
pub(super) type Lanes = [f32; Tile::SCORE_LANES];

/// The most inputs whose gradients are kept on the stack.
const STACK_INPUTS: usize = 64;

#[inline(always)]
pub(super) fn train<S: Simd, V: Vector<S>>(simd: S, matrix: &Matrix<'_>, tile: &Tile<'_>, loss: &mut Loss) {
    assert!(!tile.is_pooled);
    let rows = Rows::new(matrix, tile);
    let (mut stack, mut heap) = (MaybeUninit::uninit(), Vec::new());
    let lanes = room(tile, &mut stack, &mut heap);
    // SAFETY: `lanes` has room for every input, and each step fills it for the next.
    unsafe {
        rows.score::<S, V>(simd, lanes);
        gradients(simd, tile, lanes, lanes, loss);
        rows.apply::<S, V>(simd, lanes);
    }
}

#[inline(always)]
pub(super) fn scores<S: Simd, V: Vector<S>>(simd: S, matrix: &Matrix<'_>, tile: &Tile<'_>, out: &mut [f32]) {
    assert!(!tile.is_pooled);
    check_scores(tile, out.len());
    // SAFETY: `out` has one `Lanes` per input, as just checked.
    unsafe { Rows::new(matrix, tile).score::<S, V>(simd, out.as_mut_ptr().cast()) }
}

#[inline(always)]
pub(super) fn update<S: Simd, V: Vector<S>>(
    simd: S,
    matrix: &Matrix<'_>,
    tile: &Tile<'_>,
    scores: &[f32],
    loss: &mut Loss,
) {
    assert!(!tile.is_pooled);
    check_scores(tile, scores.len());
    let rows = Rows::new(matrix, tile);
    let (mut stack, mut heap) = (MaybeUninit::uninit(), Vec::new());
    let lanes = room(tile, &mut stack, &mut heap);
    // SAFETY: `scores`, as checked, and `lanes` have one `Lanes` per input, and `gradients` fills `lanes`.
    unsafe {
        gradients(simd, tile, scores.as_ptr().cast(), lanes, loss);
        rows.apply::<S, V>(simd, lanes);
    }
}

#[inline(always)]
pub(super) fn check_scores(tile: &Tile<'_>, floats: usize) {
    let inputs = tile.scored();
    let needed = inputs * Tile::SCORE_LANES;
    assert!(floats == needed, "the scores of {inputs} input(s) take {needed} floats, not {floats}");
}

/// Room for the usual tile's gradients. It is never zeroed, which would cost a tenth of a narrow tile.
#[repr(align(32))]
struct Stack {
    _lanes: [Lanes; STACK_INPUTS],
}

/// Uninitialised room for one [`Lanes`] per input.
#[inline(always)]
fn room(tile: &Tile<'_>, stack: &mut MaybeUninit<Stack>, heap: &mut Vec<Lanes>) -> *mut Lanes {
    if tile.inputs.len() <= STACK_INPUTS {
        return stack.as_mut_ptr().cast();
    }
    heap.reserve_exact(tile.inputs.len());
    heap.as_mut_ptr()
}

/// # Safety
///
/// `scores` is valid for reading, and `out` for writing, one [`Lanes`] per input, or one for pooled inputs. They may be equal.
#[inline(always)]
pub(super) unsafe fn gradients<S: Simd>(
    simd: S,
    tile: &Tile<'_>,
    scores: *const Lanes,
    out: *mut Lanes,
    loss: &mut Loss,
) {
    let (mut input, labels) = (0, Labels::new(simd, tile.outputs.len(), tile.positives, tile.rate));
    while input < tile.scored() {
        let end = tile.scored().min(input + STACK_INPUTS);
        let mut gradients = Gradients::new(simd, loss);
        while input < end {
            // SAFETY: `input` is below the number of inputs.
            unsafe {
                gradients.next([&labels], [f32x8::read(simd, scores.add(input).cast())])[0]
                    .write(out.add(input).cast())
            };
            input += 1;
        }
        gradients.finish(loss);
    }
}

/// A tile whose ids are all rows of the matrix.
struct Rows<'a> {
    matrix: Matrix<'a>,
    tile: &'a Tile<'a>,
    /// Output 0 stands in for the missing ones, with a gradient of zero.
    outputs: [*mut f32; OUTPUTS],
}

impl<'a> Rows<'a> {
    #[inline(always)]
    fn new(matrix: &Matrix<'a>, tile: &'a Tile<'a>) -> Self {
        // So that a bad id changes nothing. Each is checked again where it is used.
        for &id in tile.inputs {
            matrix.check(id);
        }
        let mut outputs = [std::ptr::null_mut(); OUTPUTS];
        for (j, output) in outputs.iter_mut().enumerate() {
            *output = matrix.checked(tile.outputs.get(j).unwrap_or(&tile.outputs[0]));
        }
        Self { matrix: *matrix, tile, outputs }
    }

    /// # Safety
    ///
    /// `out` is valid for writing one [`Lanes`] per input.
    #[inline(always)]
    unsafe fn score<S: Simd, V: Vector<S>>(&self, simd: S, out: *mut Lanes) {
        let (pairs, odd) = self.tile.inputs.as_chunks::<2>();
        // SAFETY: the rows are checked, and each goes to its own place among the inputs.
        unsafe {
            for (index, [a, b]) in pairs.iter().enumerate() {
                self.score_block::<S, V, 2, 12>(
                    simd,
                    [self.matrix.checked(a), self.matrix.checked(b)],
                    out.add(2 * index),
                );
            }
            if let [id] = odd {
                self.score_block::<S, V, 1, 6>(simd, [self.matrix.checked(id)], out.add(2 * pairs.len()));
            }
        }
    }

    /// # Safety
    ///
    /// `rows` are rows of the matrix, and `out` is valid for writing `N` [`Lanes`].
    #[inline(always)]
    unsafe fn score_block<S: Simd, V: Vector<S>, const N: usize, const DOTS: usize>(
        &self,
        simd: S,
        rows: [*mut f32; N],
        out: *mut Lanes,
    ) {
        const { assert!(DOTS == N * OUTPUTS) };
        let dots = partial_dots::<S, V, DOTS>(
            simd,
            self.matrix.columns(),
            #[inline(always)]
            |column, sums| {
                let mut inputs = [V::splat(simd, 0.0); N];
                for (input, row) in inputs.iter_mut().zip(rows) {
                    // SAFETY: a vector that starts in a row ends within its padding.
                    *input = unsafe { V::read(simd, row.add(column)) };
                }
                for j in 0..OUTPUTS {
                    // SAFETY: as for the inputs.
                    let output = unsafe { V::read(simd, self.outputs[j].add(column)) };
                    for (sums, input) in sums.as_chunks_mut::<OUTPUTS>().0.iter_mut().zip(inputs) {
                        sums[j] = input.mul_add(output, sums[j]);
                    }
                }
            },
        );
        let used = used_lanes(simd, self.tile);
        for (index, &dots) in dots.as_chunks::<OUTPUTS>().0.iter().enumerate() {
            let scores = f32x8::from_bits(sum_lanes(simd, dots).to_bits() & used);
            // SAFETY: `index` is below `N`.
            unsafe { scores.write(out.add(index).cast()) };
        }
    }

    /// # Safety
    ///
    /// `gradients` is valid for reading one [`Lanes`] per input.
    #[inline(always)]
    unsafe fn apply<S: Simd, V: Vector<S>>(&self, simd: S, gradients: *const Lanes) {
        // Hiding where the gradients live keeps the compiler from copying each into a vector on the stack.
        let gradients = std::hint::black_box(gradients);
        let row = |id| self.matrix.checked(id);
        let (mut stack, heap);
        let rows = if self.tile.inputs.len() <= 16 {
            stack = [std::ptr::null_mut(); 16];
            stack.iter_mut().zip(self.tile.inputs).for_each(|(place, id)| *place = row(id));
            &stack[..self.tile.inputs.len()]
        } else {
            heap = Vec::from_iter(self.tile.inputs.iter().map(row));
            &heap[..]
        };
        // SAFETY: there is a checked row for each input, and the caller vouches for `gradients`.
        unsafe { self.apply_to::<S, V>(simd, rows, gradients) }
    }

    /// # Safety
    ///
    /// `inputs` are rows of the matrix, and `gradients` is valid for reading one [`Lanes`] for each.
    #[inline(always)]
    unsafe fn apply_to<S: Simd, V: Vector<S>>(&self, simd: S, inputs: &[*mut f32], gradients: *const Lanes) {
        let (mut column, upcoming) = (0, self.tile.upcoming.map(|id| self.matrix.address(id)));
        while column < self.matrix.columns() {
            prefetch_share(&upcoming, column, V::LEN);
            let mut outputs = [V::splat(simd, 0.0); OUTPUTS];
            let mut deltas = outputs;
            // SAFETY: every row is checked, a vector that starts in a row ends within its padding, and the
            // caller vouches for each input's gradients.
            unsafe {
                for (output, row) in outputs.iter_mut().zip(self.outputs) {
                    *output = V::read(simd, row.add(column));
                }
                for (index, row) in inputs.iter().enumerate() {
                    let place = row.add(column);
                    let before = V::read(simd, place);
                    let mut after = before;
                    for j in 0..OUTPUTS {
                        let gradient = V::splat(simd, (*gradients.add(index))[j]);
                        after = gradient.mul_add(outputs[j], after);
                        deltas[j] = gradient.mul_add(before, deltas[j]);
                    }
                    after.write(place);
                }
                // Each output is read again, in case the tile names its row twice.
                for (delta, row) in deltas.into_iter().zip(self.outputs) {
                    (V::read(simd, row.add(column)) + delta).write(row.add(column));
                }
            }
            column += V::LEN;
        }
        while !column.is_multiple_of(LINE_FLOATS) {
            prefetch_share(&upcoming, column, V::LEN);
            column += V::LEN;
        }
    }
}

/// Prefetches the line at `column` in some of `rows`. The vectors of one line share the rows out among
/// themselves, so that misses start at an even pace whatever the width of a row.
#[inline(always)]
pub(super) fn prefetch_share(rows: &[*mut f32; 8], column: usize, vector_floats: usize) {
    let (first, count) = (column % LINE_FLOATS / vector_floats, rows.len() * vector_floats / LINE_FLOATS);
    for index in 0..count {
        prefetch(rows[first * count + index].wrapping_add(column));
    }
}
