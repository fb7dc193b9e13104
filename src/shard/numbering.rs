//! Numbering the distinct ids of a push, in the order in which they first come.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

use super::bags::{Bags, Ids};

/// In place of the number of an id that counts as if it were not there.
pub(super) const PADDING: u32 = u32::MAX;
const FREE: u32 = u32::MAX;

/// It is kept between pushes, so that they allocate nothing.
#[derive(Default)]
pub(super) struct Numbering {
    /// These two are by number, and only their first `distinct` count.
    ids: Vec<u64>,
    counts: Vec<u32>,
    distinct: u32,
    numbers: Vec<u32>,
    /// The numbers, by open addressing.
    seen: Vec<u32>,
    hasher: RandomState,
}

impl Numbering {
    pub fn number<'a>(&mut self, all: impl Iterator<Item = &'a Bags<'a>> + Clone) {
        let total = all.clone().map(Bags::id_count).sum::<usize>();
        self.seen.clear();
        self.seen.resize((3 * total).next_power_of_two(), FREE);
        self.counts.clear();
        self.counts.resize(total, 0);
        self.ids.resize(total, 0);
        self.numbers.resize(total, 0);
        self.distinct = 0;
        let mut start = 0;
        for bags in all {
            match bags.ids {
                Ids::Narrow(ids) => self.add(start, ids.iter().map(|id| u64::from(*id)), bags.padding),
                Ids::Wide(ids) => self.add(start, ids.iter().copied(), bags.padding),
                Ids::Run(_, count) => self.add(start, (0..count).map(|index| bags.id(index)), bags.padding),
            }
            start += bags.id_count();
        }
    }

    /// As a function of its own it keeps all that it needs in registers.
    #[inline(never)]
    fn add(&mut self, start: usize, more: impl Iterator<Item = u64>, padding: Option<u64>) {
        let (ids, seen, hasher) = (&mut self.ids[..], &mut self.seen[..], self.hasher.clone());
        let (counts, mask, mut distinct) = (&mut self.counts[..ids.len()], seen.len() - 1, self.distinct);
        for (number, id) in self.numbers[start..].iter_mut().zip(more) {
            if padding == Some(id) {
                *number = PADDING;
                continue;
            }
            // A free place stands for the next number, which has this id already. So a new id takes no branch of its own.
            ids[distinct as usize] = id;
            let mut place = hasher.hash_one(id) as usize & mask;
            while ids[seen[place].min(distinct) as usize] != id {
                place = (place + 1) & mask;
            }
            let found = seen[place].min(distinct);
            (seen[place], *number) = (found, found);
            counts[found as usize] += 1;
            distinct += u32::from(found == distinct);
        }
        self.distinct = distinct;
    }

    /// The distinct ids. An index into this is an id's number.
    #[inline(always)]
    pub fn ids(&self) -> &[u64] {
        &self.ids[..self.distinct as usize]
    }

    /// How often each comes.
    pub fn counts(&self) -> &[u32] {
        &self.counts[..self.distinct as usize]
    }

    /// The number of every id of the push, in order.
    pub fn numbers(&self) -> &[u32] {
        &self.numbers
    }
}
