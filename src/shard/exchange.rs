//! Adding up partial results between the shards of a table that is split by columns.

use std::collections::VecDeque;
use std::path::Path;

use crate::kernel::Kernels;
use crate::{Broadcast, Error, Receiver, Result, Sender};

/// Small enough to stay in the second-level cache.
const CAPACITY: usize = 128 << 10;

/// A pipelined sum over all shards. Each [posts](Self::post) its parts in the same order, and may
/// post the next before it [collects](Self::collect) the last, so that the wait hides behind
/// arithmetic. Parts are added in shard order, so every shard gets the same bits.
///
/// ```
/// use ringshard::shard::Exchange;
///
/// let dir = std::env::temp_dir();
/// let mut shards = [0, 1].map(|index| Exchange::join(&dir, "doc-exchange", index, 2).unwrap());
/// shards[0].post(1, |part| part[0] = 2.0)?;
/// shards[1].post(1, |part| part[0] = 0.5)?;
/// let mut sum = Vec::new();
/// shards[0].collect(&mut sum)?;
/// assert_eq!(sum, [2.5]);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Debug)]
pub struct Exchange {
    sender: Sender,
    /// For each shard; nothing for this one.
    receivers: Vec<Option<Receiver>>,
    have_met: bool,
    /// This shard's parts that have not been collected, oldest first.
    posted: VecDeque<Vec<f32>>,
    /// The buffer of the part that was collected last.
    spare: Vec<f32>,
    kernels: Kernels,
}

impl Exchange {
    /// The most floats in a part. Two parts may be posted and not yet collected.
    pub const MAX_FLOATS: usize = CAPACITY / 8 / size_of::<f32>();

    /// Joins as shard `index` of `shards`. Shard `n` sends on the broadcast `NAME-n` in `dir`.
    pub fn join(dir: &Path, name: &str, index: usize, shards: usize) -> Result<Self> {
        let broadcast = |shard: usize| {
            Broadcast::named(format!("{name}-{shard}"))
                .dir(dir)
                .capacity(CAPACITY)
                .max_receivers(shards)
                .align(64)
        };
        let receiver = |shard| (shard != index).then(|| broadcast(shard).receiver()).transpose();
        Ok(Self {
            sender: broadcast(index).sender()?,
            receivers: (0..shards).map(receiver).collect::<Result<_>>()?,
            have_met: false,
            posted: VecDeque::new(),
            spare: Vec::new(),
            kernels: Kernels::new()?,
        })
    }

    /// Sends this shard's next part: `len` floats, all of which `fill` writes. The first call waits
    /// until every shard has joined.
    #[inline]
    pub fn post(&mut self, len: usize, fill: impl FnOnce(&mut [f32])) -> Result<()> {
        if !self.have_met {
            self.sender.wait_for_receivers(self.receivers.len() - 1, None)?;
            self.have_met = true;
        }
        let mut part = std::mem::take(&mut self.spare);
        part.resize(len, 0.0);
        fill(&mut part);
        self.sender.send(part.as_slice())?;
        self.posted.push_back(part);
        Ok(())
    }

    /// Waits for every shard's oldest part, and replaces `sum` with their sum.
    pub fn collect(&mut self, sum: &mut Vec<f32>) -> Result<()> {
        self.spare = self.posted.pop_front().ok_or_else(|| Error::Invalid("no part is posted".into()))?;
        sum.clear();
        for (shard, receiver) in self.receivers.iter_mut().enumerate() {
            let received = receiver.as_mut().map(Receiver::recv::<[f32]>).transpose()?;
            let part = received.as_deref().unwrap_or(&self.spare);
            if part.len() != self.spare.len() {
                let (theirs, ours) = (part.len(), self.spare.len());
                return Err(Error::mismatch(format!(
                    "shard {shard} posted {theirs} floats, and this one {ours}"
                )));
            }
            if shard == 0 {
                sum.extend_from_slice(part);
            } else {
                self.kernels.axpy(1.0, part, sum);
            }
        }
        Ok(())
    }
}
