//! Saves a table as safetensors, at a moment when every push is applied whole or not begun.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::{Duration, Instant};

use safetensors::Dtype;
use zerocopy::IntoBytes;

use super::Table;
use super::connection::wait;
use super::hub::Hub;
use super::layout::card;
use crate::files::{Destination, batches, tensors};
use crate::kernel::Optimizer;
use crate::ring::{Look, Patience, Wait, Waiter};
use crate::segment::{Awaited, Peer, Role};
use crate::sys::sync::fence;
use crate::{Error, Result};

pub(super) const VERSION: &str = "1";
pub(super) const VERSION_KEY: &str = "ringshard.checkpoint";
pub(super) const VALUES: &str = "weight";
pub(super) const STATE: &str = "optimizer.state";
const SETTINGS: [&str; 6] = ["learning_rate", "momentum", "weight_decay", "beta1", "beta2", "epsilon"];
/// For a push in progress to end, and for the shards to catch up. Workers wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(30);

fn describe(optimizer: Optimizer, step: u64) -> Vec<(&'static str, String)> {
    let values = optimizer.to_words().map(|word| format!("{:?}", f64::from_bits(word)));
    let own = [
        (VERSION_KEY, VERSION.to_string()),
        ("optimizer", optimizer.name().into()),
        ("step", step.to_string()),
    ];
    SETTINGS.into_iter().zip(values.into_iter().skip(1)).chain(own).collect()
}

/// The optimizer and the step that [`describe`] wrote.
pub(super) fn understand(notes: &HashMap<String, String>) -> Option<(Optimizer, u64)> {
    let kinds =
        [Optimizer::sgd, Optimizer::adagrad, Optimizer::row_adagrad, Optimizer::adam].map(|make| make(0.0));
    let mut words = kinds
        .into_iter()
        .find(|kind| notes.get("optimizer").is_some_and(|name| name == kind.name()))?
        .to_words();
    for (word, key) in words[1..].iter_mut().zip(SETTINGS) {
        *word = notes.get(key)?.parse::<f64>().ok()?.to_bits();
    }
    Some((Optimizer::from_words(words)?, notes.get("step")?.parse().ok()?))
}

/// While this lives, no worker begins a push.
struct Gate<'a>(&'a Hub, Peer);

impl Drop for Gate<'_> {
    fn drop(&mut self) {
        self.1.close();
        self.0.bell.wake();
    }
}

impl Table {
    /// Writes a checkpoint: a safetensors file with the tensor `weight`, and the optimizer with its state. It replaces
    /// an earlier file in one step, once it is on disk.
    ///
    /// Workers may go on pushing. Every push that has returned is in it, and none is in it in part. New pushes wait
    /// while the table is copied, and pulls do not. It fails if a stopped peer holds it up for 30 s.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let destination = Self::destination(path)?;
        let gate = self.hub.as_ref().map(Self::hold_still).transpose()?;
        destination.write(|file| {
            let _gate = gate;
            self.encode(file)
        })
    }

    /// Checks that [`save`](Self::save) could write to `path`.
    pub fn destination(path: impl AsRef<Path>) -> Result<Destination> {
        let path = path.as_ref();
        if path.extension().is_some_and(|extension| extension == "npy") {
            return Err(Error::Invalid(format!(
                "cannot save to {path:?}: a checkpoint is not in NumPy's format\n  end its name with .safetensors"
            )));
        }
        Destination::new(path)
    }

    fn hold_still(hub: &Hub) -> Result<Gate<'_>> {
        let started = Instant::now();
        let gate = loop {
            match hub.join(Role::Saver, hub.layout.saver_slot()) {
                Err(Error::Busy { .. }) if started.elapsed() < PATIENCE => {
                    std::thread::sleep(Duration::from_millis(5))
                }
                peer => break Gate(hub, peer?),
            }
        };
        // Pairs with the fence in `Connection::pushing`.
        fence(SeqCst);
        let mut waiter = Waiter::new(hub.bell.clone(), Wait::Adaptive, hub.segment.origin())
            .signing(gate.1.sign(), Awaited::Shards as u64);
        let (patience, workers) = (Patience::For(PATIENCE), Vec::from_iter(hub.workers_seen()));
        waiter.admit(patience)?;
        // Acquire: pairs with `Connection::rest`.
        let is_pushing =
            |slot: &usize| hub.card(*slot, card::PUSHING).load(Acquire) != 0 && hub.is_present(*slot);
        wait(hub, &mut waiter, patience, "a push to end", |_| Ok(workers.iter().copied().find(is_pushing)))?;
        for shard in 0..hub.shards() {
            wait(hub, &mut waiter, patience, "the last pushes to be applied", |look| {
                let has_backlog = workers.iter().any(|slot| hub.has_backlog(*slot, shard));
                if has_backlog
                    && look == Look::Probe
                    && !hub.is_present(shard)
                    && !hub.is_present(hub.layout.supervisor_slot())
                {
                    let (place, remedy) = (hub.segment.place(), "start its shards first");
                    return Err(Error::Invalid(format!(
                        "{place} has pushes waiting, and shard {shard} is not running\n  {remedy}"
                    )));
                }
                Ok(has_backlog.then_some(shard))
            })?;
        }
        Ok(gate)
    }

    fn encode(&self, mut file: &File) -> io::Result<()> {
        let (rows, columns) = (self.rows(), self.columns());
        let state_columns = self.hub.as_ref().map_or(0, |hub| hub.layout.store.state_columns);
        // A worker that died in the middle of a push may have left the shards one step apart.
        let step =
            self.hub.iter().flat_map(|hub| (0..hub.shards()).map(|shard| hub.progress(shard).step)).max();
        let shapes = [(VALUES, [rows, columns]), (STATE, [rows, state_columns])];
        let present = shapes.iter().filter(|(_, shape)| shape[1] > 0);
        let present = Vec::from_iter(present.map(|(name, shape)| (*name, Dtype::F32, &shape[..])));
        tensors::write_header(file, &describe(self.optimizer(), step.unwrap_or(0)), &present)?;

        let mut batch = Vec::new();
        for rows in batches(rows, columns) {
            batch.resize(rows.len() * columns, 0.0);
            self.pull(&Vec::from_iter(rows.map(|row| row as u32)), &mut batch).map_err(io::Error::other)?;
            file.write_all(batch.as_bytes())?;
        }
        let Some(hub) = &self.hub else { return Ok(()) };
        batches(rows * state_columns, 1).try_for_each(|floats| {
            batch.resize(floats.len(), 0.0);
            hub.store.arrays()[1].load(floats.start, &mut batch);
            file.write_all(batch.as_bytes())
        })
    }
}
