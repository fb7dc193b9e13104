//! Messages that are huge, abandoned, kept, or the very first.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{fs, thread};

use ringshard::Error;

use crate::common::{DEADLINE, skip};
use crate::fixture::{Channel, Kind, expect, lap, numbered, recv, send};

scenarios!(
    m8_tiny_and_huge_messages_share_a_ring,
    m16_an_abandoned_claim_sends_nothing,
    an_owned_claim_holds_its_sender_until_it_is_resumed_or_dropped,
    m19_the_first_messages_cause_no_page_fault;
    lossless: m18_kept_messages_are_released_out_of_order
);

fn m8_tiny_and_huge_messages_share_a_ring(kind: Kind) {
    let channel = Channel::new(kind).with_capacity(128 << 20);
    let mut receiver = match channel.receiver() {
        Err(Error::NoSpace { message: why, .. }) => return skip(why),
        receiver => receiver.unwrap(),
    };
    let sender = channel.puppet(&["sender"]);
    for round in 1..=3 {
        for len in [1, 8 << 20] {
            sender.tell(format_args!("fill {round} {len}"));
            let message = receiver.recv_timeout::<[u64]>(DEADLINE).unwrap();
            assert!(message.len() == len && message.iter().all(|&word| word == round));
            let is_in_place = mapping_of(message.as_ptr().addr()).contains(channel.folder.to_str().unwrap());
            assert_eq!(is_in_place, kind != Kind::Lossy);
            sender.expect("ok");
        }
    }
    sender.finish();
    channel.sender().unwrap().with(|sender| {
        let too_large = sender.claim_slice::<[u8]>(128 << 20);
        assert_fails!(too_large, Error::TooLarge { .. }, &(256 << 20).to_string());
        assert_fails!(sender.claim_slice::<[u64]>(usize::MAX), Error::TooLarge { .. });
    });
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
            sender.with(|sender| {
                let mut claim = sender.claim_slice_timeout::<[u64]>(20, DEADLINE).unwrap();
                // Each word would pass for a committed header.
                claim.fill(1 << 32 | 16);
                match number % 3 {
                    0 => std::panic::resume_unwind(Box::new(())),
                    1 => drop(claim),
                    _ => std::mem::forget(claim),
                }
            })
        }));
        assert_eq!(panicked.is_err(), number % 3 == 0);
        send(&mut sender, number..number + 1).unwrap();
    }
    receiver.expect("ok");
}

