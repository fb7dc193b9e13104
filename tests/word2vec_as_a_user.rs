//! Compiles `word2vec` as part of another crate, in which its `crate::` paths reach only ringshard's public API.
//!
//! Type checking is the whole test, so only clippy sees this file. A build would run the module's unit tests twice.

#![cfg(all(clippy, feature = "word2vec"))]

pub use ringshard::*;

#[path = "../src/word2vec/mod.rs"]
pub mod word2vec;
