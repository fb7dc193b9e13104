//! What the ranks of a benchmark of collectives do, with any library.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ringshard::group::{Deal, Group, Reduction};
use serde::{Deserialize, Serialize};

/// A round trip of `send` and `recv` below this means that the cores of ranks 0 and 1 share a cache.
const NEAR_NS: f64 = 480.0;
const LINE_FLOATS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Collective {
    AllReduce,
    Broadcast,
    Scatter,
    AllGather,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Work {
    pub collective: Collective,
    /// What each rank gives, or gets from a scatter.
    pub bytes: usize,
    /// Whether every call has its input written and its output checked, and not only the first and the last.
    pub touch: bool,
}

/// One rank's way to make a call on `f32`, with root 0. It returns this rank's result.
pub type Call = for<'a> fn(&'a mut Group, Collective, &'a mut [f32], &'a mut [f32]) -> Result<&'a [f32]>;

pub fn ringshard<'a>(
    group: &'a mut Group,
    collective: Collective,
    input: &'a mut [f32],
    output: &'a mut [f32],
) -> Result<&'a [f32]> {
    Ok(match collective {
        Collective::AllReduce => group.all_reduce(input, Reduction::Sum).map(|()| &*input)?,
        Collective::Broadcast => group.broadcast(0, input).map(|()| &*input)?,
        Collective::Scatter => group.scatter(0, input, &Deal::by_rank())?,
        Collective::AllGather => group.all_gather(input, output).map(|()| &*output)?,
    })
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    pub ns: f64,
    /// Nothing if that changed meanwhile.
    pub is_near: Option<bool>,
}

#[derive(Clone, Copy)]
pub struct Contestant {
    pub call: Call,
    pub in_group_memory: bool,
}

/// Each contestant's samples, from interleaved passes of about `duration`.
pub fn compare(
    group: &mut Group,
    work: Work,
    contestants: &[Contestant],
    passes: usize,
    duration: Duration,
) -> Result<Vec<Vec<Sample>>> {
    let count = work.bytes / size_of::<f32>();
    let len = if work.collective == Collective::Scatter { count * group.size() } else { count };
    let mut shared = group.alloc(if contestants.iter().any(|one| one.in_group_memory) { len } else { 0 })?;
    let output_len = if work.collective == Collective::AllGather { count * group.size() } else { count };
    let [mut private, mut output] = [len, output_len].map(|len| vec![1.0; len + 1024]);
    let (private, output) = (page_aligned(&mut private, len), page_aligned(&mut output, output_len));

    let (mut calls, mut samples) = (vec![1_u64; contestants.len()], vec![Vec::new(); contestants.len()]);
    let mut was_near = is_near(group)?;
    // The first two passes find how many calls fill one.
    for pass in 0..passes + 2 {
        for (index, contestant) in contestants.iter().enumerate() {
            let input = if contestant.in_group_memory { &mut shared[..] } else { &mut *private };
            let ns = time(group, work, contestant.call, input, output, calls[index])?;
            calls[index] = ((duration.as_nanos() as f64 / ns) as u64).max(2);
            let is_near = is_near(group)?;
            samples[index].extend(
                (pass >= 2).then_some(Sample { ns, is_near: (is_near == was_near).then_some(is_near) }),
            );
            was_near = is_near;
        }
    }
    Ok(samples)
}

fn page_aligned(values: &mut [f32], len: usize) -> &mut [f32] {
    let start = values.as_ptr().align_offset(4096);
    &mut values[start..][..len]
}

/// The slowest rank's nanoseconds for each call.
fn time(
    group: &mut Group,
    work: Work,
    call: Call,
    input: &mut [f32],
    output: &mut [f32],
    calls: u64,
) -> Result<f64> {
    let (rank, size, count) = (group.rank(), group.size(), work.bytes / size_of::<f32>());
    // Small whole numbers, whose sums are exact.
    let value = |rank: usize, index: usize, number: u64| {
        ((index as i32 + number as i32) & 0xfff) as f32 + rank as f32
    };
    let mut run = |group: &mut Group, number: u64, is_checked: bool| {
        if is_checked
            && (rank == 0 || matches!(work.collective, Collective::AllReduce | Collective::AllGather))
        {
            input.iter_mut().enumerate().for_each(|(index, into)| *into = value(rank, index, number));
        }
        let result = call(group, work.collective, input, output)?;
        if is_checked {
            ensure!(result.len() == count * if work.collective == Collective::AllGather { size } else { 1 });
            for (part, result) in result.chunks(count).enumerate() {
                let (start, scale, shift) = match work.collective {
                    Collective::AllReduce => (0, size as f32, (size * (size - 1) / 2) as f32),
                    Collective::Scatter => (rank * count, 1.0, 0.0),
                    Collective::Broadcast | Collective::AllGather => (0, 1.0, part as f32),
                };
                let is_wrong =
                    |(index, found): (usize, &f32)| *found != value(0, start + index, number) * scale + shift;
                ensure!(
                    !result.iter().enumerate().map(is_wrong).fold(false, |any, one| any | one),
                    "rank {rank} got a wrong result"
                );
            }
        } else if work.collective == Collective::Scatter && rank != 0 {
            // A share that is read in place has not moved until it is read.
            black_box(result.iter().step_by(LINE_FLOATS).fold(0, |all, one| all | one.to_bits()));
        }
        Ok(())
    };
    run(group, 0, true)?;
    group.barrier()?;
    let started = Instant::now();
    (0..calls).try_for_each(|number| run(group, number, work.touch))?;
    let mut ns = [started.elapsed().as_nanos() as f64 / calls as f64];
    run(group, calls, true)?;
    group.all_reduce(&mut ns, Reduction::Max)?;
    Ok(ns[0])
}

fn is_near(group: &mut Group) -> Result<bool> {
    let (rank, mut best) = (group.rank(), [f64::MAX]);
    for _ in 0..if rank < 2 && group.size() > 1 { 20 } else { 0 } {
        let started = Instant::now();
        for turn in 0..64 {
            if turn % 2 == rank {
                group.send(1 - rank, &[0_u8])?
            } else {
                group.recv(1 - rank, &mut [0_u8])?
            }
        }
        best[0] = best[0].min(started.elapsed().as_nanos() as f64 / 32.0);
    }
    group.all_reduce(&mut best, Reduction::Min)?;
    Ok(best[0] < NEAR_NS)
}

/// The median time of the samples that `keep` picks, and their number.
pub fn median(samples: &[Sample], keep: impl Fn(&Sample) -> bool) -> Option<(f64, usize)> {
    let mut times: Vec<_> = samples.iter().filter(|sample| keep(sample)).map(|sample| sample.ns).collect();
    times.sort_by(f64::total_cmp);
    Some((*times.get(times.len() / 2)?, times.len()))
}