fn m18_kept_messages_are_released_out_of_order(kind: Kind) {
    let lap = lap(kind);
    let channel = Channel::new(kind);
    let mut receiver = channel.receiver().unwrap();
    channel.puppet(&["sender", &format!("send 0 {lap}")]).finish();
    let [first, second, third] = [(); 3].map(|()| receiver.recv_timeout::<[u64]>(DEADLINE).unwrap().keep());
    expect(&mut receiver, 3..lap);

    let (mut sender, next) = (channel.sender().unwrap(), numbered(lap));
    assert_fails!(sender.try_send(&next[..]), Error::Full { kept: 3, .. }, "keeps 3");
    thread::spawn(move || assert_eq!(**second, numbered(1))).join().unwrap();
    assert_fails!(
        sender.send_timeout(&next[..], Duration::from_millis(1)),
        Error::TimedOut { .. },
        "keeps 2"
    );
    assert_eq!(**first, numbered(0));
    drop(first);
    sender.try_send(&next[..]).unwrap();
    expect(&mut receiver, lap..lap + 1);
    assert_fails!((0..2).try_for_each(|_| sender.try_send(&next[..])), Error::Full { kept: 1, .. });
    drop(receiver);
    assert_eq!(**third, numbered(2));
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

#[test]
fn a_sender_with_a_backlog_does_not_starve_the_others() {
    const BACKLOG: u64 = 1000;
    for kind in Kind::ALL.into_iter().filter(|kind| !kind.is_broadcast()) {
        let channel = Channel::new(kind).with_capacity(1 << 16);
        let mut receiver = channel.receiver().unwrap();
        let send = |index| format!("send {} {}", index * BACKLOG, (index + 1) * BACKLOG);
        let _senders = [0, 1, 2].map(|index| channel.puppet(&["sender", &send(index)]));
        let mut counts = [0; 3];
        for _ in 0..3 * BACKLOG {
            let number = recv(&mut receiver).unwrap();
            let count = &mut counts[(number / BACKLOG) as usize];
            assert_eq!(number % BACKLOG, *count);
            *count += 1;
            let lead = counts.iter().max().unwrap() - counts.iter().min().unwrap();
            assert!(lead < BACKLOG / 4, "{kind:?} served {counts:?}");
        }
    }
}

fn an_owned_claim_holds_its_sender_until_it_is_resumed_or_dropped(kind: Kind) {
    let channel = Channel::new(kind);
    let (mut receiver, mut sender) = (channel.receiver().unwrap(), channel.sender().unwrap());
    let fill = |claim: &mut [u64], number| claim.copy_from_slice(&numbered(number)[..]);
    let len = numbered(0).len();

    let mut dropped = sender.with(|sender| sender.claim_slice::<[u64]>(len).unwrap().into_owned());
    fill(&mut dropped, 99);
    assert!(matches!(sender.try_send(&1_u8), Err(Error::Busy { .. })));
    assert!(matches!(sender.with(|sender| sender.claim::<u8>().map(drop)), Err(Error::Busy { .. })));
    drop(dropped);

    for number in 0..lap(kind) {
        let mut claim = sender.with(|sender| sender.claim_slice::<[u64]>(len).unwrap().into_owned());
        thread::scope(|scope| drop(scope.spawn(|| fill(&mut claim, number))));
        sender.with(|sender| sender.resume(claim).unwrap().commit());
        expect(&mut receiver, number..number + 1);
    }

    let other = Channel::new(kind);
    let foreign = other.sender().unwrap().with(|sender| sender.claim::<u8>().unwrap().into_owned());
    assert!(matches!(sender.with(|sender| sender.resume(foreign).map(drop)), Err(Error::Invalid(_))));
    drop(sender);
    crate::fixture::assert_drained(&mut receiver);
}

#[test]
fn an_owned_claim_that_outlives_its_sender_keeps_a_successor_out() {
    let folder = crate::common::folder();
    let queue = ringshard::Queue::named("one").dir(folder.path()).max_senders(1);
    let _receiver = queue.receiver().unwrap();
    let mut claim = crate::common::attach(|| queue.sender()).unwrap().claim::<u64>().unwrap().into_owned();
    assert!(matches!(queue.sender(), Err(Error::Busy { .. })));
    *claim = 1;
    drop(claim);
    queue.sender().unwrap();
}

#[test]
fn an_owned_claim_on_a_reply_is_resumed_for_its_own_request() {
    let folder = crate::common::folder();
    let service = ringshard::Service::named("later").dir(folder.path());
    let (mut client, mut server) = (service.client().unwrap(), service.server().unwrap());
    let ids = [1_u8, 2].map(|request| client.send(&request).unwrap());
    let [first, second] = [(); 2].map(|()| server.recv::<u8>().unwrap().1.caller());

    let mut claim = None;
    let claim_room =
        |sender: &mut ringshard::Sender| sender.claim::<u64>().map(|room| claim = Some(room.into_owned()));
    server.replier(first).send_with(claim_room).unwrap();
    let mut claim = claim.unwrap();
    *claim = 10;
    assert!(matches!(server.replier(second).send(&20_u64), Err(Error::Busy { .. })));
    server.replier(first).send_with(|sender| sender.resume(claim).map(ringshard::Claim::commit)).unwrap();
    server.replier(second).send(&20_u64).unwrap();

    let replies = [(); 2].map(|()| client.recv::<u64>().map(|(id, reply)| (id, *reply)).unwrap());
    assert_eq!(replies, [(ids[0], 10), (ids[1], 20)]);
}
