//! What a worker sends to a served table.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use foldhash::fast::RandomState;
use hashbrown::hash_table::{Entry, HashTable};
use zerocopy::transmute_mut;

use super::connection::Connection;
use super::layout::{Shape, control};
use super::push::Push;
use super::table::{check_dense, check_ids, check_width};
use super::{Table, Update};
use crate::kernel::Kernels;
use crate::kernel::optimizer::Rule;
use crate::sys::cache::prefetch_for_writing;
use crate::wait::{Canceller, Deadline};
use crate::{Error, Framer, Message, Result};

/// Ends a chain of repeats.
const NONE: u32 = u32::MAX;
/// Room for a frame's header, an entry's, a push's and any padding.
const OVERHEAD_BYTES: usize = 128;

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
}

/// Which rows of a push go where. It is kept between pushes, so that they allocate nothing.
#[derive(Default)]
struct Routes {
    /// For each shard, its distinct ids, each with the first of its places in the push.
    by_shard: Vec<Vec<[u32; 2]>>,
    /// For each place, the next with the same id.
    next: Vec<u32>,
    /// Each id, with the last of its places so far.
    seen: HashTable<[u32; 2]>,
    hasher: RandomState,
}

impl Routes {
    fn clear(&mut self, places: usize) {
        self.by_shard.iter_mut().for_each(Vec::clear);
        self.next.clear();
        self.next.resize(places, NONE);
    }

    fn add_sparse(&mut self, ids: &[u32], owner: impl Fn(u32) -> usize) {
        let Self { by_shard, next, seen, hasher } = self;
        // Clearing costs as much as the largest push so far.
        if seen.capacity() > 16 * ids.len().max(1024) {
            *seen = HashTable::new();
        }
        seen.clear();
        for (&id, place) in ids.iter().zip(0..) {
            match seen.entry(hasher.hash_one(id), |seen| seen[0] == id, |seen| hasher.hash_one(seen[0])) {
                Entry::Occupied(mut entry) => {
                    next[std::mem::replace(&mut entry.get_mut()[1], place) as usize] = place
                }
                Entry::Vacant(entry) => {
                    entry.insert([id, place]);
                    by_shard[owner(id)].push([id, place]);
                }
            }
        }
    }
}

