//! Sorting a push by id and by shard, and writing it into frames.

use std::ops::Range;

use zerocopy::{IntoBytes, transmute_mut};

use super::Bags;
use super::member::Member;
use super::numbering::{Numbering, PADDING};
use super::push::{Term, add_up};
use crate::kernel::Kernels;
use crate::kernel::prefetch;
use crate::kernel::scratch::with_row;
use crate::sys::cache::prefetch_for_writing;

/// Bags, and a row of values for each.
pub(super) type Piece<'a> = (Bags<'a>, &'a [f32]);

const UNUSED: u32 = u32::MAX;
/// While a bag's values are read, those this many places on are fetched. In a wide matrix no processor would guess them.
const LOOKAHEAD: usize = 8;

/// What a push says of one table. It is kept between pushes, so that they allocate nothing.
#[derive(Default)]
pub(super) struct Routes {
    numbering: Numbering,
    /// For each shard, the numbers of its ids.
    pub by_shard: Vec<Vec<u32>>,
    /// Where each id's terms start, and where the last one's end.
    starts: Vec<u32>,
    terms: Vec<Term>,
    /// For each bag that a term names, its piece and its place there.
    bags: Vec<[u32; 2]>,
    /// For each of those, its place in the frame that is being planned.
    places: Vec<u32>,
    /// The bags of that frame.
    used: Vec<u32>,
}

impl Routes {
    /// Sorts the pieces that are for this table. They have been checked.
    pub fn sort(&mut self, pieces: &[Piece<'_>], table: usize, member: &Member) {
        let Self { numbering, by_shard, starts, terms, bags: sources, .. } = self;
        let own = || pieces.iter().map(|piece| &piece.0).zip(0..).filter(|(bags, _)| bags.table == table);
        numbering.number(own().map(|(bags, _)| bags));

        // A counting sort, which keeps each id's terms in order. Each id's cursor ends as the next one's start.
        starts.clear();
        starts.push(0);
        let mut total = 0;
        starts.extend(numbering.counts().iter().map(|count| {
            total += count;
            total - count
        }));
        terms.resize(total as usize, Term::default());
        sources.clear();
        let (cursors, terms, mut numbers) = (&mut starts[1..], &mut terms[..], numbering.numbers());
        for (bags, piece) in own() {
            for bag in 0..bags.count() {
                let (places, source) = (bags.places(bag), sources.len() as u32);
                let in_bag = numbers.split_off(..places.len()).expect("the bags have been checked");
                let divisor =
                    bags.is_mean.then(|| in_bag.iter().filter(|number| **number != PADDING).count() as f32);
                for (&number, index) in in_bag.iter().zip(places) {
                    // Padding has no cursor.
                    let Some(cursor) = cursors.get_mut(number as usize) else { continue };
                    let weight = bags.weight(index);
                    terms[*cursor as usize] =
                        Term { bag: source, weight: divisor.map_or(weight, |count| weight / count) };
                    *cursor += 1;
                }
                sources.push([piece, bag as u32]);
            }
        }

        by_shard.resize_with(member.shards(), Vec::new);
        by_shard.iter_mut().for_each(Vec::clear);
        match &mut by_shard[..] {
            [only] => only.extend(0..numbering.ids().len() as u32),
            several => {
                (0..).zip(numbering.ids()).for_each(|(number, id)| several[member.owner(*id)].push(number))
            }
        }
    }

    pub fn id(&self, number: u32) -> u64 {
        self.numbering.ids()[number as usize]
    }

    #[inline(always)]
    fn terms_of(&self, number: u32) -> Range<usize> {
        self.starts[number as usize] as usize..self.starts[number as usize + 1] as usize
    }

    /// A shard's terms, in stretches. With one shard there is one.
    fn stretches<'a>(starts: &'a [u32], numbers: &'a [u32]) -> impl Iterator<Item = Range<usize>> {
        let runs = numbers.chunk_by(|number, next| number + 1 == *next);
        runs.map(|run| starts[run[0] as usize] as usize..starts[run[0] as usize + run.len()] as usize)
    }

