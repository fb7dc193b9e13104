//! `ringshard send` and `ringshard recv`, as real processes.

#![cfg(all(feature = "cli", not(loom)))]

mod common;

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::process::{Child, Command, Stdio};

use common::{Process, files_in, wait_until};
use ringshard::Queue;
use tempfile::{NamedTempFile, TempDir};

common::roles!(send_numbers);

/// A folder of segments, and the commands that run in it.
struct Host(TempDir);

/// A running command, killed on drop.
struct Run {
    child: Child,
    out: NamedTempFile,
    err: NamedTempFile,
}

impl Host {
    fn new() -> Self {
        Self(common::folder())
    }

    /// Without an `output`, what the command prints is kept.
    fn start_with(&self, args: &str, input: impl Into<Stdio>, output: Option<Stdio>) -> Run {
        let (out, err) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        let child = Command::new(env!("CARGO_BIN_EXE_ringshard"))
            .args(args.split(' '))
            .env("RINGSHARD_DIR", self.0.path())
            .stdin(input)
            .stdout(output.unwrap_or_else(|| out.reopen().unwrap().into()))
            .stderr(err.reopen().unwrap())
            .spawn()
            .unwrap();
        Run { child, out, err }
    }

    fn start(&self, args: &str) -> Run {
        self.start_with(args, Stdio::piped(), None)
    }

    fn feed(&self, args: &str, input: &[u8]) -> Run {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input).unwrap();
        file.rewind().unwrap();
        self.start_with(args, file, None)
    }
}

