//! `ringshard recv`

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use ringshard::{Error, Kept, Received, Untyped};

use crate::queue::QueueArgs;
use crate::units;

const WRITE_BYTES: usize = 64 << 10;
/// Payloads this close are in the same ring, since a trailer of 768 bytes follows each ring.
const MAX_GAP_BYTES: usize = 128;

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
    count: Option<u64>,
    /// End with 4 if a wait for a message lasts this long, such as 500ms or 2s
    #[arg(long, value_name = "T", value_parser = units::duration)]
    timeout: Option<Duration>,
}

impl Recv {
    pub fn run(self) -> Result<()> {
        let mut lines = Lines::new().context("cannot use standard output")?;
        let mut receiver = self.queue.builder().receiver()?;
        let (mut left, mut death) = (self.count.unwrap_or(u64::MAX), None);
        while left > 0 {
            // It waits only with everything written.
            let received = if lines.kept.is_empty() {
                receiver.recv_timeout(self.timeout.unwrap_or(Duration::MAX))
            } else {
                receiver.try_recv()
            };
            let Err(error) = received.map(|message| lines.push(message)) else {
                left -= 1;
                if lines.text.len() >= WRITE_BYTES {
                    lines.flush()?;
                }
                continue;
            };
            lines.flush()?;
            match error {
                Error::Empty => {}
                Error::PeerDied(_) => {
                    if !receiver.peers().is_empty() {
                        let _ = writeln!(io::stderr(), "warning: {error}; other senders go on");
                    }
                    death = Some(error);
                }
                Error::Closed => return death.map_or(Ok(()), |death| Err(death.into())),
                _ => return Err(error.into()),
            }
        }
        lines.flush()
    }
}

/// Lines on their way out, and the messages that stay on the queue until then.
struct Lines {
    /// Standard output with no buffer, so that what has been written is known.
    out: File,
    text: Vec<u8>,
    /// The first of each run of neighbours in a ring. It holds the rest of its run on the queue too.
    kept: Vec<Kept<Untyped>>,
    /// The address at which the last message ended.
    end: usize,
}

impl Lines {
    fn new() -> io::Result<Self> {
        let out = io::stdout().as_fd().try_clone_to_owned()?.into();
        Ok(Self { out, text: Vec::new(), kept: Vec::new(), end: 0 })
    }

    fn push(&mut self, message: Received<Untyped>) {
        self.text.extend_from_slice(message.bytes());
        self.text.push(b'\n');
        let place = message.bytes().as_ptr_range();
        let gap_bytes = place.start.addr().wrapping_sub(self.end);
        self.end = place.end.addr();
        if self.kept.is_empty() || gap_bytes > MAX_GAP_BYTES {
            self.kept.push(message.keep());
        }
    }

    fn flush(&mut self) -> Result<()> {
        if let Err(error) = self.out.write_all(&self.text) {
            // Dropping them would take them off the queue.
            self.kept.drain(..).for_each(std::mem::forget);
            return Err(error).context("cannot write to standard output");
        }
        self.text.clear();
        self.kept.clear();
        Ok(())
    }
}
