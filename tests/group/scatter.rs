//! The forms of scatter, and the deals that are refused.

use ringshard::group::{Deal, Group};

use crate::fixture::{Random, SMALL, assert_invalid, assert_usable, on_ranks, on_ranks_with};
use crate::oracle::{even_counts, part};

/// The root is rank 1.
fn on_tasks(rank: impl Fn(&mut Group) + Sync) {
    on_ranks_with(4, |builder, rank| builder.id(["task-2", "root", "task-10", "task-1"][rank]), rank);
}

#[test]
fn each_form_deals_as_documented() {
    on_tasks(|group| {
        let mut check = |len: i32, deal: Deal, by_rank: [&[i32]; 4]| {
            let (rank, list) = (group.rank(), Vec::from_iter(0..len));
            let share = group.scatter(1, if rank == 1 { &list } else { &[] }, &deal).unwrap();
            assert_eq!(share, by_rank[rank], "{deal:?}");
        };
        let order = || Deal::in_order(["task-10", "task-2", "task-1"]);
        check(10, Deal::by_id(), [&[7, 8, 9], &[], &[4, 5, 6], &[0, 1, 2, 3]]);
        check(2, Deal::by_id(), [&[], &[], &[1], &[0]]);
        check(0, Deal::by_id(), [&[]; 4]);
        check(4, Deal::by_id().counts([1, 0, 3]), [&[1, 2, 3], &[], &[], &[0]]);
        check(4, order(), [&[2], &[], &[0, 1], &[3]]);
        check(4, order().counts([1, 3, 0]), [&[1, 2, 3], &[], &[0], &[]]);
        check(6, Deal::by_rank(), [&[0, 1], &[2, 3], &[4], &[5]]);
        check(4, Deal::by_rank().counts([0, 3, 0, 1]), [&[], &[0, 1, 2], &[], &[3]]);
    });
}

#[test]
fn a_deal_that_does_not_fit_sends_nothing() {
    on_tasks(|group| {
        let refused = [
            (Deal::by_id().counts([1, 1, 0]), "add up to 2, and there are 3"),
            (Deal::by_id().counts([2, 1, 1]), "add up to 4, and there are 3"),
            (Deal::by_id().counts([usize::MAX, 4, 0]), "add up to"),
            (Deal::by_id().counts([1, 2]), "2 counts for 3"),
            (Deal::by_rank().counts([1, 1, 1]), "3 counts for 4"),
            (Deal::in_order(["task-1", "task-2", "task-3"]), "no member has: \"task-3\""),
            (Deal::in_order(["task-1", "task-2", "task-1"]), "repeats an id: \"task-1\""),
            (Deal::in_order(["task-1", "task-2"]), "leaves out a receiver: \"task-10\""),
            (Deal::in_order(["task-1", "task-2", "task-10", "root"]), "names the root"),
        ];
        for (deal, why) in refused {
            if group.rank() == 1 {
                assert_invalid(group.scatter(1, &[7_u8; 3], &deal), &[why]);
                assert_invalid(group.scatter_bytes(1, &["x"; 3], &deal), &[why]);
            }
            let expected = [group.rank() as u8];
            assert_eq!(group.scatter(1, &[0_u8, 1, 2, 3], &Deal::by_rank()).unwrap(), expected);
        }
    });
}

#[test]
fn a_lone_root_has_nobody_to_deal_to() {
    on_ranks(1, SMALL, |group| {
        assert_invalid(group.scatter(0, &[1_u8], &Deal::by_id()), &["alone"]);
        assert!(group.scatter::<u8>(0, &[], &Deal::by_id()).unwrap().is_empty());
    });
}

#[test]
fn default_ids_sort_as_ranks_do() {
    on_ranks(12, SMALL, |group| {
        let (list, rank) = (Vec::from_iter(0..11_u8), group.rank());
        assert_eq!(group.scatter(11, &list, &Deal::by_id()).unwrap(), &list[rank..(rank + 1).min(11)]);
    });
}

#[test]
fn random_deals_of_numbers_and_strings_match() {
    let seed = Random::seeded().next();
    for size in 2..=9 {
        let id = |rank: usize| format!("task-{}", rank * 7 % 13);
        let options = |builder: ringshard::group::GroupBuilder, rank| builder.capacity(SMALL).id(id(rank));
        on_ranks_with(size, options, |group| {
            let mut random = Random(seed ^ size as u64);
            for form in 0..36 {
                let (root, len) = (random.below(size), random.pick(&[0, 1, size, 40, 512, 513, 1500]));
                let mut order = Vec::from_iter((0..size).filter(|rank| *rank != root || form % 3 == 0));
                let deal = match form % 3 {
                    0 => Deal::by_rank(),
                    1 => {
                        order.sort_by_key(|rank| id(*rank));
                        Deal::by_id()
                    }
                    _ => {
                        order.sort_by_cached_key(|_| random.next());
                        Deal::in_order(order.iter().map(|rank| id(*rank)))
                    }
                };
                let (deal, counts) = match random.split(len, order.len()) {
                    counts if form % 2 == 0 => (deal.counts(counts.clone()), counts),
                    _ => (deal, even_counts(len, order.len())),
                };
                let own = order.iter().position(|rank| *rank == group.rank());
                let own = own.map_or(0..0, |index| part(&counts, index));

                let numbers = random.elements::<i64>(len);
                assert_eq!(group.scatter(root, &numbers, &deal).unwrap(), &numbers[own.clone()]);
                let longest = if len <= 40 { 3 * SMALL } else { 9 };
                let lengths = Vec::from_iter((0..len).map(|_| random.pick(&[0, 1, 8, longest])));
                let strings = Vec::from_iter(lengths.into_iter().map(|len| random.elements::<u8>(len)));
                assert!(group.scatter_bytes(root, &strings, &deal).unwrap() == strings[own], "{deal:?}");
            }
            assert_usable(group);
        });
    }
}
