//! `--prefix`

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, poll};

/// A longer line is prefixed in parts.
const MAX_LINE_BYTES: u64 = 16 << 20;

/// Copies a rank's lines, each after its number. It ends once the job is over and the pipe is empty, whoever still holds it.
pub fn relay(
    rank: usize,
    mut to: impl Write + Send + 'static,
    is_over: Arc<AtomicBool>,
) -> io::Result<(PipeWriter, JoinHandle<()>)> {
    struct Input(PipeReader, Arc<AtomicBool>);
    impl Read for Input {
        fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
            loop {
                match (
                    self.1.load(SeqCst),
                    poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], 100_u8)?,
                ) {
                    (true, 0) => return Ok(0),
                    (false, 0) => {}
                    _ => return self.0.read(into),
                }
            }
        }
    }
    let (ours, theirs) = io::pipe()?;
    let (mut from, prefix) = (BufReader::new(Input(ours, is_over)), format!("[{rank}] "));
    let thread = std::thread::spawn(move || {
        let mut line = prefix.clone().into_bytes();
        while from.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0) {
            line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
            // Both streams may lead to one pipe, so one lock covers both.
            let _turn = io::stdout().lock();
            if to.write_all(&line).is_err() {
                return;
            }
            line.truncate(prefix.len());
        }
    });
    Ok((theirs, thread))
}
