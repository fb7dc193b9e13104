//! Messages between two ranks.

use std::time::Duration;

use ringshard::group::Mailbox;
use ringshard::{Error, Message};
use zerocopy::IntoBytes;

use crate::common::DEADLINE;
use crate::fixture::{Aligned, Odd, Random, SMALL, assert_mentions, assert_usable, on_ranks};

/// Around a part, which is an eighth of a lane, and around the lane.
fn lengths<T>() -> impl Iterator<Item = usize> {
    let around = |bytes: usize| (bytes / size_of::<T>()).saturating_sub(1)..=bytes / size_of::<T>() + 1;
    [0, SMALL / 8, SMALL / 4, SMALL, 10 * SMALL].into_iter().flat_map(around)
}

fn pass_messages<T: Message>() {
    let seed = Random::seeded().next();
    let message = |from: usize, len: usize| Random(seed ^ (len << 8 | from) as u64).elements::<T>(len);
    on_ranks(2, SMALL, |group| {
        for len in lengths::<T>() {
            let (sent, mut received) = (message(0, len), message(1, len));
            if group.rank() == 0 {
                group.send(1, &sent).and_then(|()| group.send(1, &sent)).unwrap();
            } else {
                group.recv(0, &mut received).unwrap();
                assert!(received.as_bytes() == sent.as_bytes(), "{len}");
                assert!(group.recv_vec::<T>(0).unwrap().as_bytes() == sent.as_bytes(), "{len}");
            }
        }
    });
    for size in [1, 2, 3, 9] {
        on_ranks(size, SMALL, |group| {
            let rank = group.rank();
            for (distance, len) in lengths::<T>().enumerate() {
                let (to, from) = ((rank + distance) % size, (rank + size - distance % size) % size);
                let mut received = T::new_vec_zeroed(len).unwrap();
                group.send_recv(to, &message(rank, len), from, &mut received).unwrap();
                assert!(received.as_bytes() == message(from, len).as_bytes(), "{len} among {size}");
            }
        });
    }
}

#[test]
fn messages_of_any_length_arrive_in_order() {
    pass_messages::<u8>();
    pass_messages::<Aligned>();
    pass_messages::<Odd>();
}

#[test]
fn a_message_outlasts_collectives_wrong_guesses_and_its_sender() {
    on_ranks(2, SMALL, |group| {
        if group.rank() == 0 {
            group.send(1, &[1_i32, 2]).unwrap();
            return assert_usable(group);
        }
        assert_usable(group);
        for outcome in [group.recv(0, &mut [0_f32; 2]), group.recv(0, &mut [0_i32; 3])] {
            let Err(Error::WrongType { message: text, .. }) = outcome else { panic!("{outcome:?}") };
            assert_mentions(&text, &["rank 0", "8 bytes of i32"]);
        }
        assert!(matches!(group.recv_vec::<u8>(0), Err(Error::WrongType { .. })));
        assert_eq!(group.recv_vec::<i32>(0).unwrap(), [1, 2]);
        assert!(
            matches!(group.recv_vec::<i32>(0), Err(Error::PeerLeft { peer, .. }) if peer.rank == Some(0))
        );
    });
}

#[test]
fn a_timeout_before_the_first_byte_leaves_the_group_usable() {
    on_ranks(2, SMALL, |group| {
        if group.rank() == 0 {
            group.set_timeout(Some(Duration::from_millis(5)));
            assert!(matches!(group.recv_vec::<u8>(1), Err(Error::TimedOut { .. })));
            group.set_timeout(Some(DEADLINE));
        }
        assert_usable(group);
    });
}

#[test]
fn a_regroup_drops_the_messages_under_way() {
    on_ranks(2, SMALL, |group| {
        let other = 1 - group.rank();
        group.send(other, b"old").and_then(|()| group.barrier()).unwrap();
        assert!(group.regroup().unwrap().lost.is_empty());
        group.send(other, b"new").unwrap();
        assert_eq!(group.recv_vec::<u8>(other).unwrap(), b"new");
    });
}

#[test]
fn tagged_messages_of_any_length_wait_for_nobody_and_come_by_tag() {
    let seed = Random::seeded().next();
    let message = |from: usize, len: usize| Random(seed ^ (len << 8 | from) as u64).elements::<Odd>(len);
    for receives_at_once in [false, true] {
        on_ranks(3, SMALL, |group| {
            let (mut mailbox, rank) = (group.mailbox().unwrap(), group.rank());
            assert!(matches!(group.mailbox(), Err(Error::Busy { .. })));
            let (to, from) = ((rank + 1) % 3, (rank + 2) % 3);
            let letters: Vec<_> = (0..).map(|index| index % 3).zip(lengths::<Odd>()).collect();
            let send = |mailbox: &mut Mailbox| {
                letters.iter().for_each(|&(tag, len)| mailbox.send(to, tag, &message(rank, len)).unwrap())
            };
            let sends_first = !receives_at_once || rank == 0;
            sends_first.then(|| send(&mut mailbox));
            (!receives_at_once).then(|| assert_usable(group));
            for wanted in [2, 0, 1] {
                for &(tag, len) in letters.iter().filter(|letter| letter.0 == wanted) {
                    let mut received = message(9, len + 1);
                    let arrival = mailbox.recv((len % 2 == 0).then_some(from), tag, &mut received).unwrap();
                    assert_eq!((arrival.from, arrival.bytes), (from, 7 * len));
                    assert!(received[..len].as_bytes() == message(from, len).as_bytes(), "{len}");
                    assert_eq!(received[len].as_bytes(), message(9, len + 1)[len].as_bytes());
                }
            }
            (!sends_first).then(|| send(&mut mailbox));
            assert_usable(group);
        });
    }
}

#[test]
fn a_tagged_message_outlasts_timeouts_wrong_guesses_and_its_sender() {
    on_ranks(2, SMALL, |group| {
        let (mut mailbox, long) = (group.mailbox().unwrap(), vec![7_i32; SMALL]);
        if group.rank() == 0 {
            mailbox.send(1, 5, &long).unwrap();
            return assert_usable(group);
        }
        mailbox.set_timeout(Some(Duration::ZERO));
        assert!(matches!(mailbox.probe(None, 4), Err(Error::Empty)));
        mailbox.set_timeout(Some(Duration::from_millis(5)));
        assert!(matches!(mailbox.probe(Some(0), 4), Err(Error::TimedOut { peer: Some(_), .. })));
        mailbox.set_timeout(Some(DEADLINE));
        assert_usable(group);
        for from in [None, Some(0)] {
            assert!(
                matches!(mailbox.probe(from, 4), Err(Error::PeerLeft { peer, .. }) if peer.rank == Some(0))
            );
        }
        assert!(matches!(mailbox.send(0, 0, b"late"), Err(Error::PeerLeft { .. })));
        let mut received = vec![0_i32; SMALL];
        for outcome in [mailbox.recv(None, 5, &mut [0_f32; SMALL]), mailbox.recv(None, 5, &mut received[1..])]
        {
            assert!(matches!(outcome, Err(Error::WrongType { .. })), "{outcome:?}");
        }
        mailbox.recv(Some(0), 5, &mut received).unwrap();
        assert_eq!(received, long);
    });
}
