//! Runs ringshard, Aeron and iceoryx2 on the same work, interleaved, and prints the ratios.

mod aeron;
mod c;
#[allow(dead_code, reason = "the command uses the rest")]
#[path = "../../../../../ringshard/bench/harness/mod.rs"]
mod harness;
mod iceoryx;
#[allow(dead_code, reason = "the command uses the rest")]
#[path = "../../../../../ringshard/sys.rs"]
mod sys;

use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use harness::case::{Case, Measure, Wait};
use harness::machine::Machine;
use harness::run::{in_processes, interleave, run_case_if_child};
use harness::summary::{Row, table};
use harness::workload::Outcome;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 9)]
    passes: usize,
    /// Message sizes for throughput, in bytes. Round trips have 32
    #[arg(long, value_delimiter = ',', default_value = "32,65536,4194304")]
    size: Vec<usize>,
    #[arg(long, value_delimiter = ',', default_value = "ringshard,ringshard-c,floor,aeron-ipc,aeron-ring,iceoryx2")]
    only: Vec<String>,
    /// Run an endless shell loop on each core meanwhile
    #[arg(long)]
    busy: bool,
}

fn main() -> Result<()> {
    aeron::drive_if_asked()?;
    run_case_if_child(|scope, case, part| match case.transport.as_str() {
        "aeron-ipc" => aeron::ipc(case, part),
        "aeron-ring" => aeron::ring(scope, case, part),
        "ringshard-c" => c::run(scope, case, part),
        "iceoryx2" => iceoryx::run(scope, case, part),
        _ => harness::rings::run(scope, case, part),
    });
    let (options, machine) = (Options::parse(), Machine::new(&[], true, 2)?);
    let machine = if options.busy { machine.keep_busy()? } else { machine };
    println!("{machine}");
    let throughputs = options.size.iter().map(|&size| (Measure::Throughput, size));
    for (measure, size) in [(Measure::RoundTrip { rate: None }, 32)].into_iter().chain(throughputs) {
        let transports =
            options.only.iter().filter(|name| *name != "floor" || measure != Measure::Throughput);
        let case = |name: &String| {
            // The peers spin. For throughput ringshard keeps its default, which could wake a sleeper.
            let wait =
                if name.starts_with("ringshard") && measure == Measure::Throughput { Wait::Sleep } else { Wait::Spin };
            Case::new(name, measure, size, wait, Duration::from_millis(300))
        };
        let cases: Vec<_> = transports.map(case).collect();
        let samples = interleave(&machine, &cases, options.passes, |case| match case.transport.as_str() {
            "floor" => Ok(machine.floor(case.duration)?.iter().map(Outcome::of).collect()),
            "aeron-ipc" => aeron::with_driver(|| in_processes(&machine, case)),
            _ => in_processes(&machine, case),
        })?;
        for (is_near, state) in [(true, "near"), (false, "far apart")] {
            let rows = cases.iter().zip(&samples);
            let rows: Vec<_> = rows
                .filter_map(|(case, all)| {
                    Row::new(case, all.iter().filter(|one| one.is_near() == Some(is_near)))
                })
                .collect();
            if !rows.is_empty() {
                print!("\ncores {state}\n{}", table(&rows));
                print_ratios(&rows);
            }
        }
    }
    Ok(())
}

fn print_ratios(rows: &[Row<'_>]) {
    let Some(ours) = rows.iter().find(|row| row.case.transport == "ringshard") else { return };
    for peer in rows.iter().filter(|row| row.case != ours.case) {
        print!("{} takes {:.2}x ringshard's time", peer.case.transport, peer.time_ns() / ours.time_ns());
        let [theirs, ours] = [peer, ours].map(|row| row.latencies.value_at_quantile(0.999) as f64);
        println!(
            "{}",
            if ours > 0.0 { format!(", and {:.2}x at p99.9", theirs / ours) } else { String::new() }
        );
    }
}

/// For the harness, which starts this program again.
fn own_command() -> std::process::Command {
    std::process::Command::new("/proc/self/exe")
}
