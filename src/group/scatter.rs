//! Scatter: a root deals out a list.

use std::ops::Range;

use zerocopy::{FromBytes, IntoBytes};

use super::Group;
use super::gather::check_counts;
use super::handle::Senders;
use super::layout::{LINE_BYTES, Operation};
use crate::{Error, Message, Result};

/// Who gets which part of a [scattered](Group::scatter) list.
///
/// Without [`counts`](Self::counts) the split is even, and the first receivers get the remainder: 10 over 3 is
/// 4, 3, 3.
///
/// ```
/// use ringshard::group::Deal;
///
/// // The first three elements to "b", and the fourth to "a".
/// let deal = Deal::in_order(["b", "a"]).counts([3, 1]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Deal {
    order: Order,
    counts: Option<Vec<usize>>,
}

#[derive(Clone, Debug)]
enum Order {
    ById,
    Given(Vec<String>),
    ByRank,
}

impl Deal {
    /// To all but the root, by their ids sorted as text: `task-10` comes before `task-2`.
    pub fn by_id() -> Self {
        Self { order: Order::ById, counts: None }
    }

    /// To all but the root, in the order of these ids. Each receiver's must be there once.
    pub fn in_order(ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { order: Order::Given(ids.into_iter().map(Into::into).collect()), counts: None }
    }

    /// To every rank in turn, the root too, as in MPI.
    pub fn by_rank() -> Self {
        Self { order: Order::ByRank, counts: None }
    }

    /// How many elements each receiver gets, in the deal's order. They must add up to the list's length.
    pub fn counts(self, counts: impl Into<Vec<usize>>) -> Self {
        Self { counts: Some(counts.into()), ..self }
    }

    /// The receivers' ranks in order, unless that is every rank in turn.
    fn receivers(&self, ids: &[String], root: usize) -> Result<Option<Vec<usize>>> {
        let mut others: Vec<_> = match self.order {
            Order::ByRank => return Ok(None),
            _ => (0..ids.len()).filter(|rank| *rank != root).collect(),
        };
        let Order::Given(order) = &self.order else {
            others.sort_by_key(|rank| &ids[*rank]);
            return Ok(Some(others));
        };
        let refuse = |id: &String, why: &str| Error::Invalid(format!("the order {why}: {id:?}"));
        let take = |id: &String| match others.iter().position(|rank| ids[*rank] == *id) {
            Some(index) => Ok(others.remove(index)),
            None if ids[root] == *id => Err(refuse(id, "names the root, which keeps nothing")),
            None if ids.contains(id) => Err(refuse(id, "repeats an id")),
            None => Err(refuse(id, "has an id that no member has")),
        };
        let ranks = order.iter().map(take).collect::<Result<_>>()?;
        others.first().map_or(Ok(Some(ranks)), |rank| Err(refuse(&ids[*rank], "leaves out a receiver")))
    }

    /// Each receiver's rank and count, in the order of the list.
    fn shares<'a>(
        &'a self,
        ids: &[String],
        root: usize,
        elements: usize,
    ) -> Result<impl Iterator<Item = (usize, usize)> + use<'a>> {
        let ranks = self.receivers(ids, root)?;
        let receivers = ranks.as_ref().map_or(ids.len(), Vec::len);
        match &self.counts {
            Some(counts) => check_counts(counts, receivers, elements)?,
            None if receivers == 0 && elements > 0 => {
                return Err(Error::Invalid(format!(
                    "the root is alone, so nobody can receive its {elements} elements"
                )));
            }
            None => {}
        }
        Ok((0..receivers).map(move |index| {
            let count = self
                .counts
                .as_ref()
                .map_or_else(|| even_share(elements, receivers, index).len(), |counts| counts[index]);
            (ranks.as_ref().map_or(index, |ranks| ranks[index]), count)
        }))
    }
}

/// One of `parts` nearly equal parts of `len` items. The first ones are the longer.
#[inline]
pub(super) fn even_share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| index * (len / parts) + index.min(len % parts);
    edge(index)..edge(index + 1)
}

