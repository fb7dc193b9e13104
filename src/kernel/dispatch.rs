//! Chooses an instruction set, and enters the kernels with it enabled.

#[cfg(target_arch = "aarch64")]
use fearless_simd::aarch64::Neon;
#[cfg(target_arch = "x86_64")]
use fearless_simd::x86::{Avx2, Avx512, Sse2};
use fearless_simd::{Level, Simd};

use super::optimizer::Operands;
use super::{Example, Isa, Loss, Matrix, Step, Tile, examples, optimizer, pairs, pooled, slices, train};
use crate::{Error, Result};

const CAP_VARIABLE: &str = "RINGSHARD_SIMD";

/// The kernels for one instruction set that this processor has.
///
/// Slices may have any length and alignment.
///
/// ```
/// use ringshard::kernel::Kernels;
///
/// let kernels = Kernels::new()?;
/// let mut y = [1.0, 1.0, 1.0];
/// kernels.axpy(2.0, &[1.0, 2.0, 3.0], &mut y);
/// assert_eq!(y, [3.0, 5.0, 7.0]);
/// assert_eq!(kernels.dot(&y, &y), 83.0);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Kernels(Token);

/// Proof that the processor has an instruction set. Unlike [`Level`] it leaves out SSE4.2, which would be
/// one more copy of every kernel for no gain.
#[derive(Clone, Copy, Debug)]
enum Token {
    #[cfg(target_arch = "x86_64")]
    Baseline(Sse2),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    /// The 16-lane body on 8-lane hardware, so that tests cover it without AVX-512.
    #[cfg(all(test, not(loom), target_arch = "x86_64"))]
    Wide(Avx2),
}

/// Calls a kernel with the token's instruction set enabled and its widest vector.
macro_rules! run {
    ($kernels:expr, $($call:tt)*) => {
        match $kernels.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Baseline(simd) => enter!(simd, f32x4, $($call)*),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(simd) => enter!(simd, f32x8, $($call)*),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(simd) => enter!(simd, f32x16, $($call)*),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(simd) => enter!(simd, f32x4, $($call)*),
            #[cfg(all(test, not(loom), target_arch = "x86_64"))]
            Token::Wide(simd) => enter!(simd, f32x16, $($call)*),
        }
    };
}

macro_rules! enter {
    ($simd:ident, $vector:ident, $module:ident::$kernel:ident($($argument:expr),*)) => {
        $simd.vectorize(
            #[inline(always)]
            || $module::$kernel::<_, fearless_simd::$vector<_>>($simd, $($argument),*),
        )
    };
}

impl Kernels {
    /// How many pairs share their noise in [`train_pairs`](Self::train_pairs).
    pub const PAIR_GROUP: usize = pairs::GROUP;

    /// The best kernels that this processor runs.
    ///
    /// The environment variable `RINGSHARD_SIMD`, unless it is empty, names the best [`Isa`] to use. On
    /// aarch64 every valid name gives NEON.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the variable names no instruction set.
    pub fn new() -> Result<Self> {
        Self::capped(&std::env::var_os(CAP_VARIABLE).unwrap_or_default().to_string_lossy())
    }

    pub(super) fn capped(cap: &str) -> Result<Self> {
        let cap = match cap {
            "" => Isa::Avx512,
            name => name.parse().map_err(|error| Error::Invalid(format!("{CAP_VARIABLE}: {error}")))?,
        };
        let available = Self::available();
        Ok(*available.iter().rfind(|kernels| kernels.isa() <= cap).unwrap_or(&available[0]))
    }

    /// All the kernels that this processor runs, the best last, whatever `RINGSHARD_SIMD` says.
    pub fn available() -> Vec<Self> {
        let level = Level::new();
        #[cfg(target_arch = "x86_64")]
        let tokens = [
            level.as_sse2().map(Token::Baseline),
            level.as_avx2().map(Token::Avx2),
            level.as_avx512().map(Token::Avx512),
        ];
        #[cfg(target_arch = "aarch64")]
        let tokens = [level.as_neon().map(Token::Neon)];
        tokens.into_iter().flatten().map(Self).collect()
    }

