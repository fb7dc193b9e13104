//! Word vectors: reading a corpus, and saving, loading and searching vectors.

mod corpus;
mod counter;
mod files;
mod output;
mod split;
mod tokens;
mod vector_file;
mod vectors;
mod vocabulary;

pub use output::{Format, Output};
pub use vectors::Vectors;
