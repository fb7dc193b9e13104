//! What a sender decides, and what a receiver that shows only the present can do.

use std::time::Duration;

use ringshard::{Error, Queue};

use crate::common::attach;
use crate::fixture::{CAPACITY, Channel, Kind, Receiver, expect, lap, number_of, numbered, send};

scenarios!(a_receiver_that_names_no_capacity_leaves_it_to_the_sender);

fn a_receiver_that_names_no_capacity_leaves_it_to_the_sender(kind: Kind) {
    let channel = Channel::new(kind);
    let mut receiver = channel.with_capacity(None).receiver().unwrap();
    assert_fails!(receiver.try_recv::<[u64]>(), Error::Empty);
    let mut sender = channel.with_capacity(4 << 20).sender().unwrap();
    let large = vec![7_u64; 300_000];
    send(&mut sender, 0..3).and_then(|()| sender.try_send(&large[..])).unwrap();
    expect(&mut receiver, 0..3);
    assert_eq!(*receiver.try_recv::<[u64]>().unwrap(), *large);
    assert_fails!(channel.with_capacity(CAPACITY).receiver(), Error::Mismatch { .. }, "4.0 MiB");
}

#[test]
fn a_queue_that_has_grown_keeps_its_messages() {
    let channel = Channel::new(Kind::Queue);
    let receiver = channel.with_capacity(None).receiver().unwrap();
    send(&mut channel.sender().unwrap(), 0..3).unwrap();
    drop(receiver);
    expect(&mut channel.receiver().unwrap(), 0..3);
    assert!(!channel.path().exists());
}

#[test]
fn no_viewer_holds_up_a_sender_that_admits_only_lossy_ones() {
    let channel = Channel::new(Kind::Broadcast);
    let (mut early, mut lossy) =
        (channel.receiver().unwrap(), channel.with_kind(Kind::Lossy).receiver().unwrap());
    let mut sender = attach(|| channel.broadcast().lossy_only(true).sender()).unwrap();
    (0..1000).for_each(|number| sender.try_send(&numbered(number)[..]).unwrap());
    assert_fails!(channel.receiver(), Error::Mismatch { .. }, "only lossy");
    for _ in 0..2 {
        assert_fails!(early.try_recv::<[u64]>(), Error::Mismatch { .. }, "only lossy");
    }
    expect(&mut lossy, 0..1000);

    let other = Channel::new(Kind::Broadcast);
    let (_receiver, _) = (other.receiver().unwrap(), drop(other.sender()));
    assert_fails!(attach(|| other.broadcast().lossy_only(true).sender()), Error::Mismatch { .. }, "lossless");
}

#[test]
fn a_receiver_skips_to_the_newest_message() {
    for kind in [Kind::Queue, Kind::Broadcast, Kind::Lossy] {
        let channel = Channel::new(kind);
        let Receiver::Plain(mut receiver) = channel.receiver().unwrap() else { unreachable!() };
        assert_eq!(receiver.skip_to_latest().unwrap(), 0);
        let (mut sender, mut next) = (channel.sender().unwrap(), 0);
        for burst in [1, 2, 40, lap(kind) - 2, 3, 1]
            .into_iter()
            .chain((kind == Kind::Lossy).then_some(1000))
            .cycle()
            .take(30)
        {
            send(&mut sender, next..next + burst).unwrap();
            // A lossy receiver then has copies too.
            let read = u64::from(burst % 2 == 0 && burst < 1000);
            (0..read).for_each(|_| drop(receiver.try_recv::<[u64]>().unwrap()));
            next += burst;
            assert_eq!(
                [(); 2].map(|()| receiver.skip_to_latest().unwrap()),
                [burst - read - 1, 0],
                "{kind:?}"
            );
            assert_eq!(number_of(&receiver.try_recv::<[u64]>().unwrap()), next - 1);
            assert_fails!(receiver.try_recv::<[u64]>(), Error::Empty);
        }
        assert_eq!(receiver.missed(), 0);
    }
}

#[test]
fn a_sender_that_opens_again_does_not_overtake_its_own_messages() {
    for kind in [Kind::Queue, Kind::WorkQueue, Kind::Service] {
        let channel = Channel::new(kind);
        let (mut receiver, others) =
            (channel.receiver().unwrap(), [(); 2].map(|()| channel.sender().unwrap()));
        send(&mut channel.sender().unwrap(), 0..10).unwrap();
        drop(others);
        for start in [10, 20] {
            send(&mut channel.sender().unwrap(), start..start + 10).unwrap();
        }
        expect(&mut receiver, 0..30);
    }
}

#[cfg(feature = "cli")]
#[test]
fn nor_does_a_program_that_is_run_again() {
    let channel = Channel::new(Kind::Queue);
    let queue = Queue::named("ticks").dir(&channel.folder);
    let run = |line: u8| {
        let mut command = std::process::Command::new("sh");
        command.args(["-c", &format!("echo {line} | \"$0\" send ticks"), env!("CARGO_BIN_EXE_ringshard")]);
        let child = crate::common::spawning(|| command.env("RINGSHARD_DIR", &channel.folder).spawn());
        assert!(child.unwrap().wait().unwrap().success());
    };
    let (mut receiver, other) = attach(|| (queue.receiver().unwrap(), queue.sender().unwrap()));
    run(1);
    run(2);
    drop(other);
    run(3);
    assert_eq!([(); 3].map(|()| receiver.try_recv::<[u8]>().unwrap()[0]), *b"123");
}

#[test]
fn a_slow_task_holds_up_no_other_until_its_senders_ring_is_full() {
    let channel = Channel::new(Kind::WorkQueue);
    let [mut slow, mut quick] = [(); 2].map(|()| attach(|| channel.work_queue().receiver()).unwrap());
    let [mut sender, mut other] = [(); 2].map(|()| attach(|| channel.work_queue().sender()).unwrap());
    sender.send(&0_u64).unwrap();
    let (task, mut passed) = (slow.try_recv::<u64>().unwrap(), 0);
    while sender.try_send(&1_u64).is_ok() {
        quick.try_recv::<u64>().unwrap().ack();
        passed += 1;
    }
    assert!(passed >= CAPACITY / 64 - 2, "{passed}");
    for _ in 0..1000 {
        other.try_send(&2_u64).and_then(|()| quick.try_recv::<u64>()).unwrap().ack();
    }
    assert_fails!(sender.send_timeout(&1_u64, Duration::from_millis(1)), Error::TimedOut { .. }, "keeps 1");
    task.ack();
    (0..passed).for_each(|_| sender.try_send(&1_u64).unwrap());
}
