//! Runs one collective and checks it. Every rank derives all the inputs from a seed, and works out sequentially
//! what it should get.

use std::ops::Range;

use ringshard::group::{Deal, Group, Number, Reduction, bf16, f16};
use ringshard::{Message, Result};
use zerocopy::{FromBytes, IntoBytes};

use crate::fixture::Random;

pub const REDUCTIONS: [Reduction; 5] =
    [Reduction::Sum, Reduction::Product, Reduction::Min, Reduction::Max, Reduction::Mean];

pub trait Sample: Number {
    fn sample(random: &mut Random) -> Self;
    fn fold(reduction: Reduction, values: impl ExactSizeIterator<Item = Self>) -> Self;
}

macro_rules! floats {
    ($($float:ty: $wide:ident, $narrow:expr;)*) => {$(
        impl Sample for $float {
            fn sample(random: &mut Random) -> Self {
                match random.below(64) {
                    0 => random.pick(&[Self::NAN, -Self::NAN, Self::INFINITY, Self::NEG_INFINITY, Self::MAX]),
                    1 | 2 => Self::read_from_prefix(random.next().as_bytes()).unwrap().0,
                    3..12 => $narrow(random.pick::<$wide>(&[0.0, -0.0])),
                    _ => $narrow(random.next() as i64 as $wide / 3e18),
                }
            }

            fn fold(reduction: Reduction, values: impl ExactSizeIterator<Item = Self>) -> Self {
                let count = if reduction == Reduction::Mean { values.len() } else { 1 };
                let total = values.map($wide::from).reduce(|a, b| match reduction {
                    _ if a.is_nan() || b.is_nan() => $wide::NAN,
                    Reduction::Product => a * b,
                    Reduction::Min => std::cmp::min_by(a, b, $wide::total_cmp),
                    Reduction::Max => std::cmp::max_by(a, b, $wide::total_cmp),
                    _ => a + b,
                });
                let total = total.unwrap() / count as $wide;
                if total.is_nan() { Self::NAN } else { $narrow(total) }
            }
        }
    )*};
}
floats! {
    f32: f32, f32::from;
    f64: f64, f64::from;
    f16: f32, f16::from_f32;
    bf16: f32, bf16::from_f32;
}

macro_rules! integers {
    ($($integer:ty)*) => {$(
        impl Sample for $integer {
            fn sample(random: &mut Random) -> Self {
                let any = random.next() as Self;
                random.pick(&[Self::MIN, Self::MAX, any % 8, any, any, any, any | 1, any | 1])
            }

            fn fold(reduction: Reduction, values: impl ExactSizeIterator<Item = Self>) -> Self {
                let count = values.len() as i128;
                match reduction {
                    Reduction::Sum => values.fold(0, Self::wrapping_add),
                    Reduction::Product => values.fold(1, Self::wrapping_mul),
                    Reduction::Min => values.min().unwrap(),
                    Reduction::Max => values.max().unwrap(),
                    _ => (values.map(i128::from).sum::<i128>() / count) as Self,
                }
            }
        }
    )*};
}
integers!(u8 i32 i64);

/// Where the ranks keep their inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Ordinary,
    Lent,
    LentByOddRanks,
    TwoBuffers,
    PartOfBuffer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    AllReduce(Reduction),
    Reduce(Reduction),
    ReduceScatter(Reduction),
    Broadcast,
    Scatter,
    ScatterByCounts,
    Gather,
    AllGather,
    AllToAll,
    GatherUneven,
    AllGatherUneven,
    AllToAllUneven,
}

impl Call {
    pub const MOVES: [Self; 9] = [
        Self::Broadcast,
        Self::Scatter,
        Self::ScatterByCounts,
        Self::Gather,
        Self::AllGather,
        Self::AllToAll,
        Self::GatherUneven,
        Self::AllGatherUneven,
        Self::AllToAllUneven,
    ];

    pub fn reducing(reduction: Reduction) -> [Self; 3] {
        [Self::AllReduce(reduction), Self::Reduce(reduction), Self::ReduceScatter(reduction)]
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub call: Call,
    pub len: usize,
    pub memory: Memory,
    pub root: usize,
    /// The calls made on the same memory. They alternate between two sets of inputs.
    pub repeats: usize,
    pub random: Random,
}

pub fn even_counts(len: usize, parts: usize) -> Vec<usize> {
    (0..parts).map(|index| len / parts + usize::from(index < len % parts)).collect()
}

pub fn part(counts: &[usize], index: usize) -> Range<usize> {
    counts[..index].iter().sum()..counts[..=index].iter().sum()
}

impl Case {
    /// Gives `check` this rank's input, in the case's memory, with each of two trials in turn.
    fn run<T: Message + Copy, X>(
        &self,
        group: &mut Group,
        trials: [(Vec<T>, X); 2],
        check: impl Fn(&mut Group, &mut [T], &X) -> Result<()>,
    ) -> Result<()> {
        let (count, spare) = match self.memory {
            Memory::Ordinary => (0, 0),
            Memory::Lent | Memory::LentByOddRanks => (1, 0),
            Memory::TwoBuffers => (2, 0),
            Memory::PartOfBuffer => (1, 1),
        };
        let mut buffers =
            (0..count).map(|_| group.alloc::<T>(self.len + spare)).collect::<Result<Vec<_>>>()?;
        assert!(buffers.iter().all(|buffer| buffer.as_bytes().iter().all(|byte| *byte == 0)));
        let (mut ordinary, parity) = (T::new_vec_zeroed(self.len).unwrap(), group.rank() % 2);
        let memory = match (self.memory, parity) {
            (Memory::Ordinary, _) | (Memory::LentByOddRanks, 0) => &mut ordinary[..],
            (Memory::TwoBuffers, _) => &mut buffers[parity][..],
            _ => &mut buffers[0][spare * parity..],
        };
        trials.iter().cycle().take(self.repeats).try_for_each(|(input, expected)| {
            memory[..input.len()].copy_from_slice(input);
            check(group, &mut memory[..input.len()], expected)
        })
    }

