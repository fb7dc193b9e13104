//! The shard loop.

use super::Table;
use crate::kernel::Matrix;
use crate::segment::{Peer, Role};
use crate::{Error, Frame, Message, Receiver, Result};

/// What a [`Shard`] does with each message. See there for an example.
pub trait Handler {
    /// The messages that it applies.
    type Message: Message + ?Sized;

    /// Applies one message to the shard's part of the table.
    fn apply(&mut self, part: Matrix<'_>, message: &Self::Message) -> Result<()>;

    /// Applies each entry of a frame, as many times as its counter says. A handler that wants to
    /// look ahead, or to act at a frame's end, brings its own.
    fn apply_frame(&mut self, part: Matrix<'_>, frame: &Frame<Self::Message>) -> Result<()> {
        frame.entries().try_for_each(|entry| {
            let (message, counter) = entry?;
            (0..counter).try_for_each(|_| self.apply(part, message))
        })
    }
}

/// The owner of one part of a [`Table`]. It applies the frames that workers send.
///
/// ```
/// use ringshard::kernel::Matrix;
/// use ringshard::shard::{Handler, Shard, Table};
/// use ringshard::{Framer, Queue, Result};
///
/// /// Counts the visits to each row.
/// struct Count;
/// impl Handler for Count {
///     type Message = u32;
///     fn apply(&mut self, part: Matrix<'_>, row: &u32) -> Result<()> {
///         part.row(*row)[0].update(|count| count + 1.0);
///         Ok(())
///     }
/// }
///
/// let (visits, mut framer) = (Queue::named("doc-shard-visits"), Framer::<u32>::new(0));
/// let mut worker = visits.sender()?;
/// let mut frame = worker.claim_frame(&mut framer, 256)?;
/// frame.stack_times(&4, 3).unwrap();
/// frame.commit();
/// drop(worker);
///
/// let table = Table::named("doc-shard").create(10, 1)?;
/// Shard::join(&table, 0)?.run(&mut [visits.receiver()?], &mut Count)?;
///
/// let mut count = [0.0];
/// table.read_row(4, &mut count);
/// assert_eq!(count, [3.0]);
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Shard<'a> {
    part: Matrix<'a>,
    _peer: Peer,
}

impl<'a> Shard<'a> {
    /// Takes the place of shard `index`. Fails with [`Error::Busy`] if a live process has it.
    pub fn join(table: &'a Table, index: usize) -> Result<Self> {
        if index >= table.shards() {
            return Err(Error::Invalid(format!("there is no shard {index} among {}", table.shards())));
        }
        let (peer, ()) = Peer::join(&table.segment, Role::Shard, index..index + 1, |_| Ok(()))?;
        Ok(Self { part: table.part(table.shape.part_of(index)), _peer: peer })
    }

    /// Applies one frame from each input in turn, so that the order does not depend on timing.
    /// It ends at the first input that has closed.
    pub fn run<H: Handler>(&mut self, inputs: &mut [Receiver], handler: &mut H) -> Result<()> {
        for turn in (0..inputs.len()).cycle() {
            match inputs[turn].recv::<Frame<H::Message>>() {
                Err(Error::Closed) => break,
                frame => handler.apply_frame(self.part, &*frame?)?,
            }
        }
        Ok(())
    }
}

impl std::fmt::Debug for Shard<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Shard").field("part", &self.part).finish_non_exhaustive()
    }
}
