//! A served table.

use std::ffi::c_char;
use std::time::Duration;

use ringshard::shard::{Bags, Table, TableBuilder, Update, Worker};

use crate::arguments::{Out, close, get, handle, input, open, output, text};
use crate::cancel::{canceller_of, rs_canceller};
use crate::error::{Result, guard, invalid, rs_status};
use crate::options::{Options, rs_options, with};

/// Replaces the rows.
pub const RS_ASSIGN: u32 = 1;
/// Adds to the rows.
pub const RS_ADD: u32 = 2;
/// Takes a step of the table's optimizer.
pub const RS_GRADIENT: u32 = 3;

/// A table that `ringshard shard` or another program serves, or a collection of them. `index` is 0 for a table on its own. Ids are
/// row numbers or keys, and values are floats however the rows are stored.
pub struct rs_table {
    /// A process that only pulls takes no worker's place.
    worker: Option<Worker>,
    table: Table,
    timeout: Option<Duration>,
}

impl rs_table {
    fn worker(&mut self) -> Result<&mut Worker> {
        let mut worker = self.worker.take().map_or_else(|| self.table.worker(), Ok)?;
        worker.set_timeout(self.timeout);
        Ok(self.worker.insert(worker))
    }

    /// Bags of one id each, if `floats` is the size of their rows.
    fn bags<'a>(&self, index: usize, ids: &'a [u64], floats: usize) -> Result<Bags<'a>> {
        let columns = self.shape(index)?.1;
        if ids.len().checked_mul(columns) != Some(floats) {
            return Err(invalid(format!(
                "{} ids need {columns} values each, and there are {floats} in all",
                ids.len()
            )));
        }
        Ok(Bags::new(ids).table(index))
    }

    fn shape(&self, index: usize) -> Result<(usize, usize)> {
        let tables = self.table.tables();
        let spec = tables
            .get(index)
            .ok_or_else(|| invalid(format!("there is no table {index} among {}", tables.len())))?;
        Ok((spec.rows, spec.columns))
    }
}

/// Opens one that exists.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_table_open(
    name: *const c_char,
    options: *const rs_options,
    out: *mut *mut rs_table,
) -> rs_status {
    let make = || {
        // SAFETY: the contract.
        let options = unsafe { Options::new(name, options) }?;
        let table = with(Table::named(options.name), options.dir, TableBuilder::dir).open()?;
        Ok(rs_table { worker: None, table, timeout: options.timeout })
    };
    // SAFETY: the contract.
    unsafe { open(out, make) }
}

/// Flush first, to be sure that the pushes have been applied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_table_close(table: *mut rs_table) {
    // SAFETY: the contract.
    unsafe { close(table) }
}

/// The index of a collection's table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_table_find(
    table: *mut rs_table,
    name: *const c_char,
    out: *mut usize,
) -> rs_status {
    let read = |this: &mut rs_table| {
        // SAFETY: the contract.
        let name = unsafe { text(name, "name") }?;
        let found = this.table.tables().iter().position(|spec| spec.name == name);
        found.ok_or_else(|| invalid(format!("the collection has no table {name:?}")))
    };
    // SAFETY: the contract.
    unsafe { get(table, out, read) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_table_shape(
    table: *mut rs_table,
    index: usize,
    rows: *mut usize,
    columns: *mut usize,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, rows, columns) =
            unsafe { (handle(table, "table")?, Out::new(rows, "rows")?, Out::new(columns, "columns")?) };
        let shape = this.shape(index)?;
        rows.set(shape.0).and(columns.set(shape.1))
    })
}

/// Copies rows out of shared memory, each of them whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_pull(
    table: *mut rs_table,
    index: usize,
    ids: *const u64,
    id_count: usize,
    values: *mut f32,
    value_count: usize,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, ids, values) = unsafe {
            (handle(table, "table")?, input(ids, id_count, "ids")?, output(values, value_count, "values")?)
        };
        Ok(this.table.pull_pooled(&this.bags(index, ids, value_count)?, values)?)
    })
}

/// Sends an update to the shards, and does not wait for them. `how` is RS_ASSIGN, RS_ADD or RS_GRADIENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_push(
    table: *mut rs_table,
    index: usize,
    how: u32,
    ids: *const u64,
    id_count: usize,
    values: *const f32,
    value_count: usize,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, ids, values) = unsafe {
            (handle(table, "table")?, input(ids, id_count, "ids")?, input(values, value_count, "values")?)
        };
        let update = match how {
            RS_ASSIGN => Update::Assign,
            RS_ADD => Update::Add,
            RS_GRADIENT => Update::Gradient,
            _ => return Err(invalid(format!("{how} is no kind of update"))),
        };
        let bags = this.bags(index, ids, value_count)?;
        Ok(this.worker()?.push_pooled(update, &[(bags, values)])?)
    })
}

/// Waits until all of this handle's pushes have been applied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_flush(table: *mut rs_table) -> rs_status {
    // SAFETY: the contract.
    guard(|| Ok(unsafe { handle(table, "table") }?.worker.as_mut().map_or(Ok(()), Worker::flush)?))
}

/// For pushes and flushes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_table_canceller(table: *mut rs_table, out: *mut *mut rs_canceller) -> rs_status {
    // SAFETY: the contract.
    unsafe { canceller_of(table, out, |this| Ok(this.worker()?.canceller())) }
}
