//! Summing the rows of each bag.

use std::ops::Range;

use super::Bags;
use super::layout::KEY_WORDS;
use super::member::Member;
use crate::kernel::Kernels;
use crate::kernel::precision::Precision;
use crate::kernel::scratch::{aligned, with_row};
use crate::sys::cache::prefetch_for_writing;

/// While a bag is pooled, the place of the one this many on is fetched.
const LOOKAHEAD: usize = 8;

/// A range of bags that have been checked. `out` starts at the values of its first.
pub(super) struct Pooling<'a> {
    pub bags: Bags<'a>,
    pub range: Range<usize>,
    pub out: &'a mut [f32],
}

impl Pooling<'_> {
    pub fn run_served(self, kernels: Kernels, member: &Member) {
        let (spec, places) = (&member.spec, self.bags.places_of(self.range.clone()));
        let mut rows = Vec::with_capacity(places.len());
        member.locate(places.len(), |index| self.bags.id(places.start + index), &mut rows);
        let mut room = Vec::new();
        let words = aligned(&mut room, spec.columns + KEY_WORDS);
        kernels.vectorize(
            #[inline(always)]
            || {
                with_row(
                    spec.columns,
                    &mut Vec::new(),
                    #[inline(always)]
                    |sum| match spec.precision {
                        // Each arm has its precision as a constant, and so the length of a stored row.
                        Precision::F32 => self.run_located(Precision::F32, member, &rows, words, sum),
                        Precision::Bf16 => self.run_located(Precision::Bf16, member, &rows, words, sum),
                        Precision::F16 => self.run_located(Precision::F16, member, &rows, words, sum),
                    },
                )
            },
        );
    }

    /// `rows` says where the ids of the range are likely to be.
    #[inline(always)]
    fn run_located(
        self,
        precision: Precision,
        member: &Member,
        rows: &[u32],
        words: &mut [f32],
        sum: &mut [f32],
    ) {
        let (bags, len, is_keyed) = (self.bags, precision.words(sum.len()), member.spec.is_keyed);
        let first = bags.places_of(self.range.clone()).start;
        self.run(
            precision,
            words,
            sum,
            #[inline(always)]
            |place, words| {
                let index = place - first;
                if is_keyed {
                    member.store.prefetch_after(rows, index, len + KEY_WORDS);
                    member.read(bags.id(place), rows[index], &mut words[..len + KEY_WORDS]);
                } else {
                    member.store.prefetch_after(rows, index, len);
                    member.store.read(rows[index], &mut words[..len]);
                }
            },
        );
    }

    /// `read` copies the row of the id at a place to `words`. `sum` is as wide as the table.
    #[inline(always)]
    pub fn run(
        self,
        precision: Precision,
        words: &mut [f32],
        sum: &mut [f32],
        read: impl Fn(usize, &mut [f32]),
    ) {
        let (Self { bags, range, out }, columns) = (self, sum.len());
        for (nth, bag) in range.enumerate() {
            let later = out.as_ptr().wrapping_add(bags.span(nth + LOOKAHEAD, columns).start);
            (0..columns.min(256))
                .step_by(16)
                .for_each(|column| prefetch_for_writing(later.wrapping_add(column)));
            let mut count = 0;
            for place in bags.places(bag) {
                if bags.padding.is_none_or(|padding| bags.id(place) != padding) {
                    read(place, words);
                    precision.accumulate(
                        count == 0,
                        bags.weight(place),
                        &words[..precision.words(columns)],
                        sum,
                    );
                    count += 1;
                }
            }
            if count == 0 {
                sum.fill(0.0);
            } else if bags.is_mean && count > 1 {
                for value in &mut *sum {
                    *value /= count as f32;
                }
            }
            out[bags.span(nth, columns).start..][..columns].copy_from_slice(sum);
        }
    }
}
