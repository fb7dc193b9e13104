//! SIMD arithmetic on slices and on the rows of a matrix.
//!
//! Each algorithm is written once, over a vector of any width, and [`Kernels`] picks the instruction set
//! at run time. Results depend on the instruction set and on nothing else: not on alignment, and not on
//! the processor's vendor. The training kernels give the same bits on AVX-512, AVX2 and NEON too; only the baseline, which
//! has no fused multiply-add, differs.

#![allow(unsafe_code)]

mod dispatch;
mod examples;
mod isa;
mod loss;
mod matrix;
pub(crate) mod optimizer;
mod pairs;
mod pooled;
#[cfg(feature = "shard")]
pub(crate) mod precision;
pub(crate) mod reduce;
pub(crate) mod scratch;
mod slices;
#[cfg(all(test, not(loom)))]
mod tests;
mod tile;
mod train;
mod tuner;
mod vector;

pub use dispatch::Kernels;
pub use examples::Example;
pub use isa::Isa;
pub use loss::Loss;
pub use matrix::Matrix;
pub use optimizer::{Optimizer, Step};
pub use slices::prefetch;
pub use tile::Tile;
pub(crate) use tuner::Tuner;
