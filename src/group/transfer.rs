//! Moves bytes of any length between ranks: through the step buffers in rounds, or straight from a lent buffer.
//!
//! A sender shows the same bytes to all, or deals a cut to each rank. A dealer's first step buffer starts with a table
//! of the cuts' lengths, and for a zero-copy buffer their offsets after that. From the lengths every rank works out the
//! same [`Plan`].

use std::ops::Range;

use zerocopy::IntoBytes;

use super::Group;
use super::handle::{Piece, Senders};
use super::layout::LINE_BYTES;
use crate::protocol::barrier::layout::BODY;
use crate::{Message, Result};

/// Where a payload of up to 32 bytes goes: in the cache line that the others poll.
pub(super) const TINY_BYTES: usize = LINE_BYTES - BODY;

/// A writer must take each line back from its reader, which is quicker once the line has left the reader's own caches.
const ONE_WAY_CHUNK_BYTES: usize = 256 << 10;

/// How one sender's cuts lie in its step buffers.
#[derive(Clone, Copy)]
struct Plan {
    start: usize,
    /// The most of each cut that a round carries.
    quota: usize,
    /// Each cut's place is padded to a multiple of one more than this.
    mask: usize,
    rounds: usize,
}

impl Plan {
    #[inline(always)]
    fn new(
        transfer: &Transfer<'_>,
        table_bytes: usize,
        lengths: impl Iterator<Item = usize> + Clone,
    ) -> Self {
        let padded = |mask: usize| {
            lengths.clone().fold(0_usize, |sum, bytes| sum.saturating_add(bytes.saturating_add(mask) & !mask))
        };
        if transfer.element_align <= 8 && padded(7).saturating_add(table_bytes) <= TINY_BYTES {
            return Self { start: BODY + table_bytes, quota: TINY_BYTES, mask: 7, rounds: 1 };
        }
        let (start, mask) = ((BODY + table_bytes).next_multiple_of(LINE_BYTES), LINE_BYTES - 1);
        if padded(mask) <= transfer.at_once_bytes {
            return Self { start, quota: transfer.at_once_bytes, mask, rounds: 1 };
        }
        let quota =
            (transfer.chunk_bytes / lengths.clone().filter(|bytes| *bytes > 0).count().max(1)) & !mask;
        Self { start, quota, mask, rounds: lengths.max().unwrap_or(0).div_ceil(quota) }
    }

    /// The room that a cut of this length takes in each round.
    #[inline(always)]
    fn width(&self, bytes: usize) -> usize {
        (bytes.min(self.quota) + self.mask) & !self.mask
    }
}

/// The part of `len` items that a round carries.
#[inline(always)]
pub(super) fn in_round(len: usize, quota: usize, round: usize) -> Range<usize> {
    let start = round.saturating_mul(quota).min(len);
    start..start + quota.min(len - start)
}

/// One rank's side of a transfer.
pub(super) struct Transfer<'a> {
    pub source: &'a [u8],
    senders: Senders,
    /// Whether each rank gets its own of the group's `cuts`, and not the whole.
    is_dealt: bool,
    element_bytes: usize,
    element_align: usize,
    chunk_bytes: usize,
    /// Up to this, one round carries everything.
    at_once_bytes: usize,
    /// These two are known once the transfer has started.
    rounds: usize,
    shared: Option<usize>,
}

impl Transfer<'_> {
    /// The cut that is this rank's own must be empty.
    pub fn dealt(self) -> Self {
        Self { is_dealt: true, ..self }
    }

    pub fn at_once(self, at_once_bytes: usize) -> Self {
        Self { at_once_bytes, ..self }
    }

    /// Whether every piece lies whole in the step buffers of the present step.
    pub fn is_in_place(&self) -> bool {
        self.rounds == 1 && self.shared.is_none()
    }
}

