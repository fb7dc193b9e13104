//! Combines several slices element by element, always in the order given.

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Kernels;
use crate::Message;

/// The elements that are accumulated at a time, on the stack.
const BLOCK: usize = 512;

/// How values are combined.
///
/// Integers wrap, except in a mean, which is exact and rounded toward zero. `f16` and `bf16` accumulate in
/// `f32` and are rounded once. A NaN in any input gives NaN, also in `Min` and `Max`.
///
/// ```
/// assert_eq!(ringshard::group::Reduction::Mean.to_string(), "mean");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// `a + b + ...`
    Sum = 1,
    /// `a * b * ...`
    Product = 2,
    /// The least. Minus zero is below zero.
    Min = 3,
    /// The greatest.
    Max = 4,
    /// The sum, divided by the number of inputs.
    Mean = 5,
}

impl Reduction {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        [Self::Sum, Self::Product, Self::Min, Self::Max, Self::Mean]
            .into_iter()
            .find(|one| *one as u8 == code)
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A type that can be reduced: `f32`, `f64`, `f16`, `bf16`, or an integer of 8 to 64 bits.
pub trait Number: Message + Copy + Reducible {}

/// Unnameable outside the crate, which seals [`Number`].
pub trait Reducible: Sized {
    /// Each input is as long as `out`.
    fn reduce(kernels: Kernels, reduction: Reduction, inputs: Inputs<'_, '_, Self>, out: &mut [Self]);
}

/// One or more slices.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations, reason = "it cannot be named")]
pub struct Inputs<'f, 'a, T> {
    pub(crate) count: usize,
    /// Nothing stands for what the output holds to begin with.
    pub(crate) get: &'f dyn Fn(usize) -> Option<&'a [T]>,
}

/// What values accumulate in. Every operation commutes, to the bit once it has been settled.
trait Accumulator: Copy + Default {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn divide(self, count: usize) -> Self;
    /// Gives every NaN the same bits. Which one an instruction keeps depends on the order of its operands.
    fn settle(self) -> Self;
}

macro_rules! floats {
    ($($float:ident)*) => {$(
        impl Accumulator for $float {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { self * other }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                // The two differ only for zeros and NaN, and their union is then minus zero or NaN.
                let (a, b) = (if self < other { self } else { other }, if other < self { other } else { self });
                Self::from_bits(a.to_bits() | b.to_bits())
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self { -(-self).least(-other) }
            #[inline(always)]
            fn divide(self, count: usize) -> Self { self / count as Self }
            #[inline(always)]
            fn settle(self) -> Self {
                // On the bits, since the optimizer may take one NaN for another.
                let is_nan = self.abs().to_bits().cast_signed() > Self::INFINITY.to_bits().cast_signed();
                Self::from_bits(if is_nan { Self::NAN.to_bits() } else { self.to_bits() })
            }
        }
    )*};
}
floats!(f32 f64);

macro_rules! integers {
    ($($integer:ident)*) => {$(
        impl Accumulator for $integer {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn least(self, other: Self) -> Self { self.min(other) }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self { self.max(other) }
            #[inline(always)]
            fn divide(self, count: usize) -> Self { (self as i128 / count as i128) as Self }
            #[inline(always)]
            fn settle(self) -> Self { self }
        }
    )*};
}
integers!(u8 i8 u16 i16 u32 i32 u64 i64 i128);

/// Calls `$kernel` with two more arguments: how to combine two values, and how to finish the result.
macro_rules! with_operations {
    ($kernels:expr, $reduction:expr, $kernel:ident($inputs:expr, $($argument:expr),*)) => {
        match $reduction {
            Reduction::Sum => with_operations!(@ $kernels, $kernel($inputs, $($argument),*), add, |x| x),
            Reduction::Product => with_operations!(@ $kernels, $kernel($inputs, $($argument),*), multiply, |x| x),
            Reduction::Min => with_operations!(@ $kernels, $kernel($inputs, $($argument),*), least, |x| x),
            Reduction::Max => with_operations!(@ $kernels, $kernel($inputs, $($argument),*), greatest, |x| x),
            Reduction::Mean => {
                let count = $inputs.count;
                with_operations!(@ $kernels, $kernel($inputs, $($argument),*), add, move |x| Accumulator::divide(x, count))
            }
        }
    };
    (@ $kernels:expr, $kernel:ident($($argument:expr),*), $combine:ident, $finish:expr) => {
        $kernels.vectorize(#[inline(always)] || $kernel($($argument),*, Accumulator::$combine, $finish))
    };
}

/// For values that accumulate in their own type. Two inputs take one pass.
#[inline(always)]
fn native<T: Accumulator>(
    inputs: Inputs<'_, '_, T>,
    out: &mut [T],
    combine: impl Fn(T, T) -> T,
    finish: impl Fn(T) -> T,
) {
    if inputs.count == 2 {
        match ((inputs.get)(0), (inputs.get)(1)) {
            (Some(a), Some(b)) => {
                for (out, (a, b)) in out.iter_mut().zip(a.iter().zip(b)) {
                    *out = finish(combine(*a, *b)).settle();
                }
                return;
            }
            (Some(other), None) | (None, Some(other)) => {
                for (out, other) in out.iter_mut().zip(other) {
                    *out = finish(combine(*out, *other)).settle();
                }
                return;
            }
            (None, None) => {}
        }
    }
    let mut totals = [T::default(); BLOCK];
    for (block, out) in out.chunks_mut(BLOCK).enumerate() {
        let totals = &mut totals[..out.len()];
        totals.copy_from_slice(piece(inputs, 0, block, out));
        for index in 1..inputs.count {
            for (total, value) in totals.iter_mut().zip(piece(inputs, index, block, out)) {
                *total = combine(*total, *value);
            }
        }
        for (out, total) in out.iter_mut().zip(totals) {
            *out = finish(*total).settle();
        }
    }
}

/// How to convert a block to the accumulator's type, and back.
type Conversions<T, A> = (fn(&[T], &mut [A]), fn(&mut [T], &[A]));

#[inline(always)]
fn widened<T: Copy, A: Accumulator>(
    inputs: Inputs<'_, '_, T>,
    out: &mut [T],
    (widen, narrow): Conversions<T, A>,
    combine: impl Fn(A, A) -> A,
    finish: impl Fn(A) -> A,
) {
    let [mut totals, mut values] = [[A::default(); BLOCK]; 2];
    for (block, out) in out.chunks_mut(BLOCK).enumerate() {
        let (totals, values) = (&mut totals[..out.len()], &mut values[..out.len()]);
        widen(piece(inputs, 0, block, out), totals);
        for index in 1..inputs.count {
            widen(piece(inputs, index, block, out), values);
            for (total, value) in totals.iter_mut().zip(&*values) {
                *total = combine(*total, *value);
            }
        }
        for total in &mut *totals {
            *total = finish(*total).settle();
        }
        narrow(out, totals);
    }
}

/// The part of one input that goes with `out`, which is this block of the output.
#[inline(always)]
fn piece<'a: 'o, 'o, T>(inputs: Inputs<'_, 'a, T>, index: usize, block: usize, out: &'o [T]) -> &'o [T] {
    (inputs.get)(index).map_or(out, |input| &input[block * BLOCK..][..out.len()])
}

