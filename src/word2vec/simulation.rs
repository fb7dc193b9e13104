//! How skip-gram's schedule would do on more cores than this host has. `tools/simulate-shards.sh` runs it.
//!
//! One thread does all the work of some rounds, with the code that ships and in the order of shards in lockstep, and times
//! each chunk, each shard's sorting and each bucket. The schedule is then played with those times, with a core for each
//! shard. A worker takes all its time from one shard's core. Traffic between cores, beyond a fixed cost for each handover,
//! is not modelled.

use std::cell::Cell;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use zerocopy::{FromBytes, IntoBytes};

use super::batches::Batches;
use super::buckets::{Outputs, Round};
use super::corpus::{self, Selection, WORDS_IN_MEMORY};
use super::messages::Batch;
use super::plan::Plan;
use super::schedule::{self, Turn};
use super::{Settings, Trainer};
use crate::Result;
use crate::kernel::Matrix;

const ROUNDS: usize = 12;
/// A wake-up.
const HANDOVER_S: f64 = 50e-6;

/// A piece of a shard's work, and its seconds.
type Work = (Option<Turn>, f64);

fn timed<T>(seconds: &mut f64, work: impl FnOnce() -> T) -> T {
    let (started, result) = (Instant::now(), work());
    *seconds += started.elapsed().as_secs_f64();
    result
}

/// Each shard's work, in its order.
fn measure(plan: &Plan, matrix: Matrix<'_>) -> Result<Vec<Vec<Work>>> {
    let (blocks, shards) = (plan.grid.blocks, plan.active_shards());
    let (mut batches, mut outputs) = (Batches::new(plan)?, Outputs::new(plan)?);
    let owned = |shard| schedule::owned(blocks, shards, shard);
    let mut rounds =
        Vec::from_iter((0..shards).map(|shard| [(); 2].map(|()| Round::new(owned(shard), blocks))));
    let (mut work, mut next_chunk) = (vec![Vec::new(); shards], 0);
    for number in 0..=ROUNDS {
        let chunks = if number < ROUNDS { plan.round_of(next_chunk) } else { 0..0 };
        let (mut seconds, mut frames) = (vec![0.0; shards], Vec::new());
        for chunk in chunks.clone() {
            let host = chunk as usize % plan.workers * shards / plan.workers;
            frames.push(timed(&mut seconds[host], || -> Result<_> {
                let mut words = vec![0_u32; 2 + batches.load(chunk)?];
                batches.fill(Batch::mut_from_bytes(words.as_mut_bytes()).expect("it is words"));
                Ok(words)
            })?);
        }
        next_chunk = chunks.end;
        for (shard, seconds) in seconds.iter_mut().enumerate() {
            let round = &mut rounds[shard][number % 2];
            round.finish();
            round.chunks = chunks.clone();
            for words in &frames {
                let batch = Batch::ref_from_bytes(words.as_bytes()).expect("it is words");
                timed(seconds, || round.add(&outputs.blocks, batch, shard))?;
            }
            work[shard].push((None, *seconds));
        }
        for (pass, shard) in (number * blocks..(number + 1) * blocks)
            .flat_map(|pass| (0..shards).map(move |shard| (pass, shard)))
        {
            for turn in schedule::turns(owned(shard), pass..pass + 1, ROUNDS * blocks) {
                let (round, mut seconds) = (&mut rounds[shard][turn.step / blocks % 2], 0.0);
                timed(&mut seconds, || outputs.train(matrix, round, turn.input, turn.step % blocks))?;
                work[shard].push((Some(turn), seconds));
            }
        }
    }
    Ok(work)
}

/// When the last shard is done.
fn play(work: &[Vec<Work>]) -> f64 {
    let mut left = Vec::from_iter(work.iter().map(|work| work.iter().peekable()));
    let (mut clocks, mut handovers) = (vec![0.0_f64; work.len()], vec![Vec::new(); work.len()]);
    while left.iter_mut().any(|work| work.peek().is_some()) {
        for (shard, clock) in clocks.iter_mut().enumerate() {
            while let Some(&&(turn, seconds)) = left[shard].peek() {
                if let Some(turn) = turn.filter(|turn| turn.takes_over && work.len() > 1) {
                    let Some(handed) = handovers[(shard + 1) % work.len()].get(turn.step - 1) else { break };
                    *clock = clock.max(handed + HANDOVER_S);
                }
                *clock += seconds;
                handovers[shard].extend(turn.filter(|turn| turn.hands_over).map(|_| *clock));
                left[shard].next();
            }
        }
    }
    clocks.into_iter().fold(0.0, f64::max)
}

#[test]
fn a_slow_shard_holds_up_the_others_once_their_lead_is_spent() {
    let work = |seconds: [f64; 2]| {
        let turns = |shard| schedule::turns(schedule::owned(4, 2, shard), 0..41, 40);
        [0, 1].map(|shard| Vec::from_iter(turns(shard).map(|turn| (Some(turn), seconds[shard]))))
    };
    assert!((play(&work([1.0, 1.0])) - 80.0).abs() < 0.01);
    assert!((play(&work([1.0, 3.0])) - 240.0).abs() < 0.01);
}

#[test]
#[ignore = "a benchmark, which needs $CORPUS"]
fn simulate() -> Result<()> {
    let path = std::env::var_os("CORPUS").expect("CORPUS names a file").into();
    let selection =
        Selection { min_count: 5, max_vocab: None, is_known: &|_| false, words_in_memory: WORDS_IN_MEMORY };
    let corpus = corpus::read(&[path], selection, &mut |_| Ok(()))?;
    let counts = &corpus.vocabulary.counts;
    corpus.tokens.write_all_at(counts.as_bytes(), 4 * corpus.token_count).expect("there is room");
    let token_file = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&corpus.tokens));
    let cells = vec![Cell::new(0.0); 2 * counts.len() * Matrix::stride_for(100) + 16];
    let matrix = Matrix::new(&cells[cells.as_ptr().align_offset(64)..], 100);
    (0..matrix.rows() as u32).for_each(|row| matrix.row(row)[row as usize % 100].set(0.01));

    let mut alone = 0.0;
    for cores in [1, 4, 8, 12, 16, 32, 64] {
        let settings = Settings { sample: 1e-4, shards: Some(cores), ..Settings::default() };
        let mut plan = Trainer::new(settings).plan(counts, corpus.token_count, (&token_file).into(), None);
        plan.phase = 0..plan.chunks();
        // The least of three for each piece, since this host's interruptions are no part of the schedule.
        let mut work = measure(&plan, matrix)?;
        for _ in 0..2 {
            let again = measure(&plan, matrix)?.concat();
            work.iter_mut().flatten().zip(again).for_each(|(least, piece)| least.1 = least.1.min(piece.1));
        }
        let seconds = play(&work);
        alone = if cores == 1 { seconds } else { alone };
        let (words, blocks, efficiency) = (plan.words, plan.grid.blocks, alone / seconds / cores as f64);
        println!(
            "{words} words in {blocks} blocks, on {cores:2} cores: {seconds:.3} s, efficiency {efficiency:.2}"
        );
    }
    Ok(())
}