impl Table {
    /// Connects a worker. The shards may start before or after.
    pub fn worker(&self) -> Result<Worker> {
        let (connection, clock) = Connection::open(self.shared()?)?;
        let routes = Routes { by_shard: vec![Vec::new(); self.shards()], ..Routes::default() };
        let framer = Framer::new(connection.slot() as u64);
        Ok(Worker {
            connection,
            shape: self.shape,
            kernels: self.kernels,
            framer,
            max_lead: None,
            clock,
            routes,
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
        check_ids(&self.shape, ids)?;
        check_width(&self.shape, ids.len(), values.len())?;
        if ids.len() >= NONE as usize {
            return Err(Error::Invalid(format!("a push has fewer than {NONE} ids, not {}", ids.len())));
        }
        self.routes.clear(ids.len());
        let store = &self.connection.shared.store;
        self.routes.add_sparse(ids, |id| store.owner(id));
        self.dispatch(update, values)
    }

    /// As [`push`](Self::push), for the rows from `first` on that `values` fills.
    pub fn push_dense(&mut self, update: Update, first: u32, values: &[f32]) -> Result<()> {
        let ids = check_dense(&self.shape, first, values.len())?;
        self.routes.clear(ids.len());
        ids.for_each(|id| {
            self.routes.by_shard[self.connection.shared.store.owner(id)].push([id, id - first])
        });
        self.dispatch(update, values)
    }

    /// Fails unless every row that the routes would send is finite.
    fn check_values(&self, update: Update, values: &[f32]) -> Result<()> {
        // No sum of them can overflow, which is nearly always so.
        if (self.kernels.max_abs(values) * 2.0 * self.routes.next.len() as f32).is_finite() {
            return Ok(());
        }
        let (columns, mut sum) = (self.shape.columns, vec![0.0; self.shape.columns]);
        for &[id, place] in self.routes.by_shard.iter().flatten() {
            let mut is_finite = true;
            for place in std::iter::successors(Some(place), |place| {
                Some(self.routes.next[*place as usize]).filter(|next| *next != NONE)
            }) {
                is_finite &= self.kernels.max_abs(&values[place as usize * columns..][..columns]).is_finite();
            }
            combine(self.kernels, update, values, &self.routes.next, place, &mut sum);
            if !is_finite || !self.kernels.max_abs(&sum).is_finite() {
                return Err(Error::Invalid(format!(
                    "the values for row {id} are NaN or infinite, so nothing was pushed"
                )));
            }
        }
        Ok(())
    }

    fn dispatch(&mut self, update: Update, values: &[f32]) -> Result<()> {
        self.check_values(update, values)?;
        let Self { connection, shape, kernels, framer, routes, .. } = self;
        let (columns, counts_steps) =
            (shape.columns, update == Update::Gradient && shape.optimizer.rule == Rule::Adam);
        let most = (connection.max_frame_bytes() - OVERHEAD_BYTES) / (4 + 4 * columns);
        let frames = routes.by_shard.iter().map(|rows| rows.len().div_ceil(most)).max().unwrap_or(0).max(1);
        connection.pushing(|connection| {
            for (frame, (shard, rows)) in (0..frames)
                .flat_map(|frame| routes.by_shard.iter().enumerate().map(move |route| (frame, route)))
            {
                let (rows, is_new_step) =
                    (rows.chunks(most).nth(frame).unwrap_or_default(), counts_steps && frame == 0);
                if rows.is_empty() && !is_new_step {
                    continue;
                }
                let words = rows.len() * (1 + columns);
                connection.send(shard, framer, 4 * words + OVERHEAD_BYTES, |frame| {
                    let fill = |push: &mut Push| {
                        (push.action, push.rows) =
                            (update as u32 | if is_new_step { Push::NEW_STEP } else { 0 }, rows.len() as u32);
                        let (ids, sums) = push.words.split_at_mut(rows.len());
                        let sums: &mut [f32] = transmute_mut!(sums);
                        ids.iter_mut().zip(rows).for_each(|(id, row)| *id = row[0]);
                        for (sum, row) in sums.chunks_exact_mut(columns).zip(rows) {
                            // The shard has these lines from the last lap.
                            (0..columns.min(256)).step_by(16).for_each(|column| {
                                prefetch_for_writing(sum.as_ptr().wrapping_add(512 + column))
                            });
                            combine(*kernels, update, values, &routes.next, row[1], sum);
                        }
                    };
                    frame.stack_slice_with(words, fill).expect("the frame is sized to fit");
                })?;
            }
            Ok(())
        })
    }

    /// Changes the table's learning rate, for all workers. It holds from this worker's next push on.
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        self.shape.optimizer.learning_rate(rate).check()?;
        let fill = |push: &mut Push| {
            (push.action, push.rows) = (Push::LEARNING_RATE, 0);
            push.words.copy_from_slice(&[rate.to_bits() as u32, (rate.to_bits() >> 32) as u32]);
        };
        self.connection.pushing(|connection| {
            (0..self.shape.shards).try_for_each(|shard| {
                connection.send(shard, &mut self.framer, OVERHEAD_BYTES, |frame| {
                    frame.stack_slice_with(2, fill).expect("it is that small")
                })
            })
        })
    }

    /// Sends messages for a [`Handler`](super::Handler) of your own, each to the shard that owns the row beside it.
    pub fn send<'m, M: Message + ?Sized + 'm>(
        &mut self,
        messages: impl IntoIterator<Item = (u32, &'m M)>,
    ) -> Result<()> {
        let (mut by_shard, most) = (vec![Vec::new(); self.shape.shards], self.connection.max_frame_bytes());
        for (row, message) in messages {
            check_ids(&self.shape, &[row])?;
            if size_of_val(message) > most - OVERHEAD_BYTES {
                let (bytes, most) = (size_of_val(message), most - OVERHEAD_BYTES);
                return Err(Error::Invalid(format!(
                    "a message to this table has up to {most} bytes, not {bytes}"
                )));
            }
            by_shard[self.connection.shared.store.owner(row)].push(message);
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

/// Writes what a push says of one id, whose first place this is.
#[inline]
fn combine(kernels: Kernels, update: Update, values: &[f32], next: &[u32], mut place: u32, sum: &mut [f32]) {
    let columns = sum.len();
    let row = |place: u32| &values[place as usize * columns..][..columns];
    sum.copy_from_slice(row(place));
    while next[place as usize] != NONE {
        place = next[place as usize];
        if update == Update::Assign {
            sum.copy_from_slice(row(place))
        } else {
            kernels.axpy(1.0, row(place), sum)
        }
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Worker on {}", self.connection.shared.segment.place())
    }
}
