//! Operations on one vector of any width.
//!
//! Everything that touches a vector is `#[inline(always)]`, and loops stand in for closures: code that is
//! not inlined into the entry point is compiled without its instruction set.

use std::f32::consts::LOG2_E;

use fearless_simd::{f32x4, f32x8, prelude::*};

use super::matrix::LINE_FLOATS;

/// A vector of 4, 8 or 16 floats.
pub(super) trait Vector<S: Simd>: SimdFloat<S, Element = f32> {
    /// # Safety
    ///
    /// `from` is valid for reading `LEN` floats.
    #[inline(always)]
    unsafe fn read(simd: S, from: *const f32) -> Self {
        // SAFETY: `Array` is `[f32; LEN]`, which the caller vouches for.
        Self::load_array(simd, unsafe { from.cast::<Self::Array>().read_unaligned() })
    }

    /// # Safety
    ///
    /// `to` is valid for writing `LEN` floats.
    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        // SAFETY: `Array` is `[f32; LEN]`, which the caller vouches for.
        unsafe { to.cast::<Self::Array>().write_unaligned(self.to_array()) }
    }

    /// Adds the vector's pieces of the narrower type `N` together.
    #[inline(always)]
    fn fold<N: Vector<S>>(self) -> N {
        let lanes = self.as_slice();
        let mut sum = N::from_slice(self.token(), &lanes[..N::LEN]);
        for piece in 1..Self::LEN / N::LEN {
            sum += N::from_slice(self.token(), &lanes[piece * N::LEN..][..N::LEN]);
        }
        sum
    }
}

impl<S: Simd, V: SimdFloat<S, Element = f32>> Vector<S> for V {}

/// An array like `$like`, with `$value` at each index `$j`.
macro_rules! each {
    ($like:expr, |$j:ident| $value:expr) => {{
        let mut all = $like;
        for ($j, one) in all.iter_mut().enumerate() {
            *one = $value;
        }
        all
    }};
}
pub(super) use each;

/// `e` to the power of each lane, which must lie within ±87. The vectors take each step together, so that a core need not
/// look far ahead to overlap them.
#[inline(always)]
pub(super) fn exp<S: Simd, V: Vector<S>, const N: usize>(x: [V; N]) -> [V; N] {
    // Adding this rounds to an integer, and leaves that integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // ln 2 in two parts. The first is so short that its product with the integer is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    // exp(x) = 2^n * exp(r), with |r| at most ln(2) / 2.
    let shifted = each!(x, |j| x[j].mul_add(LOG2_E, ROUNDER));
    let n = each!(x, |j| shifted[j] - ROUNDER);
    let r = each!(x, |j| n[j].mul_add(-LN_2_HIGH, x[j]));
    let r = each!(x, |j| n[j].mul_add(-LN_2_LOW, r[j]));
    // Taylor's series, in pairs of terms for a short dependency chain.
    let square = each!(x, |j| r[j] * r[j]);
    let high = each!(x, |j| square[j].mul_add(1.0 / 720.0, r[j].mul_add(1.0 / 120.0, 1.0 / 24.0)));
    let low = each!(x, |j| square[j].mul_add(r[j].mul_add(1.0 / 6.0, 0.5), r[j] + 1.0));
    let series = each!(x, |j| high[j].mul_add(square[j] * square[j], low[j]));
    each!(x, |j| V::from_bits(series[j].to_bits() + (shifted[j].to_bits() << 23)))
}

/// Runs `$body` for blocks of `$N` whole vectors from `$column` on, which together cover a row.
macro_rules! in_blocks {
    ($matrix:expr, |$column:ident, $N:ident| $body:block) => {
        let mut $column = 0;
        in_blocks!(@ 7, $matrix, $column, $N, $body);
        in_blocks!(@ 6, $matrix, $column, $N, $body);
        in_blocks!(@ 3, $matrix, $column, $N, $body);
        in_blocks!(@ 1, $matrix, $column, $N, $body);
    };
    (@ $vectors:literal, $matrix:expr, $column:ident, $N:ident, $body:block) => {
        while $column + ($vectors - 1) * V::LEN < $matrix.columns() {
            const $N: usize = $vectors;
            $body
            $column += $N * V::LEN;
        }
    };
}
pub(super) use in_blocks;