    #[inline(always)]
    fn values<'a>(&self, pieces: &[Piece<'a>], bag: u32, columns: usize) -> &'a [f32] {
        let [piece, bag] = self.bags[bag as usize];
        let (bags, values) = &pieces[piece as usize];
        &values[bags.span(bag as usize, columns)]
    }

    /// Writes what the push says of one id. With `only_last`, earlier terms are left out.
    #[inline(always)]
    pub fn combine(&self, pieces: &[Piece<'_>], number: u32, only_last: bool, sum: &mut [f32]) {
        let (Range { start, end }, columns) = (self.terms_of(number), sum.len());
        let start = if only_last { end - 1 } else { start };
        let mut later = self.terms.iter().skip(start + LOOKAHEAD);
        add_up(
            &self.terms[start..end],
            sum,
            #[inline(always)]
            |bag| {
                if let Some(term) = later.next() {
                    prefetch(&self.values(pieces, term.bag, columns)[..columns.min(256)]);
                }
                self.values(pieces, bag, columns)
            },
        );
    }

    /// Whether all the bags that an id is in have finite values.
    pub fn are_finite(&self, kernels: Kernels, pieces: &[Piece<'_>], number: u32, columns: usize) -> bool {
        let terms = self.terms[self.terms_of(number)].iter();
        kernels.max_abs_of(terms.map(|term| self.values(pieces, term.bag, columns))).is_finite()
    }

    /// Writes the ids at the start of `words`, and returns the rest.
    pub fn write_ids<'w>(&self, numbers: &[u32], is_keyed: bool, words: &'w mut [u32]) -> &'w mut [u32] {
        let (ids, rest) = words.split_at_mut(numbers.len() << usize::from(is_keyed));
        let each = numbers.iter().map(|number| self.id(*number));
        if is_keyed {
            ids.as_chunks_mut()
                .0
                .iter_mut()
                .zip(each)
                .for_each(|(halves, key)| *halves = [key as u32, (key >> 32) as u32]);
        } else {
            ids.iter_mut().zip(each).for_each(|(word, id)| *word = id as u32);
        }
        rest
    }

    /// Fills `words` with a row for each id.
    pub fn write_sums(
        &self,
        kernels: Kernels,
        pieces: &[Piece<'_>],
        numbers: &[u32],
        only_last: bool,
        words: &mut [u32],
        scratch: &mut Vec<f32>,
    ) {
        let (columns, sums): (_, &mut [f32]) = (words.len() / numbers.len().max(1), transmute_mut!(words));
        kernels.vectorize(
            #[inline(always)]
            || {
                with_row(
                    columns,
                    scratch,
                    #[inline(always)]
                    |sum| {
                        for (row, number) in sums.chunks_exact_mut(sum.len().max(1)).zip(numbers) {
                            prefetch_ahead(row);
                            self.combine(pieces, *number, only_last, sum);
                            row.copy_from_slice(sum);
                        }
                    },
                )
            },
        );
    }

    /// Plans a frame in which each bag's values go once. Returns the words that follow its ids, unless that cannot be
    /// less than a row for each id.
    pub fn plan_pooled(&mut self, shard: usize, columns: usize) -> Option<usize> {
        let numbers = &self.by_shard[shard];
        if self.terms.len() <= self.bags.len() {
            return None;
        }
        self.places.clear();
        self.places.resize(self.bags.len(), UNUSED);
        self.used.clear();
        let mut term_count = 0;
        for terms in Self::stretches(&self.starts, numbers) {
            let places = &mut self.places[..];
            term_count += terms.len();
            self.terms[terms].iter().for_each(|term| places[term.bag as usize] = 0);
        }
        for (bag, place) in (0..).zip(&mut self.places).filter(|(_, place)| **place != UNUSED) {
            *place = self.used.len() as u32;
            self.used.push(bag);
        }
        Some(numbers.len() + 2 * term_count + self.used.len() * columns)
            .filter(|words| *words < numbers.len() * columns)
    }

    /// Fills `words` as the last plan says.
    pub fn write_pooled(&self, pieces: &[Piece<'_>], shard: usize, columns: usize, words: &mut [u32]) {
        let (ends, rest) = words.split_at_mut(self.by_shard[shard].len());
        let (terms, values) = rest.split_at_mut(rest.len() - self.used.len() * columns);
        let (mut terms, places, mut count) = (terms.as_chunks_mut().0, &self.places[..], 0);
        for (end, number) in ends.iter_mut().zip(&self.by_shard[shard]) {
            count += self.terms_of(*number).len() as u32;
            *end = count;
        }
        for stretch in Self::stretches(&self.starts, &self.by_shard[shard]) {
            let words = terms.split_off_mut(..stretch.len()).expect("the plan has counted them");
            for (words, term) in words.iter_mut().zip(&self.terms[stretch]) {
                *words = [places[term.bag as usize], term.weight.to_bits()];
            }
        }
        for (index, (row, bag)) in values.chunks_exact_mut(columns).zip(&self.used).enumerate() {
            if let Some(later) = self.used.get(index + LOOKAHEAD) {
                prefetch(&self.values(pieces, *later, columns)[..columns.min(256)]);
            }
            prefetch_ahead(row);
            row.as_mut_bytes().copy_from_slice(self.values(pieces, *bag, columns).as_bytes());
        }
    }
}

/// The shard has a lane's lines from the last lap.
#[inline(always)]
fn prefetch_ahead<T>(row: &[T]) {
    (0..row.len().min(256))
        .step_by(16)
        .for_each(|column| prefetch_for_writing(row.as_ptr().wrapping_add(512 + column)));
}
