//! What stacking, joining and repeating do, in memory and after a frame has crossed to another process.

mod common;

use std::ops::DerefMut;

use common::{DEADLINE, Process, say};
use ringshard::message::FrameBuilder;
use ringshard::{Error, Frame, Framer, Message, Queue};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

common::roles!(describe_frames::<Step>, describe_frames::<Visit>);

const ORIGINATOR: u64 = 7;
const FRAME_BYTES: usize = 256 << 10;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Step {
    length: u64,
}
ringshard::message!(Step { length }, type_id = 1);

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Visit {
    page: u64,
}
ringshard::message!(Visit { page }, type_id = 2, joins);

/// What processing a frame shows.
#[derive(Debug, Default, PartialEq)]
struct Facts {
    size: usize,
    runs: u64,
    /// Of the number in each message that ran.
    sum: u64,
}

impl Facts {
    fn of<M: Message>(frame: &Frame<M>) -> Self {
        let mut facts = Self { size: frame.len(), ..Self::default() };
        let run = |message: &M| {
            facts.runs += 1;
            facts.sum += u64::read_from_bytes(message.as_bytes()).unwrap();
        };
        frame.process(run).unwrap();
        facts
    }
}

fn queue(folder: &str) -> Queue {
    Queue::named("frames").dir(folder)
}

fn describe_frames<M: Message>(args: &[String]) {
    let mut receiver = queue(&args[0]).receiver().unwrap();
    loop {
        match receiver.recv_timeout::<Frame<M>>(DEADLINE) {
            Err(Error::Closed) => return,
            frame => {
                let frame = frame.unwrap();
                say(format_args!("{} {} {:?}", frame.originator(), frame.sequence(), Facts::of(&frame)));
            }
        }
    }
}

fn fill<M: Message>(frame: &mut FrameBuilder<M, impl DerefMut<Target = [u8]>>, stacked: &[(M, u32)]) {
    for (message, times) in stacked {
        match times {
            1 => frame.stack(message).unwrap(),
            _ => frame.stack_times(message, *times).unwrap(),
        }
    }
}

/// Stacks each message with its counter: once in memory, and in enough frames to wrap a ring that
/// another process reads.
#[track_caller]
fn check<M: Message>(stacked: impl IntoIterator<Item = (M, u32)>, expected: Facts) {
    let stacked: Vec<_> = stacked.into_iter().collect();
    let (mut framer, mut words) = (Framer::new(ORIGINATOR), vec![0_u64; FRAME_BYTES / 8]);
    let mut frame = framer.begin(words.as_mut_bytes()).unwrap();
    fill(&mut frame, &stacked);
    assert_eq!(Facts::of(frame.frame()), expected);
    frame.finish();

    let folder = common::folder();
    let path = folder.path().to_str().unwrap();
    let mut sender = common::attach(|| queue(path).capacity(2 * FRAME_BYTES).sender()).unwrap();
    let receiver = Process::spawn(describe_frames::<M>, &[path]);
    for sequence in 1..=5 {
        let mut frame = sender.claim_frame_timeout(&mut framer, FRAME_BYTES, DEADLINE).unwrap();
        fill(&mut frame, &stacked);
        frame.commit();
        receiver.expect(&format!("{ORIGINATOR} {sequence} {expected:?}"));
    }
    drop(sender);
    receiver.finish();
}

#[test]
fn ten_messages_with_counter_two_run_twenty_times() {
    check((1..=10).map(|length| (Step { length }, 2)), Facts { size: 10, runs: 20, sum: 110 });
}

#[test]
fn equal_messages_stay_apart_unless_their_type_joins() {
    check((0..10).map(|_| (Step { length: 3 }, 2)), Facts { size: 10, runs: 20, sum: 60 });
    check((0..10).map(|_| (Visit { page: 3 }, 2)), Facts { size: 1, runs: 20, sum: 60 });
}

#[test]
fn a_message_stacked_100_000_times_runs_100_000_times() {
    check((0..100_000).map(|_| (Visit { page: 3 }, 1)), Facts { size: 1, runs: 100_000, sum: 300_000 });
}

#[test]
fn each_of_10_000_entries_is_joined_by_its_own_copies() {
    let visits = (0..30_000).map(|index| (Visit { page: index % 10_000 }, 1));
    check(visits, Facts { size: 10_000, runs: 30_000, sum: 3 * (0..10_000).sum::<u64>() });
}

#[test]
fn an_empty_frame_runs_nothing() {
    check::<Step>([], Facts::default());
}

#[test]
fn a_full_counter_starts_another_entry() {
    let (mut framer, mut words) = (Framer::new(0), [0_u64; 16]);
    let mut frame = framer.begin(words.as_mut_bytes()).unwrap();
    fill(&mut frame, &[u32::MAX - 1, 1, 1, 1].map(|times| (Visit { page: 3 }, times)));
    let counters: Vec<u32> = frame.frame().entries().map(|entry| entry.unwrap().1).collect();
    assert_eq!(counters, [u32::MAX, 2]);
}

#[test]
fn a_full_frame_refuses_a_new_message_and_still_joins() {
    let (mut framer, mut words) = (Framer::new(0), [0_u64; 5]);
    let mut frame = framer.begin(words.as_mut_bytes()).unwrap();
    frame.stack(&Visit { page: 3 }).unwrap();
    frame.stack(&Visit { page: 4 }).unwrap_err();
    frame.stack(&Visit { page: 3 }).unwrap();
    assert_eq!(Facts::of(frame.frame()), Facts { size: 1, runs: 2, sum: 6 });
}

#[test]
fn a_frame_that_is_cut_short_runs_its_whole_entries_and_fails() {
    let (mut framer, mut words) = (Framer::new(0), [0_u64; 7]);
    let mut frame = framer.begin(words.as_mut_bytes()).unwrap();
    fill(&mut frame, &[1, 2].map(|length| (Step { length }, 1)));
    let (buffer, bytes) = frame.finish();
    let mut lengths = Vec::new();
    let cut = Frame::<Step>::ref_from_bytes(&buffer[..bytes - 1]).unwrap();
    assert!(matches!(cut.process(|step| lengths.push(step.length)), Err(Error::Corrupt { .. })));
    assert_eq!(lengths, [1]);
}
