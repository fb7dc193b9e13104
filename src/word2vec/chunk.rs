//! What a worker first does with any chunk: it reads it, thins it out, and draws each word's window.

use std::fs::File;
use std::hint::select_unpredictable;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use zerocopy::IntoBytes;

use super::noise;
use super::plan::Plan;
use super::tokens::{ID_MASK, SENTENCE_START, temporary_error};
use crate::Result;

pub(super) struct Chunk<'a> {
    plan: &'a Plan,
    file: File,
    /// For each word, an occurrence is kept if a random `u32` is at most this.
    keep_up_to: Vec<u32>,
    /// The chunk's tokens, with a margin on each side in which its windows find contexts.
    pub tokens: Vec<u32>,
    /// Where the chunk's own words are among those.
    pub centres: Range<usize>,
    /// For each of them, the words of its window, itself included.
    pub spans: Vec<Range<u32>>,
}

impl<'a> Chunk<'a> {
    pub fn new(plan: &'a Plan, counts: &[u64]) -> Result<Self> {
        let chances = noise::survival(counts, plan.settings.sample);
        let keep_up_to = chances.map(|chance| (chance * f64::from(u32::MAX)) as u32).collect();
        let file = File::open(&plan.token_file).map_err(temporary_error)?;
        Ok(Self { plan, file, keep_up_to, tokens: Vec::new(), centres: 0..0, spans: Vec::new() })
    }

    /// Becomes the chunk of this number. Returns the rest of its random stream.
    pub fn load(&mut self, chunk: u64) -> Result<Xoshiro256PlusPlus> {
        let [thinning, mut random] = [0, 1].map(|which| stream(self.plan.settings.seed, 2 * chunk + which));
        self.centres = self.read(chunk, thinning)?;
        // The two passes find each word's sentence without a branch.
        let (tokens, Range { start, end }) = (&self.tokens[..], self.centres.clone());
        let is_start = |token: &u32| token & SENTENCE_START != 0;
        let mut first = tokens[..start].iter().rposition(is_start).unwrap_or(0) as u32;
        let window = self.plan.settings.window as u64;
        self.spans.resize(end - start, 0..0);
        for ((span, token), centre) in self.spans.iter_mut().zip(&tokens[start..end]).zip(start as u32..) {
            first = select_unpredictable(is_start(token), centre, first);
            let reach = 1 + ((u64::from(random.next_u32()) * window) >> 32) as u32;
            *span = centre.saturating_sub(reach).max(first)..centre + reach + 1;
        }
        let mut last =
            tokens[end..].iter().position(is_start).map_or(tokens.len(), |after| end + after) as u32;
        for ((span, token), centre) in
            self.spans.iter_mut().zip(&tokens[start..end]).zip(start as u32..end as u32).rev()
        {
            span.end = span.end.min(last);
            last = select_unpredictable(is_start(token), centre, last);
        }
        Ok(random)
    }

    /// Reads a chunk and its margins, and thins them out. Returns where the chunk's own words are.
    fn read(&mut self, chunk: u64, mut random: Xoshiro256PlusPlus) -> Result<Range<usize>> {
        let (size, margin) = (self.plan.chunk_tokens, self.plan.margin_tokens() as u64);
        let start = scatter(chunk, self.plan.epoch_chunks()) * size;
        let first = start.saturating_sub(margin);
        let ends = [start, start + size, start + size + margin]
            .map(|end| (end.min(self.plan.tokens) - first) as usize);
        self.tokens.resize(ends[2], 0);
        self.file.read_exact_at(self.tokens.as_mut_bytes(), 4 * first).map_err(temporary_error)?;

        // A dropped word hands its sentence's start on to the next word.
        let (tokens, keep_up_to) = (&mut self.tokens[..], &self.keep_up_to[..]);
        let (mut next, mut kept, mut starts, mut kept_before) = (0, 0, 0, [0; 3]);
        for (end, kept_before) in ends.into_iter().zip(&mut kept_before) {
            for index in next..end {
                let token = tokens[index];
                let keeps = random.next_u32() <= keep_up_to[(token & ID_MASK) as usize];
                tokens[kept] = token | starts;
                kept += usize::from(keeps);
                starts = (starts | token) & u32::from(!keeps) << 31;
            }
            (next, *kept_before) = (end, kept);
        }
        let [before, within, all] = kept_before;
        self.tokens.truncate(all);

        Ok(before..within)
    }
}

/// The random stream of this number, among those of a seed.
pub(super) fn stream(seed: u64, number: u64) -> Xoshiro256PlusPlus {
    let base = Xoshiro256PlusPlus::seed_from_u64(seed).next_u64();
    Xoshiro256PlusPlus::seed_from_u64(base.wrapping_add(number))
}

/// Which of the corpus's `count` pieces a chunk is. Each epoch visits them all, in strides of about
/// the golden ratio, so that a sorted corpus does not teach one subject at a time.
fn scatter(chunk: u64, count: u64) -> u64 {
    fn gcd(a: u64, b: u64) -> u64 {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    let stride = ((count as f64 * 0.618) as u64..).find(|&stride| gcd(stride, count) == 1).unwrap_or(1);
    (u128::from(chunk) * u128::from(stride) % u128::from(count)) as u64
}

#[cfg(test)]
#[test]
fn an_epoch_visits_every_piece_once() {
    for count in 1..300 {
        let mut pieces: Vec<_> = (count..2 * count).map(|chunk| scatter(chunk, count)).collect();
        pieces.sort_unstable();
        assert!(pieces.into_iter().eq(0..count));
    }
}
