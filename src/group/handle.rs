//! A member's handle, and the steps of which every collective is made.
//!
//! A step fails only for a rank that has not arrived at it. So when ranks die or leave, all the others fail at the
//! same step, and have completed the same collectives.

use std::ops::Range;
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute};

use super::bypass::Bypass;
use super::lanes::Lanes;
use super::layout::{LINE_BYTES, Operation, StepHeader, control};
use super::membership::Membership;
use super::zero_copy::ZeroCopyBuffers;
use crate::kernel::Kernels;
use crate::protocol::barrier::Barrier;
use crate::segment::{Awaited, Types};
use crate::sys::process::current_core;
use crate::wait::{Canceller, Deadline, Poll, Wait, Waiter};
use crate::{Error, Message, Result};

/// One process's membership of a group.
///
/// Every rank calls the same collectives in the same order. If they disagree on the operation, the length, the
/// type or the root, each gets [`Error::Mismatch`]; if a call's own arguments do not fit together, it gets
/// [`Error::Invalid`] and counts as not made. The group stays usable after both.
///
/// If a rank dies, the others get [`Error::PeerDied`], and if it closes or gives up, [`Error::PeerLeft`]. After
/// those or a timeout, the call's output holds nothing of use, and only
/// [`regroup`](Self::regroup) goes on.
///
/// ```
/// use ringshard::group::{Group, Reduction};
///
/// let rank = || -> ringshard::Result<()> {
///     let mut group = Group::named("doc-group").join(2)?;
///     let mut values = [1.0_f32, group.rank() as f32];
///     group.all_reduce(&mut values, Reduction::Sum)?;
///     assert_eq!(values, [2.0, 1.0]);
///     Ok(())
/// };
/// let other = std::thread::spawn(rank);
/// rank()?;
/// other.join().unwrap()?;
/// # Ok::<(), ringshard::Error>(())
/// ```
pub struct Group {
    pub(super) members: Membership,
    pub(super) steps: Barrier,
    pub(super) waiter: Waiter,
    pub(super) deadline: Deadline,
    pub(super) types: Types,
    pub(super) kernels: Kernels,
    pub(super) chunk_bytes: usize,
    /// Of the present or last collective.
    pub(super) header: StepHeader,
    pub(super) completed: u64,
    /// Once this rank has given up: the ranks that were to blame, if any.
    pub(super) failure: Option<Vec<usize>>,
    /// The other ranks that were last seen on this one's core.
    pub(super) neighbours: Vec<usize>,
    pub(super) zero_copy_buffers: ZeroCopyBuffers,
    pub(super) lanes: Lanes,
    pub(super) bypass: Bypass,
    pub(super) has_given_mailbox: bool,
    /// How long the next first step may wait before its collective is postponed. Nothing means that it never is.
    grace: Option<Duration>,
    /// Whether this rank has arrived at a collective's first step, and has yet to see the others there.
    is_postponed: bool,
    // These three are kept between calls, so that a call allocates nothing.
    /// The bytes of the source that go to each rank.
    pub(super) cuts: Vec<Range<usize>>,
    /// What comes from each rank.
    pub(super) pieces: Vec<Piece>,
    /// A scattered share that could not be read in place.
    pub(super) share: Vec<Line>,
}

/// The ranks whose data a collective moves.
#[derive(Clone, Copy)]
pub(super) enum Senders {
    All,
    Only(usize),
    AllBut(usize),
}

impl Senders {
    #[inline(always)]
    pub fn include(self, rank: usize) -> bool {
        match self {
            Self::All => true,
            Self::Only(one) => rank == one,
            Self::AllBut(one) => rank != one,
        }
    }
}

/// What comes to this rank from one other.
#[derive(Clone, Copy, Default)]
pub(super) struct Piece {
    pub bytes: usize,
    /// In the sender's step buffers, or in its zero-copy buffer.
    pub offset: usize,
    pub quota: usize,
}

/// Storage that suits any message's alignment.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, align(64))]
pub(super) struct Line([u8; LINE_BYTES]);

impl Group {
    pub(super) fn new(members: Membership, wait: Wait, kernels: Kernels) -> Self {
        let waiter = members.segment.waiter(members.event.clone(), wait);
        Self {
            steps: members.barrier(),
            waiter: waiter.reporting(members.peer.report(Awaited::Ranks)),
            deadline: Deadline::Never,
            types: Types::fixed(&members.segment),
            kernels,
            chunk_bytes: members.geometry.chunk_bytes(),
            header: StepHeader::default(),
            completed: 0,
            failure: None,
            neighbours: Vec::with_capacity(members.slots.len()),
            zero_copy_buffers: ZeroCopyBuffers::default(),
            lanes: Lanes::new(members.slots.len(), 0),
            bypass: Bypass::new(),
            has_given_mailbox: false,
            grace: None,
            is_postponed: false,
            cuts: Vec::new(),
            pieces: Vec::new(),
            share: Vec::new(),
            members,
        }
    }

    /// This member's rank, from 0 to below the size.
    #[inline]
    pub fn rank(&self) -> usize {
        self.members.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.slots.len()
    }

