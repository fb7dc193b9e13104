//! The collectives that copy into the caller's memory: broadcast, gather, all-gather and all-to-all.

use zerocopy::IntoBytes;

use super::Group;
use super::handle::Senders;
use super::layout::Operation;
use super::transfer::Transfer;
use crate::sys::cache::copy_bypassing;
use crate::{Error, Message, Result};

/// An output this large does not stay in any cache, so its lines are not fetched just to be overwritten.
const UNCACHED_BYTES: usize = 32 << 20;

impl Group {
    /// Copies the root's `data` over every other rank's.
    pub fn broadcast<T: Message>(&mut self, root: usize, data: &mut [T]) -> Result<()> {
        self.begin_on::<T>(Operation::Broadcast, root, data.len())?;
        let (source, target) = if root == self.rank() { (&*data, &mut [][..]) } else { (&[][..], data) };
        let mut transfer = self.transfer(source, Senders::Only(root));
        let done = self.start(&mut transfer).and_then(|()| self.fill(&transfer, target, |_| 0));
        self.end(transfer.source, done)
    }

    /// Puts every rank's `input`, all of one length, into the root's `output` by rank. The others' is left alone.
    pub fn gather<T: Message>(&mut self, root: usize, input: &[T], output: &mut [T]) -> Result<()> {
        let output = (root == self.rank()).then_some(output);
        self.begin_on::<T>(Operation::Gather, root, input.len())?;
        self.collect(self.transfer(input, Senders::AllBut(root)), input, output)
    }