/// `N` dot products' partial sums, with the same bits for any width of vector: column `c` adds to lane `c % 16`, and the
/// two halves are added last. `add` adds the products of the vector that starts at a column.
#[inline(always)]
pub(super) fn partial_dots<S: Simd, V: Vector<S>, const N: usize>(
    simd: S,
    columns: usize,
    add: impl Fn(usize, &mut [V; N]),
) -> [f32x8<S>; N] {
    // A narrow vector takes a pass for each of its places in a line. Skipping the padding leaves out only zeros.
    macro_rules! pass {
        ($first:expr) => {{
            let (mut sums, mut column) = ([V::splat(simd, 0.0); N], $first);
            while column < columns {
                add(column, &mut sums);
                column += LINE_FLOATS;
            }
            sums
        }};
    }
    let mut dots = [f32x8::splat(simd, 0.0); N];
    if V::LEN == 16 {
        let all = pass!(0);
        for j in 0..N {
            dots[j] = all[j].fold();
        }
    } else if V::LEN == 8 {
        let (mut low, mut high) = ([V::splat(simd, 0.0); N], [V::splat(simd, 0.0); N]);
        if N <= 6 {
            // Both fit in the registers.
            let mut column = 0;
            while column + 8 < columns {
                add(column, &mut low);
                add(column + 8, &mut high);
                column += LINE_FLOATS;
            }
            if column < columns {
                add(column, &mut low);
            }
        } else {
            // Unless the first sums are forced into memory, the compiler spills the second, inside their loop.
            let mut first = pass!(0);
            let first = std::hint::black_box(&mut first);
            high = pass!(8);
            low = *std::hint::black_box(first);
        }
        for j in 0..N {
            dots[j] = (low[j] + high[j]).fold();
        }
    } else {
        let [first, second, third, fourth] = [pass!(0), pass!(4), pass!(8), pass!(12)];
        for j in 0..N {
            dots[j] = simd.combine_f32x4((first[j] + third[j]).fold(), (second[j] + fourth[j]).fold());
        }
    }
    dots
}

/// Lane `j` of the result is the sum of the lanes of `vectors[j]`, or zero. Each half is added as (0 + 2) + (1 + 3).
#[inline(always)]
pub(super) fn sum_lanes<S: Simd, const N: usize>(simd: S, vectors: [f32x8<S>; N]) -> f32x8<S> {
    let mut all = [f32x8::splat(simd, 0.0); 8];
    all[..N].copy_from_slice(&vectors);
    let [a, b, c, d, e, f, g, h] = all;
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = simd.level().as_avx2() {
        return f32x8::load_array(simd, avx2::sum_lanes(avx2, [*a, *b, *c, *d, *e, *f, *g, *h]));
    }
    simd.combine_f32x4(sum_four(simd, [a, b, c, d]), sum_four(simd, [e, f, g, h]))
}

#[inline(always)]
fn sum_four<S: Simd>(simd: S, [a, b, c, d]: [f32x8<S>; 4]) -> f32x4<S> {
    let (a, b, c, d) = (simd.split_f32x8(a), simd.split_f32x8(b), simd.split_f32x8(c), simd.split_f32x8(d));
    add_zipped(add_zipped(a.0, c.0), add_zipped(b.0, d.0))
        + add_zipped(add_zipped(a.1, c.1), add_zipped(b.1, d.1))
}

#[inline(always)]
fn add_zipped<S: Simd>(a: f32x4<S>, b: f32x4<S>) -> f32x4<S> {
    a.zip_low(b) + a.zip_high(b)
}

/// Portable shuffles cross the halves of a 256-bit register at every level of the tree; this does so once.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use fearless_simd::{f32x8, prelude::*};

    fearless_simd::kernel!(
        #[inline(always)]
        pub(super) fn sum_lanes(avx2: Avx2, vectors: [[f32; 8]; 8]) -> [f32; 8] {
            let load = |j: usize| __m256::from(f32x8::load_array(avx2, vectors[j]));
            let pair = |a, b| _mm256_add_ps(_mm256_blend_ps::<0xcc>(a, b), _mm256_shuffle_ps::<0x4e>(a, b));
            let quad = |a, b| _mm256_add_ps(_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xdd>(a, b));
            let low = quad(pair(load(0), load(1)), pair(load(2), load(3)));
            let high = quad(pair(load(4), load(5)), pair(load(6), load(7)));
            let crossed = _mm256_permute2f128_ps::<0x21>(low, high);
            *f32x8::simd_from(avx2, _mm256_add_ps(_mm256_blend_ps::<0xf0>(low, high), crossed))
        }
    );
}
