//! The kernels on plain slices. Those that take two expect equal lengths.

use fearless_simd::prelude::*;

use super::vector::{Vector, exp};

/// Independent sums in a reduction, to hide the latency of an addition.
const CHAINS: usize = 4;

/// Starts to bring `values` into the cache.
///
/// ```
/// ringshard::kernel::prefetch(&[0.0; 64]);
/// ```
#[inline]
pub fn prefetch(values: &[f32]) {
    values.chunks(super::matrix::LINE_FLOATS).for_each(|line| crate::sys::cache::prefetch(line.as_ptr()));
}

#[inline(always)]
pub(super) fn dot<S: Simd, V: Vector<S>>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [V::splat(simd, 0.0); CHAINS];
    let (a, b) = (a.chunks_exact(CHAINS * V::LEN), b.chunks_exact(CHAINS * V::LEN));
    let (a_rest, b_rest) = (a.remainder().chunks_exact(V::LEN), b.remainder().chunks_exact(V::LEN));
    let tail: f32 = a_rest.remainder().iter().zip(b_rest.remainder()).map(|(a, b)| a * b).sum();
    for (a, b) in a.zip(b) {
        for (chain, sum) in sums.iter_mut().enumerate() {
            *sum = nth::<S, V>(simd, a, chain).mul_add(nth::<S, V>(simd, b, chain), *sum);
        }
    }
    for (a, b) in a_rest.zip(b_rest) {
        sums[0] = V::from_slice(simd, a).mul_add(V::from_slice(simd, b), sums[0]);
    }
    total(sums) + tail
}

#[inline(always)]
pub(super) fn sum<S: Simd, V: Vector<S>>(simd: S, x: &[f32]) -> f32 {
    let mut sums = [V::splat(simd, 0.0); CHAINS];
    let blocks = x.chunks_exact(CHAINS * V::LEN);
    let rest = blocks.remainder().chunks_exact(V::LEN);
    let tail: f32 = rest.remainder().iter().sum();
    for block in blocks {
        for (chain, sum) in sums.iter_mut().enumerate() {
            *sum += nth::<S, V>(simd, block, chain);
        }
    }
    for x in rest {
        sums[0] += V::from_slice(simd, x);
    }
    total(sums) + tail
}

#[inline(always)]
fn nth<S: Simd, V: Vector<S>>(simd: S, block: &[f32], index: usize) -> V {
    V::from_slice(simd, &block[index * V::LEN..][..V::LEN])
}

#[inline(always)]
fn total<S: Simd, V: Vector<S>>([a, b, c, d]: [V; CHAINS]) -> f32 {
    ((a + b) + (c + d)).reduce_sum()
}

/// Not fused, so that an element rounds the same way in a vector and in the tail.
#[inline(always)]
pub(super) fn axpy<S: Simd, V: Vector<S>>(simd: S, alpha: f32, x: &[f32], y: &mut [f32]) {
    let (y, y_tail) = y.split_at_mut(x.len() - x.len() % V::LEN);
    let (x, x_tail) = x.split_at(y.len());
    for (x, y) in x.chunks_exact(V::LEN).zip(y.chunks_exact_mut(V::LEN)) {
        (V::from_slice(simd, y) + V::from_slice(simd, x) * alpha).store_slice(y);
    }
    for (x, y) in x_tail.iter().zip(y_tail) {
        *y += x * alpha;
    }
}

#[inline(always)]
pub(super) fn combine_rows<S: Simd, V: Vector<S>>(simd: S, weights: &[f32], rows: &[f32], out: &mut [f32]) {
    const VECTORS: usize = 8;
    let (width, mut start) = (out.len(), 0);
    let mut blocks = out.chunks_exact_mut(VECTORS * V::LEN);
    for block in &mut blocks {
        let mut sums = [V::splat(simd, 0.0); VECTORS];
        for (weight, row) in weights.iter().zip(rows.chunks_exact(width)) {
            let row = &row[start..][..VECTORS * V::LEN];
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = nth::<S, V>(simd, row, index).mul_add(*weight, *sum);
            }
        }
        for (sum, out) in sums.into_iter().zip(block.chunks_exact_mut(V::LEN)) {
            sum.store_slice(out);
        }
        start += VECTORS * V::LEN;
    }
    for (out, column) in blocks.into_remainder().iter_mut().zip(start..) {
        *out = weights.iter().zip(rows.chunks_exact(width)).map(|(weight, row)| weight * row[column]).sum();
    }
}

#[inline(always)]
pub(super) fn scale<S: Simd, V: Vector<S>>(simd: S, alpha: f32, x: &mut [f32]) {
    let mut vectors = x.chunks_exact_mut(V::LEN);
    for x in &mut vectors {
        (V::from_slice(simd, x) * alpha).store_slice(x);
    }
    for x in vectors.into_remainder() {
        *x *= alpha;
    }
}

#[inline(always)]
pub(super) fn sigmoid<S: Simd, V: Vector<S>>(simd: S, x: &mut [f32]) {
    let mut vectors = x.chunks_exact_mut(V::LEN);
    for x in &mut vectors {
        logistic(V::from_slice(simd, x)).store_slice(x);
    }
    let tail = vectors.into_remainder();
    if !tail.is_empty() {
        let mut padded = V::splat(simd, 0.0);
        padded.as_mut_slice()[..tail.len()].copy_from_slice(tail);
        tail.copy_from_slice(&logistic(padded).as_slice()[..tail.len()]);
    }
}

#[inline(always)]
fn logistic<S: Simd, V: Vector<S>>(x: V) -> V {
    x.is_nan().select(x, (exp([(-x).max(-87.0).min(87.0)])[0] + 1.0).recip())
}
