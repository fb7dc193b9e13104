//! The worker: it turns chunks of the corpus into frames of windows.

use std::fs::File;
use std::hint::select_unpredictable;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use zerocopy::IntoBytes;

use super::Mode;
use super::huffman::Tree;
use super::noise::{self, Noise};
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
    /// Hogwild shards each draw from a part of their own, so that most output rows stay in one core's
    /// cache. Otherwise there is one part.
    noise: Vec<Noise>,
    /// How many chunks have drawn from each part.
    noise_uses: Vec<u64>,
    tree: Option<Tree>,
    /// The chunk's tokens, with a margin on each side in which its windows find contexts. A few
    /// starts of empty sentences follow, so that a window can be copied at its full size.
    tokens: Vec<u32>,
}

impl<'a> Worker<'a> {
    pub fn new(plan: &'a Plan) -> Result<Self> {
        let file = File::open(&plan.token_file).map_err(temporary_error)?;
        let mut counts = vec![0_u64; plan.words];
        file.read_exact_at(counts.as_mut_bytes(), 4 * plan.tokens).map_err(temporary_error)?;
        let chances = noise::survival(&counts, plan.settings.sample);
        let keep_up_to = chances.map(|chance| (chance * f64::from(u32::MAX)) as u32).collect();
        let noise = Noise::parts(
            &counts,
            plan.settings.ns_exponent,
            if plan.settings.mode == Mode::Hogwild { plan.shards } else { 1 },
        );
        let tree = plan.settings.hs.then(|| Tree::new(&counts));
        Ok(Self { plan, file, tree, keep_up_to, noise_uses: vec![0; noise.len()], noise, tokens: Vec::new() })
    }

    /// Sends this worker's chunks, each to the first of `outputs` that has room.
    pub fn run(&mut self, index: usize, outputs: &mut [Sender]) -> Result<()> {
        let (mut framer, bytes) = (Framer::<Window>::new(index as u64), self.plan.frame_bytes());
        let mut turn = index;
        for chunk in (self.plan.phase.start + index as u64..self.plan.phase.end).step_by(self.plan.workers) {
            for tried in 1.. {
                turn = (turn + 1) % outputs.len();
                let claimed = if tried > outputs.len() {
                    outputs[turn].claim_frame(&mut framer, bytes)
                } else {
                    outputs[turn].try_claim_frame(&mut framer, bytes)
                };
                if !matches!(claimed, Err(Error::Full { .. })) {
                    let mut frame = claimed?;
                    let part = self.choose_noise(turn);
                    self.fill(chunk, part, &mut frame)?;
                    frame.commit();
                    break;
                }
            }
        }
        Ok(())
    }

    /// The shard's own part, unless a slow shard has left another far behind.
    fn choose_noise(&mut self, shard: usize) -> usize {
        let (uses, own) = (&mut self.noise_uses, shard % self.noise.len());
        let least = (0..uses.len()).min_by_key(|&part| uses[part]).unwrap_or(own);
        let part = if uses[own] > uses[least] + 8 { least } else { own };
        uses[part] += 1;
        part
    }

    fn fill(
        &mut self,
        chunk: u64,
        part: usize,
        frame: &mut FrameBuilder<'_, Window, FrameClaim<'_>>,
    ) -> Result<()> {
        let [thinning, random] = [0, 1].map(|which| stream(self.plan.settings.seed, 2 * chunk + which));
        let centres = self.read(chunk, thinning)?;
        let (first_rate, last_rate) = (self.plan.rate(chunk), self.plan.rate(chunk + 1));
        let fall = (first_rate - last_rate) / centres.len() as f32;
        let (mut sentence, mut noise) =
            (0..0, Draws { noise: &self.noise[part], random, words: [0; _], next: usize::MAX });
        let is_plain = self.tree.is_none()
            && self.plan.window_inputs() == Window::MAX_INPUTS
            && self.plan.settings.negative < Tile::MAX_OUTPUTS;
        let mut outputs = Vec::new();
        for centre in centres.clone() {
            if centre >= sentence.end {
                let is_start = |token: &u32| token & SENTENCE_START != 0;
                let (before, after) = self.tokens.split_at(centre + 1);
                sentence = before.iter().rposition(is_start).unwrap_or(0)
                    ..before.len() + after.iter().position(is_start).unwrap_or(after.len());
            }
            let reach =
                1 + ((u64::from(noise.random.next_u32()) * self.plan.settings.window as u64) >> 32) as usize;
            let span =
                centre.saturating_sub(reach).max(sentence.start)..(centre + reach + 1).min(sentence.end);
            let rate = first_rate - fall * (centre - centres.start) as f32;
            let stacked = if is_plain {
                self.stack_plain(frame, span, centre, rate, &mut noise)
            } else {
                self.stack_any(frame, span, centre, rate, &mut noise, &mut outputs)
            };
            stacked.expect("a frame has room for its chunk");
        }
        Ok(())
    }

    /// Reads a chunk and its margins, and thins them out. Returns where the chunk's own words are.
    fn read(&mut self, chunk: u64, mut random: Xoshiro256PlusPlus) -> Result<Range<usize>> {
        let (size, margin) = (self.plan.chunk_tokens, 4 * self.plan.settings.window as u64);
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
        self.tokens.extend([SENTENCE_START; Window::MAX_INPUTS]);
        Ok(before..within)
    }

