//! Saves a table as safetensors, at a moment when every push is applied whole or not begun.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::{Duration, Instant};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use zerocopy::IntoBytes;

use super::builder::BATCH_FLOATS;
use super::connection::wait;
use super::hub::Hub;
use super::layout::card;
use super::{Destination, Table};
use crate::kernel::Optimizer;
use crate::ring::{Look, Patience, Wait, Waiter};
use crate::segment::{Awaited, Peer, Role};
use crate::sys::sync::fence;
use crate::{Error, Result};

pub(super) const VERSION: u32 = 1;
pub(super) const VERSION_KEY: &str = "ringshard.checkpoint";
pub(super) const VALUES: &str = "weight";
pub(super) const STATE: &str = "optimizer.state";
const SETTINGS: [&str; 6] = ["learning_rate", "momentum", "weight_decay", "beta1", "beta2", "epsilon"];
/// For a push in progress to end, and for the shards to catch up. Workers wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(30);

fn describe(optimizer: Optimizer, step: u64) -> HashMap<String, String> {
    let values = optimizer.to_words().map(|word| format!("{:?}", f64::from_bits(word)));
    let own = [
        (VERSION_KEY, VERSION.to_string()),
        ("optimizer", optimizer.name().into()),
        ("step", step.to_string()),
    ];
    SETTINGS
        .into_iter()
        .zip(values.into_iter().skip(1))
        .chain(own)
        .map(|(key, value)| (key.into(), value))
        .collect()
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
        let destination = Destination::new(path)?;
        let gate = self.hub.as_ref().map(Self::hold_still).transpose()?;
        destination.write(|file| {
            let _gate = gate;
            self.encode(file)
        })
    }

    fn hold_still(hub: &Hub) -> Result<Gate<'_>> {
        let started = Instant::now();
        let gate = loop {
            match hub.join(Role::Saver, hub.layout.saver_slot()) {
                Err(Error::Busy(_)) if started.elapsed() < PATIENCE => {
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
        let tensors =
            [(VALUES, 0, columns), (STATE, columns, state_columns)].into_iter().filter(|tensor| tensor.2 > 0);
        let info = |(name, before, width): (&str, usize, usize)| {
            (
                name.into(),
                TensorInfo {
                    dtype: Dtype::F32,
                    shape: vec![rows, width],
                    data_offsets: (4 * rows * before, 4 * rows * (before + width)),
                },
            )
        };
        let header =
            Metadata::new(Some(describe(self.optimizer(), step.unwrap_or(0))), tensors.map(info).collect());
        // By way of a value, whose keys are sorted, so that equal tables give equal files.
        let mut header = serde_json::to_value(header.map_err(io::Error::other)?)?.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        file.write_all(&[&header.len().to_le_bytes(), &header[..]].concat())?;

        let (mut batch, mut ids, step) = (Vec::new(), Vec::new(), BATCH_FLOATS.div_ceil(columns));
        for first in (0..rows).step_by(step) {
            ids.clear();
            ids.extend(first as u32..rows.min(first + step) as u32);
            batch.resize(ids.len() * columns, 0.0);
            self.pull(&ids, &mut batch).map_err(io::Error::other)?;
            file.write_all(batch.as_bytes())?;
        }
        for (hub, start) in self
            .hub
            .iter()
            .flat_map(|hub| (0..rows * state_columns).step_by(BATCH_FLOATS).map(move |start| (hub, start)))
        {
            batch.resize(BATCH_FLOATS.min(rows * state_columns - start), 0.0);
            hub.store.arrays()[1].load(start, &mut batch);
            file.write_all(batch.as_bytes())?;
        }
        Ok(())
    }
}