macro_rules! numbers {
    ($($number:ident)* => |$kernels:ident, $reduction:ident, $inputs:ident, $out:ident| $body:expr) => {$(
        impl Number for $number {}

        impl Reducible for $number {
            fn reduce($kernels: Kernels, $reduction: Reduction, $inputs: Inputs<'_, '_, Self>, $out: &mut [Self]) {
                $body
            }
        }
    )*};
}

numbers!(f32 f64 => |kernels, reduction, inputs, out| with_operations!(kernels, reduction, native(inputs, out)));

numbers!(f16 bf16 => |kernels, reduction, inputs, out| {
    let conversions: Conversions<Self, f32> = (<[Self]>::convert_to_f32_slice, <[Self]>::convert_from_f32_slice);
    with_operations!(kernels, reduction, widened(inputs, out, conversions))
});

numbers!(u8 i8 u16 i16 u32 i32 u64 i64 => |kernels, reduction, inputs, out| {
    if reduction != Reduction::Mean {
        return with_operations!(kernels, reduction, native(inputs, out));
    }
    let conversions: Conversions<Self, i128> = (
        |from, to| to.iter_mut().zip(from).for_each(|(to, from)| *to = (*from).into()),
        |to, from| to.iter_mut().zip(from).for_each(|(to, from)| *to = *from as Self),
    );
    widened(inputs, out, conversions, Accumulator::add, |total| total.divide(inputs.count));
});