impl Group {
    /// Deals out the root's `elements`, and returns this rank's share. Only the root's `elements` and `deal` count.
    ///
    /// A share is read in place, unless the list outgrows the group's
    /// [capacity](super::GroupBuilder::capacity). If the deal does not fit, the root gets [`Error::Invalid`] and
    /// nothing is sent; the others go on waiting for its next scatter.
    ///
    /// ```
    /// use ringshard::group::{Deal, Group};
    ///
    /// let rank = |rank| -> ringshard::Result<Vec<u32>> {
    ///     let mut group = Group::named("doc-scatter").rank(rank).join(3)?;
    ///     let list: &[u32] = if rank == 0 { &[1, 2, 3, 4, 5] } else { &[] };
    ///     Ok(group.scatter(0, list, &Deal::by_id())?.to_vec())
    /// };
    /// let ranks = [0, 1, 2].map(|index| std::thread::spawn(move || rank(index).unwrap()));
    /// assert_eq!(ranks.map(|rank| rank.join().unwrap()), [vec![], vec![1, 2, 3], vec![4, 5]]);
    /// ```
    pub fn scatter<'a, T: Message>(
        &'a mut self,
        root: usize,
        elements: &'a [T],
        deal: &Deal,
    ) -> Result<&'a [T]> {
        self.begin_on::<T>(Operation::Scatter, root, elements.len())?;
        if root != self.rank() {
            return self.deliver(root, &[]);
        }
        let own = self.cut(elements, deal.shares(&self.members.ids, root, elements.len())?);
        self.deliver(root, elements).map(|_| own)
    }

    /// As [`scatter`](Self::scatter), for byte strings of any lengths.
    pub fn scatter_bytes<'a>(
        &'a mut self,
        root: usize,
        elements: &'a [impl AsRef<[u8]>],
        deal: &Deal,
    ) -> Result<Vec<&'a [u8]>> {
        self.begin_on::<u8>(Operation::ScatterBytes, root, elements.len())?;
        if root != self.rank() {
            let place = self.members.segment.place().clone();
            return unpack(self.deliver(root, &[])?)
                .ok_or_else(|| place.corrupt("a scattered string is cut short"));
        }
        // Each string goes after its length.
        let (mut strings, mut own) = (elements.iter().map(AsRef::as_ref), Vec::new());
        let (mut packed, mut shares) = (Vec::new(), Vec::new());
        for (rank, count) in deal.shares(&self.members.ids, root, elements.len())? {
            let start = packed.len();
            for string in strings.by_ref().take(count) {
                if rank == root {
                    own.push(string);
                } else {
                    packed.extend_from_slice(&string.len().to_le_bytes());
                    packed.extend_from_slice(string);
                }
            }
            shares.push((rank, packed.len() - start));
        }
        self.cut(&packed, shares.into_iter());
        self.deliver(root, &packed).map(|_| own)
    }

    /// Moves the root's cuts, and returns the one for this rank.
    #[inline]
    fn deliver<T: Message>(&mut self, root: usize, elements: &[T]) -> Result<&[T]> {
        let mut transfer =
            self.transfer(elements, Senders::Only(root)).dealt().at_once(self.members.geometry.capacity);
        let mut share = std::mem::take(&mut self.share);
        let done = self.start(&mut transfer).and_then(|()| {
            if transfer.is_in_place() {
                return Ok(());
            }
            self.make_room(&mut share, self.pieces[root].bytes.div_ceil(LINE_BYTES))?;
            self.finish(&transfer, |_, offset, part| {
                share.as_mut_bytes()[offset..][..part.len()].copy_from_slice(part)
            })
        });
        self.share = share;
        self.end(transfer.source, done)?;
        let piece = self.pieces[root];
        Ok(match piece.bytes / size_of::<T>() {
            0 => &[],
            count if transfer.is_in_place() => self.steps.read(root, piece.offset, count),
            _ => <[T]>::ref_from_bytes(&self.share.as_bytes()[..piece.bytes])
                .expect("lines are aligned for any message"),
        })
    }
}

fn unpack(mut packed: &[u8]) -> Option<Vec<&[u8]>> {
    let mut strings = Vec::new();
    while !packed.is_empty() {
        let (length, rest) = packed.split_first_chunk()?;
        let string;
        (string, packed) = rest.split_at_checked(usize::from_le_bytes(*length))?;
        strings.push(string);
    }
    Some(strings)
}
