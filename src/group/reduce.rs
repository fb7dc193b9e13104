//! Reduce, all-reduce and reduce-scatter. Each element is combined in rank order, whichever method is used, so
//! the bits depend on the inputs alone.

use std::ops::Range;

use zerocopy::{FromBytes, IntoBytes};

use super::handle::Senders;
use super::layout::{LINE_BYTES, Operation};
use super::scatter::even_share;
use super::transfer::{TINY_BYTES, in_round};
use super::{Group, Number, Reduction};
use crate::kernel::reduce::Inputs;
use crate::protocol::barrier::layout::BODY;
use crate::{Error, Result};

/// Up to this, one step in which every rank combines everything beats two in which they share the work.
const WHOLE_BYTES: usize = 4 << 10;
/// How much of a lent buffer is combined before it is copied to the others, while it is in the first-level cache.
const BLOCK_BYTES: usize = 8 << 10;

/// How each rank's share of a vector is cut into rounds.
#[derive(Clone, Copy)]
struct Shares {
    len: usize,
    size: usize,
    /// Shares start at multiples of this many elements.
    unit: usize,
    /// The elements that half a pair buffer holds.
    quota: usize,
}

impl Shares {
    fn new<T>(group: &Group, len: usize, unit: usize) -> Self {
        Self {
            len,
            size: group.size(),
            unit,
            quota: group.members.geometry.pair_buffer_bytes() / 2 / size_of::<T>(),
        }
    }

    fn of(&self, rank: usize) -> Range<usize> {
        let units = even_share(self.len.div_ceil(self.unit), self.size, rank);
        (units.start * self.unit).min(self.len)..(units.end * self.unit).min(self.len)
    }

    fn in_round(&self, rank: usize, round: usize) -> Range<usize> {
        let share = self.of(rank);
        let part = in_round(share.len(), self.quota, round);
        share.start + part.start..share.start + part.end
    }

    fn rounds(&self) -> usize {
        self.of(0).len().div_ceil(self.quota).max(1)
    }
}

impl Group {
    /// Replaces every rank's `data` with the combination of them all.
    #[inline]
    pub fn all_reduce<T: Number>(&mut self, data: &mut [T], reduction: Reduction) -> Result<()> {
        self.begin_on::<T>(Operation::AllReduce, 0, data.len())?;
        self.header.reduction = reduction as u8;
        let done = if self.size() <= 2 || size_of_val(data) <= WHOLE_BYTES {
            self.reduce_whole(data, reduction, None)
        } else {
            self.reduce_in_shares(data, reduction)
        };
        self.end(data.as_bytes(), done)
    }

    /// Replaces the root's `data` with the combination of every rank's. The others' is left alone.
    pub fn reduce<T: Number>(&mut self, root: usize, data: &mut [T], reduction: Reduction) -> Result<()> {
        self.begin_on::<T>(Operation::Reduce, root, data.len())?;
        self.header.reduction = reduction as u8;
        let done = self.reduce_whole(data, reduction, Some(root));
        self.end(data.as_bytes(), done)
    }

    /// Combines every rank's `input`, and gives each rank a part of the result. The split is even, and the first
    /// `input.len() % size` ranks get one element more than the rest; `output` must be just that long.
    pub fn reduce_scatter<T: Number>(
        &mut self,
        input: &[T],
        output: &mut [T],
        reduction: Reduction,
    ) -> Result<()> {
        let (shares, rank) = (Shares::new::<T>(self, input.len(), 1), self.rank());
        let own = shares.of(rank);
        if output.len() != own.len() {
            let (all, wanted, found) = (input.len(), own.len(), output.len());
            return Err(Error::Invalid(format!(
                "rank {rank} gets {wanted} of {all} elements, and its output holds {found}"
            )));
        }
        self.begin_on::<T>(Operation::ReduceScatter, 0, input.len())?;
        self.header.reduction = reduction as u8;
        let mut run = || {
            if let Some(shared) = self.open_shares(input, shares)? {
                self.combine(reduction, Some(&input[own.clone()]), output, |sender| {
                    self.lent(shared, sender, &own)
                });
                return self.synchronise();
            }
            for round in 0..shares.rounds() {
                if round > 0 {
                    self.pack_shares(input, shares, round);
                    self.synchronise()?;
                }
                let part = shares.in_round(rank, round);
                let output = &mut output[part.start - own.start..][..part.len()];
                let theirs = |sender| self.steps.read_from(sender, 0, part.len());
                self.combine(reduction, Some(&input[part.clone()]), output, theirs);
            }
            Ok(())
        };
        let done = run();
        self.end(input.as_bytes(), done)
    }

