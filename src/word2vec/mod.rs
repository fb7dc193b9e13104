//! Word vectors: training them in worker and shard processes, and saving, loading and searching them.
//!
//! This module uses the engine through its public API alone.

mod child;
mod corpus;
mod counter;
mod files;
mod handlers;
mod monitor;
mod noise;
mod output;
mod plan;
mod report;
mod request;
mod settings;
mod split;
mod tokens;
mod trainer;
mod vector_file;
mod vectors;
mod vocabulary;
mod window;
mod worker;

pub use child::serve_if_child;
pub use output::{Format, Output};
pub use report::{Progress, Report};
pub use request::{SkipGram, SkipGramRequest};
pub use settings::{Mode, Settings};
pub use trainer::Trainer;
pub use vectors::Vectors;
