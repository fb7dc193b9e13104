//! The names of the instruction sets.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// An instruction set that the kernels are compiled for. Later ones are better.
///
/// ```
/// use ringshard::kernel::Isa;
///
/// assert_eq!("avx2".parse::<Isa>()?, Isa::Avx2);
/// assert_eq!(Isa::Neon.to_string(), "neon");
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// SSE2, which every x86-64 processor has: 4 lanes.
    Baseline,
    /// NEON, which every aarch64 processor has: 4 lanes.
    Neon,
    /// AVX2 with fused multiply-add: 8 lanes.
    Avx2,
    /// AVX-512, as in Ice Lake and Zen 4: 16 lanes.
    Avx512,
}

impl Isa {
    const ALL: [Self; 4] = [Self::Baseline, Self::Neon, Self::Avx2, Self::Avx512];

    fn name(self) -> &'static str {
        match self {
            Self::Baseline => "baseline",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|isa| isa.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let valid = Self::ALL.map(Self::name).join(", ");
            Error::Invalid(format!("unknown instruction set {name:?}\n  use one of {valid}"))
        })
    }
}
