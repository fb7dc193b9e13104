//! `ringshard recv`

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use ringshard::{Error, Untyped};

use crate::command::queue::QueueArgs;
use crate::command::units;

const WRITE_BYTES: usize = 64 << 10;
const BATCH: usize = 256;

/// Print each message of a queue as a line
///
/// It waits for a first sender, and ends once every sender has gone and the queue is empty: with 0
/// if they all closed, and with 3 if one died.
///
/// A message leaves the queue only after it has been written. If this command is killed or its output
/// fails, the next receiver gets the rest, and may get the lines of the last write again.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard recv numbers --count 10 --timeout 2s")]
pub struct Recv {
    #[command(flatten)]
    queue: QueueArgs,
    /// End after this many messages, and leave the rest on the queue
    #[arg(long, value_name = "N")]
    count: Option<usize>,
    /// End with 4 if a wait for a message lasts this long, such as 500ms or 2s
    #[arg(long, value_name = "T", value_parser = units::duration)]
    timeout: Option<Duration>,
}

impl Recv {
    pub fn run(self) -> Result<()> {
        // With no buffer, so that what has been written is known.
        let mut out =
            File::from(io::stdout().as_fd().try_clone_to_owned().context("cannot use standard output")?);
        let mut receiver = self.queue.builder().manual_release(true).receiver()?;
        let (mut left, mut text, mut death) = (self.count.unwrap_or(usize::MAX), Vec::new(), None);
        while left > 0 {
            // It waits only with everything written.
            let waits = text.is_empty();
            let push = |message: &Untyped| {
                text.extend_from_slice(message.bytes());
                text.push(b'\n');
            };
            let received = match waits {
                true => receiver.recv_batch_timeout(1, self.timeout.unwrap_or(Duration::MAX), push),
                false => receiver.try_recv_batch(left.min(BATCH), push),
            };
            left -= received.as_ref().unwrap_or(&0);
            if received.is_err() || left == 0 || text.len() >= WRITE_BYTES {
                out.write_all(&text).context("cannot write to standard output")?;
                text.clear();
                receiver.release();
            }
            match received {
                Ok(_) | Err(Error::Empty) => {}
                Err(error @ Error::PeerDied(_)) => {
                    if !receiver.peers().is_empty() {
                        let _ = writeln!(io::stderr(), "warning: {error}; other senders go on");
                    }
                    death = Some(error);
                }
                Err(Error::Closed) => return death.map_or(Ok(()), |death| Err(death.into())),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
