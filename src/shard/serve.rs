//! The shard loop.

use std::panic::{AssertUnwindSafe, catch_unwind};

use zerocopy::transmute;

use super::hub::Hub;
use super::inbox::Inbox;
use super::push::Pushes;
use super::rows::{Access, Staging};
use super::{Rows, Table};
use crate::ring::{Canceller, Journal, Wait, Waiter};
use crate::segment::{Awaited, Peer, Role, Types};
use crate::{Error, Frame, Message, Receiver, Result, Untyped};

/// What a [`Shard`] does with each message.
///
/// In a served table each message takes effect exactly once. After a crash the handler may be called for it again,
/// so it should change nothing but the rows. If it fails or panics, that message changes nothing, and the worker
/// that sent it gets the error and loses its connection.
///
/// ```
/// use ringshard::Result;
/// use ringshard::shard::{Handler, Rows};
///
/// /// Counts the visits to each row.
/// struct Count;
/// impl Handler for Count {
///     type Message = u32;
///     fn apply(&mut self, rows: &mut Rows<'_>, row: &u32) -> Result<()> {
///         rows.update(*row, |values| values[0] += 1.0)
///     }
/// }
/// ```
pub trait Handler {
    /// The messages that it applies.
    type Message: Message + ?Sized;

    /// Applies one message.
    fn apply(&mut self, rows: &mut Rows<'_>, message: &Self::Message) -> Result<()>;

    /// Applies each entry of a frame, as many times as its counter says. A handler that wants to look ahead, or to
    /// act at a frame's end, brings its own; in a served table the whole frame then counts as one message.
    fn apply_frame(&mut self, rows: &mut Rows<'_>, frame: &Frame<Self::Message>) -> Result<()> {
        frame.entries().try_for_each(|entry| entry.map(drop))?;
        let mut number = 0;
        frame.entries().try_for_each(|entry| {
            let (message, counter) = entry?;
            (0..counter).try_for_each(|_| {
                number += 1;
                rows.once(number, |rows| self.apply(rows, message))
            })
        })
    }
}

/// Applies a record: its segment's types, its type id and its payload.
type Apply<'a> = Box<dyn FnMut(&mut Rows<'_>, &Types, i32, &[u8]) -> Result<()> + 'a>;

/// A [`Handler`] for each type of message. [`Shard`] has an example.
#[derive(Default)]
#[must_use]
pub struct Handlers<'a>(Vec<(i32, Apply<'a>)>);

impl<'a> Handlers<'a> {
    /// None yet. A served table takes pushes all the same.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a handler, or replaces the one for its type id.
    pub fn with<H: Handler + 'a>(mut self, mut handler: H) -> Self {
        let apply: Apply<'a> =
            Box::new(move |rows, types, id, payload| handler.apply_frame(rows, types.view(id, payload)?));
        self.0.insert(0, (Frame::<H::Message>::TYPE.id(), apply));
        self
    }

    fn apply(&mut self, rows: &mut Rows<'_>, types: &Types, id: i32, payload: &[u8]) -> Result<()> {
        let unknown = || {
            Error::wrong_type(format!(
                "the shard has no handler for type {id} ({})",
                types.text_of_id(id).escape_debug()
            ))
        };
        let (_, apply) = self.0.iter_mut().find(|handler| handler.0 == id).ok_or_else(unknown)?;
        rows.once(Staging::ALL, |rows| apply(rows, types, id, payload))
    }
}

impl std::fmt::Debug for Handlers<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} handler(s)", self.0.len())
    }
}

/// Where a shard's frames come from.
trait Inputs {
    /// Waits for a frame, applies it and releases it. Returns false at the end.
    fn feed(&mut self, rows: &mut Rows<'_>, handlers: &mut Handlers<'_>) -> Result<bool>;
}

struct InTurn<'a> {
    receivers: &'a mut [Receiver],
    turn: usize,
}

