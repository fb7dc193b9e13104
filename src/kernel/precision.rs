//! Rows that are stored in 16 bits a value, and computed with in `f32`.
//!
//! The conversions are integer arithmetic in plain loops, which the compiler vectorizes inside `Kernels::vectorize`.

/// How a table stores its values. Arithmetic, and the optimizer's state, are `f32` either way.
///
/// A step or an addition rounds stochastically: up or down, with the odds that make the mean exact. So updates that
/// are smaller than the spacing of the values still count. Assigned and first values round to the nearest.
///
/// ```
/// use ringshard::shard::{Init, Precision, Table};
///
/// let table = Table::named("doc-precision").precision(Precision::Bf16).init(Init::Constant(0.3)).create(10, 1)?;
/// let mut row = [0.0];
/// table.pull(&[0], &mut row)?;
/// assert_eq!(row, [0.30078125]);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// 32 bits.
    #[default]
    F32,
    /// bfloat16: the range of `f32`, with 8 bits of precision.
    Bf16,
    /// IEEE half precision: 11 bits of precision, up to 65,504. A value that would pass that stays there.
    F16,
}

#[derive(Clone, Copy)]
pub(crate) enum Rounding {
    Nearest,
    /// With this seed.
    Stochastic(u32),
}

const F32_INFINITY: u32 = 0x7f80_0000;
/// From the exponent of an `f16` to that of an `f32`.
const F16_REBIAS: u32 = (127 - 15) << 23;
/// The least normal `f16`. Above it, its spacing is that of the subnormal ones.
const F16_NORMAL: f32 = 1.0 / 16_384.0;

impl Precision {
    /// In the order of their codes.
    pub(crate) const ALL: [Self; 3] = [Self::F32, Self::Bf16, Self::F16];

