//! `ringshard lane`

use std::io::{self, Write};

use anyhow::{Result, bail};
use ringshard::ExternalLane;

use crate::command::output;
use crate::command::queue::QueueArgs;

/// Keep a queue's lane for a program that uses Agrona's ring buffer
///
/// Each lane is printed as a line of JSON, with the path, the offset and the bytes to map.
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  ringshard lane reserve ticks")]
pub enum Lane {
    /// Keep a sender's place until it is released, and print its lane
    Reserve {
        #[command(flatten)]
        queue: QueueArgs,
        /// Keep the receiver's place instead. The queue then has one sender
        #[arg(long)]
        receiver: bool,
    },
    /// Print the lanes that are kept
    Show(Choice),
    /// Drop the message that a sender was writing when it died. Run it before the successor starts
    Recover(Choice),
    /// Close a place. Its program must have finished with the lane
    Release(Choice),
}

#[derive(clap::Args)]
pub struct Choice {
    /// The queue's name
    name: String,
    /// The place, if the queue has several
    #[arg(long, value_name = "N")]
    slot: Option<usize>,
}

impl Choice {
    fn all(&self) -> Result<Vec<ExternalLane>> {
        let mut lanes = ringshard::Queue::named(&self.name).external_lanes()?;
        lanes.retain(|lane| self.slot.is_none_or(|slot| slot == lane.slot()));
        Ok(lanes)
    }

    fn one(&self) -> Result<ExternalLane> {
        match <[_; 1]>::try_from(self.all()?) {
            Ok([lane]) => Ok(lane),
            Err(none) if none.is_empty() => bail!("{:?} keeps no such lane", self.name),
            Err(lanes) => bail!("{:?} keeps {} lanes\n  choose one with --slot", self.name, lanes.len()),
        }
    }
}

fn print(lane: &ExternalLane) -> Result<()> {
    let described = serde_json::json!({
        "slot": lane.slot(),
        "role": if lane.is_sender() { "sender" } else { "receiver" },
        "path": lane.path().to_string_lossy(),
        "offset": lane.offset(),
        "bytes": lane.bytes(),
    });
    output::json_line(&mut io::stdout(), &described)?;
    Ok(writeln!(io::stdout())?)
}

impl Lane {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Reserve { queue, receiver: false } => print(&queue.builder().external_sender()?),
            Self::Reserve { queue, receiver: true } => print(&queue.builder().external_receiver()?),
            Self::Show(choice) => choice.all()?.iter().try_for_each(print),
            Self::Recover(choice) => {
                let outcome = if choice.one()?.recover()? {
                    "dropped an unfinished message"
                } else {
                    "nothing was unfinished"
                };
                Ok(writeln!(io::stdout(), "{outcome}")?)
            }
            Self::Release(choice) => choice.one().map(ExternalLane::close),
        }
    }
}
