//! `ringshard bench`

mod baselines;
mod collectives;
mod cores;
mod harness;
mod idle;
mod messaging;
mod naive;
mod plot;
mod ranks;
mod report;
mod resources;
mod shard;
mod workloads;

use anyhow::Result;

use crate::command::sys;

/// Measure this machine, between real processes and beside baselines
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  ringshard bench latency")]
pub enum Bench {
    Latency(messaging::Latency),
    Throughput(messaging::Throughput),
    Collectives(collectives::Collectives),
    Shard(shard::Shard),
    Resources(resources::Arithmetic),
    Idle(idle::Idle),
}

impl Bench {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Latency(latency) => latency.run(),
            Self::Throughput(throughput) => throughput.run(),
            Self::Collectives(collectives) => collectives.run(),
            Self::Shard(shard) => shard.run(),
            Self::Resources(resources) => resources.run(),
            Self::Idle(idle) => idle.run(),
        }
    }
}

/// If a benchmark started this process, does its work and exits.
pub fn run_if_child() {
    shard::pin_if_child();
    idle::hold_if_child();
    harness::run::report_if_child("collectives", collectives::run_rank);
    harness::run::run_case_if_child(|scope, case, part| match case.transport.as_str() {
        "ringshard" => harness::rings::run(scope, case, part),
        _ => baselines::stream(scope, case, part),
    });
}
