//! Every collective against the oracle, for 1 to 9 ranks and lengths around every boundary.

use ringshard::group::{Group, Reduction, bf16, f16};
use ringshard::{Message, Result};

use crate::fixture::{Aligned, Odd, Random, SMALL, assert_invalid, assert_usable, on_ranks};
use crate::oracle::{Call, Case, Memory, REDUCTIONS, Sample};

const MIXTURES: [Memory; 3] = [Memory::LentByOddRanks, Memory::TwoBuffers, Memory::PartOfBuffer];

/// The sizes in bytes at which a method changes or another round begins, for the whole and for each rank's part.
fn boundaries(size: usize, capacity: usize) -> Vec<usize> {
    let chunk = capacity.min(64 << 10);
    let quota = |ranks: usize| chunk / ranks.max(1) / 64 * 64;
    let mut bytes = vec![chunk, 2 * chunk, capacity, quota(size) * size, quota(size - 1) * size];
    if capacity == SMALL {
        bytes.extend([0, 8, 16, 32, 64, 128 * size, 1 << 10, 4 << 10, 8 << 10, size * (8 << 10)]);
    }
    bytes.sort();
    bytes.dedup();
    bytes
}

type Check = fn(Case, &mut Group) -> Result<()>;

/// An element's size, and the check for its type.
fn number<T: Sample>() -> (usize, Check) {
    (size_of::<T>(), |case, group| case.check_reduction::<T>(group))
}

fn element<T: Message + Copy>() -> (usize, Check) {
    (size_of::<T>(), Case::check_move::<T>)
}

fn numbers() -> [(usize, Check); 7] {
    [
        number::<f32>(),
        number::<f64>(),
        number::<f16>(),
        number::<bf16>(),
        number::<i32>(),
        number::<i64>(),
        number::<u8>(),
    ]
}

/// Makes each call below, at and above each boundary, with a random type, root and memory.
fn sweep(sizes: &[usize], capacity: usize, types: &[(usize, Check)], calls: fn(&mut Random) -> Vec<Call>) {
    let mut random = Random::seeded();
    for &size in sizes {
        let seed = random.next();
        on_ranks(size, capacity, |group| {
            let mut random = Random(seed);
            for bytes in boundaries(size, capacity) {
                for offset in [-1, 0, 1] {
                    for call in calls(&mut random) {
                        let ((width, check), mixture) = (random.pick(types), random.pick(&MIXTURES));
                        let case = Case {
                            call,
                            len: (bytes / width).saturating_add_signed(offset),
                            memory: random.pick(&[Memory::Ordinary, Memory::Ordinary, Memory::Lent, mixture]),
                            root: random.below(size),
                            repeats: 2,
                            random: Random(random.next()),
                        };
                        check(case, group).unwrap();
                    }
                }
            }
        });
    }
}

fn reductions(random: &mut Random) -> Vec<Call> {
    Call::reducing(random.pick(&REDUCTIONS)).to_vec()
}

#[test]
fn reductions_match_around_every_boundary() {
    sweep(&[1, 2, 3, 4, 5, 6, 7, 8, 9], SMALL, &numbers(), reductions);
}

#[test]
fn moves_match_around_every_boundary() {
    let types = [element::<u8>(), element::<f64>(), element::<Aligned>(), element::<Odd>()];
    sweep(&[1, 2, 3, 4, 5, 6, 7, 8, 9], SMALL, &types, |_| Call::MOVES.to_vec());
}

#[test]
fn results_match_when_the_capacity_exceeds_a_chunk() {
    sweep(&[2, 3], 256 << 10, &[number::<f32>(), number::<i64>()], reductions);
    sweep(&[2, 3], 256 << 10, &[element::<Aligned>(), element::<Odd>()], |_| Call::MOVES.to_vec());
}

#[test]
fn every_type_has_every_reduction_by_every_method() {
    let seed = Random::seeded().next();
    for size in [1, 2, 3] {
        on_ranks(size, SMALL, |group| {
            let mut random = Random(seed);
            let methods = [(24, Memory::Ordinary), (5000, Memory::Ordinary), (5000, Memory::Lent)];
            for (width, check) in numbers() {
                for call in REDUCTIONS.into_iter().flat_map(Call::reducing) {
                    for (bytes, memory) in methods {
                        let (root, random) = (random.below(size), Random(random.next()));
                        check(Case { call, len: bytes / width, memory, root, repeats: 1, random }, group)
                            .unwrap();
                    }
                }
            }
        });
    }
}

#[test]
fn the_documented_corner_cases_hold() {
    fn reduced<T: Sample>(group: &mut Group, reduction: Reduction, by_rank: [T; 3]) -> T {
        let mut data = [by_rank[group.rank()]];
        group.all_reduce(&mut data, reduction).unwrap();
        data[0]
    }
    on_ranks(3, SMALL, |group| {
        assert_eq!(reduced(group, Reduction::Sum, [1e8_f32, -1e8, 1.0]), 1.0);
        assert_eq!(reduced(group, Reduction::Sum, [1.0_f32, 1e8, -1e8]), 0.0);
        assert_eq!(reduced(group, Reduction::Sum, [2048.0, 1.0, 1.0].map(f16::from_f32)).to_f32(), 2050.0);
        assert_eq!(reduced(group, Reduction::Sum, [256.0, 1.0, 1.0].map(bf16::from_f32)).to_f32(), 258.0);
        assert!(reduced(group, Reduction::Sum, [-0.0_f64; 3]).is_sign_negative());
        assert!(reduced(group, Reduction::Min, [0.0_f32, -0.0, 0.0]).is_sign_negative());
        assert!(reduced(group, Reduction::Max, [-0.0_f32, 0.0, -0.0]).is_sign_positive());
        assert!(reduced(group, Reduction::Max, [1.0, f64::NAN, 2.0]).is_nan());
        assert_eq!(reduced(group, Reduction::Sum, [200_u8, 100, 1]), 45);
        assert_eq!(reduced(group, Reduction::Mean, [i64::MAX; 3]), i64::MAX);
        assert_eq!(reduced(group, Reduction::Mean, [-5_i32, 0, 0]), -1);
    });
}

#[test]
fn a_call_whose_arguments_do_not_fit_counts_as_not_made() {
    on_ranks(2, SMALL, |group| {
        if group.rank() == 0 {
            assert_invalid(group.broadcast(2, &mut [0_u8]), &["no rank 2"]);
            assert_invalid(group.gather(0, &[0_u8; 2], &mut [0; 3]), &["2 elements", "not 3"]);
            assert_invalid(group.all_gather(&[0_u8; 2], &mut [0; 5]), &["2 elements", "not 5"]);
            assert_invalid(group.all_to_all(&[0_u8; 3], &mut [0; 3]), &["3 elements", "2 equal parts"]);
            assert_invalid(group.all_to_all_uneven(&[0_u8; 3], &[1, 1], &mut Vec::new()), &["add up to 2"]);
            assert_invalid(group.reduce_scatter(&[0_u8; 3], &mut [0], Reduction::Sum), &["gets 2 of 3"]);
            assert_invalid(group.alloc::<f64>(usize::MAX), &["256 GiB"]);
        }
        assert_usable(group);
        assert_eq!(group.completed(), 1);
    });
}