    /// `f32`, `bf16` or `f16`.
    pub fn name(self) -> &'static str {
        ["f32", "bf16", "f16"][self as usize]
    }

    pub(crate) fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// The 32-bit words that hold this many values.
    #[inline(always)]
    pub(crate) fn words(self, columns: usize) -> usize {
        if self == Self::F32 { columns } else { columns.div_ceil(2) }
    }

    /// The greatest value that can be assigned.
    pub(crate) fn max(self) -> f32 {
        [f32::MAX, half::bf16::MAX.to_f32(), half::f16::MAX.to_f32()][self as usize]
    }

    /// Calls `combine` with each element of `row`, and the value that `words` stores for it.
    #[inline(always)]
    fn zip(self, words: &[f32], row: &mut [f32], combine: impl Fn(&mut f32, f32)) {
        let halves: &[u16] = bytemuck::cast_slice(words);
        match self {
            Self::F32 => {
                for (into, value) in row.iter_mut().zip(words) {
                    combine(into, *value);
                }
            }
            Self::Bf16 => {
                for (into, half) in row.iter_mut().zip(halves) {
                    combine(into, f32::from_bits(u32::from(*half) << 16));
                }
            }
            Self::F16 => {
                for (into, half) in row.iter_mut().zip(halves) {
                    combine(into, from_f16(u32::from(*half)));
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn widen(self, words: &[f32], row: &mut [f32]) {
        self.zip(words, row, |into, value| *into = value);
    }

    /// Adds a stored row times `weight` to `sum`, or starts the sum with it.
    #[inline(always)]
    pub(crate) fn accumulate(self, is_first: bool, weight: f32, words: &[f32], sum: &mut [f32]) {
        if is_first {
            self.zip(words, sum, |sum, value| *sum = weight * value);
        } else {
            self.zip(words, sum, |sum, value| *sum += weight * value);
        }
    }

    #[inline(always)]
    pub(crate) fn narrow(self, row: &[f32], words: &mut [f32], rounding: Rounding) {
        match (self, rounding) {
            (Self::F32, _) => words[..row.len()].copy_from_slice(row),
            (_, Rounding::Nearest) => self.round(row, words, |_, kept| 0x7fff_ffff + (kept & 1)),
            (_, Rounding::Stochastic(seed)) => self.round(row, words, |column, _| noise(seed, column)),
        }
    }

    /// `fraction` gives what to add before truncating, in units of 2⁻³² of the spacing, from the column and the
    /// bits that are kept. For the nearest it is a half if those are odd, and just under if not, so ties go to even.
    #[inline(always)]
    fn round(self, row: &[f32], words: &mut [f32], fraction: impl Fn(u32, u32) -> u32) {
        let halves: &mut [u16] = bytemuck::cast_slice_mut(words);
        let halves = &mut halves[..row.len()];
        if self == Self::Bf16 {
            for (column, (half, value)) in halves.iter_mut().zip(row).enumerate() {
                let bits = value.abs().to_bits();
                let added = fraction(column as u32, bits >> 16) >> 16;
                let rounded = if bits > F32_INFINITY { 0x7fc0 } else { ((bits + added) >> 16).min(0x7f7f) };
                *half = (value.to_bits() >> 16 & 0x8000 | rounded) as u16;
            }
        } else {
            for (column, (half, value)) in halves.iter_mut().zip(row).enumerate() {
                let is_subnormal = value.abs() < F16_NORMAL;
                let bits = (value.abs() + if is_subnormal { F16_NORMAL } else { 0.0 }).to_bits();
                let added = fraction(column as u32, bits >> 13) >> 19;
                let rounded = ((bits + added).wrapping_sub(F16_REBIAS) >> 13).wrapping_sub(if is_subnormal {
                    0x400
                } else {
                    0
                });
                let rounded = if bits > F32_INFINITY { 0x7e00 } else { rounded.min(0x7bff) };
                *half = (value.to_bits() >> 16 & 0x8000 | rounded) as u16;
            }
        }
    }
}

#[inline(always)]
fn from_f16(half: u32) -> f32 {
    let (shifted, exponent) = ((half & 0x7fff) << 13, half & 0x7c00);
    let normal = shifted + if exponent == 0x7c00 { 2 * F16_REBIAS } else { F16_REBIAS };
    let subnormal = f32::from_bits(shifted + F16_NORMAL.to_bits()) - F16_NORMAL;
    f32::from_bits(if exponent == 0 { subnormal.to_bits() } else { normal } | (half & 0x8000) << 16)
}

/// Evenly spread over the seeds for each column, since every step can be undone.
#[inline(always)]
fn noise(seed: u32, column: u32) -> u32 {
    let mixed = seed.wrapping_add(column.wrapping_mul(0x9e37_79b9));
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use half::{bf16, f16};

    use super::*;

    fn through(precision: Precision, value: f32, rounding: Rounding) -> f32 {
        let (mut words, mut row) = ([0.0], [0.0]);
        precision.narrow(&[value], &mut words, rounding);
        precision.widen(&words, &mut row);
        row[0]
    }

    #[test]
    fn every_stored_value_is_read_as_the_half_crate_reads_it_and_rounds_to_itself() {
        for bits in 0..=u16::MAX {
            let pairs = [
                (Precision::Bf16, bf16::from_bits(bits).to_f32()),
                (Precision::F16, f16::from_bits(bits).to_f32()),
            ];
            for (precision, theirs) in pairs {
                let mut ours = [0.0];
                precision.widen(&[f32::from_bits(bits.into())], &mut ours);
                assert!(ours[0].to_bits() == theirs.to_bits() || ours[0].is_nan() && theirs.is_nan());
                let again = through(precision, theirs, Rounding::Stochastic(u32::from(bits) * 65_537));
                assert!(
                    again == theirs.clamp(-precision.max(), precision.max())
                        || again.is_nan() && theirs.is_nan()
                );
            }
        }
    }

    #[test]
    fn the_nearest_value_is_the_half_crates() {
        // A step of 0x1000 meets every tie, and the other lies between.
        for bits in (0x3000_0000..0x477f_e000).step_by(0x1000).chain((0x3880_0000..0x477f_e000).step_by(7919))
        {
            let value = f32::from_bits(bits);
            assert_eq!(through(Precision::Bf16, value, Rounding::Nearest), bf16::from_f32(value).to_f32());
            assert_eq!(through(Precision::F16, -value, Rounding::Nearest), f16::from_f32(-value).to_f32());
        }
    }

    #[test]
    fn stochastic_rounding_has_no_bias() {
        for (precision, value) in [
            (Precision::Bf16, 1.000_1),
            (Precision::Bf16, -3e-20),
            (Precision::F16, 1.000_1),
            (Precision::F16, -700.3),
            (Precision::F16, 1e-8),
        ] {
            let rounded =
                (0..100_000_u32).map(|seed| through(precision, value, Rounding::Stochastic(seed * 42_949)));
            let rounded = Vec::from_iter(rounded.map(f64::from));
            let spacing = rounded.iter().map(|one| (one - rounded[0]).abs()).fold(0.0, f64::max);
            let mean = rounded.iter().sum::<f64>() / 1e5;
            assert!(
                spacing > 0.0 && (mean - f64::from(value)).abs() < spacing / 200.0,
                "{value} gives {mean}"
            );
        }
    }
}
