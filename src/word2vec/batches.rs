//! Skip-gram's worker: it turns each chunk into a batch, with its words sorted by the shard that owns them.

use zerocopy::{FromBytes, IntoBytes};

use super::blocks::Blocks;
use super::chunk::Chunk;
use super::messages::{Batch, Centre};
use super::plan::Plan;
use super::schedule;
use super::tokens::ID_MASK;
use crate::{Framer, Result, Sender};

pub(super) struct Batches<'a> {
    plan: &'a Plan,
    chunk: Chunk<'a>,
    blocks: Blocks,
    /// Each block's shard.
    owners: Vec<usize>,
}

impl<'a> Batches<'a> {
    pub fn new(plan: &'a Plan) -> Result<Self> {
        let (counts, shards) = (plan.counts()?, plan.active_shards());
        let owners = (0..shards)
            .flat_map(|shard| schedule::owned(plan.grid.blocks, shards, shard).map(move |_| shard));
        Ok(Self {
            plan,
            chunk: Chunk::new(plan, &counts)?,
            blocks: plan.blocks(&counts),
            owners: owners.collect(),
        })
    }

    /// Sends this worker's chunks.
    pub fn run(&mut self, index: usize, output: &mut Sender) -> Result<()> {
        let mut framer = Framer::<Batch>::new(index as u64);
        for chunk in self.plan.chunks_of(index) {
            let len = self.load(chunk)?;
            let mut frame = output.claim_frame(&mut framer, Plan::frame_bytes_for(len))?;
            frame.stack_slice_with(len, |batch| self.fill(batch)).expect("the frame is that long");
            frame.commit();
        }
        Ok(())
    }

    /// Returns the length of its batch.
    pub fn load(&mut self, chunk: u64) -> Result<usize> {
        self.chunk.load(chunk)?;
        Ok(Batch::len(self.chunk.tokens.len(), self.plan.active_shards(), self.chunk.centres.len()))
    }

    /// Writes the chunk that was loaded last. It is a counting sort.
    pub fn fill(&self, batch: &mut Batch) {
        let (Chunk { tokens, centres, spans, .. }, shards) = (&self.chunk, self.plan.active_shards());
        let (codes, rest) = batch.words.split_at_mut(tokens.len());
        let (ends, sorted) = rest.split_at_mut(shards);
        let sorted = <[Centre]>::mut_from_bytes(sorted.as_mut_bytes()).expect("they are two words each");
        (batch.tokens, batch.shards) = (codes.len() as u32, shards as u32);
        codes
            .iter_mut()
            .zip(tokens)
            .for_each(|(code, token)| *code = self.blocks.codes[(token & ID_MASK) as usize]);

        let owner = |index: usize| self.owners[self.blocks.decode(codes[index]).0];
        ends.fill(0);
        centres.clone().for_each(|index| ends[owner(index)] += 1);
        ends.iter_mut().fold(0, |start, end| start + std::mem::replace(end, start));
        for (index, span) in centres.clone().zip(spans) {
            let (end, index) = (&mut ends[owner(index)], index as u32);
            sorted[*end as usize] =
                Centre { index, before: (index - span.start) as u16, after: (span.end - 1 - index) as u16 };
            *end += 1;
        }
    }
}
