//! What ringshard is measured against: a Unix socket, a pipe and `memcpy`.

use std::fs::File;
use std::hint::black_box;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Result, ensure};
use ringshard::launch::Scope;

use super::harness::case::{Case, Measure, Part, Wait};
use super::harness::workload::{Link, Outcome, fill, histogram, play, read};
use crate::command::sys::{self, now_ns};

/// A byte stream each way. It writes each message with one call, and reads as many as there are.
struct Streams {
    input: File,
    output: File,
    sent: Vec<u8>,
    received: Vec<u8>,
    /// The part of `received` that has not been visited.
    unread: std::ops::Range<usize>,
}

/// Repeats a call that would have blocked.
fn spin(mut call: impl FnMut() -> std::io::Result<usize>) -> std::io::Result<usize> {
    loop {
        match call() {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            done => return done,
        }
    }
}

impl Link for Streams {
    fn send(&mut self, size: usize, number: u64) -> Result<()> {
        fill(&mut self.sent, number);
        let mut written = 0;
        while written < size {
            written += spin(|| self.output.write(&self.sent[written..]))?;
        }
        Ok(())
    }

    fn recv(&mut self, size: usize, max: usize, visit: impl FnMut(&[u8])) -> Result<bool> {
        if self.unread.len() < size {
            self.received.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        while self.unread.len() < size {
            match spin(|| self.input.read(&mut self.received[self.unread.end..]))? {
                0 => return Ok(false),
                bytes => self.unread.end += bytes,
            }
        }
        let bytes = (self.unread.len() / size).min(max) * size;
        self.received[self.unread.start..][..bytes].chunks_exact(size).for_each(visit);
        self.unread.start += bytes;
        Ok(true)
    }
}

fn socket(scope: &Scope, part: Part) -> Result<(File, File)> {
    use std::os::linux::net::SocketAddrExt;
    // A path beside the segments could be too long for a socket.
    let address = std::os::unix::net::SocketAddr::from_abstract_name(scope.name("socket"))?;
    let stream = match part {
        Part::Receiver(_) => UnixListener::bind_addr(&address)?.accept()?.0,
        Part::Sender(_) => loop {
            match UnixStream::connect_addr(&address) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                stream => break stream?,
            }
        },
    };
    let file = File::from(OwnedFd::from(stream));
    Ok((file.try_clone()?, file))
}

fn pipes(scope: &Scope, part: Part) -> Result<(File, File)> {
    let open = |name, writes: bool| {
        let path = scope.dir().join(scope.name(name));
        // Both ends try, and opening says if neither could.
        let _ = sys::make_fifo(&path);
        File::options().read(!writes).write(writes).open(path)
    };
    let is_sender = matches!(part, Part::Sender(_));
    let (forth, back) = (open("forth", is_sender)?, open("back", !is_sender)?);
    Ok(if is_sender { (back, forth) } else { (forth, back) })
}

pub fn stream(scope: &Scope, case: &Case, part: Part) -> Result<Outcome> {
    let (input, output) = if case.transport == "pipe" { pipes(scope, part) } else { socket(scope, part) }?;
    if case.wait == Wait::Spin {
        sys::set_nonblocking(&input)?;
        sys::set_nonblocking(&output)?;
    }
    let (sent, received) = (vec![0; case.size], vec![0; case.size.max(64 << 10)]);
    play(case, part, Streams { input, output, sent, received, unread: 0..0 })
}

/// Writes a message, copies it and verifies the copy, all in one process: twice for a round trip.
pub fn memcpy(case: &Case) -> Result<Outcome> {
    // Both start on a page: some processors copy much more slowly at the offsets that malloc gives.
    let (span, mut latencies) = (case.size.next_multiple_of(4096), histogram());
    let mut memory = vec![1_u8; 2 * span + 4096];
    let start = memory.as_ptr().align_offset(4096);
    let (from, into) = memory[start..].split_at_mut(span);
    let (from, into) = (&mut from[..case.size], &mut into[..case.size]);
    let (copies, start) = (if case.echoes(Part::Sender(0)) { 2 } else { 1 }, now_ns());
    let mut now = start;
    while u128::from(now - start) < case.duration.as_nanos() {
        for _ in 0..copies {
            fill(from, now);
            into.copy_from_slice(black_box(from));
            ensure!(read(black_box(into), case.size) == (now, 0), "a copy differs");
        }
        let before = std::mem::replace(&mut now, now_ns());
        latencies.saturating_record(now - before);
    }
    let messages_per_s = latencies.len() as f64 * 1e9 / (now - start).max(1) as f64;
    Ok(if case.measure == Measure::Throughput {
        Outcome { messages_per_s, ..Outcome::default() }
    } else {
        Outcome::of(&latencies)
    })
}
