//! word2vec's two distributions: which words are thinned out, and which are drawn as noise.

/// They are the same on every platform. Equal counts lie side by side, and share the work.
fn weights(counts: &[u64], exponent: f64) -> impl Iterator<Item = f64> {
    counts
        .chunk_by(u64::eq)
        .flat_map(move |same| std::iter::repeat_n(libm::pow(same[0] as f64, exponent), same.len()))
}

/// The largest weight's share of the sum.
fn hottest(weights: impl Iterator<Item = f64>) -> f64 {
    let (most, sum) = weights.fold((0.0, 0.0), |(most, sum), weight| (weight.max(most), sum + weight));
    most / sum
}

/// Draws words in proportion to their counts to a power. It is Walker's alias table, with
/// one load and no branch for a draw; `rand_distr`'s made the worker three times slower.
#[derive(Debug)]
pub(super) struct Noise {
    buckets: Vec<Bucket>,
    /// Bucket `n` is that of word `first + n * step`.
    first: u32,
    step: u32,
}

/// It gives its own index to a random `u32` below `own`, and otherwise `alias`.
#[derive(Clone, Copy, Debug)]
struct Bucket {
    own: u32,
    alias: u32,
}

impl Noise {
    /// There must be a count.
    pub fn new(counts: &[u64], exponent: f64) -> Self {
        Self::of_part(counts, exponent, 0, 1)
    }

    /// Deals the words out to at most `most` parts of nearly equal weight.
    pub fn parts(counts: &[u64], exponent: f64, most: usize) -> Vec<Self> {
        // If the counts are in order, no two parts differ by more than the commonest word.
        let parts = ((0.125 / hottest(weights(counts, exponent))) as usize).clamp(1, most);
        (0..parts).map(|part| Self::of_part(counts, exponent, part, parts)).collect()
    }

    fn of_part(counts: &[u64], exponent: f64, first: usize, step: usize) -> Self {
        let counts: &[u64] = &counts[first..].iter().step_by(step).copied().collect::<Vec<_>>();
        let scale = counts.len() as f64 / weights(counts, exponent).sum::<f64>();
        let mut heights: Vec<f64> = weights(counts, exponent).map(|weight| weight * scale).collect();
        let mut buckets: Vec<_> = (0..counts.len() as u32).map(|alias| Bucket { own: 0, alias }).collect();
        let (mut short, mut tall): (Vec<_>, Vec<_>) = (0..counts.len()).partition(|&id| heights[id] < 1.0);
        while let (Some(low), Some(&high)) = (short.pop(), tall.last()) {
            buckets[low] = Bucket { own: (heights[low] * (1_u64 << 32) as f64) as u32, alias: high as u32 };
            heights[high] -= 1.0 - heights[low];
            if heights[high] < 1.0 {
                short.extend(tall.pop());
            }
        }
        Self { buckets, first: first as u32, step: step as u32 }
    }

    /// The word that these random bits select.
    #[inline(always)]
    pub fn draw(&self, random: u64) -> u32 {
        let index = ((random >> 32) * self.buckets.len() as u64) >> 32;
        let Bucket { own, alias } = self.buckets[index as usize];
        self.first + self.step * std::hint::select_unpredictable((random as u32) < own, index as u32, alias)
    }
}

/// For each word, the chance that an occurrence is kept.
pub(super) fn survival(counts: &[u64], sample: f64) -> impl Iterator<Item = f64> {
    let threshold = sample * counts.iter().sum::<u64>() as f64;
    counts.iter().map(move |&count| {
        let ratio = threshold / count as f64;
        if sample == 0.0 { 1.0 } else { (ratio.sqrt() + ratio).min(1.0) }
    })
}

/// For each word, how many occurrences are kept in an epoch, on average.
pub(super) fn kept(counts: &[u64], sample: f64) -> impl Iterator<Item = f64> {
    survival(counts, sample).zip(counts).map(|(chance, &count)| chance * count as f64)
}

/// The commonest word's share of what is kept or of the noise, whichever is larger.
pub(super) fn hottest_share(counts: &[u64], sample: f64, exponent: f64) -> f64 {
    hottest(kept(counts, sample)).max(hottest(weights(counts, exponent)))
}

#[cfg(test)]
#[test]
fn noise_follows_the_counts_to_the_power_of_three_quarters() {
    let (noise, mut drawn) = (Noise::new(&[10_000, 256, 81, 16, 1], 0.75), [0.0; 5]);
    for draw in 0..1_000_000_u64 {
        drawn[noise.draw(draw.wrapping_mul(0x9e37_79b9_7f4a_7c15)) as usize] += 1100.0 / 1e6;
    }
    for (found, expected) in drawn.into_iter().zip([1000.0_f64, 64.0, 27.0, 8.0, 1.0]) {
        assert!((found / expected - 1.0).abs() < 0.03, "{drawn:?}");
    }
}