impl Group {
    /// Unless it is dealt, the header's count must be the length of `source`.
    #[inline(always)]
    pub(super) fn transfer<'a, T: Message>(&self, source: &'a [T], senders: Senders) -> Transfer<'a> {
        let chunk_bytes = match senders {
            Senders::All => self.chunk_bytes,
            _ => ONE_WAY_CHUNK_BYTES.min(self.members.geometry.capacity),
        };
        Transfer {
            source: source.as_bytes(),
            senders,
            is_dealt: false,
            element_bytes: size_of::<T>(),
            element_align: align_of::<T>(),
            chunk_bytes,
            at_once_bytes: chunk_bytes,
            rounds: 1,
            shared: None,
        }
    }

    #[inline(always)]
    fn table_bytes(&self, transfer: &Transfer<'_>) -> usize {
        if transfer.is_dealt { 8 * self.size() } else { 0 }
    }

    #[inline(always)]
    fn pack(&mut self, transfer: &Transfer<'_>, round: usize) {
        let whole = 0..transfer.source.len();
        let cuts = if transfer.is_dealt { &self.cuts[..] } else { std::slice::from_ref(&whole) };
        let plan = Plan::new(transfer, self.table_bytes(transfer), cuts.iter().map(Range::len));
        let mut offset = plan.start;
        for cut in cuts {
            let part = &transfer.source[cut.clone()][in_round(cut.len(), plan.quota, round)];
            self.bypass.copy(self.steps.outgoing(offset, part.len()), part);
            offset += plan.width(cut.len());
        }
    }

    /// Takes the first step. After it, `pieces` says what comes from each rank.
    #[inline(always)]
    pub(super) fn start(&mut self, transfer: &mut Transfer<'_>) -> Result<()> {
        transfer.shared = self.open(transfer.source, transfer.senders, |group, is_lent| {
            if !transfer.senders.include(group.rank()) {
                return;
            }
            if transfer.is_dealt {
                let offsets = group.cuts.iter().map(|cut| cut.start).filter(|_| is_lent);
                for (index, word) in group.cuts.iter().map(Range::len).chain(offsets).enumerate() {
                    group.steps.outgoing(BODY + 8 * index, 8).copy_from_slice(&word.to_le_bytes());
                }
            }
            if !is_lent {
                group.pack(transfer, 0);
            }
        })?;
        self.pieces.clear();
        for rank in 0..self.size() {
            let Some((piece, rounds)) = self.piece_from(rank, transfer) else {
                return Err(self.damaged("a rank has posted lengths that do not fit"));
            };
            transfer.rounds = transfer.rounds.max(rounds);
            self.pieces.push(if rank == self.rank() { Piece::default() } else { piece });
        }
        Ok(())
    }

    /// With the number of rounds that this sender needs.
    #[inline(always)]
    fn piece_from(&self, sender: usize, transfer: &Transfer<'_>) -> Option<(Piece, usize)> {
        if !transfer.senders.include(sender) {
            return Some((Piece::default(), 1));
        }
        let whole = [(self.header_of(sender).count as usize).saturating_mul(transfer.element_bytes)];
        let (lengths, index) = if transfer.is_dealt {
            (self.steps.read::<usize>(sender, BODY, self.size()), self.rank())
        } else {
            (&whole[..], 0)
        };
        let bytes = Some(lengths[index]).filter(|bytes| bytes.is_multiple_of(transfer.element_bytes))?;
        if let Some(shared) = transfer.shared {
            let offset = if transfer.is_dealt {
                self.steps.read(sender, BODY + 8 * (self.size() + index), 1)[0]
            } else {
                0
            };
            return (bytes.checked_add(offset)? <= self.zero_copy_buffers[shared].bytes())
                .then_some((Piece { bytes, offset, quota: bytes }, 1));
        }
        let plan = Plan::new(transfer, self.table_bytes(transfer), lengths.iter().copied());
        let offset = lengths[..index].iter().fold(plan.start, |offset, bytes| offset + plan.width(*bytes));
        let fits = offset + bytes.min(plan.quota) <= self.members.geometry.step_buffer_bytes();
        fits.then_some((Piece { bytes, offset, quota: plan.quota }, plan.rounds))
    }

    /// Takes the other steps. `put` gets the parts of each piece in order, with their sender and their offset in it.
    #[inline(always)]
    pub(super) fn finish(
        &mut self,
        transfer: &Transfer<'_>,
        mut put: impl FnMut(usize, usize, &[u8]),
    ) -> Result<()> {
        for round in 0..transfer.rounds {
            if round > 0 {
                if transfer.senders.include(self.rank()) {
                    self.pack(transfer, round);
                }
                self.synchronise()?;
            }
            for (sender, piece) in self.pieces.iter().enumerate() {
                let part = in_round(piece.bytes, piece.quota, round);
                match transfer.shared {
                    _ if part.is_empty() => {}
                    Some(shared) => put(
                        sender,
                        0,
                        self.zero_copy_buffers[shared].read(
                            &self.steps,
                            sender,
                            piece.offset..piece.offset + piece.bytes,
                        ),
                    ),
                    None => put(sender, part.start, self.steps.read(sender, piece.offset, part.len())),
                }
            }
        }
        // A lender must hear that its zero-copy buffer has been read.
        if transfer.shared.is_some() { self.synchronise() } else { Ok(()) }
    }

    /// Makes `output` this long, for a length that other ranks chose.
    pub(super) fn make_room<T: zerocopy::FromZeros>(
        &mut self,
        output: &mut Vec<T>,
        len: usize,
    ) -> Result<()> {
        output.truncate(len);
        T::extend_vec_zeroed(output, len - output.len()).map_err(|_| {
            self.give_up(Vec::new());
            crate::Error::no_space(format!(
                "this process has no memory for the {len} elements that other ranks send"
            ))
        })
    }
}
