//! `ringshard bench collectives`

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use ringshard::group::Group;
use ringshard::launch::Scope;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::cores::Cores;
use super::harness::case::word;
use super::harness::run::run_children;
use super::harness::summary::{is_usually_near, time};
use super::plot::{Axis, Plot};
use super::ranks::{self, Collective, Contestant, Sample, Work};
use super::report::Outputs;
use crate::command::{interrupt, output, units};

const MEMORIES: [&str; 2] = ["ordinary", "group"];

/// Measure collectives on f32, with ordinary buffers and with buffers in the group's memory
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ringshard bench collectives --ranks 4 --op all-reduce --plot collectives.svg"
)]
pub struct Collectives {
    /// Processes; they may outnumber the cores
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=256))]
    ranks: u16,
    /// Collectives
    #[arg(long, value_delimiter = ',', default_value = "all-reduce,broadcast,scatter,all-gather")]
    op: Vec<Collective>,
    /// What each rank gives, or gets from a scatter: 4 bytes to 1GiB
    #[arg(long, value_delimiter = ',', default_value = "8,4KiB,256KiB,4MiB", value_parser = size)]
    size: Vec<usize>,
    /// Write the input and check the output in every call, as part of its time
    #[arg(long)]
    touch: bool,
    /// The length of each pass of each case
    #[arg(long, value_name = "T", default_value = "50ms", value_parser = units::pass_duration)]
    duration: Duration,
    /// Interleaved passes
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    passes: u16,
    #[command(flatten)]
    cores: Cores,
    #[command(flatten)]
    outputs: Outputs,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let is_fine = |bytes: &usize| (4..=1 << 30).contains(bytes) && bytes.is_multiple_of(4);
    Some(units::size(text)?).filter(is_fine).ok_or("expected a multiple of 4 bytes, up to 1GiB")
}

/// What one rank is to do.
#[derive(Serialize, Deserialize)]
pub struct Arguments {
    rank: usize,
    ranks: usize,
    works: Vec<Work>,
    passes: usize,
    duration: Duration,
}

/// The samples for each work, and each of [`MEMORIES`].
type Samples = Vec<Vec<Vec<Sample>>>;

pub fn run_rank(scope: &Scope, arguments: Arguments) -> Result<Samples> {
    let mut group =
        Group::named(scope.name("group")).dir(scope.dir()).rank(arguments.rank).join(arguments.ranks)?;
    let contestants =
        [false, true].map(|in_group_memory| Contestant { call: ranks::ringshard, in_group_memory });
    let compare =
        |work: &Work| ranks::compare(&mut group, *work, &contestants, arguments.passes, arguments.duration);
    let samples = arguments.works.iter().map(compare).collect::<Result<_>>()?;
    Ok(if arguments.rank == 0 { samples } else { Vec::new() })
}

impl Collectives {
    pub fn run(self) -> Result<()> {
        let machine = self.cores.machine(self.ranks.into())?;
        self.outputs.prepare(None)?;
        interrupt::listen()?;
        let sized =
            |&collective| self.size.iter().map(move |&bytes| Work { collective, bytes, touch: self.touch });
        let (works, ranks): (Vec<_>, usize) = (self.op.iter().flat_map(sized).collect(), self.ranks.into());
        let child = |rank: usize| {
            let arguments = Arguments {
                rank,
                ranks,
                works: works.clone(),
                passes: self.passes.into(),
                duration: self.duration,
            };
            (
                format!("rank {rank}"),
                machine.is_pinned.then(|| machine.cores[rank % machine.cores.len()]),
                arguments,
            )
        };
        let samples: Samples = run_children::<_, Samples>("collectives", (0..ranks).map(child))?.concat();

        let usual = is_usually_near(samples.iter().flatten().flatten().map(|sample| sample.is_near));
        let title = format!("Collectives of f32 on {ranks} ranks");
        let (mut plot, mut results) = (Plot::new(title.clone(), Axis::Bytes, Axis::Time), Vec::new());
        let mut text = format!(
            "{title}\n{machine}\n\n{:<10} {:>9} {:>10} {:>10}\n",
            "", "size", MEMORIES[0], MEMORIES[1]
        );
        for (work, samples) in works.iter().zip(&samples) {
            let (name, size) =
                (word(work.collective), ByteSize(work.bytes as u64).to_string().replace(".0", ""));
            text += &format!("{name:<10} {size:>9}");
            for (memory, samples) in MEMORIES.into_iter().zip(samples) {
                let like = ranks::median(samples, |sample| sample.is_near == usual);
                let (ns, passes) = like.or_else(|| ranks::median(samples, |_| true)).unwrap_or_default();
                text += &format!(" {:>10}", time(ns));
                plot.add(&format!("{name}, {memory}"), memory == MEMORIES[1], (work.bytes as f64, ns));
                results.push(json!({
                    "name": format!("{name}-{}-{memory}", work.bytes), "op": name, "size_bytes": work.bytes, "memory": memory,
                    "ranks": ranks, "passes": passes, "time_ns": ns, "bytes_per_s": work.bytes as f64 / ns * 1e9,
                }));
            }
            text.push('\n');
        }
        self.outputs.plot.iter().try_for_each(|path| plot.draw(path))?;
        if self.outputs.json {
            return Ok(output::json(
                &json!({ "title": title, "machine": machine, "is_near": usual, "results": results }),
            )?);
        }
        let cores = if usual == Some(true) { "near" } else { "far apart" };
        Ok(writeln!(io::stdout(), "{text}\nThe cores were mostly {cores}.")?)
    }
}