    /// The word whose first window comes a little later, for the shard to fetch.
    #[inline(always)]
    fn entering(&self, centre: usize) -> u32 {
        self.tokens.get(centre + self.plan.settings.window).map_or(0, |token| token & ID_MASK)
    }

    /// The words from `first` on, without the centre.
    #[inline(always)]
    fn contexts(&self, first: usize, centre: usize) -> [u32; Window::MAX_INPUTS] {
        let tokens: &[u32; Window::MAX_INPUTS + 1] = self.tokens[first..].first_chunk().expect("padded");
        let before = centre.saturating_sub(first) as i32;
        std::array::from_fn(|index| {
            ID_MASK & select_unpredictable((index as i32) < before, tokens[index], tokens[index + 1])
        })
    }

    /// Stacks the windows of the word at `centre`, whose contexts are the other words of `span`. This is for negative
    /// sampling with outputs that fit in one tile.
    #[inline(always)]
    fn stack_plain(
        &self,
        frame: &mut FrameBuilder<'_, Window, FrameClaim<'_>>,
        span: Range<usize>,
        centre: usize,
        rate: f32,
        noise: &mut Draws<'_>,
    ) -> Result<(), FrameFull> {
        const LEN: usize = Window::len(Window::MAX_INPUTS);
        let (word, words) = (self.tokens[centre] & ID_MASK, self.plan.words as u32);
        let mut first = span.start;
        while first < span.end - 1 {
            let inputs = (span.end - 1 - first).min(Window::MAX_INPUTS);
            frame.stack_slice_with(LEN, |window| {
                let ([ahead, rows @ ..], mut outputs): (&mut [u32; LEN], _) =
                    (window.rows.first_chunk_mut().expect("it is that long"), 1);
                (*ahead, rows[0]) = (self.entering(centre), words + word);
                for &noise in noise.take(self.plan.settings.negative) {
                    rows[outputs] = words + noise;
                    outputs += usize::from(noise != word);
                }
                rows[outputs..][..Window::MAX_INPUTS].copy_from_slice(&self.contexts(first, centre));
                (window.rate, window.outputs, window.positives, window.inputs) =
                    (rate, outputs as u8, 1, inputs as u16);
            })?;
            first += inputs;
        }
        Ok(())
    }

    /// As [`stack_plain`](Self::stack_plain), for any settings. `outputs` is room for rows with their labels.
    fn stack_any(
        &self,
        frame: &mut FrameBuilder<'_, Window, FrameClaim<'_>>,
        span: Range<usize>,
        centre: usize,
        rate: f32,
        noise: &mut Draws<'_>,
        outputs: &mut Vec<(u32, bool)>,
    ) -> Result<(), FrameFull> {
        let (word, words, room) =
            (self.tokens[centre] & ID_MASK, self.plan.words as u32, self.plan.window_inputs());
        for first in (span.start..span.end - 1).step_by(room) {
            let inputs = (span.end - 1 - first).min(room);
            outputs.clear();
            if let Some(tree) = &self.tree {
                let first_node = self.plan.first_node() as u32;
                tree.path(word).for_each(|(node, code)| outputs.push((first_node + node, code == 0)));
            }
            if self.plan.settings.negative > 0 {
                outputs.push((words + word, true));
                let drawn = (0..self.plan.settings.negative).map(|_| noise.take(1)[0]);
                outputs.extend(drawn.filter(|noise| *noise != word).map(|noise| (words + noise, false)));
            }
            let last = outputs.len().saturating_sub(1) / Tile::MAX_OUTPUTS;
            for (index, outputs) in outputs.chunks(Tile::MAX_OUTPUTS).enumerate() {
                frame.stack_slice_with(Window::len(room), |window| {
                    let (named, contexts) = window.rows.split_at_mut(1 + outputs.len());
                    named[0] = self.entering(centre);
                    named[1..].iter_mut().zip(outputs).for_each(|(row, output)| *row = output.0);
                    for start in (0..inputs).step_by(Window::MAX_INPUTS) {
                        let (place, words) = (&mut contexts[start..], self.contexts(first + start, centre));
                        // A copy of a known size needs no call.
                        match place.first_chunk_mut() {
                            Some(whole) => *whole = words,
                            None => place.copy_from_slice(&words[..place.len()]),
                        }
                    }
                    window.positives = outputs.iter().rfold(0, |bits, output| bits << 1 | u8::from(output.1));
                    window.positives |= if index < last { Window::GOES_ON } else { 0 };
                    (window.rate, window.outputs, window.inputs) = (rate, outputs.len() as u8, inputs as u16);
                })?;
            }
        }
        Ok(())
    }
}

/// Noise words, drawn many at a time so that the cache misses overlap.
struct Draws<'a> {
    noise: &'a Noise,
    random: Xoshiro256PlusPlus,
    words: [u32; 256],
    next: usize,
}

impl Draws<'_> {
    #[inline(always)]
    fn take(&mut self, count: usize) -> &[u32] {
        if self.next > self.words.len() - count {
            let mut random = self.random.clone();
            self.words.fill_with(|| self.noise.draw(random.next_u64()));
            (self.random, self.next) = (random, 0);
        }
        self.next += count;
        &self.words[self.next - count..self.next]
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
