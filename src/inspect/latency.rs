//! How late a channel's messages are, from its receivers' histograms and its senders' stamps.

use serde::Serialize;

use super::Inspector;
use crate::Result;
use crate::protocol::spsc::layout::{latency, stamps};
use crate::sys::clock;

/// The time from commit to receipt, over the stamped messages of a receiver's last 30 to 60 s of activity.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// How many messages were timed.
    pub samples: u64,
    /// The median, to within 6%.
    pub p50_ns: u64,
    /// The 99th percentile, likewise.
    pub p99_ns: u64,
    /// The worst.
    pub max_ns: u64,
}

impl Inspector {
    /// That of the peer in `slot`, if it has timed any message.
    pub(super) fn latency(&self, slot: usize) -> Result<Option<Latency>> {
        let Some(appendix) = self.header.appendix() else { return Ok(None) };
        let words: [u64; latency::BYTES / 8] = self.read(appendix.latencies(self.header.slots(), slot))?;
        let counts =
            || words[latency::BUCKETS / 8..].iter().map(|halves| (halves >> 32) + (halves & 0xffff_ffff));
        let (samples, max_ns) =
            (counts().sum::<u64>(), words[latency::WORST / 8].max(words[latency::WORST / 8 + 1]));
        let percentile = |percent: u64| {
            let (rank, mut so_far) = ((samples * percent).div_ceil(100), 0);
            let bucket = counts().position(|count| {
                so_far += count;
                so_far >= rank
            });
            // The last bucket has no upper end.
            bucket
                .filter(|bucket| bucket + 1 < latency::BUCKET_COUNT)
                .map_or(max_ns, latency::middle_ns)
                .min(max_ns)
        };
        Ok((samples > 0).then(|| Latency { samples, p50_ns: percentile(50), p99_ns: percentile(99), max_ns }))
    }

    /// What gives the age in seconds of the message at a position, from the list of stamps at `offset`. It takes the first stamp from
    /// there on, or else the last before.
    pub(super) fn ages(&self, offset: usize) -> Result<impl Fn(u64) -> Option<f64> + use<>> {
        let (words, now_ns): ([u64; stamps::BYTES / 8], _) = (self.read(offset)?, clock::monotonic_ns());
        let count = words[stamps::COUNT / 8];
        Ok(move |position| {
            let entries =
                || (count.saturating_sub(stamps::KEPT - 1)..count).map(|index| stamps::entry(index) / 8);
            let nearest =
                entries().find(|entry| words[*entry] >= position).or_else(|| entries().next_back())?;
            Some(now_ns.checked_sub(words[nearest + 1])? as f64 / 1e9)
        })
    }
}
