//! A messaging benchmark's results: as a table, JSON, percentile text and a plot.

use std::fmt::Write as _;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ringshard::files::Destination;
use serde_json::{Value, json};

use super::harness::case::{Case, Measure, Wait, word};
use super::harness::machine::Machine;
use super::harness::run::Sample;
use super::harness::summary::{self, PERCENTILES, Row};
use super::plot::{Axis, Plot};
use crate::command::output;

/// Where any benchmark's results go.
#[derive(clap::Args)]
pub struct Outputs {
    /// Print the results as JSON
    #[arg(long)]
    pub json: bool,
    /// Draw the results
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}

impl Outputs {
    /// Fails now, rather than after the run.
    pub fn prepare(&self, folder: Option<&Path>) -> Result<()> {
        self.plot.as_ref().map(Destination::new).transpose()?;
        folder
            .iter()
            .try_for_each(|path| fs::create_dir_all(path).with_context(|| format!("cannot make {path:?}")))
    }
}

pub struct Report<'a> {
    machine: &'a Machine,
    measure: Measure,
    rows: Vec<Row<'a>>,
    warnings: Vec<String>,
}

impl<'a> Report<'a> {
    /// Keeps the passes in which the cores were as they mostly were, so that like is compared with like.
    pub fn new(
        machine: &'a Machine,
        measure: Measure,
        load: f64,
        cases: &'a [Case],
        samples: &[Vec<Sample>],
    ) -> Self {
        let usual = summary::is_usually_near(samples.iter().flatten().map(Sample::is_near));
        let rows = cases.iter().zip(samples).filter_map(|(case, samples)| {
            Row::new(case, samples.iter().filter(|sample| sample.is_near() == usual))
                .or_else(|| Row::new(case, samples.iter()))
        });

        let mut warnings = Vec::new();
        let (processes, cores) =
            (cases.iter().map(|case| case.parts().len()).max().unwrap_or(0), machine.cores.len());
        if processes > cores {
            warnings.push(format!("{processes} processes share {cores} core(s), unpinned; those that spin wait for the scheduler"));
        }
        if load > 0.2 {
            warnings
                .push(format!("the machine is busy: other programs used {:.0}% of the cores", 100.0 * load));
        }
        let floors = || samples.iter().flatten().filter_map(|sample| sample.floors_ns).flatten();
        if let Some((low, high)) = floors().min().zip(floors().max()).filter(|(low, high)| 2 * high > 3 * low)
        {
            let state = if usual == Some(true) { "near" } else { "far apart" };
            warnings.push(format!("the floor moved between {low} and {high} ns; where a case has passes with the cores {state}, only those count"));
        }
        Self { machine, measure, rows: rows.collect(), warnings }
    }

    fn title(&self) -> String {
        match self.measure {
            Measure::RoundTrip { rate: None } => "Round trip".into(),
            Measure::RoundTrip { rate: Some(rate) } => {
                format!("Round trip from when due, at {rate} a second")
            }
            Measure::OneWay { rate } => format!("One way from when due, at {rate} a second"),
            Measure::Throughput => "Throughput".into(),
        }
    }

