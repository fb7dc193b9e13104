//! Ids in bags, as `ringshard._table` hands them over.

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use ringshard::shard::{Bags, TableSpec};

use crate::error::invalid;
use crate::memory::{Array, Memory};

/// A `ringshard._served.Lookup`: the table's index, ids, offsets, weights, whether it is a mean, and the padding id.
pub type Lookup<'py> = (usize, Array<'py>, Option<Array<'py>>, Option<Array<'py>>, bool, Option<i64>);

/// The memory of a [`Lookup`].
pub struct Held<'py> {
    table: usize,
    ids: Memory<'py>,
    offsets: Option<Memory<'py>>,
    weights: Option<Memory<'py>>,
    is_mean: bool,
    padding: Option<i64>,
}

impl<'py> Held<'py> {
    pub fn new((table, ids, offsets, weights, is_mean, padding): &Lookup<'py>) -> PyResult<Self> {
        let optional = |array: &Option<Array<'py>>| array.as_ref().map(Memory::of_array).transpose();
        let (ids, offsets, weights) = (Memory::of_array(ids)?, optional(offsets)?, optional(weights)?);
        Ok(Self { table: *table, ids, offsets, weights, is_mean: *is_mean, padding: *padding })
    }

    /// Returns their table's width too.
    fn bags(&self, tables: &[TableSpec]) -> PyResult<(Bags<'_>, usize)> {
        let (ids, Some(spec)) = (self.ids.values::<u64>()?, tables.get(self.table)) else {
            return invalid("there is no such table");
        };
        let bags = Bags::new(ids).table(self.table).mean(self.is_mean);
        let bags = self.padding.iter().fold(bags, |bags, id| bags.padding(*id as u64));
        let bags = self
            .offsets
            .iter()
            .try_fold(bags, |bags, offsets| offsets.values().map(|all| bags.offsets(all)))?;
        let bags = self
            .weights
            .iter()
            .try_fold(bags, |bags, weights| weights.values().map(|all| bags.weights(all)))?;
        Ok((bags, spec.columns))
    }

    /// What Python expects for an id that is out of range. The engine refuses those too, so this only rewords a failure.
    pub fn index_error(&self, tables: &[TableSpec]) -> Option<PyErr> {
        let spec = tables.get(self.table).filter(|spec| !spec.is_keyed)?;
        let id = *self.ids.values::<u64>().ok()?.iter().find(|id| **id >= spec.rows as u64)? as i64;
        let table =
            if spec.name.is_empty() { "a table".into() } else { format!("the table {:?}", spec.name) };
        Some(PyIndexError::new_err(format!("there is no row {id} in {table} of {} rows", spec.rows)))
    }
}

/// Gives each lookup its columns of a matrix: its bags, and where its values start.
pub fn side_by_side<'a>(held: &'a [Held<'_>], tables: &[TableSpec]) -> PyResult<Vec<(Bags<'a>, usize)>> {
    let mut each = held.iter().map(|one| one.bags(tables)).collect::<PyResult<Vec<_>>>()?;
    let (width, mut start) = (each.iter().map(|one| one.1).sum(), 0);
    for (bags, columns) in &mut each {
        if held.len() > 1 {
            *bags = bags.stride(width);
        }
        start += std::mem::replace(columns, start);
    }
    Ok(each)
}
