//! `ringshard record`

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use ringshard::recording::{Recorder, RecorderBuilder};

use crate::command::error::missing;
use crate::command::{interrupt, units};

/// Record a queue or a broadcast that is in use
///
/// It prints `ready` once it is attached, and ends with 0 on SIGTERM or Ctrl-C, or when the senders have closed. The receivers still
/// get everything. Unless it is lossy, a slow disk holds the senders back. Started again, it goes on where the recording ends.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard record ticks -o ticks.rec --max-size 10GiB")]
pub struct Record {
    /// The channel's name
    name: String,
    /// The recording's folder
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// End after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Never hold a sender back, and mark what is missed
    #[arg(long)]
    lossy: bool,
    /// Create the channel if it is missing, so that not even its first message is missed
    #[arg(long, value_name = "KIND")]
    create: Option<Kind>,
    /// When the senders have closed, wait for others
    #[arg(long)]
    keep_open: bool,
    /// Begin another file at this size [default: 256MiB, or a quarter of --max-size]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    file_size: Option<usize>,
    /// Drop the oldest files, to keep all within this size
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    max_size: Option<usize>,
    /// Drop the files that are this old, such as 12h or 7d
    #[arg(long, value_name = "T", value_parser = units::duration)]
    max_age: Option<Duration>,
    /// Sync to the disk within this time; 0s syncs each block [default: leave it to the kernel]
    #[arg(long, value_name = "T", value_parser = units::duration)]
    sync: Option<Duration>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    Queue,
    Broadcast,
}

impl Record {
    fn builder(&self) -> RecorderBuilder {
        let builder = match self.create {
            None => Recorder::named(&self.name),
            Some(Kind::Queue) => Recorder::of_queue(&self.name),
            Some(Kind::Broadcast) => Recorder::of_broadcast(&self.name),
        };
        let builder = self
            .count
            .into_iter()
            .fold(builder.lossy(self.lossy).keep_open(self.keep_open), RecorderBuilder::count);
        let builder =
            self.file_size.into_iter().fold(builder, |builder, bytes| builder.file_bytes(bytes as u64));
        let builder =
            self.max_size.into_iter().fold(builder, |builder, bytes| builder.max_bytes(bytes as u64));
        let builder = self.max_age.into_iter().fold(builder, RecorderBuilder::max_age);
        self.sync.into_iter().fold(builder, RecorderBuilder::sync_every)
    }

    pub fn run(self) -> Result<()> {
        let mut signals = interrupt::catch(&[])?;
        let attached = self.builder().attach(&self.output);
        let mut recorder =
            attached.map_err(|error| missing(error, "start its program first, or give --create"))?;
        let canceller = recorder.canceller();
        std::thread::Builder::new().spawn(move || signals.forever().for_each(|_| canceller.cancel()))?;
        let warn = |recorder: &Recorder| {
            let why = recorder.why_lossy().filter(|_| !self.lossy);
            why.inspect(|why| {
                drop(writeln!(io::stderr(), "warning: {:?} is recorded lossily, since {why}", self.name))
            })
        };
        let warned = warn(&recorder);
        // Whoever waited for this line may have gone.
        let _ = writeln!(io::stdout(), "ready");
        recorder.run()?;
        warned.or_else(|| warn(&recorder));
        let _ = writeln!(
            io::stderr(),
            "recorded {} message(s), with {} gap(s)",
            recorder.messages(),
            recorder.gaps()
        );
        Ok(())
    }
}