impl Run {
    fn tell(&self, text: &str) {
        self.child.stdin.as_ref().unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn await_output(&self, text: &str) {
        wait_until(&format!("it prints {text:?}"), || fs::read(&self.out).unwrap() == text.as_bytes());
    }

    /// Closes its input, expects it to end with `code`, and returns its output and its errors.
    #[track_caller]
    fn ends_with(mut self, code: i32) -> (Vec<u8>, String) {
        self.child.stdin = None;
        wait_until("the command ends", || self.child.try_wait().unwrap().is_some());
        let errors = fs::read_to_string(&self.err).unwrap();
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{errors}");
        (fs::read(&self.out).unwrap(), errors)
    }

    #[track_caller]
    fn succeeds(self) -> Vec<u8> {
        let (output, errors) = self.ends_with(0);
        assert_eq!(errors, "");
        output
    }

    #[track_caller]
    fn fails(self, code: i32, cause: &str) -> Vec<u8> {
        let (output, errors) = self.ends_with(code);
        assert!(errors.contains(cause), "{cause:?} is not in {errors:?}");
        output
    }

    fn kill(self) -> u32 {
        self.child.id()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn numbered(prefix: &str, count: usize) -> Vec<u8> {
    (0..count).flat_map(|n| format!("{prefix}{n}{}\n", ".".repeat(n % 50)).into_bytes()).collect()
}

/// The lines that start with `prefix`.
fn only(prefix: &str, text: &[u8]) -> Vec<u8> {
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    lines.filter(|line| line.starts_with(prefix.as_bytes())).flatten().copied().collect()
}

#[test]
fn lines_are_bytes_and_outlive_their_sender() {
    let host = Host::new();
    host.feed("send q", b"\none\r\n\n\n\xff\0\xfe\nno newline").succeeds();
    assert_eq!(host.start("recv q").succeeds(), b"\none\r\n\n\n\xff\0\xfe\nno newline\n");
    assert_eq!(files_in(host.0.path()), 0);
}

#[test]
fn a_receiver_waits_for_a_first_sender_even_one_with_no_input() {
    let host = Host::new();
    let recv = host.start("recv q");
    wait_until("the queue exists", || files_in(host.0.path()) > 0);
    host.feed("send q", b"").succeeds();
    assert_eq!(recv.succeeds(), b"");
}

#[test]
fn a_burst_passes_through_a_small_ring() {
    let (host, input) = (Host::new(), numbered("", 50_000));
    let (send, recv) = (host.feed("send q --capacity 4KiB", &input), host.start("recv q --capacity 4096"));
    assert!(recv.succeeds() == input);
    send.succeeds();
}

#[test]
fn no_line_is_held_back_while_the_input_is_idle() {
    let host = Host::new();
    let (send, recv) = (host.start("send q"), host.start("recv q"));
    send.tell("one\ntw");
    recv.await_output("one\n");
    send.tell("o\n");
    recv.await_output("one\ntwo\n");
    send.succeeds();
    recv.succeeds();
}

#[test]
fn count_leaves_the_rest_and_the_sender_waits_for_the_next_receiver() {
    let (host, input) = (Host::new(), numbered("", 5000));
    let send = host.feed("send q --capacity 4KiB", &input);
    wait_until("the queue exists", || files_in(host.0.path()) > 0);
    assert_eq!(host.start("recv q --count 0").succeeds(), b"");
    let first = host.start("recv q --count 1000").succeeds();
    assert!(first == numbered("", 1000));
    assert!([first, host.start("recv q").succeeds()].concat() == input);
    send.succeeds();
}

#[test]
fn the_longest_line_fits_and_one_more_byte_does_not() {
    let (host, longest) = (Host::new(), "x".repeat((256 << 10) - 128) + "\n");
    let send = host.feed("send q --capacity 256KiB", format!("{longest}{longest}x{longest}").as_bytes());
    assert!(host.start("recv q --capacity 256KiB").succeeds() == longest.repeat(2).as_bytes());
    send.fails(1, "line 3 is longer than 262016 bytes");
}

#[test]
fn an_endless_line_is_an_error() {
    Host::new().start_with("send q", File::open("/dev/zero").unwrap(), None).fails(1, "--capacity");
}

fn send_numbers(args: &[String]) {
    let mut sender = Queue::named("q").dir(&args[0]).sender().unwrap();
    sender.send(&u32::from_le_bytes(*b"four")).unwrap();
    sender.send([u16::from_le_bytes(*b"ab"); 3].as_slice()).unwrap();
}

#[test]
fn messages_of_any_type_are_printed_as_bytes() {
    let host = Host::new();
    Process::spawn(send_numbers, &[host.0.path().to_str().unwrap()]).finish();
    assert_eq!(host.start("recv q").succeeds(), b"four\nababab\n");
}

#[test]
fn waits_time_out() {
    let (host, input) = (Host::new(), numbered("", 5000));
    host.start("recv q --timeout 20ms").fails(4, "no sender is attached");
    host.feed("send q --capacity 4KiB --timeout 0.02s", &input).fails(4, "no receiver is attached");
    let sent = host.start("recv q").succeeds();
    assert!(!sent.is_empty() && input.starts_with(&sent));
}

#[test]
fn a_senders_death_is_reported_after_the_other_senders_lines() {
    let host = Host::new();
    let (doomed, other, recv) = (host.start("send q"), host.start("send q"), host.start("recv q"));
    doomed.tell("one\nhalf a li");
    recv.await_output("one\n");
    other.tell("two\n");
    recv.await_output("one\ntwo\n");
    let pid = doomed.kill();
    wait_until("it warns", || fs::read_to_string(&recv.err).unwrap().contains("warning"));
    other.tell("three\n");
    other.succeeds();
    assert_eq!(recv.fails(3, &format!("error: sender (pid {pid}")), b"one\ntwo\nthree\n");
}

#[test]
fn a_receivers_death_ends_a_sender_that_needs_room() {
    let host = Host::new();
    let (send, recv) = (host.start("send q --capacity 4KiB"), host.start("recv q --capacity 4KiB"));
    send.tell("one\n");
    recv.await_output("one\n");
    let pid = recv.kill();
    send.tell(&"\n".repeat(1000));
    send.fails(3, &format!("receiver (pid {pid}"));
}

#[test]
fn a_sender_goes_on_with_a_dead_receivers_successor() {
    let host = Host::new();
    let (send, recv) = (host.start("send q --capacity 4KiB"), host.start("recv q --capacity 4KiB"));
    send.tell("one\n");
    recv.await_output("one\n");
    recv.kill();
    let recv = host.start("recv q");
    send.tell("two\n");
    wait_until("the successor prints", || fs::read(&recv.out).unwrap().ends_with(b"two\n"));
    send.tell(&"x\n".repeat(10_000));
    send.succeeds();
    assert_eq!(only("x", &recv.succeeds()).len(), 20_000);
}

#[test]
fn a_receiver_that_is_killed_while_writing_loses_nothing() {
    let (host, inputs) = (Host::new(), ["a", "b"].map(|prefix| (prefix, numbered(prefix, 10_000))));
    // Both are attached at once, so that each has a lane of its own.
    let sends = inputs.each_ref().map(|(_, input)| {
        let send = host.start("send q");
        send.tell(str::from_utf8(input).unwrap());
        send
    });
    for send in sends {
        send.succeeds();
    }
    let mut recv = host.start_with("recv q", Stdio::null(), Some(Stdio::piped()));
    let (mut pipe, mut first) = (recv.child.stdout.take().unwrap(), vec![0; 100_000]);
    pipe.read_exact(&mut first).unwrap();
    recv.kill();
    pipe.read_to_end(&mut first).unwrap();
    let second = host.start("recv q").succeeds();
    for (prefix, input) in inputs {
        let (first, second) = (only(prefix, &first), only(prefix, &second));
        assert!(input.starts_with(&first) && input.ends_with(&second));
        assert!(first.len() + second.len() >= input.len());
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_the_rest_stays() {
    let (host, input) = (Host::new(), numbered("", 100_000));
    host.feed("send q --capacity 8MiB", &input).succeeds();
    let mut recv = host.start_with("recv q", Stdio::null(), Some(Stdio::piped()));
    recv.child.stdout = None;
    recv.succeeds();
    let rest = host.start("recv q").succeeds();
    // Until it execs, another test's child shares the pipe, which may then take some lines.
    assert!(rest.len() > input.len() / 2 && input.ends_with(&rest));
}

#[test]
fn a_full_disk_is_an_error_and_loses_nothing() {
    let (host, full) = (Host::new(), File::options().write(true).open("/dev/full").unwrap());
    host.feed("send q", b"one\ntwo\n").succeeds();
    host.start_with("recv q", Stdio::null(), Some(full.into())).fails(1, "cannot write to standard output");
    assert_eq!(host.start("recv q").succeeds(), b"one\ntwo\n");
}

#[test]
fn another_capacity_is_an_error_that_shows_both() {
    let host = Host::new();
    host.feed("send q --capacity 4KiB", b"one\n").succeeds();
    host.start("send q --capacity 8KiB").fails(1, "4.0 KiB, and was opened with a capacity of 8.0 KiB");
}

#[test]
fn wrong_usage_ends_with_2_and_help_has_an_example() {
    let host = Host::new();
    host.start("send q --capacity lots").fails(2, "64KiB");
    host.start("send q --capacity 2GiB").fails(2, "1 GiB");
    host.start("recv q --timeout 5").fails(2, "500ms");
    for command in ["send", "recv"] {
        let help = String::from_utf8(host.start(&format!("{command} --help")).succeeds()).unwrap();
        assert!(help.split_once("Example:").unwrap().1.contains(&format!("ringshard {command} ")));
    }
    assert_eq!(files_in(host.0.path()), 0);
}
