//! CBOW's worker: it turns each chunk into examples, one for each window.

use rand::Rng;

use super::blocks::Blocks;
use super::chunk::Chunk;
use super::huffman::Tree;
use super::messages::Examples;
use super::noise::Noise;
use super::plan::Plan;
use super::tokens::ID_MASK;
use crate::{Error, Framer, Result, Sender};

/// This many windows, from places far apart in the chunk, follow each other and share their noise words. So a shard fetches
/// those once, and can overlap the windows.
const LANES: usize = 8;
/// Each run of this many is sorted by width, so that a shard mispredicts fewer ends of loops.
const SORTED: usize = 128;

pub(super) struct Windows<'a> {
    plan: &'a Plan,
    chunk: Chunk<'a>,
    /// Hogwild shards each draw from a part of their own, so that most output rows stay in one core's
    /// cache. Otherwise there is one part.
    noise: Vec<Noise>,
    /// How many chunks have drawn from each part.
    noise_uses: Vec<u64>,
    blocks: Blocks,
    trees: Vec<Tree>,
    /// The examples of the present chunk.
    words: Vec<u32>,
    /// Each of its tokens' block.
    homes: Vec<usize>,
    /// Its windows, in the order of their examples.
    order: Vec<usize>,
}

impl<'a> Windows<'a> {
    pub fn new(plan: &'a Plan) -> Result<Self> {
        let counts = plan.counts()?;
        let blocks = plan.blocks(&counts);
        let noise = Noise::parts(&blocks.by_row(&counts), plan.settings.ns_exponent, plan.active_shards());
        let trees = if plan.settings.hs { blocks.trees(&counts) } else { Vec::new() };
        Ok(Self {
            plan,
            chunk: Chunk::new(plan, &counts)?,
            blocks,
            trees,
            noise_uses: vec![0; noise.len()],
            noise,
            words: Vec::new(),
            homes: Vec::new(),
            order: Vec::new(),
        })
    }

    /// Sends this worker's chunks, each to the first of `outputs` that has room.
    pub fn run(&mut self, index: usize, outputs: &mut [Sender]) -> Result<()> {
        let (mut framer, bytes) = (Framer::<Examples>::new(index as u64), self.plan.frame_bytes());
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
                    self.fill(chunk, part)?;
                    let fill = |examples: &mut Examples| {
                        examples.rate = self.plan.rate(chunk as f64 + 0.5);
                        examples.words.copy_from_slice(&self.words);
                    };
                    frame.stack_slice_with(self.words.len(), fill).expect("a frame has room for its chunk");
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

    fn fill(&mut self, chunk: u64, part: usize) -> Result<()> {
        let mut random = self.chunk.load(chunk)?;
        let Chunk { tokens, centres, spans, .. } = &mut self.chunk;
        self.homes.clear();
        for token in tokens.iter_mut() {
            let (block, row) = self.blocks.decode(self.blocks.codes[(*token & ID_MASK) as usize]);
            self.homes.push(block);
            *token = row;
        }
        let (words, first_node) = (self.plan.words as u32, self.plan.first_node() as u32);
        let lanes = if self.plan.settings.negative > 0 { LANES } else { 1 };
        let stride = centres.len().div_ceil(lanes);
        self.order.clear();
        self.order.extend(
            (0..stride)
                .flat_map(|first| (first..spans.len()).step_by(stride))
                .filter(|&index| spans[index].len() > 1),
        );
        self.order.chunks_mut(SORTED).for_each(|some| some.sort_by_key(|&index| spans[index].len()));
        let mut noise = vec![0; self.plan.settings.negative];
        self.words.clear();
        for group in self.order.chunks(LANES) {
            noise.fill_with(|| self.noise[part].draw(random.next_u64()));
            for &index in group {
                let (centre, span) = (centres.start + index, &spans[index]);
                let (word, contexts) = (
                    tokens[centre],
                    [&tokens[span.start as usize..centre], &tokens[centre + 1..span.end as usize]],
                );
                let path =
                    self.plan.settings.hs.then(|| self.blocks.path(&self.trees, self.homes[centre], word));
                let path = path.into_iter().flatten().map(|(node, label)| (first_node + node, label));
                let own = noise.first().map(|_| (words + word, true));
                let others = noise.iter().filter(|noise| **noise != word).map(|noise| (words + noise, false));
                Examples::push(&mut self.words, contexts, path.chain(own).chain(others));
            }
        }
        Ok(())
    }
}
