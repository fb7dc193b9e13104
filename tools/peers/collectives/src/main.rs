//! One rank of a comparison with MPI. The same processes use both libraries in turn, on the same buffers. Rank 0
//! prints a line for each case and state of the cores: MPI's best time, ringshard's, and ringshard's with buffers in
//! the group's memory, in nanoseconds.

#[path = "../../../ringshard/bench/ranks.rs"]
mod ranks;

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Parser, ValueEnum};
use ranks::{Call, Collective, Contestant, Work};
use ringshard::group::Group;

#[link(name = "shim")]
unsafe extern "C" {
    safe fn shim_start(rank: &mut c_int, size: &mut c_int);
    safe fn shim_stop();
    fn shim_all_reduce(input: *const f32, output: *mut f32, count: c_int);
    fn shim_broadcast(data: *mut f32, count: c_int);
    fn shim_scatter(input: *const f32, output: *mut f32, count: c_int);
    fn shim_all_gather(input: *const f32, output: *mut f32, count: c_int);
}

#[derive(Parser)]
#[command(args_override_self = true)]
struct Arguments {
    #[arg(long, action = clap::ArgAction::Set, value_delimiter = ',', default_value = "all-reduce,broadcast,scatter,all-gather")]
    op: Vec<Collective>,
    #[arg(long, value_delimiter = ',', default_value = "8,4KiB,256KiB,4MiB,64MiB")]
    size: Vec<ByteSize>,
    #[arg(long, default_value_t = 15)]
    passes: usize,
    #[arg(long)]
    touch: bool,
}

fn mpi<'a, const IN_PLACE: bool>(group: &'a mut Group, collective: Collective, input: &'a mut [f32], output: &'a mut [f32]) -> Result<&'a [f32]> {
    let (from, into, count) = (input.as_mut_ptr(), output.as_mut_ptr(), input.len().min(output.len()));
    let is_in_input = match collective {
        Collective::AllReduce => IN_PLACE,
        Collective::Broadcast => true,
        Collective::Scatter => group.rank() == 0,
        Collective::AllGather => false,
    };
    // SAFETY: the shorter slice is one rank's part, and the other has a part for each rank where the call needs it.
    unsafe {
        match collective {
            Collective::AllReduce if IN_PLACE => shim_all_reduce(null(), from, count as c_int),
            Collective::AllReduce => shim_all_reduce(from, into, count as c_int),
            Collective::Broadcast => shim_broadcast(from, count as c_int),
            Collective::Scatter => shim_scatter(from, if is_in_input { null_mut() } else { into }, count as c_int),
            Collective::AllGather => shim_all_gather(from, into, count as c_int),
        }
    }
    Ok(if is_in_input { &input[..count] } else { output })
}

fn main() -> Result<()> {
    let (arguments, mut rank, mut size) = (Arguments::parse(), 0, 0);
    shim_start(&mut rank, &mut size);
    let mut group = Group::named("mpi").rank(rank as usize).join(size as usize)?;
    for &collective in &arguments.op {
        let calls: [(Call, bool); 4] = [(ranks::ringshard, false), (ranks::ringshard, true), (mpi::<true>, false), (mpi::<false>, false)];
        let contestants = calls.map(|(call, in_group_memory)| Contestant { call, in_group_memory });
        let contestants = &contestants[..if collective == Collective::AllReduce { 4 } else { 3 }];
        for bytes in &arguments.size {
            let work = Work { collective, bytes: bytes.as_u64() as usize, touch: arguments.touch };
            let samples = ranks::compare(&mut group, work, contestants, arguments.passes, Duration::from_millis(15))?;
            for (state, is_near) in [("near", true), ("far", false)] {
                let median = |samples: &Vec<_>| ranks::median(samples, |sample| sample.is_near == Some(is_near));
                if let Some(medians) = samples.iter().map(median).collect::<Option<Vec<_>>>().filter(|_| rank == 0) {
                    let name = collective.to_possible_value().expect("none is hidden");
                    let passes = medians.iter().map(|median| median.1).min().unwrap_or(0);
                    let best = medians[2..].iter().map(|median| median.0).fold(f64::MAX, f64::min);
                    println!("{size} {} {state} {} {passes} {best} {} {}", name.get_name(), work.bytes, medians[0].0, medians[1].0);
                }
            }
        }
    }
    shim_stop();
    Ok(())
}
