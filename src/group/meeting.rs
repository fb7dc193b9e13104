//! A member's handle, and the steps of which every collective is made.
//!
//! A step fails only for a rank that has not posted it. So when ranks die or leave, all the others fail at the
//! same step, and have completed the same collectives.

use std::ops::Range;
use std::time::Duration;

use zerocopy::transmute;

use super::buffer::Arenas;
use super::layout::{Heading, Operation, card};
use super::mail::Lanes;
use super::roll::Roll;
use super::scatter::Line;
use super::transfer::Piece;
use crate::kernel::Kernels;
use crate::ring::{Canceller, Lockstep, Look, Patience, Wait, Waiter};
use crate::segment::{Awaited, Types};
use crate::sys::process::current_core;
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
    pub(super) roll: Roll,
    pub(super) steps: Lockstep,
    pub(super) waiter: Waiter,
    pub(super) patience: Patience,
    pub(super) types: Types,
    pub(super) kernels: Kernels,
    pub(super) chunk_bytes: usize,
    /// Of the present or last collective.
    pub(super) heading: Heading,
    pub(super) completed: u64,
    /// Once this rank has given up: the ranks that were to blame, if any.
    pub(super) failure: Option<Vec<usize>>,
    /// The other ranks that were last seen on this one's core.
    pub(super) neighbours: Vec<usize>,
    pub(super) arenas: Arenas,
    pub(super) lanes: Lanes,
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

impl Roll {
    pub(super) fn lockstep(&self) -> Lockstep {
        let geometry = self.geometry;
        let [sheets, tiles] = [geometry.sheets(), geometry.tiles()]
            .map(|(offset, bytes)| self.segment.region().part(offset, bytes));
        Lockstep::new(sheets, geometry.sheet_bytes(), &self.slots, self.rank, self.epoch).with_tiles(
            tiles,
            geometry.tile_bytes(),
            geometry.size,
        )
    }
}

impl Group {
    pub(super) fn new(roll: Roll, wait: Wait, kernels: Kernels) -> Self {
        let waiter = Waiter::new(roll.bell.clone(), wait, roll.segment.origin());
        Self {
            steps: roll.lockstep(),
            waiter: waiter.signing(roll.peer.sign(), Awaited::Ranks as u64),
            patience: Patience::Endless,
            types: roll.segment.types(),
            kernels,
            chunk_bytes: roll.geometry.chunk_bytes(),
            heading: Heading::default(),
            completed: 0,
            failure: None,
            neighbours: Vec::with_capacity(roll.slots.len()),
            arenas: Arenas::default(),
            lanes: Lanes::new(roll.slots.len()),
            cuts: Vec::new(),
            pieces: Vec::new(),
            share: Vec::new(),
            roll,
        }
    }

    /// This member's rank, from 0 to below the size.
    #[inline]
    pub fn rank(&self) -> usize {
        self.roll.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.roll.slots.len()
    }

    /// This member's id, which it keeps when its rank changes.
    pub fn id(&self) -> &str {
        &self.roll.ids[self.rank()]
    }

    /// Every rank's id, by rank.
    pub fn ids(&self) -> &[String] {
        &self.roll.ids
    }

    /// The number of collectives that this rank has completed.
    pub fn completed(&self) -> u64 {
        self.completed
    }