    /// Puts every rank's `input`, all of one length, into every rank's `output` by rank.
    pub fn all_gather<T: Message>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        self.begin_on::<T>(Operation::AllGather, 0, input.len())?;
        self.collect(self.transfer(input, Senders::All), input, Some(output))
    }

    /// Cuts `input` into equal parts, one for each rank, and puts the parts for this rank into `output` by rank.
    pub fn all_to_all<T: Message>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        let (size, count) = (self.size(), input.len() / self.size());
        if count * size != input.len() {
            return Err(Error::Invalid(format!(
                "{} elements cannot be cut into {size} equal parts",
                input.len()
            )));
        }
        self.begin_on::<T>(Operation::AllToAll, 0, input.len())?;
        let own = self.cut(input, (0..size).map(|rank| (rank, count)));
        self.collect(self.transfer(input, Senders::All).dealt(), own, Some(output))
    }

    /// As [`gather`](Self::gather), for inputs of any lengths. The root gets those lengths, and its `output` is
    /// resized. The others get none.
    pub fn gather_uneven<T: Message>(
        &mut self,
        root: usize,
        input: &[T],
        output: &mut Vec<T>,
    ) -> Result<Vec<usize>> {
        let output = (root == self.rank()).then_some(output);
        self.begin_on::<T>(Operation::GatherUneven, root, input.len())?;
        self.collect_uneven(self.transfer(input, Senders::AllBut(root)), input, output)
    }

    /// As [`all_gather`](Self::all_gather), for inputs of any lengths. It resizes `output`, and returns those lengths.
    pub fn all_gather_uneven<T: Message>(&mut self, input: &[T], output: &mut Vec<T>) -> Result<Vec<usize>> {
        self.begin_on::<T>(Operation::AllGatherUneven, 0, input.len())?;
        self.collect_uneven(self.transfer(input, Senders::All), input, Some(output))
    }

    /// As [`all_to_all`](Self::all_to_all), with a count for each rank. It resizes `output`, and returns how many
    /// elements came from each rank.
    pub fn all_to_all_uneven<T: Message>(
        &mut self,
        input: &[T],
        counts: &[usize],
        output: &mut Vec<T>,
    ) -> Result<Vec<usize>> {
        check_counts(counts, self.size(), input.len())?;
        self.begin_on::<T>(Operation::AllToAllUneven, 0, input.len())?;
        let own = self.cut(input, counts.iter().copied().enumerate());
        self.collect_uneven(self.transfer(input, Senders::All).dealt(), own, Some(output))
    }

    /// Sets the cuts from (rank, count) in the order of `input`. This rank's own is returned instead.
    pub(super) fn cut<'a, T>(
        &mut self,
        input: &'a [T],
        shares: impl Iterator<Item = (usize, usize)>,
    ) -> &'a [T] {
        let (mut own, mut start) = (&input[..0], 0);
        self.cuts.clear();
        self.cuts.resize(self.members.slots.len(), 0..0);
        for (rank, count) in shares {
            if rank == self.members.rank {
                own = &input[start..][..count];
            } else {
                self.cuts[rank] = start * size_of::<T>()..(start + count) * size_of::<T>();
            }
            start += count;
        }
        own
    }

    /// Finishes a transfer. `start` says at which element of `output` each rank's piece goes.
    #[inline(always)]
    fn fill<T: Message>(
        &mut self,
        transfer: &Transfer<'_>,
        output: &mut [T],
        start: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let output = output.as_mut_bytes();
        let is_uncached = output.len() >= UNCACHED_BYTES;
        self.finish(transfer, |sender, offset, part| {
            // A rank that wants nothing has no room.
            if let Some(target) = output
                .get_mut(start(sender) * size_of::<T>() + offset..)
                .and_then(|rest| rest.get_mut(..part.len()))
            {
                if is_uncached { copy_bypassing(target, part) } else { target.copy_from_slice(part) }
            }
        })
    }

    #[inline]
    fn collect<T: Message>(
        &mut self,
        mut transfer: Transfer<'_>,
        own: &[T],
        output: Option<&mut [T]>,
    ) -> Result<()> {
        let (count, size) = (own.len(), self.size());
        if let Some(found) = output.as_ref().map(|output| output.len()).filter(|found| *found != count * size)
        {
            return Err(Error::Invalid(format!(
                "the output must hold {count} elements from each of {size} ranks, not {found}"
            )));
        }
        let done = self.start(&mut transfer).and_then(|()| {
            let Some(output) = output else { return self.finish(&transfer, |_, _, _| {}) };
            output[self.rank() * count..][..count].as_mut_bytes().copy_from_slice(own.as_bytes());
            self.fill(&transfer, output, |rank| rank * count)
        });
        self.end(transfer.source, done)
    }

    fn collect_uneven<T: Message>(
        &mut self,
        mut transfer: Transfer<'_>,
        own: &[T],
        output: Option<&mut Vec<T>>,
    ) -> Result<Vec<usize>> {
        let done = self.start(&mut transfer).and_then(|()| {
            let Some(output) = output else {
                return self.finish(&transfer, |_, _, _| {}).map(|()| Vec::new());
            };
            let mut counts: Vec<_> = self.pieces.iter().map(|piece| piece.bytes / size_of::<T>()).collect();
            counts[self.rank()] = own.len();
            let mut total = 0_usize;
            let starts: Vec<_> = counts
                .iter()
                .map(|count| {
                    let end = total.saturating_add(*count);
                    std::mem::replace(&mut total, end)
                })
                .collect();
            self.make_room(output, total)?;
            output[starts[self.rank()]..][..own.len()].as_mut_bytes().copy_from_slice(own.as_bytes());
            self.fill(&transfer, output, |rank| starts[rank]).map(|()| counts)
        });
        self.end(transfer.source, done)
    }
}

pub(super) fn check_counts(counts: &[usize], receivers: usize, elements: usize) -> Result<()> {
    let total: u128 = counts.iter().map(|count| *count as u128).sum();
    if counts.len() != receivers {
        Err(Error::Invalid(format!("there are {} counts for {receivers} receivers", counts.len())))
    } else if total != elements as u128 {
        Err(Error::Invalid(format!("the counts add up to {total}, and there are {elements} elements")))
    } else {
        Ok(())
    }
}
