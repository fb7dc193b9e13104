//! `ringshard send`

use std::io::{self, BufRead, BufReader};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ringshard::{Error, Sender};

use crate::command::queue::QueueArgs;
use crate::command::units;

const READ_BYTES: usize = 64 << 10;

/// Send each line of standard input as a message on a queue
///
/// It ends once all its input is in the ring, whether or not a receiver has come. While the ring is
/// full it waits for a receiver to make room, and ends with 3 if that one dies.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  seq 1000 | ringshard send numbers --capacity 64KiB --timeout 2s")]
pub struct Send {
    #[command(flatten)]
    queue: QueueArgs,
    /// End with 4 if a wait for room lasts this long, such as 500ms or 2s
    #[arg(long, value_name = "T", value_parser = units::duration)]
    timeout: Option<Duration>,
}

impl Send {
    pub fn run(self) -> Result<()> {
        // A receiver that closes, as `recv --count` does, leaves the rest to the next one.
        let mut sender = self.queue.builder().keep_open(true).sender()?;
        let max_bytes = sender.max_message_bytes();
        let mut input = BufReader::with_capacity(READ_BYTES, io::stdin().lock());
        // The start of a line whose end has not been read yet.
        let mut partial = Vec::new();
        let mut number = 1_u64;
        loop {
            let chunk = input.fill_buf().context("cannot read standard input")?;
            if chunk.is_empty() {
                return if partial.is_empty() { Ok(()) } else { self.send(&mut sender, &partial) };
            }
            let mut start = 0;
            for end in memchr::memchr_iter(b'\n', chunk) {
                let mut line = &chunk[start..end];
                if !partial.is_empty() {
                    partial.extend_from_slice(line);
                    line = &partial;
                }
                check_length(number, line, max_bytes)?;
                self.send(&mut sender, line)?;
                partial.clear();
                (start, number) = (end + 1, number + 1);
            }
            partial.extend_from_slice(&chunk[start..]);
            check_length(number, &partial, max_bytes)?;
            let bytes = chunk.len();
            input.consume(bytes);
        }
    }

    #[inline(always)]
    fn send(&self, sender: &mut Sender, line: &[u8]) -> Result<()> {
        loop {
            match sender.send_timeout(line, self.timeout.unwrap_or(Duration::MAX)) {
                // Another receiver has taken the dead one's place.
                Err(Error::PeerDied(_)) if !sender.peers().is_empty() => {}
                sent => return Ok(sent?),
            }
        }
    }
}

#[inline(always)]
fn check_length(number: u64, line: &[u8], max_bytes: usize) -> Result<()> {
    ensure!(
        line.len() <= max_bytes,
        "line {number} is longer than {max_bytes} bytes, the most that this queue can carry\n  \
         the lines before it were sent; it needs a new queue with a larger --capacity"
    );
    Ok(())
}