    /// Bounds each later wait for other ranks. Nothing means no bound.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.patience = timeout.map_or(Patience::Endless, Patience::For);
    }

    /// A handle that ends this member's waits, from another thread or a signal handler. That is final: drop the
    /// group then, and the others can regroup without it.
    pub fn canceller(&self) -> Canceller {
        self.waiter.canceller()
    }

    /// Returns when every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.begin(Heading { operation: Operation::Barrier as u8, ..Heading::default() })?;
        let done = self.open(&[], Senders::All, |_, _| {});
        self.end(&[], done.map(drop))
    }

    /// Fails if not even a regroup may go ahead.
    #[inline]
    pub(super) fn admit_any(&mut self) -> Result<()> {
        self.waiter.admit(self.patience).inspect_err(|error| {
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
                self.roll.segment.place()
            ))),
            Some(ranks) => Err(self.roll.blame(ranks)),
        }
    }

    #[inline]
    pub(super) fn check_rank(&self, rank: usize) -> Result<()> {
        if rank < self.size() {
            Ok(())
        } else {
            Err(Error::Invalid(format!("there is no rank {rank} among {}", self.size())))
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
        self.check_rank(root)?;
        let (root, element, count) = (root as u16, self.key::<T>(), count as u64);
        self.begin(Heading { operation: operation as u8, root, element, count, ..Heading::default() })
    }

    #[inline]
    pub(super) fn begin(&mut self, heading: Heading) -> Result<()> {
        self.admit()?;
        self.heading = Heading { core: current_core() as u16, ..heading };
        Ok(())
    }

    /// Takes a collective's first step, and checks that the ranks agree. `pack` drafts the sheet, and is told
    /// whether `source` is lent. Returns the index of the arena that all `senders` lend, if they do.
    #[inline(always)]
    pub(super) fn open(
        &mut self,
        source: &[u8],
        senders: Senders,
        mut pack: impl FnMut(&mut Self, bool),
    ) -> Result<Option<usize>> {
        if senders.include(self.rank()) {
            self.heading.loan = self.arenas.loan(source);
        }
        pack(self, self.heading.loan != 0);
        if let Err(error) = self.meet() {
            // Some rank will never post, so nobody gets as far as the loan.
            if self.failure.as_ref().is_some_and(|blamed| !blamed.is_empty()) {
                self.heading.loan = 0;
            }
            return Err(error);
        }
        match self.compare(senders)? {
            Some(0) => Ok(None),
            Some(loan) => {
                self.arenas.find(loan).map(Some).ok_or_else(|| self.damaged("a rank lends an unknown buffer"))
            }
            None => {
                self.heading.loan = 0;
                pack(self, false);
                self.meet().map(|()| None)
            }
        }
    }

    #[inline(always)]
    pub(super) fn heading_of(&self, rank: usize) -> Heading {
        if rank == self.rank() { self.heading } else { transmute!(self.steps.heading(rank)) }
    }

    /// Returns the senders' loan, unless they differ in it.
    #[inline(always)]
    fn compare(&mut self, senders: Senders) -> Result<Option<u16>> {
        let ours = self.heading;
        let has_one_count = Operation::from_code(ours.operation.into()).is_some_and(Operation::has_one_count);
        let call = |one: &Heading| {
            (one.operation, one.reduction, one.root, one.element, if has_one_count { one.count } else { 0 })
        };
        let (mut least, mut most) = (u16::MAX, 0);
        self.neighbours.clear();
        for rank in 0..self.size() {
            let theirs = self.heading_of(rank);
            if call(&theirs) != call(&ours) {
                return Err(self.disagreement(rank, &theirs));
            }
            if theirs.core == ours.core && rank != self.rank() {
                self.neighbours.push(rank);
            }
            if senders.include(rank) {
                (least, most) = (least.min(theirs.loan), most.max(theirs.loan));
            }
        }
        Ok((least >= most).then_some(most))
    }

    #[cold]
    fn disagreement(&self, rank: usize, theirs: &Heading) -> Error {
        let mut sides = [(self.rank(), &self.heading), (rank, theirs)];
        sides.sort_by_key(|side| side.0);
        let [first, second] =
            sides.map(|(rank, heading)| format!("rank {rank} called {}", self.describe(heading)));
        let (place, done) = (self.roll.segment.place(), self.completed);
        Error::mismatch(format!(
            "the ranks of {place} disagree, after {done} collective(s): {first}, and {second}"
        ))
    }

    fn describe(&self, heading: &Heading) -> String {
        heading.describe(&self.types.text(heading.element)).to_string()
    }

    /// Posts the drafted sheet, and waits until every rank has posted its own.
    #[inline]
    pub(super) fn meet(&mut self) -> Result<()> {
        let Self { roll, steps, waiter, .. } = self;
        steps.post(transmute!(self.heading));
        // A rank that waits for this very core cannot post while this one spins.
        let may_spin = self.neighbours.iter().all(|&rank| steps.has_posted(rank));
        let mut out = Vec::new();
        let look = |look| {
            if steps.have_met() {
                return Ok(Some(true));
            }
            if look != Look::Glance {
                roll.survey(look)?;
                // It may have posted just before it went.
                out.extend(steps.missing().filter(|&rank| roll.is_out(rank) && !steps.has_posted(rank)));
            }
            Ok((!out.is_empty()).then_some(false))
        };
        let met = if may_spin {
            waiter.until(self.patience, look)
        } else {
            waiter.yield_until(self.patience, look)
        };
        if let Ok(Some(true)) = met {
            // Only now has a sleeper anything to wake for, and the last rank to post gets here.
            roll.bell.ring();
            return Ok(());
        }
        Err(self.unmet(met.err(), out))
    }

    #[cold]
    fn unmet(&mut self, error: Option<Error>, out: Vec<usize>) -> Error {
        let error = error.unwrap_or_else(|| match self.patience {
            Patience::For(timeout) if out.is_empty() => self.roll.timed_out(
                timeout,
                self.describe(&self.heading),
                &Vec::from_iter(self.steps.missing()),
            ),
            _ => self.roll.blame(&out),
        });
        self.give_up(out);
        error
    }

    /// Leaves this epoch, because of these ranks.
    pub(super) fn give_up(&mut self, blamed: Vec<usize>) {
        self.failure.get_or_insert(blamed);
        self.roll.give_up();
    }

    /// Gives up over bytes that no correct rank would have written.
    #[cold]
    pub(super) fn damaged(&mut self, what: &str) -> Error {
        self.give_up(Vec::new());
        self.roll.segment.corrupt(what)
    }

    /// Ends a collective that may have lent `source`.
    #[inline(always)]
    pub(super) fn end<T>(&mut self, source: &[u8], outcome: Result<T>) -> Result<T> {
        if outcome.is_ok() {
            self.completed = self.completed.wrapping_add(1);
            self.roll.show(card::COMPLETED, self.completed);
        } else if self.failure.is_some() && self.heading.loan != 0 {
            self.arenas.recall(source);
        }
        self.roll.show(card::LEFT_AT, self.steps.step());
        outcome
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Rank {} of {} in group {}", self.rank(), self.size(), self.roll.segment.place())
    }
}
