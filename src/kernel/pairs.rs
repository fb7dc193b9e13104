//! The kernel for pairs that share their noise: eight inputs, each against an output of its own and five that all have.
//!
//! Rows are reached through raw pointers only, since they may overlap. A vector that starts in a row ends within its padding.

use fearless_simd::{f32x8, prelude::*};

use super::loss::{Gradients, Labels};
use super::matrix::LINE_FLOATS;
use super::vector::{Vector, partial_dots, sum_lanes};
use super::{Loss, Matrix};
use crate::sys::cache::prefetch;

pub(super) const GROUP: usize = 8;
/// These and their sums of gradients fill 10 of AVX2's 16 registers.
const SHARED: usize = 5;
const OUTPUTS: usize = 1 + SHARED;

/// One small matrix product. Every pointer is to a row of the matrix.
#[derive(Clone, Copy)]
struct Step {
    inputs: [*mut f32; GROUP],
    own: [*mut f32; GROUP],
    shared: [*mut f32; SHARED],
    /// How many of the inputs and of the shared outputs count. The rest repeat a row, with a gradient of zero.
    used_inputs: usize,
    used_shared: usize,
    is_own_positive: bool,
}

#[inline(always)]
pub(super) fn train<S: Simd, V: Vector<S>>(
    simd: S,
    matrix: &Matrix<'_>,
    pairs: &[[u32; 2]],
    noise: &[u32],
    rate: f32,
    loss: &mut Loss,
) {
    let groups = pairs.len().div_ceil(GROUP);
    if groups == 0 {
        return;
    }
    let negatives = noise.len() / groups;
    let noise_of = |group: usize| &noise[group * negatives..][..negatives];
    let mut steps = [Step::first(matrix, pairs, 0, noise_of(0)); 2];
    for group in 0..groups {
        let following = (group + 1).min(groups - 1);
        steps[(group + 1) % 2] = Step::first(matrix, pairs, following, noise_of(following));
        let (step, next) = (&steps[group % 2], &steps[(group + 1) % 2]);
        // Further noise goes six at a time, with the first in the place of the pairs' own outputs.
        let mut further = noise_of(group).get(SHARED..).unwrap_or_default().chunks(OUTPUTS);
        let (mut step, mut later) = (step, None);
        loop {
            let gradients = step.gradients::<S, V>(simd, matrix.columns(), rate, loss);
            step.apply::<S, V>(simd, matrix.columns(), &gradients, next);
            let Some(noise) = further.next() else { break };
            let own = [matrix.checked(&noise[0]); GROUP];
            let following = Step { own, is_own_positive: false, ..*step }.sharing(matrix, &noise[1..]);
            step = later.insert(following);
        }
    }
}

impl Step {
    #[inline(always)]
    fn first(matrix: &Matrix<'_>, pairs: &[[u32; 2]], group: usize, noise: &[u32]) -> Self {
        let groups = pairs.len().div_ceil(GROUP);
        let (mut inputs, mut own, mut used_inputs) =
            ([std::ptr::null_mut(); GROUP], [std::ptr::null_mut(); GROUP], 0);
        for index in 0..GROUP {
            let pair = pairs.get(group + index * groups);
            used_inputs += usize::from(pair.is_some());
            let [input, output] = pair.unwrap_or(&pairs[group]);
            (inputs[index], own[index]) = (matrix.checked(input), matrix.checked(output));
        }
        let shared = [own[0]; SHARED];
        Self { inputs, own, shared, used_inputs, used_shared: 0, is_own_positive: true }
            .sharing(matrix, noise)
    }

    #[inline(always)]
    fn sharing(mut self, matrix: &Matrix<'_>, noise: &[u32]) -> Self {
        self.shared.iter_mut().zip(noise).for_each(|(row, id)| *row = matrix.checked(id));
        Self { used_shared: noise.len().min(SHARED), ..self }
    }

