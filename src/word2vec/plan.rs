//! What every process of a run must agree on: its chunks, its rounds and its channels.
//!
//! The corpus is cut into chunks by token count, and the chunks of all epochs are numbered from 0.
//! Chunk `c` becomes one frame, made from a random stream of its own. A phase's workers take its chunks in turn. Skip-gram
//! trains a round of chunks at a time.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::blocks::{Blocks, Grid};
use super::messages::{Batch, Examples};
use super::tokens::temporary_error;
use super::{Mode, Model, Settings};

use crate::launch::Scope;
use crate::shard::{Split, Table, TableBuilder};
use crate::{Broadcast, Queue, Result};

/// A chunk has this many tokens, or fewer with a wide window: a batch makes up to twice `BATCH_REACH` pairs, and a frame of
/// CBOW's should stay in the cache.
const CHUNK_TOKENS: usize = 2730;
const BATCH_REACH: usize = 1 << 20;
const FRAME_WORDS: usize = 60 << 10;
/// The headers of a frame, its one entry and that message.
const FRAME_OVERHEAD_BYTES: usize = 56;
const FRAMES_IN_RING: usize = 4;
/// However long a round is, a worker's ring needs no more than this.
const MAX_RING_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Plan {
    pub settings: Settings,
    pub workers: usize,
    pub shards: usize,
    /// The vocabulary's size. Each word has a row as an input, by its [block](Blocks). The outputs of negative sampling
    /// follow in the same order, if there are any, and then the inner nodes of each block's Huffman tree.
    pub words: usize,
    pub tokens: u64,
    /// The tokens, followed by each word's count as a `u64`.
    pub token_file: PathBuf,
    /// CBOW has a round for each chunk, and blocks only for its trees.
    pub grid: Grid,
    /// The longest path in CBOW's Huffman trees, or zero without them.
    pub depth: usize,
    pub chunk_tokens: u64,
    /// The table, if it is not in the segment folder.
    pub table_file: Option<PathBuf>,
    /// The chunks that the present processes are to apply.
    pub phase: Range<u64>,
}

impl Plan {
    /// The originator of the frame that tells a shard to end.
    pub const HALT: u64 = u64::MAX;

    /// Whether the shards race on the table, each with its own frames. Blocks are faster wherever they can be used.
    pub fn races(&self) -> bool {
        self.settings.mode == Mode::Hogwild && self.settings.model == Model::Cbow
    }

    /// How many of the shards have work. Any others only wait.
    pub fn active_shards(&self) -> usize {
        match self.settings.model {
            Model::SkipGram => self.shards.min(self.grid.blocks),
            Model::Cbow if self.races() => self.shards,
            Model::Cbow => 1,
        }
    }

    pub fn counts(&self) -> Result<Vec<u64>> {
        let mut counts = vec![0_u64; self.words];
        let read = File::open(&self.token_file)
            .and_then(|file| file.read_exact_at(counts.as_mut_bytes(), 4 * self.tokens));
        read.map(|()| counts).map_err(temporary_error)
    }

    pub fn blocks(&self, counts: &[u64]) -> Blocks {
        Blocks::deal(counts, self.settings.sample, self.grid.blocks)
    }

    /// The row of the first tree's first inner node.
    pub fn first_node(&self) -> usize {
        self.words * if self.settings.negative > 0 { 2 } else { 1 }
    }

    pub fn rows(&self) -> usize {
        self.first_node() + if self.settings.hs { self.words - self.grid.blocks } else { 0 }
    }

    /// The most words that one of CBOW's windows takes.
    fn window_len(&self) -> usize {
        let Settings { window, negative, .. } = self.settings;
        Examples::len(2 * window, self.depth + if negative > 0 { 1 + negative } else { 0 }).max(1)
    }

    pub fn usual_chunk_tokens(&self) -> u64 {
        let most = match self.settings.model {
            Model::SkipGram => BATCH_REACH / self.settings.window,
            Model::Cbow => FRAME_WORDS / self.window_len(),
        };
        most.clamp(1, CHUNK_TOKENS) as u64
    }

    /// The tokens on each side of a chunk in which its windows find contexts.
    pub fn margin_tokens(&self) -> usize {
        4 * self.settings.window
    }

    /// For one message whose slice is this long.
    pub fn frame_bytes_for(len: usize) -> usize {
        FRAME_OVERHEAD_BYTES + 4 * len
    }

