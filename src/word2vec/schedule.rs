//! The order in which a shard trains its buckets.
//!
//! Steps are counted through all of a phase's rounds, `P` to a round. In step `s`, input block `i` is trained against output
//! block `(i + s) mod P`. So a bucket follows its input block's last step, and the last step of input block `i + 1`, which had
//! its output block. Any order that keeps to those two gives the same result.
//!
//! A shard owns adjacent input blocks. It takes an output block through all of them, from the highest down, while that block
//! is in its cache; this is a *pass*. It then hands the block to the shard below. Its lowest block is so some steps ahead of
//! its highest, and by that many passes it may run ahead of the shard above. There is no barrier.

use std::ops::Range;

/// The input blocks of a shard. There are no more shards than blocks.
pub(super) fn owned(blocks: usize, shards: usize, shard: usize) -> Range<usize> {
    blocks * shard / shards..blocks * (shard + 1) / shards
}

#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub input: usize,
    pub step: usize,
    /// Whether the shard above must first hand over the output block, and whether it then goes to the shard below.
    pub takes_over: bool,
    pub hands_over: bool,
}

/// The buckets of these passes, without those from step `end` on.
pub(super) fn turns(owned: Range<usize>, passes: Range<usize>, end: usize) -> impl Iterator<Item = Turn> {
    let turn = move |pass: usize, input: usize| {
        let step = pass.checked_sub(input - owned.start).filter(|step| *step < end)?;
        Some(Turn {
            input,
            step,
            takes_over: input + 1 == owned.end && step > 0,
            hands_over: input == owned.start,
        })
    };
    passes.flat_map(move |pass| (owned.start..owned.end).rev().filter_map(move |input| turn(pass, input)))
}

#[cfg(test)]
#[test]
fn each_block_sees_its_steps_in_order_however_far_a_shard_runs_ahead() {
    for (blocks, shards) in [(1, 1), (8, 1), (8, 2), (8, 3), (8, 8), (32, 11)] {
        let end = 3 * blocks;
        let all = |shard| turns(owned(blocks, shards, shard), 0..end + blocks, end).peekable();
        let mut left = Vec::from_iter((0..shards).map(all));
        let (mut handed, mut inputs, mut outputs) = (vec![0; shards], vec![0; blocks], vec![0; blocks]);
        for shard in (0..shards).cycle().take(shards * end) {
            while let Some(turn) = left[shard].next_if(|turn| !turn.takes_over || handed[shard] > 0) {
                handed[shard] -= usize::from(turn.takes_over);
                for steps in [&mut inputs[turn.input], &mut outputs[(turn.input + turn.step) % blocks]] {
                    assert_eq!(std::mem::replace(steps, turn.step + 1), turn.step);
                }
                handed[(shard + shards - 1) % shards] += usize::from(turn.hands_over);
            }
        }
        assert!(inputs.iter().chain(&outputs).all(|steps| *steps == end));
    }
}
