//! `ringshard bench latency` and `ringshard bench throughput`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::baselines;
use super::cores::Cores;
use super::harness::case::{Case, Kind, Measure, Wait, word};
use super::harness::run::{in_processes, interleave};
use super::harness::workload::Outcome;
use super::report::{Outputs, Report};
use crate::command::error::Usage;
use crate::command::{interrupt, units};

/// From this size on, `memcpy` is a baseline.
const LARGE: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Transport {
    Ringshard,
    /// One cache line each way, for round trips
    Floor,
    UnixSocket,
    Pipe,
    /// In one process, for messages of 64 KiB or more
    Memcpy,
}

/// Measure round trips: ping-pong, or at a fixed rate
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard bench latency --size 32,4KiB --rate 50000 --plot latency.svg")]
pub struct Latency {
    /// Offer this many messages a second, and time each from when it was due
    #[arg(long, value_name = "N", value_parser = rate)]
    rate: Option<f64>,
    /// With --rate, time the way there alone
    #[arg(long, requires = "rate")]
    one_way: bool,
    /// Write each result to this folder as HdrHistogram's percentile text, in nanoseconds
    #[arg(long, value_name = "DIR")]
    hgrm: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

/// Measure messages a second, with one send call for each
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ringshard bench throughput --size 8,512,64KiB,4MiB --plot throughput.svg"
)]
pub struct Throughput {
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct Options {
    /// Message sizes, from 8 to 64MiB
    #[arg(long, value_delimiter = ',', default_value = "32", value_parser = size)]
    size: Vec<usize>,
    /// Kinds of channel
    #[arg(long, value_delimiter = ',', default_value = "queue")]
    kind: Vec<Kind>,
    /// Ways of waiting
    #[arg(long, value_delimiter = ',', default_value = "spin,sleep")]
    wait: Vec<Wait>,
    /// What to run; the baselines always have one sender and one receiver
    #[arg(long, value_delimiter = ',', default_value = "ringshard,floor,unix-socket,pipe,memcpy")]
    transport: Vec<Transport>,
    /// Sending processes; for latency, all but one are attached and idle
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=128))]
    senders: u8,
    /// Receiving processes, for a broadcast or a work queue
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=128))]
    receivers: u8,
    /// Each ring's size [default: 1MiB, or enough for two messages]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    capacity: Option<usize>,
    /// The length of each pass of each case
    #[arg(long, value_name = "T", default_value = "250ms", value_parser = units::pass_duration)]
    duration: Duration,
    /// Interleaved passes
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    passes: u16,
    /// Skip the warm-up, which is a fifth of each pass
    #[arg(long)]
    cold: bool,
    #[command(flatten)]
    cores: Cores,
    #[command(flatten)]
    outputs: Outputs,
}

fn size(text: &str) -> Result<usize, &'static str> {
    Some(units::size(text)?).filter(|size| (8..=64 << 20).contains(size)).ok_or("expected 8 bytes to 64MiB")
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (1.0..=1e9).contains(rate)).ok_or("expected 1 to 1e9")
}

impl Latency {
    pub fn run(self) -> Result<()> {
        let measure = match self.rate {
            Some(rate) if self.one_way => Measure::OneWay { rate },
            rate => Measure::RoundTrip { rate },
        };
        self.options.run(measure, self.hgrm)
    }
}

impl Throughput {
    pub fn run(self) -> Result<()> {
        self.options.run(Measure::Throughput, None)
    }
}

impl Options {
    fn cases(&self, measure: Measure) -> Result<Vec<Case>, Usage> {
        let (senders, receivers) = (self.senders.into(), self.receivers.into());
        for &kind in &self.kind {
            if senders > 1 && kind == Kind::Broadcast
                || receivers > 1 && matches!(kind, Kind::Queue | Kind::Service)
            {
                let which = if kind == Kind::Broadcast { "sender" } else { "receiver" };
                return Err(Usage(format!("a {} has one {which}\n  choose another --kind", word(kind))));
            }
        }
        let new = |transport, size, wait| {
            let case = Case::new(&word(transport), measure, size, wait, self.duration);
            Case { warm_up: if self.cold { Duration::ZERO } else { case.warm_up }, ..case }
        };
        let mut cases = Vec::new();
        for (index, &size) in self.size.iter().enumerate() {
            for &transport in &self.transport {
                let plain = self.wait.iter().map(|&wait| new(transport, size, wait));
                match transport {
                    Transport::Ringshard => cases.extend(plain.flat_map(|case| {
                        self.kind.iter().map(move |&kind| Case {
                            kind,
                            senders,
                            receivers,
                            capacity: self.capacity,
                            ..case.clone()
                        })
                    })),
                    Transport::UnixSocket | Transport::Pipe => cases.extend(plain),
                    Transport::Floor if index == 0 && matches!(measure, Measure::RoundTrip { .. }) => {
                        cases.push(new(transport, size.min(64), Wait::Spin))
                    }
                    Transport::Memcpy if size >= LARGE => cases.push(new(transport, size, Wait::Spin)),
                    Transport::Floor | Transport::Memcpy => {}
                }
            }
        }
        if cases.is_empty() {
            return Err(Usage("no --transport applies to these sizes and this benchmark".into()));
        }
        Ok(cases)
    }

    fn run(self, measure: Measure, hgrm: Option<PathBuf>) -> Result<()> {
        let machine = self.cores.machine(usize::from(self.senders) + usize::from(self.receivers))?;
        let mut cases = self.cases(measure)?;
        cases.retain(|case| case.transport != "floor" || machine.cores.len() > 1);
        self.outputs.prepare(hgrm.as_deref())?;
        interrupt::listen()?;
        let load = machine.load()?;
        let samples =
            interleave(&machine, &cases, self.passes.into(), |case| match case.transport.as_str() {
                "floor" => Ok(machine.floor(case.duration)?.iter().map(Outcome::of).collect()),
                "memcpy" => Ok(vec![baselines::memcpy(case)?]),
                _ => in_processes(&machine, case),
            })?;
        let report = Report::new(&machine, measure, load, &cases, &samples);
        hgrm.map(|folder| report.write_percentiles(&folder)).transpose()?;
        report.publish(&self.outputs)
    }
}
