//! What an entry is, and whose. Entries combine only if their keys and their types agree.

use std::cmp::Ordering;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::{Arc, LazyLock};

use crate::sys::cache::prefetch_for_writing;

const TAG_BYTES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Volume {
    pub id: String,
    pub path: String,
    pub is_shared: bool,
    /// In thousandths.
    pub size: u64,
}

/// All of a key but its name. The order of the fields is that of printing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Terms {
    /// Nothing for `*`.
    pub role: Option<String>,
    pub principal: Option<String>,
    /// Sorted.
    pub labels: Vec<(String, Option<String>)>,
    pub volume: Option<Volume>,
}

impl Terms {
    pub const NONE: Self = Self { role: None, principal: None, labels: Vec::new(), volume: None };
}

/// Sorted by name and then by terms. The usual key allocates nothing, and equality never follows a pointer.
#[derive(Clone, Debug)]
pub(super) struct Key {
    /// A short name with no terms, padded with zeros, which no name contains. Or else 128 bits of the hash of `whole`
    /// under this process's secret.
    tag: [u8; TAG_BYTES],
    whole: Option<Arc<(String, Terms)>>,
}

impl Key {
    pub fn new(name: &str, terms: Terms) -> Self {
        static SECRETS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);
        if name.len() <= TAG_BYTES && terms == Terms::NONE {
            return Self::plain(name);
        }
        let whole = Arc::new((name.to_owned(), terms));
        let digest = SECRETS.each_ref().map(|secret| secret.hash_one(&whole));
        Self { tag: zerocopy::transmute!(digest), whole: Some(whole) }
    }

    #[inline]
    pub fn plain(name: &str) -> Self {
        if name.len() > TAG_BYTES {
            return Self::new(name, Terms::NONE);
        }
        let mut tag = [0; TAG_BYTES];
        tag[..name.len()].copy_from_slice(name.as_bytes());
        Self { tag, whole: None }
    }

    /// Another resource, under the same reservation.
    pub fn renamed(&self, name: &str) -> Self {
        Self::new(name, self.terms().clone())
    }

    /// Fetches the count that cloning or dropping this key changes.
    #[inline]
    pub fn prefetch(&self) {
        if let Some(whole) = &self.whole {
            prefetch_for_writing(Arc::as_ptr(whole).cast::<u8>().wrapping_sub(size_of::<[usize; 2]>()));
        }
    }

    /// As a number that sorts as a short name does.
    #[inline]
    fn rank(&self) -> u128 {
        u128::from_be_bytes(self.tag)
    }

    /// The name, for comparing.
    #[inline]
    pub fn name_bytes(&self) -> &[u8] {
        match &self.whole {
            Some(whole) => whole.0.as_bytes(),
            None => &self.tag[..TAG_BYTES - self.rank().trailing_zeros() as usize / 8],
        }
    }

    pub fn name(&self) -> &str {
        str::from_utf8(self.name_bytes()).expect("it was copied from text")
    }

    pub fn terms(&self) -> &Terms {
        static NONE: Terms = Terms::NONE;
        self.whole.as_ref().map_or(&NONE, |whole| &whole.1)
    }

    #[inline]
    pub fn has_name_of(&self, other: &Self) -> bool {
        match (&self.whole, &other.whole) {
            (None, None) => self.tag == other.tag,
            _ => self.name_bytes() == other.name_bytes(),
        }
    }

    #[inline(never)]
    fn cmp_in_full(&self, other: &Self) -> Ordering {
        (self.name_bytes(), self.terms()).cmp(&(other.name_bytes(), other.terms()))
    }
}

impl PartialEq for Key {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.tag == other.tag
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name_bytes(), self.terms()).hash(state);
    }
}

impl Ord for Key {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        match (&self.whole, &other.whole) {
            (None, None) => self.rank().cmp(&other.rank()),
            _ => self.cmp_in_full(other),
        }
    }
}

impl PartialOrd for Key {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