impl Inputs for InTurn<'_> {
    fn feed(&mut self, rows: &mut Rows<'_>, handlers: &mut Handlers<'_>) -> Result<bool> {
        let turn = self.turn;
        self.turn = (turn + 1) % self.receivers.len().max(1);
        let Some(receiver) = self.receivers.get_mut(turn) else { return Ok(false) };
        match receiver.recv::<Untyped>() {
            Err(Error::Closed) => Ok(false),
            Err(Error::PeerDied(_)) => {
                self.turn = turn;
                Ok(true)
            }
            frame => frame
                .and_then(|frame| handlers.apply(rows, frame.types(), frame.type_id(), frame.bytes()))
                .map(|()| true),
        }
    }
}

impl Inputs for Inbox {
    fn feed(&mut self, rows: &mut Rows<'_>, handlers: &mut Handlers<'_>) -> Result<bool> {
        let shard = self.shard;
        self.deliver(|delivery, types| {
            if let Access::Staged(staging) = &mut rows.0 {
                staging.begin(delivery.worker, delivery.position);
            }
            let apply = AssertUnwindSafe(|| handlers.apply(rows, types, delivery.type_id, delivery.payload));
            let outcome = catch_unwind(apply).unwrap_or_else(|panic| {
                let text =
                    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                Err(Error::process_failed(format!("its handler panicked: {}", text.unwrap_or("no message"))))
            });
            if let (Err(_), Access::Staged(staging)) = (&outcome, &mut rows.0) {
                staging.abort(shard);
            }
            outcome
        })
    }
}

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
        let (peer, ()) = Peer::join(&table.segment, Role::Shard, index..index + 1, |_| Ok(()))?;
        let staged = |hub: &Hub| {
            let journal = Journal::recover(hub.store.clone(), index);
            let journal = journal.ok_or_else(|| {
                table.segment.corrupt(format_args!("the log of shard {index} names a row of another"))
            })?;
            Ok(Access::Staged(Box::new(Staging { journal, progress: transmute!(hub.store.notes(index).1) })))
        };
        let (access, bell) = match &table.hub {
            Some(hub) => (staged(hub)?, hub.shard_bell(index)),
            // Nothing waits on it.
            None => (
                Access::Direct(table.part(table.shape.part_of(index)), Vec::new()),
                crate::ring::Bell::new(peer.sign()),
            ),
        };
        let waiter = Waiter::new(bell, Wait::Adaptive, table.segment.origin())
            .signing(peer.sign(), Awaited::Message as u64);
        Ok(Self { table, rows: Rows(access), waiter, peer })
    }

    /// A handle that makes [`serve`](Self::serve) apply what has been pushed so far, and return.
    pub fn canceller(&self) -> Canceller {
        self.waiter.canceller()
    }

    /// Applies the frames of a served table's workers, until it is cancelled or its supervisor stops.
    pub fn serve(self, handlers: Handlers<'_>) -> Result<()> {
        let Self { table, rows, waiter, peer } = self;
        let inbox = Inbox::new(table.hub()?.clone(), peer.slot(), waiter)?;
        let done = run(
            rows,
            inbox,
            handlers.with(Pushes { optimizer: table.shape.optimizer, kernels: table.kernels }),
        );
        peer.close();
        table.hub()?.bell.wake();
        done
    }

    /// For a table that is not served: applies one frame from each input in turn, so that the order does not depend
    /// on timing. It ends at the first input that has no sender left, unless that is kept open, or at the
    /// first error.
    pub fn run(self, inputs: &mut [Receiver], handlers: Handlers<'_>) -> Result<()> {
        self.rows.matrix()?;
        run(self.rows, InTurn { receivers: inputs, turn: 0 }, handlers)
    }
}

fn run(mut rows: Rows<'_>, mut inputs: impl Inputs, mut handlers: Handlers<'_>) -> Result<()> {
    while inputs.feed(&mut rows, &mut handlers)? {}
    Ok(())
}

impl std::fmt::Debug for Shard<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Shard {} of {:?}", self.peer.slot(), self.table)
    }
}