    /// The most that a chunk's frame takes.
    pub fn frame_bytes(&self) -> usize {
        let tokens = self.chunk_tokens as usize;
        Self::frame_bytes_for(match self.settings.model {
            Model::SkipGram => Batch::len(tokens + 2 * self.margin_tokens(), self.shards, tokens),
            Model::Cbow => tokens * self.window_len(),
        })
    }

    /// The workers' rings hold the next round while the shards train this one.
    fn ring_bytes(&self) -> usize {
        let round = self.round_chunks().div_ceil(self.workers as u64) as usize * self.frame_bytes();
        (FRAMES_IN_RING * self.frame_bytes()).max(MAX_RING_BYTES.min(2 * round)).next_power_of_two()
    }

    /// A little more than the table and the rings take.
    pub fn most_shared_bytes(&self) -> u64 {
        let rings = self.workers * if self.races() { self.shards } else { 1 };
        let table = self.rows() * (self.settings.dim + 24) * size_of::<f32>();
        (table + rings * self.ring_bytes() + (self.shards + self.workers + 4) * (512 << 10)) as u64
    }

    pub fn epoch_chunks(&self) -> u64 {
        self.tokens.div_ceil(self.chunk_tokens)
    }

    pub fn chunks(&self) -> u64 {
        self.epoch_chunks() * self.settings.epochs
    }

    /// The most that a round has.
    pub fn round_chunks(&self) -> u64 {
        self.epoch_chunks().div_ceil(self.grid.rounds)
    }

    /// The round that has this chunk of the phase. Only a checkpoint of version 1 makes a phase begin within one.
    pub fn round_of(&self, chunk: u64) -> Range<u64> {
        let (chunks, rounds) = (u128::from(self.epoch_chunks()), u128::from(self.grid.rounds));
        let round = ((u128::from(chunk) + 1) * rounds - 1) / chunks;
        let [start, end] = [round, round + 1].map(|round| (round * chunks / rounds) as u64);
        start.max(self.phase.start)..end
    }

    /// A worker's chunks of the phase.
    pub fn chunks_of(&self, worker: usize) -> impl Iterator<Item = u64> + use<> {
        (self.phase.start + worker as u64..self.phase.end).step_by(self.workers)
    }

    /// The learning rate once this many chunks are done. It stays high for longer than on a straight line.
    pub fn rate(&self, chunks: f64) -> f32 {
        let first = f64::from(self.settings.lr);
        let last = self.settings.min_lr.map_or(first / 250.0, f64::from);
        let done = chunks / self.chunks() as f64;
        (first + (last - first) * done * done) as f32
    }

    pub fn table(&self, scope: &Scope) -> TableBuilder {
        // To the table any shard may write any row. Unless they race, the schedule keeps them apart.
        let table =
            Table::named(scope.name("table")).dir(scope.dir()).split(Split::Shared).shards(self.shards);
        self.table_file.iter().fold(table, TableBuilder::file)
    }

    /// Unless they race, a worker's frames for all the shards.
    pub fn broadcast(&self, scope: &Scope, worker: usize) -> Broadcast {
        let broadcast = Broadcast::named(scope.name(format_args!("worker-{worker}"))).dir(scope.dir());
        broadcast.capacity(self.ring_bytes()).max_receivers(self.shards).keep_open(true)
    }

    /// That of a shard's one queue, of either kind.
    pub fn queue_name(scope: &Scope, shard: usize) -> String {
        scope.name(format_args!("shard-{shard}"))
    }

    /// If they race, one shard's frames from all the workers.
    pub fn queue(&self, scope: &Scope, shard: usize) -> Queue {
        let queue = Queue::named(Self::queue_name(scope, shard)).dir(scope.dir());
        queue.capacity(self.ring_bytes()).max_senders(self.workers).keep_open(true)
    }

    /// Where a skip-gram shard takes over output blocks from the one above.
    pub fn handovers(&self, scope: &Scope, shard: usize) -> Queue {
        Queue::named(Self::queue_name(scope, shard))
            .dir(scope.dir())
            .capacity(4096)
            .max_senders(1)
            .keep_open(true)
    }

    /// Where the shards say what they have applied.
    pub fn reports(&self, scope: &Scope) -> Queue {
        let queue = Queue::named(scope.name("reports")).dir(scope.dir());
        queue.capacity(64 << 10).max_senders(self.shards).keep_open(true)
    }
}
