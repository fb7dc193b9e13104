//! Ids in bags, as a pull pools them and a push spreads their gradients.

use std::ops::Range;

use super::TableSpec;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(super) enum Ids<'a> {
    Narrow(&'a [u32]),
    Wide(&'a [u64]),
    /// The first and the count.
    Run(u32, usize),
}

/// Ids of one table, in bags that each stand for one row of values: the weighted sum or the mean of their ids' rows.
///
/// ```
/// use ringshard::shard::{Bags, Init, Table, TableSpec};
///
/// let table = Table::named("doc-bags").create_from(&[TableSpec::keyed(100, 2).init(Init::Constant(1.0))])?;
/// let mut sums = [0.0; 4];
/// table.pull_pooled(&Bags::new(&[7, u64::MAX, 1 << 40]).offsets(&[0, 1]), &mut sums)?;
/// assert_eq!(sums, [1.0, 1.0, 2.0, 2.0]);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Bags<'a> {
    pub(super) table: usize,
    pub(super) ids: Ids<'a>,
    pub(super) offsets: Option<&'a [usize]>,
    weights: Option<&'a [f32]>,
    pub(super) is_mean: bool,
    pub(super) padding: Option<u64>,
    stride: Option<usize>,
}

impl<'a> Bags<'a> {
    /// Row numbers or keys of the first table, each in a bag of its own.
    pub fn new(ids: &'a [u64]) -> Self {
        Self::of(Ids::Wide(ids))
    }

    pub(super) fn of(ids: Ids<'a>) -> Self {
        Self { table: 0, ids, offsets: None, weights: None, is_mean: false, padding: None, stride: None }
    }

    /// The table's place among [`Table::tables`](super::Table::tables).
    pub fn table(self, index: usize) -> Self {
        Self { table: index, ..self }
    }

    /// Where among the ids each bag starts, as in PyTorch's `EmbeddingBag`. An empty bag gives zeros.
    pub fn offsets(self, offsets: &'a [usize]) -> Self {
        Self { offsets: Some(offsets), ..self }
    }

    /// A factor for each id.
    pub fn weights(self, weights: &'a [f32]) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Divides each sum by the number of its ids.
    pub fn mean(self, yes: bool) -> Self {
        Self { is_mean: yes, ..self }
    }

    /// An id that counts as if it were not there.
    pub fn padding(self, id: u64) -> Self {
        Self { padding: Some(id), ..self }
    }

    /// The distance from one bag's values to the next, in place of the table's width. With it several tables share the
    /// columns of one matrix, each through a slice from its first column on.
    pub fn stride(self, floats: usize) -> Self {
        Self { stride: Some(floats), ..self }
    }

    #[inline(always)]
    pub(super) fn id_count(&self) -> usize {
        match self.ids {
            Ids::Narrow(ids) => ids.len(),
            Ids::Wide(ids) => ids.len(),
            Ids::Run(_, count) => count,
        }
    }

    #[inline(always)]
    pub(super) fn id(&self, index: usize) -> u64 {
        match self.ids {
            Ids::Narrow(ids) => ids[index].into(),
            Ids::Wide(ids) => ids[index],
            Ids::Run(first, _) => u64::from(first) + index as u64,
        }
    }

    #[inline(always)]
    pub(super) fn weight(&self, index: usize) -> f32 {
        self.weights.map_or(1.0, |weights| weights[index])
    }

    pub(super) fn all_weights(&self) -> &[f32] {
        self.weights.unwrap_or(&[1.0])
    }

    /// The number of bags.
    #[inline(always)]
    pub(super) fn count(&self) -> usize {
        self.offsets.map_or_else(|| self.id_count(), <[usize]>::len)
    }

    /// Where a bag's ids are.
    #[inline(always)]
    pub(super) fn places(&self, bag: usize) -> Range<usize> {
        match self.offsets {
            Some(offsets) => offsets[bag]..offsets.get(bag + 1).copied().unwrap_or_else(|| self.id_count()),
            None => bag..bag + 1,
        }
    }

    /// Where the ids of a range of bags are.
    pub(super) fn places_of(&self, bags: Range<usize>) -> Range<usize> {
        if bags.is_empty() { 0..0 } else { self.places(bags.start).start..self.places(bags.end - 1).end }
    }

    /// Where a bag's values are.
    #[inline(always)]
    pub(super) fn span(&self, bag: usize, columns: usize) -> Range<usize> {
        // They wrap only for a bag that does not exist, which a prefetch may ask for.
        let start = bag.wrapping_mul(self.stride.unwrap_or(columns));
        start..start.wrapping_add(columns)
    }

    /// Runs that together are all the bags' values.
    pub(super) fn runs<'v>(&self, values: &'v [f32], columns: usize) -> impl Iterator<Item = &'v [f32]> {
        let (count, len) = if self.stride.is_some() { (self.count(), columns) } else { (1, values.len()) };
        values.chunks(self.stride.unwrap_or(len).max(1)).take(count).map(move |run| &run[..len])
    }

    /// Returns their table, if they fit it and this many values.
    pub(super) fn check<'t>(&self, tables: &'t [TableSpec], values: usize) -> Result<&'t TableSpec> {
        let invalid = |message| Err(Error::Invalid(message));
        let Some(spec) = tables.get(self.table) else {
            return invalid(format!("there is no table {} among {}", self.table, tables.len()));
        };
        let (ids, bags, columns) = (self.id_count(), self.count(), spec.columns);
        if !spec.is_keyed {
            // Unlike a maximum, this has a vector form on every processor. The top bit is set if any id is too great.
            let excess = |all: u64, id: u64| all | id | (spec.rows as u64).wrapping_sub(id).wrapping_sub(1);
            let found = match self.ids {
                Ids::Narrow(ids) => ids.iter().map(|id| u64::from(*id)).fold(0, excess),
                Ids::Wide(ids) => ids.iter().copied().fold(0, excess),
                Ids::Run(_, count) => count.checked_sub(1).map_or(0, |last| excess(0, self.id(last))),
            };
            if found >> 63 == 1 {
                return Err(no_such_row((0..ids).map(|index| self.id(index)).max().unwrap_or(0), spec));
            }
        }
        let needed = match (self.stride, bags.checked_sub(1)) {
            (Some(stride), _) if stride < columns => {
                return invalid(format!("a stride of {stride} is less than the {columns} columns"));
            }
            (Some(stride), Some(last)) => last.saturating_mul(stride).saturating_add(columns),
            _ => bags.saturating_mul(columns),
        };
        let are_in_order = |offsets: &[usize]| {
            offsets.first().map_or(ids == 0, |first| *first == 0)
                && offsets.is_sorted()
                && offsets.last() <= Some(&ids)
        };
        if values < needed || values > needed && self.stride.is_none() {
            invalid(format!("{bags} row(s) of {columns} columns take {needed} values, not {values}"))
        } else if !self.offsets.is_none_or(are_in_order) {
            invalid(format!("the bags' offsets must rise from 0 to at most {ids}, the number of ids"))
        } else if self.weights.is_some_and(|weights| weights.len() != ids) {
            invalid(format!("{ids} id(s) take as many weights, not {}", self.all_weights().len()))
        } else {
            Ok(spec)
        }
    }
}

pub(super) fn no_such_row(id: u64, spec: &TableSpec) -> Error {
    Error::Invalid(format!("there is no row {id} in {} of {} rows", spec.title(), spec.rows))
}
