//! What a shard does with each type of message.

use super::Rows;
use super::rows::Staging;
use crate::segment::Types;
use crate::{Error, Frame, Message, Result};

/// What a [`Shard`](super::Shard) does with each message.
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

/// A [`Handler`] for each type of message. [`Shard`](super::Shard) has an example.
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

    pub(super) fn apply(
        &mut self,
        rows: &mut Rows<'_>,
        types: &Types,
        id: i32,
        payload: &[u8],
    ) -> Result<()> {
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
