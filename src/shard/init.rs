//! The values that a table starts with.

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::{Error, Result};

/// What a new table holds. Random values depend on the seed and on their place, and not on the shards.
///
/// ```
/// use ringshard::shard::{Init, Table};
///
/// let table = Table::named("doc-init").init(Init::Normal { mean: 0.0, deviation: 0.1 }).seed(7).create(100, 8)?;
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Zero everywhere.
    #[default]
    Zeros,
    /// One value everywhere.
    Constant(f32),
    /// Evenly spread values.
    Uniform {
        /// The least.
        low: f32,
        /// The greatest.
        high: f32,
    },
    /// Normally distributed values.
    Normal {
        /// Their mean.
        mean: f32,
        /// Their standard deviation.
        deviation: f32,
    },
}

impl Init {
    pub(super) fn check(self) -> Result<()> {
        let (centre, spread) = match self {
            Self::Zeros => (0.0, 0.0),
            Self::Constant(value) => (value, 0.0),
            Self::Uniform { low, high } => (low, high - low),
            Self::Normal { mean, deviation } => (mean, 16.0 * deviation),
        };
        if spread >= 0.0 && (centre.abs() + spread).is_finite() {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{self:?} cannot fill a table: its values must be finite, and its spread not negative"
        )))
    }

    /// Its code and its numbers, as they are stored.
    pub(super) fn to_parts(self) -> (u32, [f32; 2]) {
        match self {
            Self::Zeros => (0, [0.0; 2]),
            Self::Constant(value) => (1, [value, 0.0]),
            Self::Uniform { low, high } => (2, [low, high]),
            Self::Normal { mean, deviation } => (3, [mean, deviation]),
        }
    }

    pub(super) fn from_parts(code: u32, [first, second]: [f32; 2]) -> Option<Self> {
        let (uniform, normal) =
            (Self::Uniform { low: first, high: second }, Self::Normal { mean: first, deviation: second });
        [Self::Zeros, Self::Constant(first), uniform, normal].get(code as usize).copied()
    }

    /// A function that fills the table's next values.
    pub(super) fn filler(self, seed: u64) -> impl FnMut(&mut [f32]) {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        move |values| match self {
            Self::Zeros => values.fill(0.0),
            Self::Constant(value) => values.fill(value),
            Self::Uniform { low, high } => {
                values.fill_with(|| (low + (high - low) * random.random::<f32>()).min(high))
            }
            Self::Normal { mean, deviation } => {
                values.fill_with(|| mean + deviation * random.sample::<f32, _>(StandardNormal))
            }
        }
    }
}