    /// An all-reduce, a broadcast, an all-gather or a reduce-scatter whose input has up to this many bytes takes one step.
    /// A rank that has [postponed](Self::set_grace) it holds nobody up.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn one_step_bytes(&self) -> usize {
        // A reduce-scatter's parts go through half a pair buffer each.
        let shares = self.members.geometry.pair_buffer_bytes() / 2 * self.size();
        if self.size() <= 2 { shares } else { shares.min(WHOLE_BYTES) }
    }

    /// This rank's input is `own`, or else what `output` holds.
    #[inline]
    fn combine<'a, T: Number + 'a>(
        &self,
        reduction: Reduction,
        own: Option<&'a [T]>,
        output: &mut [T],
        theirs: impl Fn(usize) -> &'a [T],
    ) {
        let get = |rank| if rank == self.rank() { own } else { Some(theirs(rank)) };
        T::reduce(self.kernels, reduction, Inputs { count: self.size(), get: &get }, output);
    }

    #[inline]
    fn lent<T: Number>(&self, shared: usize, rank: usize, range: &Range<usize>) -> &[T] {
        let bytes = self.zero_copy_buffers[shared].read(
            &self.steps,
            rank,
            range.start * size_of::<T>()..range.end * size_of::<T>(),
        );
        <[T]>::ref_from_bytes(bytes).expect("parts start on a page")
    }

    /// As `open`, for a zero-copy buffer that must be as long as `data`.
    #[inline]
    fn open_on(&mut self, data: &[u8], senders: Senders, pack: impl Fn(&mut Self)) -> Result<Option<usize>> {
        match self.open(data, senders, |group, is_lent| {
            if !is_lent {
                pack(group)
            }
        })? {
            Some(shared) if self.zero_copy_buffers[shared].bytes() != data.len() => {
                Err(self.damaged("a loan has the wrong length"))
            }
            shared => Ok(shared),
        }
    }

    /// The root, or else every rank, combines all the inputs.
    #[inline]
    fn reduce_whole<T: Number>(
        &mut self,
        data: &mut [T],
        reduction: Reduction,
        root: Option<usize>,
    ) -> Result<()> {
        let senders = root.map_or(Senders::All, Senders::AllBut);
        let (sends, wants) = (senders.include(self.rank()), root.is_none_or(|root| root == self.rank()));
        let offset = if size_of_val(data) <= TINY_BYTES { BODY } else { LINE_BYTES };
        let quota = self.chunk_bytes / size_of::<T>();
        let pack = |group: &mut Self, part: &[T]| {
            if sends {
                group.steps.outgoing(offset, size_of_val(part)).copy_from_slice(part.as_bytes());
            }
        };
        let first = &data[in_round(data.len(), quota, 0)];
        if let Some(shared) = self.open_on(data.as_bytes(), senders, |group| pack(group, first))? {
            if root.is_none() {
                return self.reduce_lent(shared, data, reduction);
            } else if wants {
                let all = 0..data.len();
                self.combine(reduction, None, data, |sender| self.lent(shared, sender, &all));
            }
            return self.synchronise();
        }
        for (round, part) in data.chunks_mut(quota).enumerate() {
            if round > 0 {
                pack(self, part);
                self.synchronise()?;
            }
            if wants {
                let count = part.len();
                self.combine(reduction, None, part, |sender| self.steps.read(sender, offset, count));
            }
        }
        Ok(())
    }

    fn pack_shares<T: Number>(&mut self, input: &[T], shares: Shares, round: usize) {
        for rank in (0..self.members.slots.len()).filter(|rank| *rank != self.members.rank) {
            let part = input[shares.in_round(rank, round)].as_bytes();
            self.steps.outgoing_to(rank, 0, part.len()).copy_from_slice(part);
        }
    }

    fn open_shares<T: Number>(&mut self, input: &[T], shares: Shares) -> Result<Option<usize>> {
        self.open_on(input.as_bytes(), Senders::All, |group| group.pack_shares(input, shares, 0))
    }

    /// Each rank combines its share. A pair buffer carries an input in its first half, and in the second the result of
    /// the round before.
    fn reduce_in_shares<T: Number>(&mut self, data: &mut [T], reduction: Reduction) -> Result<()> {
        let (shares, rank) = (Shares::new::<T>(self, data.len(), LINE_BYTES / size_of::<T>()), self.rank());
        if let Some(shared) = self.open_shares(data, shares)? {
            return self.reduce_lent(shared, data, reduction);
        }
        let (others, half) = ((0..shares.size).filter(|other| *other != rank), shares.quota * size_of::<T>());
        for round in 0..shares.rounds() {
            let part = &mut data[shares.in_round(rank, round)];
            let count = part.len();
            self.combine(reduction, None, part, |sender| self.steps.read_from(sender, 0, count));
            for other in others.clone() {
                self.steps.outgoing_to(other, half, size_of_val(part)).copy_from_slice(part.as_bytes());
            }
            self.pack_shares(data, shares, round + 1);
            self.synchronise()?;
            for other in others.clone() {
                let part = &mut data[shares.in_round(other, round)];
                part.copy_from_slice(self.steps.read_from(other, half, part.len()));
            }
        }
        Ok(())
    }

    /// Each rank combines its share of all the buffers, and writes the result to all of them.
    fn reduce_lent<T: Number>(&mut self, shared: usize, data: &mut [T], reduction: Reduction) -> Result<()> {
        let (share, rank) = (
            Shares::new::<T>(self, data.len(), 2 * LINE_BYTES / size_of::<T>()).of(self.rank()),
            self.rank(),
        );
        for start in share.clone().step_by(BLOCK_BYTES / size_of::<T>()) {
            let block = start..share.end.min(start + BLOCK_BYTES / size_of::<T>());
            self.combine(reduction, None, &mut data[block.clone()], |sender| {
                self.lent(shared, sender, &block)
            });
            for other in (0..self.size()).filter(|other| *other != rank) {
                self.zero_copy_buffers[shared].write(
                    &self.steps,
                    other,
                    start * size_of::<T>(),
                    data[block.clone()].as_bytes(),
                );
            }
        }
        self.synchronise()
    }
}