    fn json(&self, row: &Row<'_>) -> Value {
        let Case { transport, size, wait, kind, senders, receivers, .. } = row.case;
        let mut value = json!({ "name": name(row.case), "transport": transport, "size_bytes": size, "wait": wait, "passes": row.passes });
        if self.measure == Measure::Throughput {
            (value["messages_per_s"], value["bytes_per_s"]) =
                (row.messages_per_s.into(), row.bytes_per_s().into());
        } else {
            value["samples"] = row.latencies.len().into();
            for (title, quantile) in PERCENTILES {
                value[title.replace('.', "") + "_ns"] = row.latencies.value_at_quantile(quantile).into();
            }
        }
        if transport == "ringshard" {
            (value["kind"], value["senders"], value["receivers"]) =
                (json!(kind), json!(senders), json!(receivers));
            let is_baseline = |other: &&Row<'_>| {
                (&*other.case.transport, other.case.size, other.case.wait) == ("unix-socket", *size, *wait)
            };
            if let Some(baseline) = self.rows.iter().find(is_baseline) {
                (value["baseline"], value["speedup"]) =
                    (name(baseline.case).into(), (baseline.time_ns() / row.time_ns()).into());
            }
        }
        value
    }

    pub fn publish(&self, outputs: &Outputs) -> Result<()> {
        for warning in &self.warnings {
            let _ = writeln!(io::stderr(), "warning: {warning}");
        }
        outputs.plot.iter().try_for_each(|path| self.plot().draw(path))?;
        if outputs.json {
            let results: Vec<_> = self.rows.iter().map(|row| self.json(row)).collect();
            return Ok(output::json(
                &json!({ "title": self.title(), "machine": self.machine, "warnings": self.warnings, "results": results }),
            )?);
        }
        Ok(write!(io::stdout(), "{}\n{}\n\n{}", self.title(), self.machine, summary::table(&self.rows))?)
    }

    fn plot(&self) -> Plot {
        let is_throughput = self.measure == Measure::Throughput;
        let (x, y) =
            if is_throughput { (Axis::Bytes, Axis::BytesPerSecond) } else { (Axis::Percentile, Axis::Time) };
        let mut plot = Plot::new(self.title(), x, y);
        for row in &self.rows {
            let (name, is_dashed) =
                (format!("{}, {}", row.case.contestant(), word(row.case.wait)), row.case.wait == Wait::Sleep);
            if is_throughput {
                plot.add(&name, is_dashed, (row.case.size as f64, row.bytes_per_s()));
                continue;
            }
            let name = format!("{name}, {} B", row.case.size);
            // Further out there are too few samples to mean anything.
            for one_in in (1..)
                .map(|step| 10_f64.powf(f64::from(step) / 12.0))
                .take_while(|&one_in| one_in <= row.latencies.len().max(2) as f64)
            {
                plot.add(
                    &name,
                    is_dashed,
                    (one_in, row.latencies.value_at_quantile(1.0 - 1.0 / one_in) as f64),
                );
            }
        }
        plot
    }

    pub fn write_percentiles(&self, folder: &Path) -> Result<()> {
        for Row { case, latencies, .. } in &self.rows {
            let mut text = format!(
                "{:>12} {:>14} {:>10} {:>14}\n\n",
                "Value", "Percentile", "TotalCount", "1/(1-Percentile)"
            );
            let mut total = 0;
            for step in latencies.iter_quantiles(5) {
                total += step.count_since_last_iteration();
                let (value, quantile) = (step.value_iterated_to() as f64, step.quantile_iterated_to());
                let one_in =
                    if quantile < 1.0 { format!(" {:14.2}", 1.0 / (1.0 - quantile)) } else { String::new() };
                writeln!(text, "{value:12.3} {quantile:2.12} {total:10}{one_in}")?;
            }
            writeln!(
                text,
                "#[Mean    = {:12.3}, StdDeviation   = {:12.3}]",
                latencies.mean(),
                latencies.stdev()
            )?;
            writeln!(
                text,
                "#[Max     = {:12.3}, Total count    = {:12}]",
                latencies.max() as f64,
                latencies.len()
            )?;
            writeln!(text, "#[Buckets = {:12}, SubBuckets     = {:12}]", latencies.buckets(), 2048)?;
            let path = folder.join(name(case) + ".hgrm");
            fs::write(&path, text).with_context(|| format!("cannot write {path:?}"))?;
        }
        Ok(())
    }
}

/// Such as `ringshard-32-spin`.
fn name(case: &Case) -> String {
    format!("{}-{}-{}", case.contestant().replace(' ', "-").replace(':', "x"), case.size, word(case.wait))
}
