//! The description of one training step.

/// One step of logistic regression between some input rows and a few output rows of a
/// [`Matrix`](super::Matrix).
///
/// ```text
/// g[i][j]    = rate * (label[j] - sigmoid(input[i] . output[j]))
/// input[i]  += sum over j of g[i][j] * output[j]
/// output[j] += sum over i of g[i][j] * input[i]
/// ```
///
/// Scores are clamped to ±30. The right-hand sides use the rows as they were before the step, with one
/// exception: a repeated input adds to the outputs the value that its earlier visits left. Any id may
/// repeat, and every contribution adds.
///
/// ```
/// use std::cell::Cell;
/// use ringshard::kernel::{Kernels, Loss, Matrix, Tile};
///
/// let cells = vec![Cell::new(0.0); 3 * Matrix::stride_for(4)];
/// let matrix = Matrix::new(&cells, 4);
/// matrix.row(0)[0].set(1.0);
///
/// // Row 1 moves towards row 0, and row 2 away from it.
/// Kernels::new()?.train(matrix, Tile::new(&[0], &[1, 2], 0b01, 0.5), &mut Loss::default());
/// assert_eq!((matrix.row(1)[0].get(), matrix.row(2)[0].get()), (0.25, -0.25));
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Tile<'a> {
    pub(super) inputs: &'a [u32],
    /// From 1 to [`Self::MAX_OUTPUTS`] ids.
    pub(super) outputs: &'a [u32],
    pub(super) upcoming: &'a [u32; 8],
    pub(super) positives: u8,
    pub(super) rate: f32,
    pub(super) is_pooled: bool,
}

impl<'a> Tile<'a> {
    /// The most outputs that a tile can have: these and their sums fill 12 of AVX2's 16 registers.
    pub const MAX_OUTPUTS: usize = 6;

    /// How many floats each input has in a slice of scores.
    pub const SCORE_LANES: usize = 8;

    /// Output `j` has label 1 if bit `j` of `positives` is set, and otherwise 0.
    ///
    /// A tile of more than 16 inputs makes the kernels allocate.
    ///
    /// # Panics
    ///
    /// Unless there are 1 to [`MAX_OUTPUTS`](Self::MAX_OUTPUTS) outputs.
    #[inline]
    #[track_caller]
    pub fn new(inputs: &'a [u32], outputs: &'a [u32], positives: u8, rate: f32) -> Self {
        let count = outputs.len();
        assert!((1..=Self::MAX_OUTPUTS).contains(&count), "a tile has 1 to 6 outputs, not {count}");
        Self { inputs, outputs, upcoming: &[0; 8], positives, rate, is_pooled: false }
    }

    /// Makes the mean of the inputs stand for them all, as in CBOW. It is scored once, and each input gets the whole
    /// of its step.
    #[inline]
    #[must_use]
    pub fn pooled(self) -> Self {
        Self { is_pooled: true, ..self }
    }

    /// How many times the outputs are scored.
    #[inline(always)]
    pub(super) fn scored(&self) -> usize {
        if self.is_pooled { self.inputs.len().min(1) } else { self.inputs.len() }
    }

    /// The length of its slice of scores.
    #[inline]
    pub fn score_floats(&self) -> usize {
        self.scored() * Self::SCORE_LANES
    }

    /// Makes `train` and `update` prefetch these rows, such as those of a later tile, in between their
    /// arithmetic. Prefetching them all at once would stall on the processor's limit of outstanding misses.
    /// Any id is harmless.
    #[inline]
    #[must_use]
    pub fn prefetching(self, upcoming: &'a [u32; 8]) -> Self {
        Self { upcoming, ..self }
    }
}
