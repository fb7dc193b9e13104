//! What one table of a segment is, and how that is stored.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Init;
use crate::kernel::precision::{Precision, Rounding};
use crate::protocol::redo_log::index::mix;

pub(crate) const MAX_NAME_BYTES: usize = 200;

/// One table's shape and kind, for [`TableBuilder::create_from`](super::TableBuilder::create_from).
///
/// ```
/// use ringshard::shard::{Precision, Table, TableSpec};
///
/// let users = TableSpec::keyed(100_000, 32).name("users").evict(true);
/// let countries = TableSpec::new(250, 8).name("countries").precision(Precision::Bf16);
/// let collection = Table::named("doc-spec").create_from(&[users, countries])?;
/// assert_eq!(collection.tables()[1].columns, 8);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct TableSpec {
    /// Its name in a collection: up to 200 bytes. A table that has its segment to itself needs none.
    pub name: String,
    /// Its rows, or the keys that it can hold.
    pub rows: usize,
    /// The values in a row.
    pub columns: usize,
    /// How they are stored.
    pub precision: Precision,
    /// What a new row holds. Only a keyed table remembers this and the seed.
    pub init: Init,
    /// The seed for that.
    pub seed: u64,
    /// Whether its ids are any 64-bit keys.
    pub is_keyed: bool,
    /// In how many pushes a new key must come before it gets a row.
    pub admit_after: u8,
    /// Whether a new key takes a cold row's place when the table is full.
    pub evicts: bool,
}

impl TableSpec {
    /// A table whose ids run from 0 to below `rows`. It has zeros in `f32`, and the seed 1.
    pub fn new(rows: usize, columns: usize) -> Self {
        Self {
            name: String::new(),
            rows,
            columns,
            precision: Precision::F32,
            init: Init::Zeros,
            seed: 1,
            is_keyed: false,
            admit_after: 1,
            evicts: false,
        }
    }

    /// A table that holds `capacity` keys of 64 bits, or with several shards a few more. A key gets its row at its first
    /// update. Until then it has a value that depends only on the seed and the key.
    pub fn keyed(capacity: usize, columns: usize) -> Self {
        Self { is_keyed: true, ..Self::new(capacity, columns) }
    }

    /// Sets the name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Sets how the values are stored.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets what a new row holds.
    pub fn init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// Sets the seed for [`init`](Self::init).
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// For a keyed table: drops a new key's updates until it has come in this many pushes. An assignment admits it at
    /// once. About eight times as many keys as the capacity are counted, and a checkpoint does not keep the counts.
    pub fn admit_after(self, pushes: u8) -> Self {
        Self { admit_after: pushes, ..self }
    }

    /// For a keyed table: when it is full, a new key replaces whichever of 16 sampled rows was updated longest ago, and
    /// that row's optimizer state. Otherwise its update is dropped, and its worker's next call fails.
    pub fn evict(self, yes: bool) -> Self {
        Self { evicts: yes, ..self }
    }

    /// Whether the first release could have made it.
    pub(crate) fn is_plain(&self) -> bool {
        self.name.is_empty() && !self.is_keyed && self.precision == Precision::F32
    }

    /// Without what a segment does not remember, or what an existing one keeps.
    pub(super) fn without_init(&self) -> Self {
        self.clone().init(Init::Zeros).seed(1)
    }

    /// The 32-bit words of a row's values.
    #[inline(always)]
    pub(crate) fn value_words(&self) -> usize {
        self.precision.words(self.columns)
    }

    /// Writes the values that a key has before its first update.
    pub(super) fn write_first_values(&self, key: u64, words: &mut [f32]) {
        const STEP: usize = 64;
        let (mut fill, mut values) = (self.init.filler(mix(self.seed) ^ key), [0.0; STEP]);
        for start in (0..self.columns).step_by(STEP) {
            let values = &mut values[..STEP.min(self.columns - start)];
            fill(values);
            self.precision.narrow(values, &mut words[self.precision.words(start)..], Rounding::Nearest);
        }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        if self.name.len() > MAX_NAME_BYTES || self.name.contains(char::is_control) {
            Err(format!(
                "a table's name has up to {MAX_NAME_BYTES} bytes and no control character, unlike {:?}",
                self.name
            ))
        } else if self.admit_after == 0 {
            Err("a key is admitted after 1 to 255 pushes, not 0".into())
        } else if !self.is_keyed && (self.evicts || self.admit_after > 1) {
            Err("only a keyed table admits and evicts".into())
        } else {
            self.init.check().map_err(|error| error.to_string())
        }
    }

    /// How an error speaks of it.
    pub(super) fn title(&self) -> String {
        if self.name.is_empty() { "a table".into() } else { format!("the table {:?}", self.name) }
    }
}

impl fmt::Display for TableSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.name.is_empty() {
            write!(f, "{:?}: ", self.name)?;
        }
        write!(f, "{} {} of {}", self.rows, if self.is_keyed { "keys" } else { "rows" }, self.columns)?;
        if self.precision != Precision::F32 {
            write!(f, " {}", self.precision.name())?;
        }
        if self.admit_after > 1 {
            write!(f, ", admitted after {}", self.admit_after)?;
        }
        f.write_str(if self.evicts { ", evicting" } else { "" })
    }
}

/// A [`TableSpec`] in a segment.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct Descriptor {
    rows: u64,
    columns: u64,
    seed: u64,
    precision: u32,
    is_keyed: u32,
    admit_after: u32,
    evicts: u32,
    init: u32,
    init_values: [f32; 2],
    name_bytes: u32,
    name: [u8; MAX_NAME_BYTES],
}

const _: () = assert!(size_of::<Descriptor>() == 256);

impl Descriptor {
    pub fn of(spec: &TableSpec) -> Self {
        let (mut name, (init, init_values)) = ([0; MAX_NAME_BYTES], spec.init.to_parts());
        name[..spec.name.len()].copy_from_slice(spec.name.as_bytes());
        Self {
            rows: spec.rows as u64,
            columns: spec.columns as u64,
            seed: spec.seed,
            precision: spec.precision as u32,
            is_keyed: spec.is_keyed.into(),
            admit_after: spec.admit_after.into(),
            evicts: spec.evicts.into(),
            init,
            init_values,
            name_bytes: spec.name.len() as u32,
            name,
        }
    }

    pub fn spec(&self) -> Option<TableSpec> {
        Some(TableSpec {
            name: str::from_utf8(self.name.get(..self.name_bytes as usize)?).ok()?.into(),
            rows: self.rows as usize,
            columns: self.columns as usize,
            precision: *Precision::ALL.get(self.precision as usize)?,
            init: Init::from_parts(self.init, self.init_values)?,
            seed: self.seed,
            is_keyed: self.is_keyed != 0,
            admit_after: self.admit_after.try_into().ok()?,
            evicts: self.evicts != 0,
        })
    }
}
