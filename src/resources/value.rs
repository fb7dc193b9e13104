//! The arithmetic. Entries are sorted by key, so two lists are combined in one pass.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub, SubAssign};

use super::entry::{Amount, Resource, Value};
use super::key::Key;
use crate::{Error, Result};

/// Amounts of named resources, such as `cpus:1.5;mem:512;ports(web):[80-80];gpus:{0,1}`. `docs/resources.md` has the
/// rules.
///
/// Subtracting too much is silent; [`checked_sub`](Self::checked_sub) is not. `+`, `+=` and `sum` panic where
/// [`checked_add`](Self::checked_add) fails.
///
/// ```
/// use ringshard::resources::Resources;
///
/// let mut free: Resources = "cpus:4;cores:[0-3]".parse()?;
/// let asked: Resources = "cpus:1.5;cores:[1-2]".parse()?;
/// assert!(free.contains(&asked));
/// free -= &asked;
/// assert_eq!(free.to_string(), "cores:[0-0,3-3];cpus:2.5");
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Resources {
    /// Sorted by key. None is empty, and those of one name have one type.
    pub(super) entries: Vec<Resource>,
}

/// How many entries ahead a key is fetched. Atomic counts do not overlap their cache misses by themselves.
const AHEAD: usize = 12;

impl Clone for Resources {
    fn clone(&self) -> Self {
        let copy = |(index, entry): (usize, &Resource)| {
            self.entries.get(index + AHEAD).inspect(|later| later.key.prefetch());
            entry.clone()
        };
        Self { entries: self.entries.iter().enumerate().map(copy).collect() }
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        while let Some(index) = self.entries.len().checked_sub(AHEAD) {
            self.entries[index].key.prefetch();
            self.entries.pop();
        }
    }
}

/// Looks for a key from `start` on. The place is nearly always the next, so the steps grow from there.
#[inline]
fn seek(entries: &[Resource], start: usize, wanted: &Resource) -> Result<usize, usize> {
    if entries.get(start).is_some_and(|entry| entry.key == wanted.key) {
        return Ok(start);
    }
    let (key, mut reach) = (&wanted.key, 1);
    while entries.get(start + reach).is_some_and(|entry| entry.key < *key) {
        reach *= 2;
    }
    let found =
        entries[start..entries.len().min(start + reach + 1)].binary_search_by(|entry| entry.key.cmp(key));
    found.map(|index| start + index).map_err(|index| start + index)
}

/// Why two entries of one name cannot be added.
pub(super) fn clash(first: &Resource, second: &Resource) -> String {
    match [first, second].map(|entry| entry.value.kind()) {
        [one, other] if one != other => format!("{:?} cannot be both {one} and {other}", first.name()),
        _ => format!("the sum for {:?} is too large", first.name()),
    }
}

impl Resources {
    /// Nothing.
    pub const fn new() -> Self {
        Self { entries: Vec::new() }
    }

    /// Adds up entries in any order. An error comes with the name that does not add up.
    pub(super) fn gather(mut entries: Vec<Resource>) -> Result<Self, (String, String)> {
        entries.sort_by(|a, b| a.key.cmp(&b.key));
        let mut fault = None;
        entries.dedup_by(|entry, last| {
            if !last.key.has_name_of(&entry.key) {
                return false;
            }
            let is_same = last.key == entry.key;
            let fits = match (is_same, &mut last.value, &entry.value) {
                // Normalised once, below.
                (true, Value::Ranges(ours), Value::Ranges(theirs)) => {
                    ours.extend_from_slice(theirs);
                    true
                }
                (true, ours, theirs) => ours.add(theirs),
                (false, ours, theirs) => ours.kind() == theirs.kind(),
            };
            if !fits {
                fault.get_or_insert_with(|| (entry.name().into(), clash(last, entry)));
            }
            is_same
        });
        entries.retain_mut(|entry| {
            if let Value::Ranges(spans) = &mut entry.value {
                super::ranges::normalise(spans);
            }
            !entry.value.is_empty()
        });
        fault.map_or(Ok(Self { entries }), Err)
    }

    pub(super) fn of(key: Key, value: Value) -> Self {
        Self::gather(vec![Resource { key, value }]).unwrap_or_default()
    }

    pub(super) fn get(&self, key: &Key) -> Option<&Value> {
        self.entries.binary_search_by(|entry| entry.key.cmp(key)).ok().map(|index| &self.entries[index].value)
    }

