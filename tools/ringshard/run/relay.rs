//! `--prefix`

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;

use crate::command::sys;

/// A longer line is prefixed in parts.
const MAX_LINE_BYTES: u64 = 16 << 20;
const POLL_MS: u8 = 100;

/// The reading end of a rank's pipe. A process that the rank left behind may keep the pipe open for ever, so this
/// reports the end of input as soon as the job is over and the pipe is empty.
struct Input {
    pipe: PipeReader,
    is_over: Arc<AtomicBool>,
}

impl Read for Input {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            // Loaded before the pipe is checked, so that a rank's last line is not missed.
            let was_over = self.is_over.load(SeqCst);
            if sys::wait_readable(&self.pipe, POLL_MS)? {
                return self.pipe.read(into);
            }
            if was_over {
                return Ok(0);
            }
        }
    }
}

/// Copies a rank's lines, each after its number. It ends once the job is over and the pipe is empty, whoever still holds it.
pub fn relay(
    rank: usize,
    mut to: impl Write + Send + 'static,
    is_over: Arc<AtomicBool>,
) -> io::Result<(PipeWriter, JoinHandle<()>)> {
    let (ours, theirs) = io::pipe()?;
    let mut from = BufReader::new(Input { pipe: ours, is_over });
    let prefix = format!("[{rank}] ");
    let thread = std::thread::Builder::new().spawn(move || {
        let mut line = prefix.clone().into_bytes();
        while from.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0) {
            if !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            // Both streams may lead to one pipe, so one lock covers both.
            let _turn = io::stdout().lock();
            if to.write_all(&line).is_err() {
                return;
            }
            line.truncate(prefix.len());
        }
    });
    Ok((theirs, thread?))
}
