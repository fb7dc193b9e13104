//! Messages that are huge, abandoned, kept, or the very first.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{fs, thread};

use ringshard::Error;

use crate::common::{DEADLINE, skip};
use crate::fixture::{Channel, Kind, LAP, expect, numbered, send};

scenarios!(
    m8_tiny_and_huge_messages_share_a_ring,
    m16_an_abandoned_claim_sends_nothing,
    m18_kept_messages_are_released_out_of_order,
    m19_the_first_messages_cause_no_page_fault,
);

fn m8_tiny_and_huge_messages_share_a_ring(kind: Kind) {
    let channel = Channel::new(kind).with_capacity(128 << 20);
    let mut receiver = match channel.receiver() {
        Err(Error::NoSpace(why)) => return skip(why),
        receiver => receiver.unwrap(),
    };
    let sender = channel.puppet(&["sender"]);
    for round in 1..=3 {
        sender.tell(format_args!("fill {round} 1\nfill {round} {}", 8 << 20));
        for len in [1, 8 << 20] {
            let message = receiver.recv_timeout::<[u64]>(DEADLINE).unwrap();
            assert!(message.len() == len && message.iter().all(|&word| word == round));
            assert!(mapping_of(message.as_ptr().addr()).contains(channel.folder.to_str().unwrap()));
            sender.expect("ok");
        }
    }
    sender.finish();
    let mut sender = channel.sender().unwrap();
    let too_large = sender.claim_slice::<[u8]>(128 << 20);
    assert_fails!(too_large, Error::TooLarge { .. }, &(256 << 20).to_string());
    assert_fails!(sender.claim_slice::<[u64]>(usize::MAX), Error::TooLarge { .. });
}

/// The line of `/proc/self/maps` that covers `address`.
fn mapping_of(address: usize) -> String {
    let covers = |line: &&str| {
        let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (bounds.next().unwrap()..bounds.next().unwrap()).contains(&address)
    };
    fs::read_to_string("/proc/self/maps").unwrap().lines().find(covers).unwrap().to_owned()
}

fn m16_an_abandoned_claim_sends_nothing(kind: Kind) {
    let channel = Channel::new(kind);
    let (mut sender, receiver) = (channel.sender().unwrap(), channel.puppet(&["receiver"]));
    receiver.tell("recv 0 300");
    for number in 0..300 {
        let panicked = catch_unwind(AssertUnwindSafe(|| {
            let mut claim = sender.claim_slice_timeout::<[u64]>(20, DEADLINE).unwrap();
            // Each word would pass for a committed header.
            claim.fill(1 << 32 | 16);
            match number % 3 {
                0 => std::panic::resume_unwind(Box::new(())),
                1 => drop(claim),
                _ => std::mem::forget(claim),
            }
        }));
        assert_eq!(panicked.is_err(), number % 3 == 0);
        send(&mut sender, number..number + 1).unwrap();
    }
    receiver.expect("ok");
}

fn m18_kept_messages_are_released_out_of_order(kind: Kind) {
    let channel = Channel::new(kind);
    let mut receiver = channel.receiver().unwrap();
    channel.puppet(&["sender", &format!("send 0 {LAP}")]).finish();
    let [first, second, third] = [(); 3].map(|()| receiver.recv::<[u64]>().unwrap().keep());
    expect(&mut receiver, 3..LAP);

    let (mut sender, next) = (channel.sender().unwrap(), numbered(LAP));
    assert_fails!(sender.try_send(&next[..]), Error::Full { kept: 3, .. }, "keeps 3");
    thread::spawn(move || assert_eq!(*second, numbered(1))).join().unwrap();
    assert_fails!(
        sender.send_timeout(&next[..], Duration::from_millis(1)),
        Error::TimedOut { .. },
        "keeps 2"
    );
    assert_eq!(*first, numbered(0));
    drop(first);
    sender.try_send(&next[..]).unwrap();
    assert_fails!(sender.try_send(&next[..]), Error::Full { kept: 1, .. });
    expect(&mut receiver, LAP..LAP + 1);
    drop(receiver);
    assert_eq!(*third, numbered(2));
}

fn m19_the_first_messages_cause_no_page_fault(kind: Kind) {
    Channel::new(kind).with_capacity(None).spawn(count_page_faults).finish();
}

pub fn count_page_faults(args: &[String]) {
    let minor_faults = || -> u64 {
        let stat = fs::read_to_string("/proc/thread-self/stat").unwrap();
        stat.rsplit(") ").next().unwrap().split(' ').nth(7).unwrap().parse().unwrap()
    };
    let channel = Channel::of(args);
    let faults_in_a_lap = || {
        let (mut sender, mut receiver) = (channel.sender().unwrap(), channel.receiver().unwrap());
        let before = minor_faults();
        for start in (0..25_000).step_by(100) {
            send(&mut sender, start..start + 100).unwrap();
            expect(&mut receiver, start..start + 100);
        }
        minor_faults() - before
    };
    // Each try has a new segment. The first also faults in this program's code and heap, and the
    // kernel may move a page during any.
    assert!((0..5).any(|_| faults_in_a_lap() == 0));
}
