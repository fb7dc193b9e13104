//! What a worker sends to a served table.

use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use super::bags::{Ids, no_such_row};
use super::connection::Connection;
use super::layout::{Shape, control};
use super::outgoing::{OVERHEAD_BYTES, Outgoing};
use super::push::{Action, Push};
use super::routes::{Piece, Routes};
use super::{Bags, Table, Update};
use crate::kernel::Kernels;
use crate::kernel::optimizer::Rule;
use crate::wait::{Canceller, Deadline};
use crate::{Error, Framer, Message, Result};

/// The most ids and bags in a push, which numbers them in 32 bits.
const MAX_IDS: usize = u32::MAX as usize - 1;

/// Sends updates to a served [`Table`]. They are applied in the order sent, and each exactly once.
///
/// A call returns once its updates are in shared memory; they are applied even if this process dies then. While a
/// shard is being restarted, calls wait. If no supervisor will restart it, those that must wait fail with
/// [`Error::PeerDied`] or [`Error::Closed`].
///
/// ```standalone_crate
/// use ringshard::shard::{Optimizer, Supervisor, Table, Update, serve_if_child};
///
/// serve_if_child();
/// let table = Table::named("doc-worker").shards(2).optimizer(Optimizer::sgd(0.5)).create(100, 2)?;
/// let shards = Supervisor::start(&table)?;
///
/// let mut worker = table.worker()?;
/// worker.push(Update::Gradient, &[3, 70], &[1.0, 2.0, 3.0, 4.0])?;
/// worker.flush()?;
///
/// let mut row = [0.0; 2];
/// table.pull(&[70], &mut row)?;
/// assert_eq!(row, [-1.5, -2.0]);
/// shards.stop()?;
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Worker {
    connection: Connection,
    shape: Shape,
    kernels: Kernels,
    framer: Framer<Push>,
    max_lead: Option<u64>,
    clock: u64,
    routes: Routes,
    /// Room for a row that is being added up.
    scratch: Vec<f32>,
    /// The tables of the push in progress.
    tables: Vec<usize>,
}

impl Table {
    /// Connects a worker. The shards may start before or after.
    pub fn worker(&self) -> Result<Worker> {
        let (connection, clock) = Connection::open(self.shared()?)?;
        let framer = Framer::new(connection.slot() as u64);
        Ok(Worker {
            connection,
            shape: self.shape.clone(),
            kernels: self.kernels,
            framer,
            max_lead: None,
            clock,
            routes: Routes::default(),
            scratch: Vec::new(),
            tables: Vec::new(),
        })
    }
}

impl Worker {
    /// Updates the rows `ids` with `values`, which has a row for each. A row out of range, a wrong width or a value
    /// that is not finite is [`Error::Invalid`], and nothing is sent.
    ///
    /// Each shard gets its rows in frames of up to half a lane: 512 KiB with one shard. If this process dies or a wait
    /// fails in the middle of a push, each frame is applied whole or not at all.
    pub fn push(&mut self, update: Update, ids: &[u32], values: &[f32]) -> Result<()> {
        self.push_pooled(update, &[(self.shape.sole(Ids::Narrow(ids))?, values)])
    }

    /// As [`push`](Self::push), for the rows from `first` on that `values` fills.
    pub fn push_dense(&mut self, update: Update, first: u32, values: &[f32]) -> Result<()> {
        let rows = values.len().div_ceil(self.shape.first().columns);
        self.push_pooled(update, &[(self.shape.sole(Ids::Run(first, rows))?, values)])
    }