    #[track_caller]
    fn compare<T: Message>(&self, rank: usize, found: &[T], expected: &[T]) {
        assert_eq!(found.len(), expected.len(), "rank {rank}, {}, {self:?}", T::TYPE);
        if found.as_bytes() != expected.as_bytes() {
            let at = found.iter().zip(expected).position(|(a, b)| a.as_bytes() != b.as_bytes()).unwrap();
            let (found, expected) = (found[at].as_bytes(), expected[at].as_bytes());
            panic!("rank {rank} has {found:x?} for {expected:x?} at {at}: {}, {self:?}", T::TYPE);
        }
    }

    pub fn check_reduction<T: Sample>(&self, group: &mut Group) -> Result<()> {
        let (Call::AllReduce(reduction) | Call::Reduce(reduction) | Call::ReduceScatter(reduction)) =
            self.call
        else {
            return self.check_move::<T>(group);
        };
        let (rank, size, mut random) = (group.rank(), group.size(), self.random);
        let trials = [(); 2].map(|()| {
            let (mut input, mut expected, mut column) = (Vec::new(), Vec::new(), Vec::new());
            for _ in 0..self.len {
                column.clear();
                column.extend((0..size).map(|_| T::sample(&mut random)));
                input.push(column[rank]);
                expected.push(T::fold(reduction, column.iter().copied()));
            }
            let expected = match self.call {
                Call::Reduce(_) if rank != self.root => input.clone(),
                Call::ReduceScatter(_) => expected[part(&even_counts(self.len, size), rank)].to_vec(),
                _ => expected,
            };
            (input, expected)
        });
        self.run(group, trials, |group, data, expected| {
            let mut output = Random(0).elements(expected.len());
            let found = match self.call {
                Call::AllReduce(_) => group.all_reduce(data, reduction).map(|()| &*data),
                Call::Reduce(_) => group.reduce(self.root, data, reduction).map(|()| &*data),
                _ => group.reduce_scatter(data, &mut output, reduction).map(|()| &output[..]),
            };
            found.map(|found| self.compare(rank, found, expected))
        })
    }

    pub fn check_move<T: Message + Copy>(mut self, group: &mut Group) -> Result<()> {
        use Call::*;
        let (rank, size, root, mut random) = (group.rank(), group.size(), self.root, self.random);
        if self.call == AllToAll {
            self.len = self.len.next_multiple_of(size);
        }
        let trials = [(); 2].map(|()| {
            let is_ragged =
                matches!(self.call, GatherUneven | AllGatherUneven | AllToAllUneven) && random.below(3) > 0;
            let (mut own, mut pieces) = (Default::default(), Vec::new());
            for sender in 0..size {
                let shorter = random.below(self.len + 1);
                let len = if is_ragged { random.pick(&[0, shorter, self.len]) } else { self.len };
                let input = random.elements::<T>(len);
                let counts = match self.call {
                    ScatterByCounts | AllToAllUneven => random.split(len, size),
                    _ => even_counts(len, size),
                };
                match self.call {
                    Broadcast | Scatter | ScatterByCounts if sender != root => {}
                    Gather | GatherUneven if rank != root => {}
                    Broadcast | Gather | GatherUneven | AllGather | AllGatherUneven => {
                        pieces.push(input.clone())
                    }
                    _ => pieces.push(input[part(&counts, rank)].to_vec()),
                }
                if sender == rank {
                    own = (input, counts);
                }
            }
            (own.0, (own.1, pieces.concat(), Vec::from_iter(pieces.iter().map(Vec::len))))
        });
        self.run(group, trials, |group, data, (counts, expected, lengths)| {
            let mut output = Random(0).elements(expected.len());
            let mut resized = Random(0).elements(if expected.is_empty() { 0 } else { 100 });
            let mut uneven = |call: &mut dyn FnMut(&mut Vec<T>) -> Result<Vec<usize>>| {
                assert_eq!(call(&mut resized)?, *lengths, "{self:?}");
                Ok(resized.clone())
            };
            let scatter = |group: &mut Group, deal| {
                let share = group.scatter(root, data, &deal)?;
                assert!(share.as_ptr().is_aligned());
                Ok(share.to_vec())
            };
            let found = match self.call {
                Scatter => scatter(group, Deal::by_rank()),
                ScatterByCounts => scatter(group, Deal::by_rank().counts(&counts[..])),
                Broadcast => group.broadcast(root, data).map(|()| data.to_vec()),
                Gather => group.gather(root, data, &mut output).map(|()| output),
                AllGather => group.all_gather(data, &mut output).map(|()| output),
                AllToAll => group.all_to_all(data, &mut output).map(|()| output),
                GatherUneven => uneven(&mut |output| group.gather_uneven(root, data, output)),
                AllGatherUneven => uneven(&mut |output| group.all_gather_uneven(data, output)),
                AllToAllUneven => uneven(&mut |output| group.all_to_all_uneven(data, counts, output)),
                AllReduce(_) | Reduce(_) | ReduceScatter(_) => unreachable!("only numbers are reduced"),
            };
            found.map(|found| self.compare(rank, &found, expected))
        })
    }
}
