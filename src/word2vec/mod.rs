//! Word vectors: training them in worker and shard processes, and saving, loading, searching and scoring them.
//!
//! This module uses the engine through its public API alone. It shares only the plumbing in `files`.

mod analogies;
mod checkpoint;
mod child;
mod corpus;
mod counter;
mod files;
mod handlers;
mod huffman;
mod leg;
mod lexicon;
mod monitor;
mod noise;
mod output;
mod pairs;
mod plan;
mod report;
mod request;
mod run;
mod settings;
mod spill;
mod split;
mod start;
mod tokens;
mod trainer;
mod vector_file;
mod vectors;
mod vocabulary;
mod window;
mod worker;

pub use analogies::AnalogyScore;
pub use child::serve_if_child;
pub use output::{Format, Output};
pub use pairs::PairScore;
pub use report::{Progress, Report};
pub use request::{SkipGramHandler, SkipGramRequest};
pub use settings::{Mode, Model, Settings};
pub use trainer::Trainer;
pub use vectors::Vectors;
