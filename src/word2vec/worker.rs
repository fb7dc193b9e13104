//! The worker: it turns chunks of the corpus into frames of windows.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rand::{Rng, SeedableRng};
use rand_distr::Distribution;
use rand_distr::weighted::WeightedAliasIndex;
use rand_xoshiro::Xoshiro256PlusPlus;
use zerocopy::IntoBytes;

use super::noise;
use super::plan::Plan;
use super::tokens::{ID_MASK, SENTENCE_START, temporary_error};
use super::window::Window;
use crate::kernel::Tile;
use crate::message::{FrameBuilder, FrameFull};
use crate::{Error, FrameClaim, Framer, Result, Sender};

pub(super) struct Worker<'a> {
    plan: &'a Plan,
    file: File,
    /// For each word, an occurrence is kept if a random `u32` is at most this.
    keep_up_to: Vec<u32>,
    noise: WeightedAliasIndex<f64>,
    /// The chunk's tokens, with a margin on each side in which its windows find contexts.
    tokens: Vec<u32>,
}

impl<'a> Worker<'a> {
    pub fn new(plan: &'a Plan) -> Result<Self> {
        let file = File::open(&plan.token_file).map_err(temporary_error)?;
        let mut counts = vec![0_u64; plan.words];
        file.read_exact_at(counts.as_mut_bytes(), 4 * plan.tokens).map_err(temporary_error)?;
        let chances = noise::survival(&counts, plan.settings.sample);
        let keep_up_to = chances.map(|chance| (chance * f64::from(u32::MAX)) as u32).collect();
        Ok(Self { plan, file, keep_up_to, noise: noise::noise(&counts)?, tokens: Vec::new() })
    }

    /// Sends this worker's chunks, each to the first of `outputs` that has room.
    pub fn run(&mut self, index: usize, outputs: &mut [Sender]) -> Result<()> {
        let (mut framer, bytes) = (Framer::<Window>::new(index as u64), self.plan.frame_bytes());
        let mut turn = index;
        for chunk in (index as u64..self.plan.chunks()).step_by(self.plan.workers) {
            for tried in 1.. {
                turn = (turn + 1) % outputs.len();
                let claimed = if tried > outputs.len() {
                    outputs[turn].claim_frame(&mut framer, bytes)
                } else {
                    outputs[turn].try_claim_frame(&mut framer, bytes)
                };
                if !matches!(claimed, Err(Error::Full { .. })) {
                    let mut frame = claimed?;
                    self.fill(chunk, &mut frame)?;
                    frame.commit();
                    break;
                }
            }
        }
        Ok(())
    }

    fn fill(&mut self, chunk: u64, frame: &mut FrameBuilder<'_, Window, FrameClaim<'_>>) -> Result<()> {
        let mut random = stream(self.plan.settings.seed, chunk);
        let centres = self.read(chunk, &mut random)?;
        let (first_rate, last_rate) = (self.plan.rate(chunk), self.plan.rate(chunk + 1));
        let fall = (first_rate - last_rate) / centres.len() as f32;
        let mut sentence = 0..0;
        for centre in centres.clone() {
            if centre >= sentence.end {
                let is_start = |token: &u32| token & SENTENCE_START != 0;
                let (before, after) = self.tokens.split_at(centre + 1);
                sentence = before.iter().rposition(is_start).unwrap_or(0)
                    ..before.len() + after.iter().position(is_start).unwrap_or(after.len());
            }
            let reach =
                1 + ((u64::from(random.next_u32()) * self.plan.settings.window as u64) >> 32) as usize;
            let span =
                centre.saturating_sub(reach).max(sentence.start)..(centre + reach + 1).min(sentence.end);
            let rate = first_rate - fall * (centre - centres.start) as f32;
            self.stack(frame, span, centre, rate, &mut random).expect("a frame has room for its chunk");
        }
        Ok(())
    }

    /// Reads a chunk and its margins, and thins them out. Returns where the chunk's own words are.
    fn read(&mut self, chunk: u64, random: &mut Xoshiro256PlusPlus) -> Result<Range<usize>> {
        let (size, margin) = (self.plan.chunk_tokens(), 4 * self.plan.settings.window as u64);
        let start = scatter(chunk, self.plan.epoch_chunks()) * size;
        let first = start.saturating_sub(margin);
        let ends = [start, start + size, start + size + margin]
            .map(|end| (end.min(self.plan.tokens) - first) as usize);
        self.tokens.resize(ends[2], 0);
        self.file.read_exact_at(self.tokens.as_mut_bytes(), 4 * first).map_err(temporary_error)?;

        // A dropped word hands its sentence's start on to the next word.
        let (mut next, mut kept, mut starts) = (0, 0, 0);
        let [before, within, all] = ends.map(|end| {
            for index in std::mem::replace(&mut next, end)..end {
                let token = self.tokens[index];
                let keeps = random.next_u32() <= self.keep_up_to[(token & ID_MASK) as usize];
                self.tokens[kept] = token | starts;
                kept += usize::from(keeps);
                starts = (starts | token) & u32::from(!keeps) << 31;
            }
            kept
        });
        self.tokens.truncate(all);
        Ok(before..within)
    }

    /// Stacks the window of the word at `centre`, whose contexts are the other words of `span`.
    #[inline(always)]
    fn stack(
        &self,
        frame: &mut FrameBuilder<'_, Window, FrameClaim<'_>>,
        span: Range<usize>,
        centre: usize,
        rate: f32,
        random: &mut Xoshiro256PlusPlus,
    ) -> Result<(), FrameFull> {
        let (word, words) = (self.tokens[centre] & ID_MASK, self.plan.words as u32);
        let mut first = span.start;
        while first < span.end - 1 {
            let inputs = (span.end - 1 - first).min(Window::MAX_INPUTS);
            let (mut positives, mut left) = (1, 1 + self.plan.settings.negative);
            while left > 0 {
                let (mut outputs, mut count) = ([words + word; Tile::MAX_OUTPUTS], positives);
                let drawn = left.min(Tile::MAX_OUTPUTS);
                for _ in positives..drawn {
                    let noise = self.noise.sample(random) as u32;
                    outputs[count] = words + noise;
                    count += usize::from(noise != word);
                }
                if count > 0 {
                    frame.stack_with(inputs + count, |window| {
                        (window.rate, window.inputs, window.positives) =
                            (rate, inputs as u16, positives as u16);
                        for (row, index) in window.rows[..inputs].iter_mut().zip(first..) {
                            *row = self.tokens[index + usize::from(index >= centre)] & ID_MASK;
                        }
                        window.rows[inputs..].copy_from_slice(&outputs[..count]);
                    })?;
                }
                (positives, left) = (0, left - drawn);
            }
            first += inputs;
        }
        Ok(())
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
    if std::env::var_os("SEQ").is_some() {
        return chunk % count;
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
