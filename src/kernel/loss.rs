//! Turns scores into gradients, and keeps the loss on the way.

use std::f64::consts::LN_2;

use fearless_simd::{f32x8, prelude::*, u32x8};

use super::{
    Tile,
    vector::{each, exp},
};

const LANES: usize = Tile::SCORE_LANES;

/// Beyond this the sigmoid is 0 or 1 to 13 digits.
const MAX_SCORE: f32 = 30.0;

const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const EXPONENT_BIAS: u32 = 127;

/// The logistic loss, `-ln p`, summed over every pair of an input and an output.
///
/// It takes no logarithm until asked: it keeps the product of all `1 / p`, with the exponent in an integer.
///
/// ```
/// use std::cell::Cell;
/// use ringshard::kernel::{Kernels, Loss, Matrix, Tile};
///
/// let cells = vec![Cell::new(0.0); 3 * Matrix::stride_for(4)];
/// let mut loss = Loss::default();
/// Kernels::new()?.train(Matrix::new(&cells, 4), Tile::new(&[0], &[1, 2], 0b01, 0.5), &mut loss);
/// assert_eq!(loss.pairs(), 2);
/// assert!((loss.sum() - 4f64.ln()).abs() < 1e-6); // each pair had p = 1/2
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    /// From 1 to 2. The product in lane `j` is `mantissas[j] * 2^exponents[j]`.
    mantissas: [f32; LANES],
    /// Each grows by at most 44 per input.
    exponents: [u64; LANES],
    /// Zero, or NaN once a score was not finite.
    poison: [f32; LANES],
    pairs: u64,
}

impl Default for Loss {
    fn default() -> Self {
        Self { mantissas: [1.0; LANES], exponents: [0; LANES], poison: [0.0; LANES], pairs: 0 }
    }
}

impl Loss {
    /// The total loss, to which a pair adds at most 30. It is NaN if any score was NaN or infinite.
    pub fn sum(&self) -> f64 {
        let lane =
            |j: usize| f64::from(self.mantissas[j] + self.poison[j]).ln() + self.exponents[j] as f64 * LN_2;
        (0..LANES).map(lane).sum()
    }

    /// How many pairs the sum covers.
    pub fn pairs(&self) -> u64 {
        self.pairs
    }
}

/// All ones in the lanes whose bit is set in `bits`.
#[inline(always)]
fn lanes_of<S: Simd>(simd: S, bits: u32) -> u32x8<S> {
    let lane_bits = u32x8::load_array(simd, [1, 2, 4, 8, 16, 32, 64, 128]);
    (lane_bits & bits).simd_eq(lane_bits).to_vector().bitcast()
}

/// All ones in the lanes that have an output.
#[inline(always)]
pub(super) fn used_lanes<S: Simd>(simd: S, tile: &Tile<'_>) -> u32x8<S> {
    lanes_of(simd, (1 << tile.outputs.len()) - 1)
}

/// What each lane of some scores should have been.
#[derive(Clone, Copy)]
pub(super) struct Labels<S: Simd> {
    /// 1 for label 0, -1 for label 1, and 0 for a lane that is not used.
    against: f32x8<S>,
    /// `-rate * against`.
    step: f32x8<S>,
    used: u32x8<S>,
    lanes: usize,
}

impl<S: Simd> Labels<S> {
    /// The first `lanes` are used, and each has its bit of `positives`.
    #[inline(always)]
    pub fn new(simd: S, lanes: usize, positives: u8, rate: f32) -> Self {
        let used = lanes_of(simd, (1 << lanes) - 1);
        let signs = lanes_of(simd, positives.into()) << 31;
        let against = f32x8::from_bits((signs | 1f32.to_bits()) & used);
        Self { against, step: against * -rate, used, lanes }
    }
}

/// Computes gradients, a vector at a time, with the loss in registers.
pub(super) struct Gradients<S: Simd> {
    mantissas: f32x8<S>,
    /// The sum of `vectors` biased exponents.
    exponents: u32x8<S>,
    poison: f32x8<S>,
    vectors: u32,
    pairs: u64,
}

impl<S: Simd> Gradients<S> {
    /// Good for 2^24 vectors, after which the exponents could overflow.
    #[inline(always)]
    pub fn new(simd: S, loss: &Loss) -> Self {
        Self {
            mantissas: f32x8::load_array(simd, loss.mantissas),
            exponents: u32x8::splat(simd, 0),
            poison: f32x8::load_array(simd, loss.poison),
            vectors: 0,
            pairs: 0,
        }
    }

    /// `rate * (label - sigmoid(score))`, and zero in the lanes that are not used.
    #[inline(always)]
    pub fn next<const N: usize>(&mut self, labels: [&Labels<S>; N], scores: [f32x8<S>; N]) -> [f32x8<S>; N] {
        let wrongness =
            each!(scores, |j| f32x8::from_bits(scores[j].to_bits() & labels[j].used) * labels[j].against);
        // `max_precise` drops a NaN, so that the gradient is finite and the rows' padding stays zero.
        let odds = exp(each!(scores, |j| wrongness[j].max_precise(-MAX_SCORE).min(MAX_SCORE)));
        let inverse_p = each!(scores, |j| f32x8::from_bits(odds[j].to_bits() & labels[j].used) + 1.0);
        let gradients = each!(scores, |j| labels[j].step * odds[j] / inverse_p[j]);
        for j in 0..N {
            self.poison = wrongness[j].mul_add(0.0, self.poison);
            let product = (self.mantissas * inverse_p[j]).to_bits();
            self.exponents += product >> FRACTION_BITS;
            self.mantissas = f32x8::from_bits(product & ((1 << FRACTION_BITS) - 1) | 1f32.to_bits());
            self.vectors += 1;
            self.pairs += labels[j].lanes as u64;
        }
        gradients
    }

    #[inline(always)]
    pub fn finish(self, loss: &mut Loss) {
        loss.mantissas = *self.mantissas;
        loss.poison = *self.poison;
        let exponents = self.exponents - self.vectors * EXPONENT_BIAS;
        for (total, exponent) in loss.exponents.iter_mut().zip(*exponents) {
            *total += u64::from(exponent);
        }
        loss.pairs += self.pairs;
    }
}
