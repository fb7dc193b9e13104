//! `ringshard bench idle`

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ringshard::launch::{Job, Scope, run_if_child};
use ringshard::{Error, Queue, Receiver, Selectable, select};
use serde_json::json;

use crate::command::{output, sys};

const ENTRY_POINT: &str = "ringshard.bench.idle";
/// For the first, shorter sleeps to pass.
const SETTLING: Duration = Duration::from_millis(100);

/// Measure the CPU that a waiting receiver uses, by the number of idle senders and of channels
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard bench idle --count 1,100")]
pub struct Idle {
    /// The numbers of senders on one channel, and of channels in one `select`
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1,32,1000", value_parser = clap::value_parser!(u16).range(1..=1024))]
    count: Vec<u16>,
    /// How long each case waits
    #[arg(long, value_name = "T", default_value = "4s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

fn queues(scope: &Scope, channels: usize, senders: usize) -> impl Iterator<Item = Queue> {
    (0..channels).map(move |index| {
        Queue::named(scope.name(index)).dir(scope.dir()).capacity(4096).max_senders(senders)
    })
}

/// The child attaches all the senders, says so on the last, and keeps them until it is killed.
pub fn hold_if_child() {
    run_if_child(ENTRY_POINT, |scope, arguments| {
        let (channels, senders) =
            serde_json::from_str(arguments).map_err(|cause| Error::Invalid(cause.to_string()))?;
        let mut held = Vec::new();
        for queue in queues(scope, channels, senders) {
            for _ in 0..senders {
                held.push(queue.sender()?);
            }
        }
        scope.end_with_owner();
        held.last_mut().expect("there is at least one").send(&1_u8)?;
        loop {
            std::thread::park();
        }
    });
}

fn wait(receivers: &mut [Receiver], timeout: Duration) -> Result<()> {
    let waited = match receivers {
        [only] => only.recv_timeout::<u8>(timeout).map(drop),
        all => {
            select(&mut Vec::from_iter(all.iter_mut().map(|one| one as &mut dyn Selectable)), Some(timeout))
                .map(drop)
        }
    };
    ensure!(matches!(waited, Err(Error::TimedOut { .. })), "an idle wait ended with {waited:?}");
    Ok(())
}

/// The share of a core that this whole process uses.
fn measure(channels: usize, senders: usize, duration: Duration) -> Result<f64> {
    let mut job = Job::new("bench", None)?;
    let scope = job.scope().clone();
    let mut receivers =
        queues(&scope, channels, senders).map(|queue| queue.receiver()).collect::<Result<Vec<_>, _>>()?;
    let mut command = crate::own_command();
    scope.assign(&mut command, ENTRY_POINT, &json!([channels, senders]).to_string());
    job.spawn("the idle senders", command)?;
    while receivers[channels - 1].recv_timeout::<u8>(SETTLING).is_err() {
        job.wait(Duration::ZERO)?.map_or(Ok(()), |exit| exit.check())?;
    }
    wait(&mut receivers, SETTLING)?;

    // A wait's start and end cost the same however long it is, so they are measured apart and taken off.
    let mut cost_of = |timeout| -> Result<(Duration, Duration)> {
        let (before, started) = (sys::cpu_time()?, Instant::now());
        wait(&mut receivers, timeout)?;
        Ok((sys::cpu_time()? - before, started.elapsed()))
    };
    let (short, long) = (cost_of(SETTLING)?, cost_of(SETTLING + duration)?);
    Ok(long.0.saturating_sub(short.0).as_secs_f64()
        / long.1.saturating_sub(short.1).max(duration).as_secs_f64().max(1e-9))
}

impl Idle {
    pub fn run(self) -> Result<()> {
        let counts = self.count.iter().map(|count| usize::from(*count));
        let cases = counts
            .clone()
            .map(|senders| (1, senders))
            .chain(counts.filter(|count| *count > 1).map(|channels| (channels, 1)));
        let mut text = format!(
            "CPU of a waiting receiver's process\n\n{:>9}{:>14}{:>12}\n",
            "channels", "senders each", "of a core"
        );
        let mut results = Vec::new();
        for (channels, senders) in cases {
            let share = measure(channels, senders, self.duration)?;
            text += &format!("{channels:>9}{senders:>14}{:>11.3}%\n", 100.0 * share);
            results.push(json!({ "channels": channels, "senders": senders, "core_share": share }));
        }
        if self.json {
            return Ok(output::json(&json!({ "title": "Idle CPU", "results": results }))?);
        }
        Ok(write!(io::stdout(), "{text}")?)
    }
}
