//! Messages between two ranks.

use std::time::Duration;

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