    /// Whether there is nothing.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The entries, in the order of printing.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Resource> {
        self.entries.iter()
    }

    /// The entries that `keep` picks.
    #[must_use]
    pub fn filter(&self, mut keep: impl FnMut(&Resource) -> bool) -> Self {
        Self { entries: self.entries.iter().filter(|entry| keep(entry)).cloned().collect() }
    }

    fn run_of(&self, name: &str) -> &[Resource] {
        let rest =
            &self.entries[self.entries.partition_point(|entry| entry.key.name_bytes() < name.as_bytes())..];
        &rest[..rest.partition_point(|entry| entry.key.name_bytes() == name.as_bytes())]
    }

    /// The entries of this name, under any role.
    #[must_use]
    pub fn named(&self, name: &str) -> Self {
        Self { entries: self.run_of(name).to_vec() }
    }

    /// The entries that are reserved for this role, or for `*` the unreserved ones.
    #[must_use]
    pub fn of_role(&self, role: &str) -> Self {
        self.filter(|entry| entry.role() == role)
    }

    /// The sum of the scalars of this name, over all roles. A shared volume counts once.
    pub fn scalar(&self, name: &str) -> f64 {
        let size = |entry: &Resource| match entry.amount() {
            Amount::Scalar(amount) => amount,
            Amount::Volume { size, is_shared, copies, .. } => {
                size * if is_shared { 1.0 } else { copies as f64 }
            }
            _ => 0.0,
        };
        self.run_of(name).iter().fold(0.0, |sum, entry| sum + (size(entry) * 1000.0).round()) / 1000.0
    }

    /// Whether each entry of `other` is here, under its own role and reservation.
    pub fn contains(&self, other: &Self) -> bool {
        let mut next = 0;
        other.entries.iter().all(|theirs| {
            seek(&self.entries, next, theirs).is_ok_and(|index| {
                next = index + 1;
                self.entries[index].value.contains(&theirs.value)
            })
        })
    }

    /// The sum. It fails if a scalar would pass 9.2e15, or a name would have two types.
    pub fn checked_add(&self, other: &Self) -> Result<Self> {
        let mut sum = self.clone();
        sum.try_add(other).map(|()| sum).map_err(Error::Invalid)
    }

    /// The difference. It fails unless this [contains](Self::contains) `other`.
    pub fn checked_sub(&self, other: &Self) -> Result<Self> {
        if self.contains(other) {
            Ok(self - other)
        } else {
            Err(Error::Invalid(format!("{self} lacks {}", other - self)))
        }
    }

    #[inline]
    fn try_add(&mut self, other: &Self) -> Result<(), String> {
        if self.is_empty() {
            self.entries.clone_from(&other.entries);
            return Ok(());
        }
        let (mut next, mut new) = (0, Vec::new());
        for theirs in &other.entries {
            match seek(&self.entries, next, theirs) {
                Ok(index) if self.entries[index].value.add(&theirs.value) => next = index + 1,
                Ok(index) => return Err(clash(&self.entries[index], theirs)),
                Err(index) => {
                    let neighbours = self.entries[index.saturating_sub(1)..].iter().take(2);
                    if let Some(ours) = neighbours.into_iter().find(|ours| {
                        ours.key.has_name_of(&theirs.key) && ours.value.kind() != theirs.value.kind()
                    }) {
                        return Err(clash(ours, theirs));
                    }
                    new.push((index, theirs.clone()));
                    next = index;
                }
            }
        }
        match new.len() {
            0 => {}
            1 => new.into_iter().for_each(|(index, entry)| self.entries.insert(index, entry)),
            count => {
                let merged = Vec::with_capacity(self.entries.len() + count);
                let (mut old, mut taken) = (std::mem::replace(&mut self.entries, merged).into_iter(), 0);
                for (index, entry) in new {
                    self.entries.extend(old.by_ref().take(index - std::mem::replace(&mut taken, index)));
                    self.entries.push(entry);
                }
                self.entries.extend(old);
            }
        }
        Ok(())
    }
}

impl AddAssign<&Self> for Resources {
    #[track_caller]
    fn add_assign(&mut self, other: &Self) {
        self.try_add(other).unwrap_or_else(|why| panic!("cannot add resources: {why}"));
    }
}

impl SubAssign<&Self> for Resources {
    fn sub_assign(&mut self, other: &Self) {
        let (mut next, mut has_empty) = (0, false);
        for theirs in &other.entries {
            next = match seek(&self.entries, next, theirs) {
                Ok(index) => {
                    self.entries[index].value.subtract(&theirs.value);
                    has_empty |= self.entries[index].value.is_empty();
                    index + 1
                }
                Err(index) => index,
            };
        }
        if has_empty {
            self.entries.retain(|entry| !entry.value.is_empty());
        }
    }
}

/// The other forms of an operator, from its assignment by reference.
macro_rules! forms {
    ($Operator:ident $operate:ident, $Assign:ident $assign:ident) => {
        impl $Assign for Resources {
            fn $assign(&mut self, other: Self) {
                self.$assign(&other);
            }
        }

        impl<R: std::borrow::Borrow<Resources>> $Operator<R> for Resources {
            type Output = Resources;

            fn $operate(mut self, other: R) -> Resources {
                self.$assign(other.borrow());
                self
            }
        }

        impl<R: std::borrow::Borrow<Resources>> $Operator<R> for &Resources {
            type Output = Resources;

            fn $operate(self, other: R) -> Resources {
                self.clone().$operate(other)
            }
        }
    };
}
forms!(Add add, AddAssign add_assign);
forms!(Sub sub, SubAssign sub_assign);

impl<R: std::borrow::Borrow<Resources>> Sum<R> for Resources {
    fn sum<I: Iterator<Item = R>>(terms: I) -> Self {
        Self::gather(terms.flat_map(|term| term.borrow().entries.clone()).collect())
            .unwrap_or_else(|(_, why)| panic!("cannot add resources: {why}"))
    }
}
