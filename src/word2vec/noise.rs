//! word2vec's two distributions: which words are thinned out, and which are drawn as noise.

use rand_distr::weighted::WeightedAliasIndex;

use crate::{Error, Result};

const EXPONENT: f64 = 0.75;

fn weights(counts: &[u64]) -> impl Iterator<Item = f64> {
    counts.iter().map(|&count| (count as f64).powf(EXPONENT))
}

/// Draws words in proportion to their counts to the power of 0.75.
pub(super) fn noise(counts: &[u64]) -> Result<WeightedAliasIndex<f64>> {
    WeightedAliasIndex::new(weights(counts).collect())
        .map_err(|cause| Error::Invalid(format!("cannot draw noise words from these counts: {cause}")))
}

/// For each word, the chance that an occurrence is kept.
pub(super) fn survival(counts: &[u64], sample: f64) -> impl Iterator<Item = f64> {
    let threshold = sample * counts.iter().sum::<u64>() as f64;
    counts.iter().map(move |&count| {
        let ratio = threshold / count as f64;
        if sample == 0.0 { 1.0 } else { (ratio.sqrt() + ratio).min(1.0) }
    })
}

/// The commonest word's share of the centres or of the noise, whichever is larger.
pub(super) fn hottest_share(counts: &[u64], sample: f64) -> f64 {
    fn share(weights: impl Iterator<Item = f64>) -> f64 {
        let (most, sum) = weights.fold((0.0, 0.0), |(most, sum), weight| (weight.max(most), sum + weight));
        most / sum
    }
    let kept = survival(counts, sample).zip(counts).map(|(chance, &count)| chance * count as f64);
    share(kept).max(share(weights(counts)))
}