    /// For the own output and then each shared one, each input's gradient.
    #[inline(always)]
    fn gradients<S: Simd, V: Vector<S>>(
        &self,
        simd: S,
        columns: usize,
        rate: f32,
        loss: &mut Loss,
    ) -> [[f32; GROUP]; OUTPUTS] {
        let mut dots = [[f32x8::splat(simd, 0.0); GROUP]; OUTPUTS];
        for first in (0..GROUP).step_by(2) {
            let two = partial_dots::<S, V, { 2 * OUTPUTS }>(
                simd,
                columns,
                #[inline(always)]
                |column, sums| {
                    // SAFETY: each is a row, and the vector starts in it.
                    unsafe {
                        let a = V::read(simd, self.inputs[first].add(column));
                        let b = V::read(simd, self.inputs[first + 1].add(column));
                        sums[0] = a.mul_add(V::read(simd, self.own[first].add(column)), sums[0]);
                        sums[1] = b.mul_add(V::read(simd, self.own[first + 1].add(column)), sums[1]);
                        for j in 1..OUTPUTS {
                            let output = V::read(simd, self.shared[j - 1].add(column));
                            sums[2 * j] = a.mul_add(output, sums[2 * j]);
                            sums[2 * j + 1] = b.mul_add(output, sums[2 * j + 1]);
                        }
                    }
                },
            );
            for j in 0..OUTPUTS {
                (dots[j][first], dots[j][first + 1]) = (two[2 * j], two[2 * j + 1]);
            }
        }
        let (mut gradients, mut found) = (Gradients::new(simd, loss), [[0.0; GROUP]; OUTPUTS]);
        let own = Labels::new(simd, self.used_inputs, if self.is_own_positive { u8::MAX } else { 0 }, rate);
        let shared = Labels::new(simd, self.used_inputs, 0, rate);
        found[0] = *gradients.next(own, sum_lanes(simd, dots[0]));
        for j in 1..OUTPUTS {
            if j <= self.used_shared {
                found[j] = *gradients.next(shared, sum_lanes(simd, dots[j]));
            }
        }
        gradients.finish(loss);
        found
    }

    /// Meanwhile it prefetches the rows of `next`.
    #[inline(always)]
    fn apply<S: Simd, V: Vector<S>>(
        &self,
        simd: S,
        columns: usize,
        gradients: &[[f32; GROUP]; OUTPUTS],
        next: &Self,
    ) {
        let mut column = 0;
        while column < columns {
            // Hiding where they live keeps the compiler from copying each gradient into a vector on the stack.
            let (step, gradients) = std::hint::black_box((self, gradients));
            let upcoming = if column % LINE_FLOATS < 8 { &next.inputs } else { &next.own };
            let (mut outputs, mut deltas) = ([V::splat(simd, 0.0); SHARED], [V::splat(simd, 0.0); SHARED]);
            // SAFETY: each is a row, and the vector starts in it.
            unsafe {
                for (j, output) in outputs.iter_mut().enumerate() {
                    *output = V::read(simd, step.shared[j].add(column));
                    if column % LINE_FLOATS == 0 {
                        prefetch(next.shared[j].add(column));
                    }
                }
                for index in 0..GROUP {
                    if column % 8 == 0 {
                        prefetch(upcoming[index].add(column));
                    }
                    if V::LEN == LINE_FLOATS {
                        prefetch(next.own[index].add(column));
                    }
                    let (place, own_place) = (step.inputs[index].add(column), step.own[index].add(column));
                    let (input, own) = (V::read(simd, place), V::read(simd, own_place));
                    let gradient = V::splat(simd, gradients[0][index]);
                    let mut after = gradient.mul_add(own, input);
                    gradient.mul_add(input, own).write(own_place);
                    for j in 0..SHARED {
                        let gradient = V::splat(simd, gradients[1 + j][index]);
                        after = gradient.mul_add(outputs[j], after);
                        deltas[j] = gradient.mul_add(input, deltas[j]);
                    }
                    after.write(place);
                }
                // Each is read again, in case its row has been written meanwhile.
                for (row, delta) in step.shared.into_iter().zip(deltas) {
                    (V::read(simd, row.add(column)) + delta).write(row.add(column));
                }
            }
            column += V::LEN;
        }
        if (1..=8).contains(&(columns % LINE_FLOATS)) && V::LEN < LINE_FLOATS {
            next.own.iter().for_each(|row| prefetch(row.wrapping_add(columns - 1)));
        }
    }
}
