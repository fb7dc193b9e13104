//! `ringshard replay`

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use ringshard::inspect::Folder;
use ringshard::{Broadcast, Queue, Sender, WorkQueue};

use crate::command::recording::{Faults, Part};

/// Send a recording into a channel, as live traffic
///
/// A channel that is missing is created, of the recorded kind and capacity. All messages come from one sender, in their order.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ringshard replay ticks.rec ticks-again --from 2026-03-01T09:30:00Z --speed 10"
)]
pub struct Replay {
    /// The recording's folder
    #[arg(value_name = "DIR")]
    recording: PathBuf,
    /// The channel's name
    name: String,
    /// How many times the recorded pace, or `max`
    #[arg(long, value_name = "X|max", default_value = "1", value_parser = speed)]
    speed: f64,
    #[command(flatten)]
    part: Part,
    /// First wait until this many receivers are attached
    #[arg(long, value_name = "N", default_value_t = 0)]
    receivers: usize,
}

fn speed(text: &str) -> Result<f64, &'static str> {
    let factor = if text == "max" { Some(f64::INFINITY) } else { text.parse().ok() };
    factor.filter(|factor| *factor > 0.0).ok_or("expected a number above zero, or max")
}

impl Replay {
    fn sender(&self, kind: &str, capacity: usize) -> ringshard::Result<Sender> {
        let open = |capacity: Option<usize>| match kind {
            "broadcast" => {
                capacity.into_iter().fold(Broadcast::named(&self.name), Broadcast::capacity).sender()
            }
            "work-queue" => {
                capacity.into_iter().fold(WorkQueue::named(&self.name), WorkQueue::capacity).sender()
            }
            _ => capacity.into_iter().fold(Queue::named(&self.name), Queue::capacity).sender(),
        };
        match open((capacity > 0).then_some(capacity)) {
            // It has a capacity of its own.
            Err(ringshard::Error::Mismatch { .. }) => open(None),
            opened => opened,
        }
    }

    pub fn run(self) -> Result<()> {
        let (mut recording, [last, last_ns]) = self.part.open(&self.recording)?;
        let summary = recording.summary()?;
        let existing = Folder::new(None)?.open(&self.name).and_then(|file| file.snapshot());
        let kind = existing.map_or(summary.kind, |segment| segment.kind);
        let (mut sender, mut faults) = (self.sender(&kind, summary.capacity)?, Faults::default());
        sender.wait_for_receivers(self.receivers, None)?;
        if kind == "broadcast" && sender.peers().is_empty() {
            let _ = writeln!(
                io::stderr(),
                "warning: {:?} has no receiver yet; --receivers waits for some",
                self.name
            );
        }
        let replay = ringshard::recording::Replay::new().speed(self.speed).to_sequence(last).to_time(last_ns);
        replay.run(&mut recording, &mut sender, |fault| faults.report(fault))?;
        faults.finish()
    }
}
