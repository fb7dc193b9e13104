//! Saves a table as safetensors, at a moment when every push is applied whole or not begun.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use std::time::Duration;

use safetensors::Dtype;
use zerocopy::IntoBytes;

use super::Table;
use super::connection::wait;
use super::shared::SharedState;

use crate::files::{Destination, batches, tensors};
use crate::kernel::Optimizer;
use crate::segment::{Awaited, Peer, Role};
use crate::wait::{Deadline, Poll, Wait, retry};

use crate::{Error, Result};

pub(super) const VERSION: &str = "1";
pub(super) const VERSION_KEY: &str = "ringshard.checkpoint";
pub(super) const VALUES: &str = "weight";
pub(super) const STATE: &str = "optimizer.state";
const SETTINGS: [&str; 6] = ["learning_rate", "momentum", "weight_decay", "beta1", "beta2", "epsilon"];
/// For a push in progress to end, and for the shards to catch up. Workers wait meanwhile.
const TIMEOUT: Duration = Duration::from_secs(30);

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
pub(super) fn parse(metadata: &HashMap<String, String>) -> Option<(Optimizer, u64)> {
    let kinds =
        [Optimizer::sgd, Optimizer::adagrad, Optimizer::row_adagrad, Optimizer::adam].map(|make| make(0.0));
    let mut words = kinds
        .into_iter()
        .find(|kind| metadata.get("optimizer").is_some_and(|name| name == kind.name()))?
        .to_words();
    for (word, key) in words[1..].iter_mut().zip(SETTINGS) {
        *word = metadata.get(key)?.parse::<f64>().ok()?.to_bits();
    }
    Some((Optimizer::from_words(words)?, metadata.get("step")?.parse().ok()?))
}

/// The saver's slot. While this lives the gate is closed, and no worker begins a push.
struct Saver<'a>(&'a SharedState, Peer);

impl Drop for Saver<'_> {
    fn drop(&mut self) {
        self.1.close();
        self.0.event.wake_all();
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
        let saver = self.shared.as_ref().map(Self::close_gate).transpose()?;
        destination.write(|file| {
            let _saver = saver;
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

    fn close_gate(shared: &SharedState) -> Result<Saver<'_>> {
        let join = || shared.join(Role::Saver, shared.layout.saver_slot());
        let join_if_free = || match join() {
            Err(Error::Busy { .. }) => Ok(None),
            joined => joined.map(Some),
        };
        // The last try gives the error that names the other saver.
        let saver = Saver(shared, retry(Deadline::After(TIMEOUT), join_if_free)?.map_or_else(join, Ok)?);
        let gate = shared.gate.close();
        let mut waiter = shared
            .segment
            .waiter(shared.event.clone(), Wait::Adaptive)
            .reporting(saver.1.report(Awaited::Shards));
        let (deadline, workers) = (Deadline::After(TIMEOUT), Vec::from_iter(shared.workers_seen()));
        waiter.admit(deadline)?;
        wait(shared, &mut waiter, deadline, "a push to end", |_| Ok(gate.worker_inside()))?;
        for shard in 0..shared.shards() {
            wait(shared, &mut waiter, deadline, "the last pushes to be applied", |poll| {
                let has_backlog = workers.iter().any(|slot| shared.has_backlog(*slot, shard));
                if has_backlog
                    && poll == Poll::Probe
                    && !shared.is_present(shard)
                    && !shared.is_present(shared.layout.supervisor_slot())
                {
                    let (place, remedy) = (shared.segment.place(), "start its shards first");
                    return Err(Error::Invalid(format!(
                        "{place} has pushes waiting, and shard {shard} is not running\n  {remedy}"
                    )));
                }
                Ok(has_backlog.then_some(shard))
            })?;
        }
        Ok(saver)
    }

    fn encode(&self, mut file: &File) -> io::Result<()> {
        let (rows, columns) = (self.rows(), self.columns());
        let state_columns = self.shared.as_ref().map_or(0, |shared| shared.layout.store.state_columns);
        // A worker that died in the middle of a push may have left the shards one step apart.
        let step = self
            .shared
            .iter()
            .flat_map(|shared| (0..shared.shards()).map(|shard| shared.shard_state(shard).step))
            .max();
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
        let Some(shared) = &self.shared else { return Ok(()) };
        batches(rows * state_columns, 1).try_for_each(|floats| {
            batch.resize(floats.len(), 0.0);
            shared.store.states().load(floats.start, &mut batch);
            file.write_all(batch.as_bytes())
        })
    }
}
