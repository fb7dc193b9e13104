//! Turns samples into figures, and figures into a table.

use std::fmt::Write;

use bytesize::ByteSize;
use hdrhistogram::Histogram;

use super::case::{Case, Measure, word};
use super::run::Sample;
use super::workload::histogram;

pub const PERCENTILES: [(&str, f64); 6] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("p99.99", 0.9999), ("max", 1.0)];

pub struct Row<'a> {
    pub case: &'a Case,
    pub passes: usize,
    /// Of all the passes together.
    pub latencies: Histogram<u64>,
    /// The median of the passes.
    pub messages_per_s: f64,
}

impl<'a> Row<'a> {
    /// Nothing, if there is no sample.
    pub fn new<'s>(case: &'a Case, samples: impl Iterator<Item = &'s Sample>) -> Option<Self> {
        let (mut latencies, mut rates) = (histogram(), Vec::new());
        for sample in samples {
            let recorded = sample.outcomes.iter().flat_map(|outcome| &outcome.latencies);
            recorded.for_each(|&(ns, count)| latencies.saturating_record_n(ns, count));
            rates.push(sample.outcomes.iter().map(|outcome| outcome.messages_per_s).sum::<f64>());
        }
        Some(Self { case, passes: rates.len(), latencies, messages_per_s: median(rates)? })
    }

    pub fn bytes_per_s(&self) -> f64 {
        self.messages_per_s * self.case.size as f64
    }

    /// The median latency, or the time for each message.
    pub fn time_ns(&self) -> f64 {
        match self.case.measure {
            Measure::Throughput => 1e9 / self.messages_per_s,
            _ => self.latencies.value_at_quantile(0.5) as f64,
        }
    }
}

pub fn time(ns: f64) -> String {
    match ns {
        ..1e3 => format!("{ns:.0} ns"),
        ..1e6 => format!("{:.1} µs", ns / 1e3),
        _ => format!("{:.1} ms", ns / 1e6),
    }
}

/// The rows must all be latencies, or all throughputs.
pub fn table(rows: &[Row<'_>]) -> String {
    let is_throughput = rows.iter().any(|row| row.case.measure == Measure::Throughput);
    let width = rows.iter().map(|row| row.case.contestant().len()).max().unwrap_or(0);
    let mut text = String::new();
    let mut line = |name: &str, size: &str, wait: &str, passes: &str, figures: Vec<String>| {
        let figures: String = figures
            .iter()
            .map(|figure| format!("{figure:>0$}", if is_throughput { 14 } else { 9 }))
            .collect();
        let _ = writeln!(text, "{name:<width$} {size:>8} {wait:<5} {passes:>6}{figures}");
    };
    let titles =
        if is_throughput { &["M messages/s", "GB/s"] } else { &PERCENTILES.map(|column| column.0)[..] };
    line("", "size", "wait", "passes", titles.iter().map(|&title| title.into()).collect());
    for row in rows {
        let figures = match is_throughput {
            true => {
                vec![format!("{:.4}", row.messages_per_s / 1e6), format!("{:.3}", row.bytes_per_s() / 1e9)]
            }
            false => {
                PERCENTILES.map(|(_, quantile)| time(row.latencies.value_at_quantile(quantile) as f64)).into()
            }
        };
        let size = ByteSize(row.case.size as u64).to_string().replace(".0", "");
        line(&row.case.contestant(), &size, &word(row.case.wait), &row.passes.to_string(), figures);
    }
    text
}

/// The upper one of two in the middle.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// Whether the cores were near in most of the passes in which they stayed put, if there were any.
pub fn is_usually_near(passes: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    passes.flatten().map(|is_near| if is_near { 1 } else { -1 }).reduce(|a, b| a + b).map(|lead| lead >= 0)
}
