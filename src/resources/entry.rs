//! One entry: a key, and how much.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::key::{Key, Volume};
use super::ranges::{self, Span};

/// The largest scalar, in thousandths, and the most copies.
pub(super) const MOST: u64 = i64::MAX as u64;
pub(super) const UNRESERVED: &str = "*";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    /// Thousandths, or for a volume its copies.
    Scalar(u64),
    Ranges(Vec<Span>),
    /// Boxed, which keeps every entry a word smaller.
    #[expect(clippy::box_collection)]
    Set(Box<BTreeSet<String>>),
}

impl Value {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Scalar(_) => "a scalar",
            Self::Ranges(_) => "ranges",
            Self::Set(_) => "a set",
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Scalar(amount) => *amount == 0,
            Self::Ranges(spans) => spans.is_empty(),
            Self::Set(items) => items.is_empty(),
        }
    }

    /// Returns false, and changes nothing, if the types differ or the sum is too large.
    #[inline]
    pub fn add(&mut self, other: &Self) -> bool {
        match (self, other) {
            (Self::Scalar(ours), Self::Scalar(theirs)) if *ours + theirs <= MOST => *ours += theirs,
            (Self::Ranges(ours), Self::Ranges(theirs)) => ranges::add(ours, theirs),
            (Self::Set(ours), Self::Set(theirs)) => ours.extend(theirs.iter().cloned()),
            _ => return false,
        }
        true
    }

    #[inline]
    pub fn subtract(&mut self, other: &Self) {
        match (self, other) {
            (Self::Scalar(ours), Self::Scalar(theirs)) => *ours = ours.saturating_sub(*theirs),
            (Self::Ranges(ours), Self::Ranges(theirs)) => ranges::subtract(ours, theirs),
            (Self::Set(ours), Self::Set(theirs)) => theirs.iter().for_each(|item| _ = ours.remove(item)),
            _ => {}
        }
    }

    #[inline]
    pub fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Scalar(ours), Self::Scalar(theirs)) => ours >= theirs,
            (Self::Ranges(ours), Self::Ranges(theirs)) => ranges::contains(ours, theirs),
            (Self::Set(ours), Self::Set(theirs)) => ours.is_superset(theirs),
            _ => false,
        }
    }
}

/// One entry of [`Resources`](super::Resources).
///
/// ```
/// use ringshard::resources::{Amount, Resources};
///
/// let resources: Resources = "cpus(lab, ada, {project: vision}):1.5".parse()?;
/// let entry = resources.iter().next().unwrap();
/// assert_eq!((entry.name(), entry.role(), entry.principal()), ("cpus", "lab", Some("ada")));
/// assert_eq!(entry.amount(), Amount::Scalar(1.5));
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resource {
    pub(super) key: Key,
    pub(super) value: Value,
}

/// How much there is of a [`Resource`]. See there for an example.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Amount<'a> {
    /// A whole number of thousandths.
    Scalar(f64),
    /// Sorted, with gaps between them.
    Ranges(Vec<RangeInclusive<u64>>),
    /// Sorted.
    Set(Vec<&'a str>),
    /// A persistent volume.
    #[non_exhaustive]
    Volume {
        /// Its id.
        id: &'a str,
        /// Its path.
        path: &'a str,
        /// Its size.
        size: f64,
        /// Whether it is shared.
        is_shared: bool,
        /// How many identical ones there are.
        copies: u64,
    },
}

impl Resource {
    /// Such as `cpus`.
    pub fn name(&self) -> &str {
        self.key.name()
    }

    /// The role that it is reserved for, or `*`.
    pub fn role(&self) -> &str {
        self.key.terms().role.as_deref().unwrap_or(UNRESERVED)
    }

    /// Who reserved it.
    pub fn principal(&self) -> Option<&str> {
        self.key.terms().principal.as_deref()
    }

    /// Its reservation's labels, sorted.
    pub fn labels(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.key.terms().labels.iter().map(|(key, value)| (key.as_str(), value.as_deref()))
    }

    /// How much there is.
    pub fn amount(&self) -> Amount<'_> {
        match (&self.value, &self.key.terms().volume) {
            (&Value::Scalar(copies), Some(Volume { id, path, is_shared, size })) => {
                Amount::Volume { id, path, size: *size as f64 / 1000.0, is_shared: *is_shared, copies }
            }
            (Value::Scalar(amount), None) => Amount::Scalar(*amount as f64 / 1000.0),
            (Value::Ranges(spans), _) => Amount::Ranges(spans.iter().map(|span| span[0]..=span[1]).collect()),
            (Value::Set(items), _) => Amount::Set(items.iter().map(String::as_str).collect()),
        }
    }
}
