//! `ringshard bench resources`

use std::io::{self, Write};

use anyhow::{Result, ensure};
use ringshard::resources::Resources;
use serde_json::json;

use super::harness::summary::{median, time};
use super::naive::Naive;
use super::plot::{Axis, Plot};
use super::report::Outputs;
use super::workloads::workloads;
use crate::command::output;

const BASELINE: &str = "a list with linear search, which is Mesos's method; Mesos itself is not run";

/// Measure resource arithmetic on Mesos's workloads, beside a list with linear search
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard bench resources --json")]
pub struct Arithmetic {
    /// Interleaved passes
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    passes: u16,
    #[command(flatten)]
    outputs: Outputs,
}

impl Arithmetic {
    pub fn run(self) -> Result<()> {
        self.outputs.prepare(None)?;
        let mut text = format!("Resource arithmetic, for each operation\nThe baseline is {BASELINE}.\n\n");
        text += &format!(
            "{:<24}{:>11}{:>11}{:>11}{:>14}\n",
            "", "ringshard", "baseline", "speedup", "at 10x size"
        );
        let (mut results, mut plot) = (
            Vec::new(),
            Plot::new("Resource arithmetic, by entries or ranges".into(), Axis::Factor, Axis::Time),
        );
        for (usual, large) in workloads(1).into_iter().zip(workloads(10)) {
            let (ours, theirs, larger) =
                (usual.prepare::<Resources>(), usual.prepare::<Naive>(), large.prepare::<Resources>());
            let mut times: [Vec<f64>; 3] = Default::default();
            for _ in 0..self.passes {
                let (found, expected) = (usual.run(&ours), usual.run(&theirs));
                // The naive list reads no counts of copies.
                let total =
                    Naive::parse(&found.1.filter(|entry| !entry.to_string().ends_with('>')).to_string());
                let is_complete = usual.name.starts_with("shared") || total.contains(&expected.1);
                ensure!(
                    found.2 == expected.2 && expected.1.contains(&total) && is_complete,
                    "{} differs from the baseline",
                    usual.name
                );
                times
                    .iter_mut()
                    .zip([found.0, expected.0, large.run(&larger).0])
                    .for_each(|(times, time)| times.push(time.as_secs_f64()));
            }
            let [ns, baseline_ns, large_ns] =
                times.map(|times| median(times).unwrap_or_default() * 1e9 / usual.repeats as f64);
            let (name, growth) = (&usual.name, usual.scales.then_some(large_ns / ns));
            let shown = growth.map_or(String::new(), |growth| format!("{growth:.1}x"));
            text += &format!(
                "{name:<24}{:>11}{:>11}{:>10.1}x{shown:>14}\n",
                time(ns),
                time(baseline_ns),
                baseline_ns / ns
            );
            [(1.0, ns), (10.0, large_ns)]
                .into_iter()
                .filter(|_| usual.scales)
                .for_each(|point| plot.add(name, false, point));
            results.push(json!({ "name": name, "time_ns": ns, "baseline_ns": baseline_ns, "speedup": baseline_ns / ns, "growth_at_10x": growth }));
        }
        self.outputs.plot.iter().try_for_each(|path| plot.draw(path))?;
        if self.outputs.json {
            return Ok(output::json(
                &json!({ "title": "Resource arithmetic", "baseline_description": BASELINE, "results": results }),
            )?);
        }
        Ok(write!(io::stdout(), "{text}")?)
    }
}
