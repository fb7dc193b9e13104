//! What a checkpoint says of itself: its notes, and the names of its tensors.

use std::collections::HashMap;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::{Init, TableSpec};
use crate::kernel::Optimizer;
use crate::kernel::precision::Precision;

/// That of a plain table, which the first release reads.
pub(super) const PLAIN_VERSION: &str = "1";
pub(super) const VERSION: &str = "2";
pub(super) const VERSION_KEY: &str = "ringshard.checkpoint";
const SETTINGS: [&str; 6] = ["learning_rate", "momentum", "weight_decay", "beta1", "beta2", "epsilon"];

/// One of a table's tensors.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Keys,
    Stamps,
    Weight,
    State,
}

impl Part {
    pub const ALL: [Self; 4] = [Self::Keys, Self::Stamps, Self::Weight, Self::State];

    pub fn name(self, table: &str) -> String {
        let own = ["keys", "stamps", "weight", "optimizer.state"][self as usize];
        if table.is_empty() { own.into() } else { format!("{table}/{own}") }
    }

    /// Its type and shape, if a table with this many rows has it.
    pub fn form(self, spec: &TableSpec, rows: usize, optimizer: Optimizer) -> Option<(Dtype, Vec<usize>)> {
        let state_columns = optimizer.state_columns(spec.columns.min(1 << 32));
        match self {
            Self::Keys | Self::Stamps => spec.is_keyed.then(|| (Dtype::I64, vec![rows])),
            Self::Weight => Some((
                [Dtype::F32, Dtype::BF16, Dtype::F16][spec.precision as usize],
                vec![rows, spec.columns],
            )),
            Self::State => (state_columns > 0).then(|| (Dtype::F32, vec![rows, state_columns])),
        }
    }
}

/// A table in the note `tables`.
#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    rows: usize,
    columns: usize,
    precision: String,
    step: u64,
    keys: Option<Keys>,
}

#[derive(Serialize, Deserialize)]
struct Keys {
    init: (u32, [f32; 2]),
    seed: u64,
    admit_after: u8,
    evicts: bool,
}

pub(super) struct Manifest {
    pub optimizer: Optimizer,
    /// Each with Adam's count.
    pub tables: Vec<(TableSpec, u64)>,
    /// No shard had changed more rows. It keeps stamps in order, and the rounding's noise fresh.
    pub updates: u64,
}

impl Manifest {
    pub fn notes(&self) -> Vec<(&'static str, String)> {
        let values = self.optimizer.to_words().map(|word| format!("{:?}", f64::from_bits(word)));
        let mut notes = Vec::from_iter(SETTINGS.into_iter().zip(values.into_iter().skip(1)));
        notes.push(("optimizer", self.optimizer.name().into()));
        match &self.tables[..] {
            [(only, step)] if only.is_plain() => {
                notes.extend([(VERSION_KEY, PLAIN_VERSION.into()), ("step", step.to_string())])
            }
            tables => {
                let tables = serde_json::to_string(&Vec::from_iter(tables.iter().map(Entry::of)))
                    .expect("it is plain data");
                notes.extend([
                    (VERSION_KEY, VERSION.into()),
                    ("tables", tables),
                    ("updates", self.updates.to_string()),
                ])
            }
        }
        notes
    }

    /// `plain` is the table of version 1, whose notes do not give its shape.
    pub fn parse(notes: &HashMap<String, String>, plain: Option<TableSpec>) -> Option<Self> {
        let kinds = [Optimizer::sgd, Optimizer::adagrad, Optimizer::row_adagrad, Optimizer::adam]
            .map(|make| make(0.0));
        let mut words = kinds
            .into_iter()
            .find(|kind| notes.get("optimizer").is_some_and(|name| name == kind.name()))?
            .to_words();
        for (word, key) in words[1..].iter_mut().zip(SETTINGS) {
            *word = notes.get(key)?.parse::<f64>().ok()?.to_bits();
        }
        let optimizer = Optimizer::from_words(words)?;
        if let Some(spec) = plain {
            return Some(Self {
                optimizer,
                tables: vec![(spec, notes.get("step")?.parse().ok()?)],
                updates: 0,
            });
        }
        let entries: Vec<Entry> = serde_json::from_str(notes.get("tables")?).ok()?;
        let tables = entries.into_iter().map(Entry::table).collect::<Option<_>>()?;
        Some(Self { optimizer, tables, updates: notes.get("updates")?.parse().ok()? })
    }
}

impl Entry {
    fn of((spec, step): &(TableSpec, u64)) -> Self {
        let &TableSpec { rows, columns, seed, admit_after, evicts, .. } = spec;
        let keys = spec.is_keyed.then(|| Keys { init: spec.init.to_parts(), seed, admit_after, evicts });
        Self {
            name: spec.name.clone(),
            rows,
            columns,
            precision: spec.precision.name().into(),
            step: *step,
            keys,
        }
    }

    fn table(self) -> Option<(TableSpec, u64)> {
        let spec = match self.keys {
            Some(Keys { init: (code, values), seed, admit_after, evicts }) => {
                TableSpec::keyed(self.rows, self.columns)
                    .init(Init::from_parts(code, values)?)
                    .seed(seed)
                    .admit_after(admit_after)
                    .evict(evicts)
            }
            None => TableSpec::new(self.rows, self.columns),
        };
        let precision = Precision::ALL.into_iter().find(|known| known.name() == self.precision)?;
        Some((spec.name(self.name).precision(precision), self.step))
    }
}
