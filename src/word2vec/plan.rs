//! What every process of a run must agree on: its chunks, its steps and its channels.
//!
//! The corpus is cut into chunks by token count, and the chunks of all epochs are numbered from 0.
//! Chunk `c` becomes one frame, made from a random stream of its own. A phase's workers take its chunks in turn.

use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::window::Window;
use super::{Mode, Model, Settings, noise};
use crate::kernel::Tile;
use crate::launch::Scope;
use crate::shard::{Split, Table, TableBuilder};
use crate::{Broadcast, Queue};

/// Large enough that the drain at a frame's end costs nothing, and small enough for the cache.
const FRAME_BYTES: usize = 256 << 10;
const FRAME_HEADER_BYTES: usize = 24;
const FRAMES_IN_RING: usize = 4;
/// Longer steps no longer keep their rows in the cache between scoring and applying.
const MAX_STEP: f64 = 8.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Plan {
    pub settings: Settings,
    pub workers: usize,
    pub shards: usize,
    /// The vocabulary's size. Word `n` has row `n` as an input. The outputs of negative sampling follow, if there
    /// are any, and then the inner nodes of the Huffman tree.
    pub words: usize,
    pub tokens: u64,
    /// The tokens, followed by each word's count as a `u64`.
    pub token_file: PathBuf,
    /// How many windows column shards score at a time.
    pub step: usize,
    /// The longest path in the Huffman tree, or zero without one.
    pub depth: usize,
    pub chunk_tokens: u64,
    /// The table, if it is not in the segment folder.
    pub table_file: Option<PathBuf>,
    /// The chunks that the present processes are to apply.
    pub phase: Range<u64>,
}

/// Column shards score a window two steps before they apply it, so a row's gradients are stale. This
/// bounds how far the hottest row can move meanwhile.
pub(super) fn step(settings: &Settings, counts: &[u64]) -> usize {
    // The tree's root takes part in every window.
    let share =
        if settings.hs { 1.0 } else { noise::hottest_share(counts, settings.sample, settings.ns_exponent) };
    let movement = f64::from(settings.lr) * share;
    (0.005 / movement).clamp(1.0, MAX_STEP) as usize
}

impl Plan {
    /// The row of the tree's first inner node.
    pub fn first_node(&self) -> usize {
        self.words * if self.settings.negative > 0 { 2 } else { 1 }
    }

    pub fn rows(&self) -> usize {
        self.first_node() + if self.settings.hs { self.words - 1 } else { 0 }
    }

    /// The inputs that each window has room for. CBOW cannot cut its contexts into parts.
    pub fn window_inputs(&self) -> usize {
        if self.settings.model == Model::Cbow {
            Window::MAX_INPUTS.max(2 * self.settings.window)
        } else {
            Window::MAX_INPUTS
        }
    }

    /// The most that one centre word takes in a frame.
    fn centre_bytes(&self) -> usize {
        let Settings { window, negative, .. } = self.settings;
        let outputs = self.depth + if negative > 0 { 1 + negative } else { 0 };
        (2 * window).div_ceil(self.window_inputs())
            * outputs.div_ceil(Tile::MAX_OUTPUTS).max(1)
            * Window::bytes(self.window_inputs())
    }

    pub fn usual_chunk_tokens(&self) -> u64 {
        ((FRAME_BYTES - FRAME_HEADER_BYTES) / self.centre_bytes()).max(1) as u64
    }

    pub fn frame_bytes(&self) -> usize {
        FRAME_HEADER_BYTES + self.chunk_tokens as usize * self.centre_bytes()
    }

    /// A little more than the table and the rings take.
    pub fn most_shared_bytes(&self) -> u64 {
        let (parts, rings) = if self.settings.mode == Mode::Sharded {
            (self.shards, self.workers)
        } else {
            (1, self.workers * self.shards)
        };
        let table = self.rows() * (self.settings.dim + 24 * parts) * size_of::<f32>();
        (table
            + rings * (FRAMES_IN_RING * self.frame_bytes()).next_power_of_two()
            + (self.shards + self.workers + 4) * (512 << 10)) as u64
    }

    pub fn epoch_chunks(&self) -> u64 {
        self.tokens.div_ceil(self.chunk_tokens)
    }

    pub fn chunks(&self) -> u64 {
        self.epoch_chunks() * self.settings.epochs
    }

    /// The learning rate once this many chunks are done. It stays high for longer than on a straight line.
    pub fn rate(&self, chunks: u64) -> f32 {
        let first = f64::from(self.settings.lr);
        let last = self.settings.min_lr.map_or(first / 250.0, f64::from);
        let done = chunks as f64 / self.chunks() as f64;
        (first + (last - first) * done * done.sqrt()) as f32
    }

    /// Whether each shard has only some of the columns, and so needs the others' scores.
    pub fn exchanges(&self) -> bool {
        self.settings.mode == Mode::Sharded && self.shards > 1
    }

    pub fn table(&self, scope: &Scope) -> TableBuilder {
        let split = if self.settings.mode == Mode::Sharded { Split::Columns } else { Split::Shared };
        let table = Table::named(scope.name("table")).dir(scope.dir()).split(split).shards(self.shards);
        self.table_file.iter().fold(table, TableBuilder::file)
    }

    /// In sharded mode, a worker's frames for all the shards.
    pub fn broadcast(&self, scope: &Scope, worker: usize) -> Broadcast {
        let broadcast = Broadcast::named(scope.name(format_args!("worker-{worker}"))).dir(scope.dir());
        broadcast.capacity(FRAMES_IN_RING * self.frame_bytes()).max_receivers(self.shards).keep_open(true)
    }

    pub fn queue_name(scope: &Scope, shard: usize) -> String {
        scope.name(format_args!("shard-{shard}"))
    }

    /// In Hogwild mode, one shard's frames from all the workers.
    pub fn queue(&self, scope: &Scope, shard: usize) -> Queue {
        let queue = Queue::named(Self::queue_name(scope, shard)).dir(scope.dir());
        queue.capacity(FRAMES_IN_RING * self.frame_bytes()).max_senders(self.workers).keep_open(true)
    }

    /// Where the shards say what they have applied.
    pub fn reports(&self, scope: &Scope) -> Queue {
        let queue = Queue::named(scope.name("reports")).dir(scope.dir());
        queue.capacity(64 << 10).max_senders(self.shards).keep_open(true)
    }
}
