//! CBOW's worker: it turns chunks of the corpus into frames of windows.

use std::hint::select_unpredictable;
use std::ops::Range;

use rand::Rng;
use rand_xoshiro::Xoshiro256PlusPlus;

use super::chunk::{Chunk, PADDING};
use super::huffman::Tree;
use super::messages::Window;
use super::noise::Noise;
use super::plan::Plan;
use super::tokens::ID_MASK;
use crate::kernel::Tile;
use crate::message::{FrameBuilder, FrameFull};
use crate::{Error, FrameClaim, Framer, Result, Sender};

const _: () = assert!(Window::MAX_INPUTS <= PADDING);

pub(super) struct Windows<'a> {
    plan: &'a Plan,
    chunk: Chunk<'a>,
    /// Hogwild shards each draw from a part of their own, so that most output rows stay in one core's
    /// cache. Otherwise there is one part.
    noise: Vec<Noise>,
    /// How many chunks have drawn from each part.
    noise_uses: Vec<u64>,
    tree: Option<Tree>,
}

impl<'a> Windows<'a> {
    pub fn new(plan: &'a Plan) -> Result<Self> {
        let counts = plan.counts()?;
        let noise = Noise::parts(&counts, plan.settings.ns_exponent, plan.active_shards());
        let tree = plan.settings.hs.then(|| Tree::new(&counts));
        Ok(Self { plan, chunk: Chunk::new(plan, &counts)?, tree, noise_uses: vec![0; noise.len()], noise })
    }

    /// Sends this worker's chunks, each to the first of `outputs` that has room.
    pub fn run(&mut self, index: usize, outputs: &mut [Sender]) -> Result<()> {
        let (mut framer, bytes) = (Framer::<Window>::new(index as u64), self.plan.frame_bytes());
        let mut turn = index;
        for chunk in self.plan.chunks_of(index) {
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
        let random = self.chunk.load(chunk)?;
        let Chunk { centres, spans, .. } = &self.chunk;
        let [first_rate, last_rate] = [chunk, chunk + 1].map(|chunks| self.plan.rate(chunks as f64));
        let fall = (first_rate - last_rate) / centres.len() as f32;
        let mut noise = Draws { noise: &self.noise[part], random, words: [0; _], next: usize::MAX };
        let is_plain = self.tree.is_none()
            && self.plan.window_inputs() == Window::MAX_INPUTS
            && self.plan.settings.negative < Tile::MAX_OUTPUTS;
        let mut outputs = Vec::new();
        for (centre, span) in centres.clone().zip(spans) {
            let (span, rate) =
                (span.start as usize..span.end as usize, first_rate - fall * (centre - centres.start) as f32);
            let stacked = if is_plain {
                self.stack_plain(frame, span, centre, rate, &mut noise)
            } else {
                self.stack_any(frame, span, centre, rate, &mut noise, &mut outputs)
            };
            stacked.expect("a frame has room for its chunk");
        }
        Ok(())
    }

    /// The word whose first window comes a little later, for the shard to fetch.
    #[inline(always)]
    fn entering(&self, centre: usize) -> u32 {
        self.chunk.tokens.get(centre + self.plan.settings.window).map_or(0, |token| token & ID_MASK)
    }

    /// The words from `first` on, without the centre.
    #[inline(always)]
    fn contexts(&self, first: usize, centre: usize) -> [u32; Window::MAX_INPUTS] {
        let tokens: &[u32; Window::MAX_INPUTS + 1] =
            self.chunk.tokens[first..].first_chunk().expect("padded");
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
        let (word, words) = (self.chunk.tokens[centre] & ID_MASK, self.plan.words as u32);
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
            (self.chunk.tokens[centre] & ID_MASK, self.plan.words as u32, self.plan.window_inputs());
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
