//! What every process of a run must agree on: its chunks, its steps and its channels.
//!
//! The corpus is cut into chunks by token count, and the chunks of all epochs are numbered from 0.
//! Chunk `c` becomes one frame, made by worker `c % workers` from a random stream of its own.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::window::Window;
use super::{Mode, Settings, noise};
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
/// What the learning rate falls to, as a share of its first value. It is gensim's 0.0001 of 0.025.
const FINAL_RATE: f64 = 0.004;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Plan {
    pub settings: Settings,
    pub workers: usize,
    pub shards: usize,
    /// The vocabulary's size. Word `n` has row `n` as an input, and row `words + n` as an output.
    pub words: usize,
    pub tokens: u64,
    /// The tokens, followed by each word's count as a `u64`.
    pub token_file: PathBuf,
    /// How many windows column shards score at a time.
    pub step: usize,
}

/// Column shards score a window two steps before they apply it, so a row's gradients are stale. This
/// bounds how far the hottest row can move meanwhile.
pub(super) fn step(settings: &Settings, counts: &[u64]) -> usize {
    let movement = f64::from(settings.lr) * noise::hottest_share(counts, settings.sample);
    (0.005 / movement).clamp(1.0, MAX_STEP) as usize
}

impl Plan {
    /// The most that one centre word takes in a frame.
    fn centre_bytes(&self) -> usize {
        let Settings { window, negative, .. } = self.settings;
        (2 * window).div_ceil(Window::MAX_INPUTS) * (1 + negative).div_ceil(Tile::MAX_OUTPUTS) * Window::BYTES
    }

    pub fn chunk_tokens(&self) -> u64 {
        ((FRAME_BYTES - FRAME_HEADER_BYTES) / self.centre_bytes()).max(1) as u64
    }

    pub fn frame_bytes(&self) -> usize {
        FRAME_HEADER_BYTES + self.chunk_tokens() as usize * self.centre_bytes()
    }

    pub fn epoch_chunks(&self) -> u64 {
        self.tokens.div_ceil(self.chunk_tokens())
    }

    pub fn chunks(&self) -> u64 {
        self.epoch_chunks() * self.settings.epochs
    }

    /// The learning rate once this many chunks are done.
    pub fn rate(&self, chunks: u64) -> f32 {
        (f64::from(self.settings.lr) * (1.0 - (1.0 - FINAL_RATE) * chunks as f64 / self.chunks() as f64))
            as f32
    }

    /// Whether each shard has only some of the columns, and so needs the others' scores.
    pub fn exchanges(&self) -> bool {
        self.settings.mode == Mode::Sharded && self.shards > 1
    }

    pub fn table(&self, scope: &Scope) -> TableBuilder {
        let split = if self.settings.mode == Mode::Sharded { Split::Columns } else { Split::Shared };
        Table::named(scope.name("table")).dir(scope.dir()).split(split).shards(self.shards)
    }

    /// In sharded mode, a worker's frames for all the shards.
    pub fn broadcast(&self, scope: &Scope, worker: usize) -> Broadcast {
        let broadcast = Broadcast::named(scope.name(format_args!("worker-{worker}"))).dir(scope.dir());
        broadcast.capacity(FRAMES_IN_RING * self.frame_bytes()).max_receivers(self.shards).keep_open(true)
    }

    /// In Hogwild mode, one shard's frames from all the workers.
    pub fn queue(&self, scope: &Scope, shard: usize) -> Queue {
        let queue = Queue::named(scope.name(format_args!("shard-{shard}"))).dir(scope.dir());
        queue.capacity(FRAMES_IN_RING * self.frame_bytes()).max_senders(self.workers).keep_open(true)
    }

    /// Where the shards say what they have applied.
    pub fn reports(&self, scope: &Scope) -> Queue {
        let queue = Queue::named(scope.name("reports")).dir(scope.dir());
        queue.capacity(64 << 10).max_senders(self.shards).keep_open(true)
    }
}
