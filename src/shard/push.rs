//! The message that carries a worker's updates, and reading it.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute_ref};

use crate::kernel::precision::Precision;
use crate::message::MessageType;
use crate::sys::cache::prefetch;

/// While a term is added, the bag of the one this many places on is fetched.
const LOOKAHEAD: usize = 8;

/// What a [push](super::Worker::push) does to each of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update {
    /// Replaces the row. Of repeated ids the last counts. The optimizer's state stays.
    Assign = 1,
    /// Adds to the row.
    Add = 2,
    /// Takes one step of the table's optimizer. The gradients of repeated ids are added up first.
    Gradient = 3,
}

/// The low byte of [`Push::action`]. The first three are the [`Update`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Assign = 1,
    Add = 2,
    Gradient = 3,
    /// The words are the halves of an `f64`.
    LearningRate = 4,
    /// Replaces rows' optimizer state.
    State = 5,
    /// The words are the halves of Adam's count.
    Step = 6,
    /// Removes all of a table's keys.
    Clear = 7,
}

impl From<Update> for Action {
    fn from(update: Update) -> Self {
        Self::ALL[update as usize - 1]
    }
}

impl Action {
    const ALL: [Self; 7] =
        [Self::Assign, Self::Add, Self::Gradient, Self::LearningRate, Self::State, Self::Step, Self::Clear];

    /// Whether an id's values replace earlier ones, and do not add to them.
    pub fn replaces(self) -> bool {
        matches!(self, Self::Assign | Self::State)
    }
}

/// Part of a push, for one shard and one table. It has its frame to itself.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Push {
    /// An [`Action`], the flags below, and in the high half the table's index.
    pub action: u32,
    pub rows: u32,
    /// The ids, which differ, and then each row's values. A key takes two words.
    pub words: [u32],
}
crate::message!(Push { action, rows, ..words }, type_id = MessageType::FIRST_BUILT_IN_ID + 0x200);

impl Push {
    /// Adam's count goes up first.
    pub const NEW_STEP: u32 = 0x100;
    /// After the ids come where each one's terms end, the [`Term`]s, and each bag's values.
    pub const POOLED: u32 = 0x200;

    pub fn code(action: Action, table: usize) -> u32 {
        action as u32 | (table as u32) << 16
    }

    pub fn action(&self) -> Option<Action> {
        let code = self.action & 0xffff & !(Self::NEW_STEP | Self::POOLED);
        Action::ALL.into_iter().find(|action| *action as u32 == code)
    }

    pub fn table(&self) -> usize {
        (self.action >> 16) as usize
    }

    /// The one number of an action that has no rows.
    pub fn number(&self) -> Option<u64> {
        let &[low, high] = &self.words else { return None };
        Some(u64::from(high) << 32 | u64::from(low))
    }

    /// Its rows, if they are well formed for this many columns.
    pub fn body(&self, is_keyed: bool, columns: usize) -> Option<Body<'_>> {
        let count = self.rows as usize;
        let (ids, rest) = self.words.split_at_checked(count << usize::from(is_keyed))?;
        let mut body =
            Body { count, is_keyed, columns, ids, ends: &[], terms: &[], values: transmute_ref!(rest) };
        if self.action & Self::POOLED == 0 {
            return (rest.len() == count * columns).then_some(body);
        }
        self.action().filter(|action| !action.replaces())?;
        let (ends, rest) = rest.split_at_checked(count)?;
        let (terms, values) = rest.split_at_checked(2 * *ends.last()? as usize)?;
        (body.ends, body.terms, body.values) =
            (ends, <[Term]>::ref_from_bytes(terms.as_bytes()).ok()?, transmute_ref!(values));
        let has_terms = ends[0] > 0 && ends.is_sorted_by(|end, next| end < next);
        let last_bag = body.terms.iter().map(|term| term.bag).max()? as usize;
        (has_terms && (last_bag + 1) * columns == values.len()).then_some(body)
    }
}

/// One bag's part in an id's update.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Term {
    pub bag: u32,
    pub weight: f32,
}

/// Writes the weighted sum of the terms' bags. There is at least one.
#[inline(always)]
pub(super) fn add_up<'a>(terms: &[Term], sum: &mut [f32], mut bag: impl FnMut(u32) -> &'a [f32]) {
    let (first, others) = terms.split_first().expect("there is at least one");
    Precision::F32.accumulate(true, first.weight, &bag(first.bag)[..sum.len()], sum);
    for term in others {
        Precision::F32.accumulate(false, term.weight, &bag(term.bag)[..sum.len()], sum);
    }
}

/// The rows of a [`Push`].
pub(super) struct Body<'a> {
    pub count: usize,
    is_keyed: bool,
    pub columns: usize,
    ids: &'a [u32],
    /// These two are empty unless it is pooled.
    ends: &'a [u32],
    terms: &'a [Term],
    values: &'a [f32],
}

impl Body<'_> {
    #[inline(always)]
    pub fn id(&self, index: usize) -> u64 {
        match self.is_keyed {
            true => u64::from(self.ids[2 * index + 1]) << 32 | u64::from(self.ids[2 * index]),
            false => self.ids[index].into(),
        }
    }

    /// Writes a row's values.
    #[inline(always)]
    pub fn values(&self, index: usize, sum: &mut [f32]) {
        let columns = sum.len();
        let row = |row: usize| &self.values[row * columns..][..columns];
        // The worker's core has the frame's lines. A row is not aligned, so it may touch one more than it fills.
        let fetch = |row: usize| {
            let first = self.values.as_ptr().wrapping_add(row * columns);
            (0..=columns.min(256) / 16).for_each(|line| prefetch(first.wrapping_add(16 * line)));
        };
        if self.ends.is_empty() {
            fetch(index + LOOKAHEAD);
            return sum.copy_from_slice(row(index));
        }
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]) as usize;
        let mut later = self.terms.get(start + LOOKAHEAD..).unwrap_or_default().iter();
        add_up(
            &self.terms[start..self.ends[index] as usize],
            sum,
            #[inline(always)]
            |bag| {
                later.next().inspect(|term| fetch(term.bag as usize));
                row(bag as usize)
            },
        );
    }
}