    #[cfg(all(test, not(loom)))]
    pub(super) fn under_test() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let wide = Level::new().as_avx2().map(|simd| Self(Token::Wide(simd)));
        #[cfg(target_arch = "aarch64")]
        let wide = None;
        Self::available().into_iter().chain(wide).collect()
    }

    /// The instruction set in use.
    pub fn isa(self) -> Isa {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Baseline(_) => Isa::Baseline,
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => Isa::Avx2,
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => Isa::Avx512,
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => Isa::Neon,
            #[cfg(all(test, not(loom), target_arch = "x86_64"))]
            Token::Wide(_) => Isa::Avx2,
        }
    }

    /// Runs plain loops with the instruction set enabled, for the compiler to vectorize. `body` and all that
    /// it calls must be inlined.
    #[inline(always)]
    pub(crate) fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Baseline(simd) => simd.vectorize(body),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(simd) => simd.vectorize(body),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(simd) => simd.vectorize(body),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(simd) => simd.vectorize(body),
            #[cfg(all(test, not(loom), target_arch = "x86_64"))]
            Token::Wide(simd) => simd.vectorize(body),
        }
    }

    /// The sum of `a[i] * b[i]`.
    ///
    /// # Panics
    ///
    /// If the lengths differ.
    #[track_caller]
    pub fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        assert!(a.len() == b.len(), "dot needs equal lengths, not {} and {}", a.len(), b.len());
        run!(self, slices::dot(a, b))
    }

    /// `y[i] += alpha * x[i]`, with the same bits on every instruction set.
    ///
    /// # Panics
    ///
    /// If the lengths differ.
    #[track_caller]
    pub fn axpy(self, alpha: f32, x: &[f32], y: &mut [f32]) {
        assert!(x.len() == y.len(), "axpy needs equal lengths, not {} and {}", x.len(), y.len());
        run!(self, slices::axpy(alpha, x, y))
    }

    /// `out[j]` becomes the sum of `weights[i] * rows[i * out.len() + j]`: a vector times a matrix.
    ///
    /// # Panics
    ///
    /// Unless `rows` has a row as long as `out` for each weight.
    #[track_caller]
    pub fn combine_rows(self, weights: &[f32], rows: &[f32], out: &mut [f32]) {
        assert!(
            weights.len().checked_mul(out.len()) == Some(rows.len()),
            "{} values are not {} rows of {}",
            rows.len(),
            weights.len(),
            out.len()
        );
        run!(self, slices::combine_rows(weights, rows, out))
    }

    /// Applies a gradient to a row and its state. All but Adagrad by rows give the same bits on every instruction set.
    ///
    /// # Panics
    ///
    /// If `gradient` is not as long as `row`, or `state` is not [`state_columns`](super::Optimizer::state_columns) long.
    #[track_caller]
    pub fn step(self, step: &Step, gradient: &[f32], row: &mut [f32], state: &mut [f32]) {
        assert!(
            gradient.len() == row.len() && state.len() == step.state_columns(row.len()),
            "a row of {} does not go with a gradient of {} and a state of {}",
            row.len(),
            gradient.len(),
            state.len(),
        );
        self.step_rows(step, std::iter::once((gradient, row, state)));
    }

    /// [`step`](Self::step) for many rows, whose lengths have been checked. In one loop, their square roots and divisions overlap.
    pub(crate) fn step_rows<'a>(self, step: &Step, rows: impl Iterator<Item = Operands<'a>>) {
        run!(self, optimizer::step_rows(step, rows))
    }

    /// The greatest `|x[i]|`, or NaN if any is.
    #[cfg(feature = "shard")]
    pub(crate) fn max_abs(self, x: &[f32]) -> f32 {
        self.max_abs_of(std::iter::once(x))
    }

    /// As [`max_abs`](Self::max_abs), over several slices.
    #[cfg(feature = "shard")]
    pub(crate) fn max_abs_of<'a>(self, slices: impl Iterator<Item = &'a [f32]>) -> f32 {
        // Without their signs, floats are ordered as their bits are, and NaN comes last.
        f32::from_bits(self.vectorize(
            #[inline(always)]
            || {
                let mut most = 0;
                for slice in slices {
                    for x in slice {
                        most = most.max(x.abs().to_bits().cast_signed());
                    }
                }
                most.cast_unsigned()
            },
        ))
    }

    /// `x[i] *= alpha`.
    pub fn scale(self, alpha: f32, x: &mut [f32]) {
        run!(self, slices::scale(alpha, x))
    }

    /// The sum of `x[i]`.
    pub fn sum(self, x: &[f32]) -> f32 {
        run!(self, slices::sum(x))
    }

    /// `x[i] = 1 / (1 + exp(-x[i]))`, to about six digits. NaN stays NaN.
    pub fn sigmoid(self, x: &mut [f32]) {
        run!(self, slices::sigmoid(x))
    }

    /// Applies a tile to a matrix of whole rows, and adds its loss to `loss`.
    ///
    /// This gives the same bits as [`scores`](Self::scores) followed by [`update`](Self::update).
    ///
    /// # Panics
    ///
    /// If the tile names a row that the matrix lacks. Nothing has changed by then.
    #[inline]
    pub fn train(self, matrix: Matrix<'_>, tile: Tile<'_>, loss: &mut Loss) {
        self.train_by_reference(&matrix, &tile, loss);
    }

    /// Applies [pooled](Tile::pooled) tiles as one: the first one's inputs, against the outputs of them all.
    ///
    /// # Panics
    ///
    /// If a tile names a row that the matrix lacks. Earlier tiles' outputs may have changed by then.
    pub fn train_pooled(self, matrix: Matrix<'_>, tiles: &[Tile<'_>], loss: &mut Loss) {
        run!(self, pooled::train(&matrix, tiles, loss))
    }

    /// Applies examples in order, and adds their loss to `loss`. Up to eight in a row, with up to 64 outputs among them, are
    /// scored before any of them is applied. No row should be both an input and an output.
    ///
    /// # Panics
    ///
    /// If a row is not in the matrix. Others may have changed by then.
    pub fn train_examples(self, matrix: Matrix<'_>, examples: &[Example<'_>], rate: f32, loss: &mut Loss) {
        run!(self, examples::train(&matrix, examples, rate, loss))
    }

    /// Trains pairs of an input row and an output row with negative sampling, and adds the loss to `loss`.
    ///
    /// The pairs are dealt in turn into as few groups of [`PAIR_GROUP`](Self::PAIR_GROUP) as will hold them, so that
    /// neighbours are apart. `noise` has the same number of rows for each group. A group takes a step as a [`Tile`] does:
    /// each input against its own output with label 1, and against five noise rows with label 0. Further noise rows take a
    /// step for every six. No row should be both an input and an output.
    ///
    /// # Panics
    ///
    /// If `noise` cannot be divided so, or if a row is not in the matrix. Earlier groups may have been applied by then.
    #[track_caller]
    pub fn train_pairs(
        self,
        matrix: Matrix<'_>,
        pairs: &[[u32; 2]],
        noise: &[u32],
        rate: f32,
        loss: &mut Loss,
    ) {
        let groups = pairs.len().div_ceil(Self::PAIR_GROUP);
        assert!(
            noise.len().is_multiple_of(groups),
            "{} noise rows cannot be divided among {groups} group(s)",
            noise.len()
        );
        run!(self, pairs::train(&matrix, pairs, noise, rate, loss))
    }

    /// Writes the tile's dot products over this matrix's columns: input `i` with output `j` goes to
    /// `out[i * Tile::SCORE_LANES + j]`, and the lanes without an output are zero.
    ///
    /// # Panics
    ///
    /// If the tile names a row that the matrix lacks, or `out` is not [`Tile::score_floats`] long.
    #[inline]
    pub fn scores(self, matrix: Matrix<'_>, tile: Tile<'_>, out: &mut [f32]) {
        self.scores_by_reference(&matrix, &tile, out);
    }

    /// Applies a tile to this matrix's columns, given the sum of every shard's [`scores`](Self::scores),
    /// and adds its loss to `loss`.
    ///
    /// # Panics
    ///
    /// If the tile names a row that the matrix lacks, or `scores` is not [`Tile::score_floats`] long.
    /// Nothing has changed by then.
    #[inline]
    pub fn update(self, matrix: Matrix<'_>, tile: Tile<'_>, scores: &[f32], loss: &mut Loss) {
        self.update_by_reference(&matrix, &tile, scores, loss);
    }

    // The inline wrappers above spare a copy of the tile, and these keep the bodies out of callers' crates.

    fn train_by_reference(self, matrix: &Matrix<'_>, tile: &Tile<'_>, loss: &mut Loss) {
        if tile.is_pooled {
            return self.train_pooled(*matrix, std::slice::from_ref(tile), loss);
        }
        run!(self, train::train(matrix, tile, loss))
    }

    fn scores_by_reference(self, matrix: &Matrix<'_>, tile: &Tile<'_>, out: &mut [f32]) {
        if tile.is_pooled {
            return run!(self, pooled::scores(matrix, tile, out));
        }
        run!(self, train::scores(matrix, tile, out))
    }

    fn update_by_reference(self, matrix: &Matrix<'_>, tile: &Tile<'_>, scores: &[f32], loss: &mut Loss) {
        if tile.is_pooled {
            return run!(self, pooled::update(matrix, tile, scores, loss));
        }
        run!(self, train::update(matrix, tile, scores, loss))
    }
}
