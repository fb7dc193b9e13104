//! A shard, and its two loops: `serve` for a logged table, and `run` for one that is changed in place.

use std::iter::once;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::apply::Pushes;
use super::inbox::{Delivery, Inbox};
use super::rows::{Access, Staging};
use super::{Handlers, Rows, Table};
use crate::segment::{Awaited, Peer, Role, Types};
use crate::wait::{Canceller, EventCount, Wait, Waiter};
use crate::{Error, Receiver, Result, Untyped};

/// The owner of one part of a [`Table`]. A [`Supervisor`](super::Supervisor) runs each in a process of its own.
///
/// ```
/// use ringshard::shard::{Handlers, Shard, Table, Update};
///
/// let table = Table::named("doc-shard").create(10, 1)?;
/// table.worker()?.push(Update::Add, &[4, 4], &[1.0, 2.0])?;
///
/// let shard = Shard::join(&table, 0)?;
/// shard.canceller().cancel();
/// shard.serve(Handlers::new())?;
///
/// let mut row = [0.0];
/// table.pull(&[4], &mut row)?;
/// assert_eq!(row, [3.0]);
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Shard<'a> {
    table: &'a Table,
    rows: Rows<'a>,
    waiter: Waiter,
    peer: Peer,
}

impl<'a> Shard<'a> {
    /// Takes the place of shard `index`, and finishes what a predecessor had committed. Fails with [`Error::Busy`] if
    /// a live process has the place.
    pub fn join(table: &'a Table, index: usize) -> Result<Self> {
        if index >= table.shards() {
            return Err(Error::Invalid(format!("there is no shard {index} among {}", table.shards())));
        }
        let (peer, ()) =
            Peer::replace(&table.segment, Role::Shard, index..index + 1, once(index), None, |_| Ok(()))?;
        let (access, event) = match &table.shared {
            Some(shared) => {
                (Access::Staged(Box::new(Staging::recover(shared, peer.token())?)), shared.shard_event(index))
            }
            None => {
                let part = table.parts.matrix(table.split().part_of(index));
                // `run` waits on its inputs, so any word will do for the canceller.
                (Access::Direct(part, Vec::new()), EventCount::new(peer.blocked_on()))
            }
        };
        let waiter = table.segment.waiter(event, Wait::Adaptive).reporting(peer.report(Awaited::Message));
        Ok(Self { table, rows: Rows(access), waiter, peer })
    }

    /// A handle that makes [`serve`](Self::serve) apply what has been pushed so far, and return.
    pub fn canceller(&self) -> Canceller {
        self.waiter.canceller()
    }

    /// Applies the frames of a served table's workers, until it is cancelled or its supervisor stops.
    pub fn serve(self, handlers: Handlers<'_>) -> Result<()> {
        let Self { table, mut rows, waiter, peer } = self;
        let shared = table.shared()?;
        let mut inbox = Inbox::new(shared.clone(), peer.token(), waiter)?;
        let mut handlers = handlers.with(Pushes::new(shared, table.shape.optimizer, table.kernels));
        let done = loop {
            match inbox.deliver(|delivery, types| apply_once(&mut rows, &mut handlers, types, &delivery)) {
                Ok(true) => {}
                ended => break ended.map(drop),
            }
        };
        peer.close();
        shared.event.wake_all();
        done
    }

    /// For a table that is not served: applies one frame from each input in turn, so that the order does not depend
    /// on timing. It ends at the first input that has no sender left, unless that is kept open, or at the
    /// first error.
    pub fn run(mut self, inputs: &mut [Receiver], mut handlers: Handlers<'_>) -> Result<()> {
        self.rows.matrix()?;
        let mut turn = 0;
        while turn < inputs.len() {
            match inputs[turn].recv::<Untyped>() {
                Ok(frame) => handlers.apply(&mut self.rows, frame.types(), frame.type_id(), frame.bytes())?,
                // The input keeps its turn, for the dead sender's successor.
                Err(Error::PeerDied(_)) => continue,
                Err(Error::Closed) => break,
                Err(error) => return Err(error),
            }
            turn = (turn + 1) % inputs.len();
        }
        Ok(())
    }
}

/// Applies what no predecessor has of a frame. If that fails or panics, the rows are as at the last commit.
fn apply_once(
    rows: &mut Rows<'_>,
    handlers: &mut Handlers<'_>,
    types: &Types,
    frame: &Delivery<'_>,
) -> Result<()> {
    rows.staging()?.begin(frame.worker, frame.position);
    let apply = AssertUnwindSafe(|| handlers.apply(rows, types, frame.type_id, frame.payload));
    let outcome = catch_unwind(apply).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Error::process_failed(format!("its handler panicked: {}", text.unwrap_or("no message"))))
    });
    if outcome.is_err() {
        rows.staging()?.abort();
    }
    outcome
}

impl std::fmt::Debug for Shard<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Shard {} of {:?}", self.peer.slot(), self.table)
    }
}
