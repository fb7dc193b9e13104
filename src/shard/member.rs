//! One table of a served segment: its rows, and if it is keyed, how keys lead to them.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute, transmute_mut};

use super::TableSpec;
use super::layout::{ArrayLayout, KEY_WORDS, Served, TableLayout, count_keys};
use crate::protocol::redo_log::Store;
use crate::protocol::redo_log::index::{Hashed, KeyIndex};
use crate::protocol::redo_log::layout as log;
use crate::sys::Region;

/// Stands for the row of a key that has none.
pub(super) const NO_ROW: u32 = u32::MAX;
/// While a key is looked up, the bucket of the one this many places on is fetched.
const LOOKAHEAD: usize = 16;

/// What follows a keyed row's values.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Label {
    pub key: u64,
    /// The shard's count of updates when the row was last changed, or zero if the row is free.
    pub stamp: u64,
}

impl Label {
    /// Of a whole row.
    #[inline(always)]
    pub fn of(words: &[f32]) -> Self {
        transmute!(*words.last_chunk::<KEY_WORDS>().expect("a keyed row has a label"))
    }

    #[inline(always)]
    pub fn write(self, words: &mut [f32]) {
        *words.last_chunk_mut::<KEY_WORDS>().expect("a keyed row has a label") = transmute!(self);
    }

    #[inline(always)]
    pub fn is_for(self, key: u64) -> bool {
        self.key == key && self.stamp != 0
    }
}

#[derive(Clone)]
pub(super) struct Member {
    pub spec: TableSpec,
    pub store: Store,
    /// Without keys it is empty.
    pub index: KeyIndex,
    pub keys_per_shard: usize,
    pub sightings: Option<Store>,
}

impl Member {
    pub fn new(spec: &TableSpec, table: &TableLayout, layout: &Served, region: &Region) -> Self {
        let part = |(offset, bytes)| region.part(offset, bytes);
        let store = |array: ArrayLayout| {
            Store::new(
                layout.log,
                array.shape,
                [layout.versions, layout.logs, array.values, array.states].map(part),
            )
        };
        Self {
            spec: spec.clone(),
            store: store(table.rows),
            index: KeyIndex::new(part(table.index), layout.log.shards),
            keys_per_shard: table.keys_per_shard,
            sightings: table.sightings.map(store),
        }
    }

    #[inline(always)]
    pub fn shards(&self) -> usize {
        self.store.log().shards
    }

    #[inline(always)]
    pub fn hash(&self, key: u64) -> Hashed {
        Hashed::new(key, self.shards())
    }

    #[inline(always)]
    pub fn owner(&self, id: u64) -> usize {
        if self.spec.is_keyed { self.hash(id).shard } else { log::owner(id as u32, self.shards()) }
    }

    #[inline(always)]
    fn has_row(&self, row: u32) -> bool {
        (row as usize) < self.store.shape().rows
    }

    /// A row's label, outside the seqlock: for its shard, or for anyone while that is idle.
    #[inline(always)]
    pub fn label(&self, row: u32) -> Label {
        let mut label = Label::default();
        let words: &mut [f32; KEY_WORDS] = transmute_mut!(&mut label);
        self.store.values().load(self.label_start(row), words);
        label
    }

    #[inline(always)]
    pub fn label_start(&self, row: u32) -> usize {
        (row as usize + 1) * self.store.shape().columns - KEY_WORDS
    }

    /// How many keys a shard holds. They have its first rows.
    pub fn keys_in(&self, shard: usize) -> usize {
        let is_taken = |row| Ok::<_, std::convert::Infallible>(self.label(row).stamp != 0);
        let Ok(count) = count_keys(self.keys_per_shard, shard, self.shards(), is_taken);
        count
    }

    /// Replaces `rows` with where each id is likely to be. The ids of a table without keys must be in range.
    pub fn locate(&self, count: usize, id: impl Fn(usize) -> u64, rows: &mut Vec<u32>) {
        rows.clear();
        if !self.spec.is_keyed {
            return rows.extend((0..count).map(|index| id(index) as u32));
        }
        let mut hashes = [self.hash(0); LOOKAHEAD];
        for index in 0..count + LOOKAHEAD {
            let hash = &mut hashes[index % LOOKAHEAD];
            if index >= LOOKAHEAD {
                rows.push(self.index.find(*hash, |row| self.has_row(row)).unwrap_or(NO_ROW));
            }
            if index < count {
                *hash = self.hash(id(index));
                self.index.prefetch(*hash);
            }
        }
    }

    /// Copies out an id's words, whole. `row` is from [`locate`](Self::locate). Returns its true row, or [`NO_ROW`]
    /// with the key's first values.
    #[inline(always)]
    pub fn read(&self, id: u64, row: u32, words: &mut [f32]) -> u32 {
        if row != NO_ROW {
            self.store.read(row, words);
            if !self.spec.is_keyed || Label::of(words).is_for(id) {
                return row;
            }
        }
        self.read_elsewhere(id, row, words)
    }

    fn read_elsewhere(&self, key: u64, tried: u32, words: &mut [f32]) -> u32 {
        let is_it = |row| {
            self.has_row(row) && {
                self.store.read(row, words);
                Label::of(words).is_for(key)
            }
        };
        let found = if tried == NO_ROW { None } else { self.index.find(self.hash(key), is_it) };
        found.unwrap_or_else(|| {
            self.spec.write_first_values(key, words);
            NO_ROW
        })
    }
}
