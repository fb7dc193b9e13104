//! The machine, and what its hardware allows.

use std::fs;
use std::hint::{black_box, spin_loop};
use std::io::{self, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use ringshard::launch::Job;
use ringshard::resources::{Lease, Ledger};
use serde::Serialize;

use super::sys::{self, now_ns};
use super::workload::histogram;

/// A floor below this means that the two cores share a cache.
pub const NEAR_NS: u64 = 300;

#[derive(Debug, Serialize)]
pub struct Machine {
    pub cpu: String,
    pub kernel: String,
    /// Process `n` of a case is pinned to the `n`th, if there are enough.
    pub cores: Vec<usize>,
    pub is_pinned: bool,
    /// Whether a busy loop runs on each of those cores.
    pub is_busy: bool,
    /// One reading, which every latency includes.
    pub clock_ns: f64,
    #[serde(skip)]
    _lease: Option<Lease>,
    #[serde(skip)]
    _busy_loops: Option<Job>,
}

/// Leases these cores, or else this many.
fn lease_cores(asked: &[usize], count: usize) -> ringshard::Result<Lease> {
    let ranges: Vec<_> = asked.iter().map(|core| format!("{core}-{core}")).collect();
    let request =
        if asked.is_empty() { format!("cpus:{count}") } else { format!("cores:[{}]", ranges.join(",")) };
    Ledger::open(None)?.lease(&request.parse()?, "bench")
}

impl Machine {
    /// For cases of up to this many processes.
    pub fn new(asked: &[usize], mut pinned: bool, processes: usize) -> Result<Self> {
        let mut cores = sys::allowed_cores()?;
        if !asked.is_empty() {
            let is_fine = |(index, core)| cores.contains(core) && !asked[..index].contains(core);
            ensure!(
                asked.iter().enumerate().all(is_fine),
                "--cores takes different cores out of {cores:?}, not {asked:?}"
            );
            cores = asked.to_vec();
        }
        let mut lease = None;
        if pinned {
            match lease_cores(asked, processes.max(2).min(cores.len())) {
                Ok(granted) => lease = Some(granted),
                Err(error) => drop(writeln!(io::stderr(), "warning: the benchmark runs unpinned: {error}")),
            }
        }
        pinned = lease.is_some();
        if let Some(lease) = lease.as_ref().filter(|_| asked.is_empty()) {
            cores = lease.cores();
        }
        let info = fs::read_to_string("/proc/cpuinfo")?;
        let cpu = info
            .lines()
            .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
            .map(|field| field.1);
        let clock = |_| {
            let start = now_ns();
            (0..1000).fold(start, |_, _| black_box(now_ns())) - start
        };
        Ok(Self {
            cpu: cpu.unwrap_or(std::env::consts::ARCH).to_owned(),
            kernel: fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().to_owned(),
            cores,
            is_pinned: pinned,
            is_busy: false,
            _lease: lease,
            _busy_loops: None,
            clock_ns: (0..20).map(clock).min().unwrap_or(0) as f64 / 1000.0,
        })
    }

    /// Runs an endless shell loop on each core for as long as the result lives, as on a host that is training.
    pub fn keep_busy(self) -> Result<Self> {
        let mut loops = Job::new("busy", None)?;
        for &core in &self.cores {
            let mut command = std::process::Command::new("sh");
            command.args(["-c", "while :; do :; done"]).stdin(std::process::Stdio::null());
            loops.spawn_as_given(format!("busy loop {core}"), command, &[core])?;
        }
        Ok(Self { is_busy: true, _busy_loops: Some(loops), ..self })
    }

    /// The share of the first two cores that other programs use, over a moment. The busy loops hide any.
    pub fn load(&self) -> Result<f64> {
        if self.is_busy {
            return Ok(0.0);
        }
        let ticks = || -> Result<(u64, u64)> {
            let (mut idle, mut all) = (0, 0);
            for line in fs::read_to_string("/proc/stat")?.lines() {
                if self.cores.iter().take(2).any(|core| line.starts_with(&format!("cpu{core} "))) {
                    let fields: Vec<u64> =
                        line.split(' ').filter_map(|field| field.parse().ok()).take(8).collect();
                    (idle, all) =
                        (idle + fields.iter().skip(3).take(2).sum::<u64>(), all + fields.iter().sum::<u64>());
                }
            }
            Ok((all - idle, all))
        };
        let before = ticks()?;
        std::thread::sleep(Duration::from_millis(200));
        let after = ticks()?;
        Ok(after.0.saturating_sub(before.0) as f64 / after.1.saturating_sub(before.1).max(1) as f64)
    }

    /// Round trips of one cache line each way between the first two cores. The hardware does not tell
    /// threads from processes, and safe code can share a bare word only between threads.
    pub fn floor(&self, duration: Duration) -> Result<Option<Histogram<u64>>> {
        #[derive(Default)]
        #[repr(align(128))]
        struct Line(AtomicU64);
        const STOP: u64 = u64::MAX;

        let [first, second, ..] = self.cores[..] else { return Ok(None) };
        let pin = |core| if self.is_pinned { sys::pin(core) } else { Ok(()) };
        // A line's latency depends on its address, so several take turns.
        let lines: [[Line; 2]; 32] = Default::default();
        let line = |round: u64, way: usize| &lines[(round / 256) as usize % lines.len()][way].0;
        // Each store releases to the load that waits for it.
        let receive = |round, way| loop {
            match line(round, way).load(Acquire) {
                seen if seen >= round => break seen,
                _ => spin_loop(),
            }
        };
        std::thread::scope(|threads| {
            let echo = threads.spawn(|| {
                let pinned = pin(second);
                (1..)
                    .take_while(|&round| receive(round, 0) != STOP)
                    .for_each(|round| line(round, 1).store(round, Release));
                pinned
            });
            let ping = threads.spawn(|| {
                let (pinned, mut latencies, mut now, mut end) = (pin(first), histogram(), 0, u64::MAX);
                for round in 1.. {
                    if now >= end {
                        line(round, 0).store(STOP, Release);
                        break;
                    }
                    line(round, 0).store(round, Release);
                    receive(round, 1);
                    match std::mem::replace(&mut now, now_ns()) {
                        0 => end = now + duration.as_nanos() as u64,
                        before => latencies.saturating_record(now - before),
                    }
                }
                pinned.map(|()| Some(latencies))
            });
            echo.join().expect("it does not panic")?;
            Ok(ping.join().expect("it does not panic")?)
        })
    }
}

impl std::fmt::Display for Machine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { cpu, kernel, cores, is_pinned: pinned, clock_ns, .. } = self;
        let shown = cores.iter().take(8).map(usize::to_string).collect::<Vec<_>>().join(",");
        let (more, pinned) =
            (if cores.len() > 8 { ",..." } else { "" }, if *pinned { "pinned to" } else { "unpinned on" });
        let busy = if self.is_busy { ", each with a busy loop" } else { "" };
        write!(
            f,
            "{cpu}, Linux {kernel}, {pinned} cores {shown}{more}{busy}; reading the clock costs {clock_ns:.0} ns"
        )
    }
}
