//! The kernel for examples that each have outputs of their own, as in CBOW and hierarchical softmax.
//!
//! Rows are reached through raw pointers only, since they may overlap and other processes may write them. A vector that
//! starts in a row ends within its padding.

use fearless_simd::{f32x8, prelude::*};

use super::loss::{Gradients, Labels};
use super::matrix::LINE_FLOATS;
use super::vector::{Vector, in_blocks, partial_dots, sum_lanes};
use super::{Loss, Matrix};
use crate::sys::cache::prefetch;

const OUTPUTS: usize = Example::MAX_OUTPUTS;
const GROUP: usize = 8;
/// How many outputs are scored at a time.
const SCORED: usize = 3;

/// Logistic regression between the mean of some input rows and some output rows of a [`Matrix`], as in a
/// [pooled](super::Tile::pooled) tile.
///
/// ```
/// use std::cell::Cell;
/// use ringshard::kernel::{Example, Kernels, Loss, Matrix};
///
/// let cells = vec![Cell::new(0.0); 3 * Matrix::stride_for(4)];
/// let matrix = Matrix::new(&cells, 4);
/// matrix.row(0)[0].set(1.0);
///
/// Kernels::new()?.train_examples(matrix, &[Example::new(&[0], &[1, 2], 0b01).unwrap()], 0.5, &mut Loss::default());
/// assert_eq!((matrix.row(1)[0].get(), matrix.row(2)[0].get()), (0.25, -0.25));
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Example<'a> {
    inputs: &'a [u32],
    outputs: &'a [u32],
    positives: u64,
}

impl<'a> Example<'a> {
    /// The most outputs that an example can have.
    pub const MAX_OUTPUTS: usize = 64;

    /// Output `j` has label 1 if bit `j` of `positives` is set, and otherwise 0. Returns nothing unless there is an input, and
    /// there are 1 to [`MAX_OUTPUTS`](Self::MAX_OUTPUTS) outputs.
    #[inline]
    pub fn new(inputs: &'a [u32], outputs: &'a [u32], positives: u64) -> Option<Self> {
        (!inputs.is_empty() && (1..=OUTPUTS).contains(&outputs.len())).then(|| Self {
            inputs,
            outputs,
            positives: positives & u64::MAX >> (OUTPUTS - outputs.len()),
        })
    }
}

/// Examples that are all scored before any is applied, so that their sigmoids overlap.
struct Group<'a> {
    examples: &'a [Example<'a>],
    /// Their outputs in order, and then any other rows of the matrix.
    rows: [*mut f32; OUTPUTS + SCORED],
    outputs: usize,
    positives: u64,
}

impl<'a> Group<'a> {
    /// Takes as many of the first examples as fit.
    #[inline(always)]
    fn load(&mut self, matrix: &Matrix<'_>, left: &mut &'a [Example<'a>]) {
        let (mut taken, mut outputs, mut positives) = (0, 0, 0);
        for example in left.iter().take(GROUP) {
            if outputs + example.outputs.len() > OUTPUTS {
                break;
            }
            self.rows[outputs..]
                .iter_mut()
                .zip(example.outputs)
                .for_each(|(row, id)| *row = matrix.checked(id));
            positives |= example.positives << outputs;
            (taken, outputs) = (taken + 1, outputs + example.outputs.len());
        }
        (self.examples, *left) = left.split_at(taken);
        (self.outputs, self.positives) = (outputs, positives);
    }
}

#[inline(always)]
pub(super) fn train<'a, S: Simd, V: Vector<S>>(
    simd: S,
    matrix: &Matrix<'_>,
    mut examples: &'a [Example<'a>],
    rate: f32,
    loss: &mut Loss,
) {
    // A copy stays in registers, where no store to a row can change it.
    let matrix = &{ *matrix };
    let Some(first) = examples.first() else { return };
    let rows = [matrix.checked(&first.outputs[0]); OUTPUTS + SCORED];
    let mut groups = [(); 2].map(|()| Group { examples: &[], rows, outputs: 0, positives: 0 });
    let [mut group, mut next] = groups.each_mut();
    let stride = Matrix::stride_for(matrix.columns());
    let mut room = Vec::new();
    let room = super::scratch::aligned(&mut room, GROUP * stride).as_mut_ptr();
    let mut means = [std::ptr::null(); GROUP];
    let mut dots = [f32x8::splat(simd, 0.0); OUTPUTS + SCORED];
    let mut found = [[0.0; 8]; OUTPUTS / 8];

    next.load(matrix, &mut examples);
    while !next.examples.is_empty() {
        std::mem::swap(&mut group, &mut next);
        next.load(matrix, &mut examples);
        let mut start = 0;
        for (index, example) in group.examples.iter().enumerate() {
            // SAFETY: `room` has a padded row for each example of a group.
            let mean = unsafe { mean::<S, V>(simd, matrix, example.inputs, room.add(index * stride)) };
            means[index] = mean;
            // What is scored beyond its outputs is overwritten or not used.
            for first in (start..start + example.outputs.len()).step_by(SCORED) {
                let rows: [_; SCORED] = *group.rows[first..].first_chunk().expect("they are padded");
                let some = partial_dots::<S, V, SCORED>(
                    simd,
                    matrix.columns(),
                    #[inline(always)]
                    |column, sums| {
                        // SAFETY: each is a padded row, and the vector starts in it.
                        unsafe {
                            let mean = V::read(simd, mean.add(column));
                            for (sum, row) in sums.iter_mut().zip(rows) {
                                *sum = mean.mul_add(V::read(simd, row.add(column)), *sum);
                            }
                        }
                    },
                );
                dots[first..][..SCORED].copy_from_slice(&some);
            }
            start += example.outputs.len();
        }

        let mut gradients = Gradients::new(simd, loss);
        for first in (0..group.outputs).step_by(8) {
            let labels =
                Labels::new(simd, (group.outputs - first).min(8), (group.positives >> first) as u8, rate);
            let dots: [_; 8] = *dots[first..].first_chunk().expect("there are whole vectors of them");
            found[first / 8] = *gradients.next([&labels], [sum_lanes(simd, dots)])[0];
        }
        gradients.finish(loss);

        let mut start = 0;
        for (index, (example, mean)) in group.examples.iter().zip(means).enumerate() {
            let own = start..start + example.outputs.len();
            let (rows, upcoming) = (
                &group.rows[own.clone()],
                (next.examples.get(index).unwrap_or(example).inputs, &next.rows[own.clone()]),
            );
            // SAFETY: `mean` is a padded row, and `rows` are rows of the matrix.
            unsafe {
                apply::<S, V>(simd, matrix, example.inputs, mean, rows, &found.as_flattened()[own], upcoming)
            };
            start += rows.len();
        }
    }
}