    /// This member's id, which it keeps when its rank changes.
    pub fn id(&self) -> &str {
        &self.members.ids[self.rank()]
    }

    /// Every rank's id, by rank.
    pub fn ids(&self) -> &[String] {
        &self.members.ids
    }

    /// The number of collectives that this rank has completed.
    pub fn completed(&self) -> u64 {
        self.completed
    }

    /// Bounds each later wait for other ranks. Nothing means no bound.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.deadline = timeout.map_or(Deadline::Never, Deadline::After);
    }

    /// A handle that ends this member's waits, from another thread or a signal handler. That is final: drop the
    /// group then, and the others can regroup without it.
    pub fn canceller(&self) -> Canceller {
        self.waiter.canceller()
    }

    /// Lets the next collective fail with [`Error::Empty`] if the other ranks have not begun it after `grace`. This rank's
    /// part of the first step is then done, and its next call must be the same one, which goes on from there.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn set_grace(&mut self, grace: Option<Duration>) {
        self.grace = grace;
    }

    /// Returns when every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.begin(StepHeader { operation: Operation::Barrier as u8, ..StepHeader::default() })?;
        let done = self.open(&[], Senders::All, |_, _| {});
        self.end(&[], done.map(drop))
    }

    /// Fails if not even a regroup may go ahead.
    #[inline]
    pub(super) fn admit_any(&mut self) -> Result<()> {
        self.waiter.admit(self.deadline).inspect_err(|error| {
            if matches!(error, Error::Cancelled) {
                self.give_up(Vec::new());
            }
        })
    }

    /// Fails if a collective or a message may not go ahead.
    #[inline]
    pub(super) fn admit(&mut self) -> Result<()> {
        self.admit_any()?;
        match self.failure.as_deref() {
            None => Ok(()),
            Some([]) => Err(Error::Invalid(format!(
                "this rank has given up on {}, since an earlier call failed\n  regroup to go on",
                self.members.segment.place()
            ))),
            Some(ranks) => Err(self.members.blame(ranks)),
        }
    }

    /// The key of `T`. The segment gets its description, for other ranks' errors.
    #[inline]
    pub(super) fn key<T: Message>(&self) -> u64 {
        const { assert!(size_of::<T>() > 0, "an element cannot be empty") };
        // Ranks that disagree on a type find out together, by its key.
        let _ = self.types.check(&T::TYPE);
        T::TYPE.key()
    }

    /// Begins a collective on `count` elements.
    #[inline]
    pub(super) fn begin_on<T: Message>(
        &mut self,
        operation: Operation,
        root: usize,
        count: usize,
    ) -> Result<()> {
        self.members.check_rank(root)?;
        let (root, element, count) = (root as u16, self.key::<T>(), count as u64);
        self.begin(StepHeader { operation: operation as u8, root, element, count, ..StepHeader::default() })
    }

    #[inline]
    pub(super) fn begin(&mut self, header: StepHeader) -> Result<()> {
        self.admit()?;
        self.header = StepHeader { core: current_core() as u16, ..header };
        Ok(())
    }

    /// Takes a collective's first step, and checks that the ranks agree. `pack` fills the step buffer, and is told
    /// whether `source` is lent. Returns the index of the zero-copy buffer that all `senders` lend, if they do.
    #[inline(always)]
    pub(super) fn open(
        &mut self,
        source: &[u8],
        senders: Senders,
        mut pack: impl FnMut(&mut Self, bool),
    ) -> Result<Option<usize>> {
        if senders.include(self.rank()) {
            self.header.zero_copy = self.zero_copy_buffers.number_of(source);
        }
        if !std::mem::take(&mut self.is_postponed) {
            pack(self, self.header.zero_copy != 0);
            self.steps.arrive(transmute!(self.header));
        }
        // A rank that lends its buffer must keep it borrowed until the others have read it.
        if let Some(grace) = self.grace.take().filter(|_| self.header.zero_copy == 0) {
            self.postpone_after(grace)?;
        }
        if let Err(error) = self.await_others() {
            // Some rank will never arrive, so nobody gets as far as the zero-copy buffer.
            if self.failure.as_ref().is_some_and(|blamed| !blamed.is_empty()) {
                self.header.zero_copy = 0;
            }
            return Err(error);
        }
        match self.compare(senders)? {
            Some(0) => Ok(None),
            Some(zero_copy) => self
                .zero_copy_buffers
                .find(zero_copy)
                .map(Some)
                .ok_or_else(|| self.damaged("a rank lends an unknown buffer")),
            None => {
                self.header.zero_copy = 0;
                pack(self, false);
                self.synchronise().map(|()| None)
            }
        }
    }

    #[inline(always)]
    pub(super) fn header_of(&self, rank: usize) -> StepHeader {
        if rank == self.rank() { self.header } else { transmute!(self.steps.header(rank)) }
    }

    /// Returns the number of the senders' zero-copy buffer, unless they differ in it.
    #[inline(always)]
    fn compare(&mut self, senders: Senders) -> Result<Option<u16>> {
        let ours = self.header;
        let has_one_count = Operation::from_code(ours.operation.into()).is_some_and(Operation::has_one_count);
        let call = |one: &StepHeader| {
            (one.operation, one.reduction, one.root, one.element, if has_one_count { one.count } else { 0 })
        };
        let (mut least, mut most) = (u16::MAX, 0);
        self.neighbours.clear();
        for rank in 0..self.size() {
            let theirs = self.header_of(rank);
            if call(&theirs) != call(&ours) {
                return Err(self.disagreement(rank, &theirs));
            }
            if theirs.core == ours.core && rank != self.rank() {
                self.neighbours.push(rank);
            }
            if senders.include(rank) {
                (least, most) = (least.min(theirs.zero_copy), most.max(theirs.zero_copy));
            }
        }
        Ok((least >= most).then_some(most))
    }

    #[cold]
    fn disagreement(&self, rank: usize, theirs: &StepHeader) -> Error {
        let mut sides = [(self.rank(), &self.header), (rank, theirs)];
        sides.sort_by_key(|side| side.0);
        let [first, second] =
            sides.map(|(rank, header)| format!("rank {rank} called {}", self.describe(header)));
        let (place, done) = (self.members.segment.place(), self.completed);
        Error::mismatch(format!(
            "the ranks of {place} disagree, after {done} collective(s): {first}, and {second}"
        ))
    }

    fn describe(&self, header: &StepHeader) -> String {
        header.describe(&self.types.text(header.element)).to_string()
    }

    /// Arrives at the next step with what has been written, and waits until every rank has.
    #[inline]
    pub(super) fn synchronise(&mut self) -> Result<()> {
        self.steps.arrive(transmute!(self.header));
        self.await_others()
    }

    /// Fails with [`Error::Empty`] unless all ranks arrive within `grace`. Even one of zero spins for a moment, so of two
    /// ranks that arrive together, one sees the other and wakes the sleepers.
    #[inline(never)]
    fn postpone_after(&mut self, grace: Duration) -> Result<()> {
        let steps = &mut self.steps;
        match self.waiter.until(Deadline::After(grace), |_| Ok(steps.all_arrived().then_some(()))) {
            Ok(Some(())) => Ok(()),
            Ok(None) => {
                self.is_postponed = true;
                Err(Error::Empty)
            }
            Err(error) => Err(self.step_failed(Some(error), Vec::new())),
        }
    }

    #[inline]
    fn await_others(&mut self) -> Result<()> {
        let Self { members, steps, waiter, .. } = self;
        // A rank that waits for this very core cannot arrive while this one spins.
        let may_spin = self.neighbours.iter().all(|&rank| steps.has_arrived(rank));
        let mut out = Vec::new();
        let poll = |poll| {
            if steps.all_arrived() {
                return Ok(Some(true));
            }
            if poll != Poll::Quick {
                members.check_peers(poll)?;
                // It may have arrived just before it went.
                out.extend(steps.missing().filter(|&rank| members.is_out(rank) && !steps.has_arrived(rank)));
            }
            Ok((!out.is_empty()).then_some(false))
        };
        let met = if may_spin {
            waiter.until(self.deadline, poll)
        } else {
            waiter.yield_until(self.deadline, poll)
        };
        if let Ok(Some(true)) = met {
            // Only now has a sleeper anything to wake for, and the last rank to arrive gets here.
            members.event.notify();
            return Ok(());
        }
        Err(self.step_failed(met.err(), out))
    }

    #[cold]
    fn step_failed(&mut self, error: Option<Error>, out: Vec<usize>) -> Error {
        let error = error.unwrap_or_else(|| match self.deadline {
            Deadline::After(timeout) if out.is_empty() => self.members.timed_out(
                timeout,
                self.describe(&self.header),
                &Vec::from_iter(self.steps.missing()),
            ),
            _ => self.members.blame(&out),
        });
        self.give_up(out);
        error
    }

    /// Leaves this epoch, because of these ranks.
    pub(super) fn give_up(&mut self, blamed: Vec<usize>) {
        self.failure.get_or_insert(blamed);
        self.members.give_up();
    }

    /// Gives up over bytes that no correct rank would have written.
    #[cold]
    pub(super) fn damaged(&mut self, what: &str) -> Error {
        self.give_up(Vec::new());
        self.members.segment.corrupt(what)
    }

    /// Ends a collective that may have lent `source`.
    #[inline(always)]
    pub(super) fn end<T>(&mut self, source: &[u8], outcome: Result<T>) -> Result<T> {
        if outcome.is_ok() {
            self.completed = self.completed.wrapping_add(1);
            self.members.show(control::COMPLETED, self.completed);
        } else if self.failure.is_some() && self.header.zero_copy != 0 {
            self.zero_copy_buffers.recall(source);
        }
        self.members.show(control::LEFT_AT, self.steps.step());
        self.bypass.pause();
        outcome
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.members.leave();
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Rank {} of {} in group {}", self.rank(), self.size(), self.members.segment.place())
    }
}