    /// As [`push`](Self::push), with a row of values for each bag: the backward pass of [`Table::pull_pooled`]. It takes 64-bit
    /// keys, and any tables of a collection. All that it says of one table is one step, and no checkpoint has a part of it.
    ///
    /// If a keyed table has no room for a key, that key's update is dropped, and a later push or flush fails once with
    /// [`Error::NoSpace`].
    ///
    /// ```
    /// use ringshard::shard::{Bags, Table, TableSpec, Update};
    ///
    /// let specs = [TableSpec::keyed(100, 2).name("users"), TableSpec::new(10, 1).name("tags")];
    /// let mut worker = Table::named("doc-push-pooled").create_from(&specs)?.worker()?;
    /// let (users, tags) = (Bags::new(&[1 << 40]), Bags::new(&[3, 4]).table(1).offsets(&[0]));
    /// worker.push_pooled(Update::Gradient, &[(users, &[0.5, 0.5]), (tags, &[1.0])])?;
    /// # Ok::<(), ringshard::Error>(())
    /// ```
    pub fn push_pooled(&mut self, update: Update, pieces: &[(Bags<'_>, &[f32])]) -> Result<()> {
        let mut total = 0;
        for (bags, values) in pieces {
            bags.check(&self.shape.tables, values.len())?;
            total += bags.id_count().max(bags.count());
        }
        if total > MAX_IDS {
            return Err(Error::Invalid(format!("a push has up to {MAX_IDS} ids, not {total}")));
        }
        self.list_tables(pieces);
        let greatest = greatest_in_shared_matrix(self.kernels, pieces);
        (0..self.tables.len())
            .try_for_each(|index| self.check_values(update, pieces, self.tables[index], greatest))?;
        self.dispatch(update.into(), pieces)
    }

    fn list_tables(&mut self, pieces: &[Piece<'_>]) {
        self.tables.clear();
        self.tables.extend(pieces.iter().map(|piece| piece.0.table));
        self.tables.sort_unstable();
        self.tables.dedup();
    }

    /// Fails unless every row that this table would get is finite, and if it is assigned, can be stored. No value is
    /// beyond `greatest`.
    fn check_values(
        &mut self,
        update: Update,
        pieces: &[Piece<'_>],
        table: usize,
        greatest: Option<f32>,
    ) -> Result<()> {
        let (kernels, member) = (self.kernels, &self.connection.shared.members[table]);
        let (spec, is_assigned) = (&member.spec, update == Update::Assign);
        let most = if is_assigned { spec.precision.max() } else { f32::MAX };
        let bound = pieces.iter().filter(|piece| piece.0.table == table).map(|(bags, values)| {
            let terms = if is_assigned { 1.0 } else { 2.0 * bags.id_count() as f32 };
            let greatest = greatest.unwrap_or_else(|| kernels.max_abs_of(bags.runs(values, spec.columns)));
            greatest * kernels.max_abs(bags.all_weights()) * terms
        });
        // No sum of them can overflow, which is nearly always so.
        if bound.sum::<f32>() <= most {
            return Ok(());
        }
        self.routes.sort(pieces, table, member);
        let mut sum = vec![0.0; spec.columns];
        for &number in self.routes.by_shard.iter().flatten() {
            self.routes.combine(pieces, number, is_assigned, &mut sum);
            let greatest = kernels.max_abs(&sum);
            // A NaN counts even if a later assignment hides it.
            let fault =
                if !greatest.is_finite() || !self.routes.are_finite(kernels, pieces, number, spec.columns) {
                    "NaN or infinite".into()
                } else if greatest > most {
                    format!("too large for {}", spec.precision.name())
                } else {
                    continue;
                };
            let (id, of) = (
                self.routes.id(number),
                if spec.name.is_empty() { String::new() } else { format!(" of {:?}", spec.name) },
            );
            return Err(Error::Invalid(format!(
                "the values for row {id}{of} are {fault}, so nothing was pushed"
            )));
        }
        Ok(())
    }

    /// Sends checked pieces, whose tables have been listed.
    fn dispatch(&mut self, action: Action, pieces: &[Piece<'_>]) -> Result<()> {
        let Self { connection, shape, kernels, framer, routes, scratch, tables, .. } = self;
        let members = connection.shared.members.clone();
        let counts_steps = action == Action::Gradient && shape.optimizer.rule == Rule::Adam;
        connection.pushing(|connection| {
            tables.iter().try_for_each(|&table| {
                routes.sort(pieces, table, &members[table]);
                let (member, code) = (&members[table], Push::code(action, table));
                Outgoing { connection, framer, kernels: *kernels, member, action, code, counts_steps }
                    .send(routes, pieces, scratch)
            })
        })
    }

    /// Sends every shard an action that has a number and no rows.
    pub(super) fn announce(&mut self, action: Action, table: usize, number: u64) -> Result<()> {
        let fill = |push: &mut Push| {
            (push.action, push.rows) = (Push::code(action, table), 0);
            push.words.copy_from_slice(&[number as u32, (number >> 32) as u32]);
        };
        self.connection.pushing(|connection| {
            (0..self.shape.shards).try_for_each(|shard| {
                connection.send(shard, &mut self.framer, OVERHEAD_BYTES, |frame| {
                    frame.stack_slice_with(2, fill).expect("it is that small")
                })
            })
        })
    }

    /// Replaces rows' optimizer state, and Adam's count. Keys that have no row get one.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn restore_state(&mut self, table: usize, ids: &[u64], state: &[f32], step: u64) -> Result<()> {
        self.connection.shared.segment.require_version_2("restoring an optimizer's state")?;
        let (mut specs, pieces) = (self.shape.tables.to_vec(), [(Bags::new(ids).table(table), state)]);
        specs.iter_mut().for_each(|spec| spec.columns = self.shape.optimizer.state_columns(spec.columns));
        let columns = pieces[0].0.check(&specs, state.len())?.columns;
        if 4 * (2 + columns) + OVERHEAD_BYTES > self.connection.max_frame_bytes() {
            return Err(Error::Invalid(format!(
                "a state of {columns} columns is too wide to push\n  load a checkpoint"
            )));
        } else if columns > 0 {
            self.list_tables(&pieces);
            self.dispatch(Action::State, &pieces)?;
        }
        self.announce(Action::Step, table, step)
    }

    /// Removes all keys of a keyed table.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn clear(&mut self, table: usize) -> Result<()> {
        self.announce(Action::Clear, table, 0)
    }

    /// Changes the learning rate, for all workers and tables. It holds from this worker's next push on.
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        self.shape.optimizer.learning_rate(rate).check()?;
        self.announce(Action::LearningRate, 0, rate.to_bits())
    }

    /// Sends messages for a [`Handler`](super::Handler) of your own, each to the shard that owns the row beside it.
    pub fn send<'m, M: Message + ?Sized + 'm>(
        &mut self,
        messages: impl IntoIterator<Item = (u32, &'m M)>,
    ) -> Result<()> {
        self.shape.require_plain("a handler's message")?;
        let (mut by_shard, most) = (vec![Vec::new(); self.shape.shards], self.connection.max_frame_bytes());
        for (row, message) in messages {
            if row as usize >= self.shape.first().rows {
                return Err(no_such_row(row.into(), self.shape.first()));
            }
            if size_of_val(message) > most - OVERHEAD_BYTES {
                let (bytes, most) = (size_of_val(message), most - OVERHEAD_BYTES);
                return Err(Error::Invalid(format!(
                    "a message to this table has up to {most} bytes, not {bytes}"
                )));
            }
            by_shard[self.connection.shared.store().owner(row)].push(message);
        }
        let mut framer = Framer::<M>::new(self.connection.slot() as u64);
        self.connection.pushing(|connection| {
            for (shard, messages) in by_shard.into_iter().enumerate() {
                let bytes = messages
                    .iter()
                    .map(|message| size_of_val(*message) + OVERHEAD_BYTES)
                    .sum::<usize>()
                    .min(most);
                let mut messages = messages.into_iter().peekable();
                while messages.peek().is_some() {
                    connection.send(shard, &mut framer, bytes, |frame| {
                        while messages.next_if(|next| frame.stack(*next).is_ok()).is_some() {}
                    })?;
                }
            }
            Ok(())
        })
    }

    /// Returns when all that this worker has sent is applied. With a group's barrier after it, training is synchronous.
    pub fn flush(&mut self) -> Result<()> {
        self.connection.flush()
    }

    /// Makes [`end_step`](Self::end_step) wait while this worker is more than `steps` ahead of the slowest live one.
    /// With 0 they all keep in step. Nothing, the default, means no bound.
    pub fn set_max_lead(&mut self, steps: Option<u64>) {
        self.max_lead = steps;
    }

    /// Flushes, counts one step, and waits as [`set_max_lead`](Self::set_max_lead) says. A worker starts at the count
    /// of the slowest, so connect them all first. If the wait fails, the step still counts.
    pub fn end_step(&mut self) -> Result<()> {
        self.flush()?;
        self.clock += 1;
        let shared = &self.connection.shared;
        // Release: pairs with `Connection::slowest`, so that whoever goes on sees this step's rows.
        shared.control(self.connection.slot(), control::CLOCK).store(self.clock, Release);
        shared.event.notify();
        self.max_lead.map_or(Ok(()), |lead| self.connection.await_clock(self.clock.saturating_sub(lead)))
    }

    /// Bounds each later wait. Nothing, the default, means no bound.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.connection.deadline = timeout.map_or(Deadline::Never, Deadline::After);
    }

    /// A handle that ends this worker's waits.
    pub fn canceller(&self) -> Canceller {
        self.connection.waiter.canceller()
    }
}

/// If several pieces lie within the first one's values: the greatest of those, which one pass in order finds fastest.
fn greatest_in_shared_matrix(kernels: Kernels, pieces: &[Piece<'_>]) -> Option<f32> {
    let [(_, matrix), others @ ..] = pieces else { return None };
    let whole = matrix.as_ptr_range();
    let is_within =
        |(_, values): &Piece<'_>| whole.contains(&values.as_ptr()) && values.as_ptr_range().end <= whole.end;
    (!others.is_empty() && others.iter().all(is_within)).then(|| kernels.max_abs(matrix))
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Worker on {}", self.connection.shared.segment.place())
    }
}