/// A padded row with the mean of `inputs`: the only one itself, or else `room`.
///
/// # Safety
///
/// `room` is valid for writing a padded row.
#[inline(always)]
pub(super) unsafe fn mean<S: Simd, V: Vector<S>>(
    simd: S,
    matrix: &Matrix<'_>,
    inputs: &[u32],
    room: *mut f32,
) -> *const f32 {
    if let [only] = inputs {
        return matrix.checked(only);
    }
    let share = 1.0 / inputs.len() as f32;
    in_blocks!(matrix, |column, N| {
        let mut sums = [V::splat(simd, 0.0); N];
        for id in inputs {
            let row = matrix.checked(id);
            for (index, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the id is checked, and the vector starts in the row.
                *sum += unsafe { V::read(simd, row.add(column + index * V::LEN)) };
            }
        }
        for (index, sum) in sums.into_iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { (sum * share).write(room.add(column + index * V::LEN)) };
        }
    });
    room
}

/// Beside each input and each output, it prefetches an upcoming one.
///
/// # Safety
///
/// `mean` is valid for reading a padded row, and `outputs` are rows of the matrix.
#[inline(always)]
unsafe fn apply<S: Simd, V: Vector<S>>(
    simd: S,
    matrix: &Matrix<'_>,
    inputs: &[u32],
    mean: *const f32,
    outputs: &[*mut f32],
    gradients: &[f32],
    (upcoming_inputs, upcoming): (&[u32], &[*mut f32]),
) {
    in_blocks!(matrix, |column, N| {
        let (mut means, mut steps) = ([V::splat(simd, 0.0); N], [V::splat(simd, 0.0); N]);
        // SAFETY: the caller's promise, the inputs are checked, and each vector starts in its row.
        unsafe {
            for (index, part) in means.iter_mut().enumerate() {
                *part = V::read(simd, mean.add(column + index * V::LEN));
            }
            for ((&row, gradient), &upcoming) in outputs.iter().zip(gradients).zip(upcoming) {
                let gradient = V::splat(simd, *gradient);
                for index in 0..N {
                    prefetch_beside(upcoming, column, index * V::LEN);
                    let place = row.add(column + index * V::LEN);
                    let output = V::read(simd, place);
                    steps[index] = gradient.mul_add(output, steps[index]);
                    gradient.mul_add(means[index], output).write(place);
                }
            }
            for (id, after) in inputs.iter().zip((1..=inputs.len()).rev()) {
                let row = matrix.checked(id);
                // The last are the likeliest to be new.
                let upcoming = matrix.address(upcoming_inputs[upcoming_inputs.len().saturating_sub(after)]);
                for (index, step) in steps.into_iter().enumerate() {
                    prefetch_beside(upcoming, column, index * V::LEN);
                    let place = row.add(column + index * V::LEN);
                    (V::read(simd, place) + step).write(place);
                }
            }
        }
    });
}

/// For the vector at `offset` in a block that starts at `column`: prefetches a line of `row`, once for each line's worth.
#[inline(always)]
fn prefetch_beside(row: *mut f32, column: usize, offset: usize) {
    if offset.is_multiple_of(LINE_FLOATS) {
        prefetch(row.wrapping_add(column.next_multiple_of(LINE_FLOATS) + offset));
    }
}
