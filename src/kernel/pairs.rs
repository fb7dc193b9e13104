//! The kernel for pairs that share their noise: eight inputs, each against an output of its own and five that all have.
//!
//! Rows are reached through raw pointers only, since they may overlap. A vector that starts in a row ends within its padding.

use fearless_simd::{f32x8, prelude::*};

use super::loss::{Gradients, Labels};
use super::matrix::LINE_FLOATS;
use super::vector::{Vector, each, partial_dots, sum_lanes};
use super::{Loss, Matrix};
use crate::sys::cache::prefetch;

pub(super) const GROUP: usize = 8;
/// These and their sums of gradients fill 10 of AVX2's 16 registers.
const SHARED: usize = 5;
const OUTPUTS: usize = 1 + SHARED;

/// For the own output and then each shared one, each input's partial sums.
type Dots<S> = [[f32x8<S>; GROUP]; OUTPUTS];

/// One small matrix product. Once it is loaded, every pointer is to a row of the matrix.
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
    let mut steps = [Step::EMPTY; 3];
    let [mut step, mut next, further] = steps.each_mut();
    let mut dots = [[f32x8::splat(simd, 0.0); GROUP]; OUTPUTS];
    next.load(matrix, pairs, 0, noise_of(0));
    for group in 0..groups {
        std::mem::swap(&mut step, &mut next);
        let following = (group + 1).min(groups - 1);
        next.load(matrix, pairs, following, noise_of(following));
        // Further noise goes six at a time, with the first in the place of the pairs' own outputs.
        let mut more_noise = noise_of(group).get(SHARED..).unwrap_or_default().chunks(OUTPUTS);
        let mut present = &*step;
        loop {
            present.score::<S, V>(simd, matrix.columns(), &mut dots, next);
            let gradients = present.gradients(simd, &dots, rate, loss);
            present.apply::<S, V>(simd, matrix.columns(), &gradients, next);
            let Some(noise) = more_noise.next() else { break };
            *further = Step { own: [matrix.checked(&noise[0]); GROUP], is_own_positive: false, ..*step };
            further.share(matrix, &noise[1..]);
            present = further;
        }
    }
}

impl Step {
    const EMPTY: Self = Self {
        inputs: [std::ptr::null_mut(); GROUP],
        own: [std::ptr::null_mut(); GROUP],
        shared: [std::ptr::null_mut(); SHARED],
        used_inputs: 0,
        used_shared: 0,
        is_own_positive: true,
    };

    #[inline(always)]
    fn load(&mut self, matrix: &Matrix<'_>, pairs: &[[u32; 2]], group: usize, noise: &[u32]) {
        // A copy stays in registers, where the stores below cannot change it.
        let (matrix, groups) = (&{ *matrix }, pairs.len().div_ceil(GROUP));
        let mut used_inputs = 0;
        for index in 0..GROUP {
            let pair = pairs.get(group + index * groups);
            used_inputs += usize::from(pair.is_some());
            let [input, output] = pair.unwrap_or(&pairs[group]);
            (self.inputs[index], self.own[index]) = (matrix.checked(input), matrix.checked(output));
        }
        self.used_inputs = used_inputs;
        self.share(matrix, noise);
    }

    #[inline(always)]
    fn share(&mut self, matrix: &Matrix<'_>, noise: &[u32]) {
        for (j, row) in self.shared.iter_mut().enumerate() {
            *row = noise.get(j).map_or(self.own[0], |id| matrix.checked(id));
        }
        self.used_shared = noise.len().min(SHARED);
    }

    /// Meanwhile it prefetches the pairs of `next`.
    #[inline(always)]
    fn score<S: Simd, V: Vector<S>>(&self, simd: S, columns: usize, dots: &mut Dots<S>, next: &Self) {
        for first in (0..GROUP).step_by(2) {
            let two = partial_dots::<S, V, { 2 * OUTPUTS }>(
                simd,
                columns,
                #[inline(always)]
                |column, sums| {
                    // SAFETY: each is a row, and the vector starts in it.
                    unsafe {
                        // Where a line takes several vectors, they share the work.
                        if column % LINE_FLOATS == 0 {
                            prefetch(next.inputs[first].add(column));
                            prefetch(next.inputs[first + 1].add(column));
                        }
                        if column % LINE_FLOATS == V::LEN % LINE_FLOATS {
                            prefetch(next.own[first].add(column));
                            prefetch(next.own[first + 1].add(column));
                        }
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
            prefetch(next.own[first].wrapping_add(columns - 1));
            prefetch(next.own[first + 1].wrapping_add(columns - 1));
        }
    }

    /// For the own output and then each shared one, each input's gradient.
    #[inline(always)]
    fn gradients<S: Simd>(
        &self,
        simd: S,
        dots: &Dots<S>,
        rate: f32,
        loss: &mut Loss,
    ) -> [[f32; GROUP]; OUTPUTS] {
        let own = Labels::new(simd, self.used_inputs, if self.is_own_positive { u8::MAX } else { 0 }, rate);
        let [unused, used] = [Labels::new(simd, 0, 0, rate), Labels::new(simd, self.used_inputs, 0, rate)];
        let shared = |j: usize| if j <= self.used_shared { &used } else { &unused };
        let scores = each!([f32x8::splat(simd, 0.0); OUTPUTS], |j| sum_lanes(simd, dots[j]));
        let mut gradients = Gradients::new(simd, loss);
        let [a, b, c] = gradients.next([&own, shared(1), shared(2)], [scores[0], scores[1], scores[2]]);
        let [d, e, f] = gradients.next([shared(3), shared(4), shared(5)], [scores[3], scores[4], scores[5]]);
        gradients.finish(loss);
        [*a, *b, *c, *d, *e, *f]
    }

    /// Meanwhile it prefetches the noise of `next`.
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
            let (mut outputs, mut deltas) = ([V::splat(simd, 0.0); SHARED], [V::splat(simd, 0.0); SHARED]);
            // SAFETY: each is a row, and the vector starts in it.
            unsafe {
                for (j, output) in outputs.iter_mut().enumerate() {
                    *output = V::read(simd, step.shared[j].add(column));
                    if column % LINE_FLOATS == 0 {
                        prefetch(next.shared[j].add(column));
                    }
                }
                for (index, row) in step.inputs.iter().enumerate() {
                    let (place, own_place) = (row.add(column), step.own[index].add(column));
                    let (input, own) = (V::read(simd, place), V::read(simd, own_place));
                    let gradient = V::splat(simd, gradients[0][index]);
                    gradient.mul_add(input, own).write(own_place);
                    // Two short chains, which the core overlaps better than one.
                    let mut after = [gradient.mul_add(own, input), V::splat(simd, 0.0)];
                    for j in 0..SHARED {
                        let (gradient, chain) =
                            (V::splat(simd, gradients[1 + j][index]), usize::from(j >= 2));
                        after[chain] = gradient.mul_add(outputs[j], after[chain]);
                        deltas[j] = gradient.mul_add(input, deltas[j]);
                    }
                    (after[0] + after[1]).write(place);
                }
                // Each is read again, in case its row has been written meanwhile.
                for (row, delta) in step.shared.into_iter().zip(deltas) {
                    (V::read(simd, row.add(column)) + delta).write(row.add(column));
                }
            }
            column += V::LEN;
        }
    }
}
