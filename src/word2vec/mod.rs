//! Word vectors: training them in worker and shard processes, and saving, loading, searching and scoring them.
//!
//! This module uses the engine through its public API alone. `tests/word2vec_as_a_user.rs` compiles it as part of another
//! crate, so that the compiler holds it to that.

mod analogies;
mod batches;
mod blocks;
mod buckets;
mod cbow;
mod checkpoint;
mod child;
mod chunk;
mod corpus;
mod counter;
mod files;

mod huffman;
mod lexicon;
mod messages;
mod monitor;
mod noise;
mod output;
mod pairs;
mod parallel;
mod phase;
mod pieces;
mod plan;
mod report;
mod request;
mod run;
mod schedule;
mod settings;
#[cfg(all(test, not(loom)))]
mod simulation;
mod skip_gram;
mod spill;
mod split;
mod start;
// A helper over the `safetensors` crate, whose types must stay out of the engine's public API. So it is compiled here again.
#[allow(clippy::duplicate_mod)]
#[path = "../files/tensors.rs"]
mod tensors;
mod tokens;
mod trainer;
mod vector_file;
mod vectors;
mod vocabulary;
mod windows;

pub use analogies::AnalogyScore;
pub use child::serve_if_child;
pub use output::{Format, Output};
pub use pairs::PairScore;
pub use report::{Progress, Report};
pub use request::{SkipGramHandler, SkipGramRequest};
pub use settings::{Mode, Model, Settings};
pub use trainer::Trainer;
pub use vectors::Vectors;
