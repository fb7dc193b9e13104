//! Saves a segment's tables as safetensors.

use std::cmp::Reverse;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use safetensors::Dtype;
use zerocopy::IntoBytes;

use super::Table;
use super::cut::Cut;
use super::manifest::{Manifest, Part};
use super::member::Member;
use super::shared::SharedState;
use super::undo::{Half, UndoReader};
use crate::files::tensors::{self, Checksummed};
use crate::files::{Destination, batches};
use crate::protocol::redo_log::layout::{owner, rank};
use crate::{Error, Result};

/// What a checkpoint has besides its rows.
struct Contents {
    manifest: Manifest,
    /// For each table, how many keys each shard holds. Without keys it is empty.
    keys: Vec<Vec<usize>>,
}

struct Tensor {
    table: usize,
    part: Part,
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Contents {
    /// The widest types come first, so that each tensor is aligned.
    fn tensors(&self, has_state: bool) -> Vec<Tensor> {
        let mut tensors = Vec::new();
        for (table, ((spec, _), keys)) in self.manifest.tables.iter().zip(&self.keys).enumerate() {
            let rows = if spec.is_keyed { keys.iter().sum() } else { spec.rows };
            for part in Part::ALL.into_iter().filter(|part| has_state || *part != Part::State) {
                let form = part.form(spec, rows, self.manifest.optimizer);
                tensors.extend(form.map(|(dtype, shape)| Tensor {
                    table,
                    part,
                    name: part.name(&spec.name),
                    dtype,
                    shape,
                }));
            }
        }
        tensors.sort_by_key(|tensor| Reverse(tensor.dtype.bitsize()));
        tensors
    }
}

impl Table {
    /// Writes a checkpoint: a safetensors file with the tensor `weight`, and the optimizer with its state. It replaces
    /// an earlier file in one step, once it is on disk.
    ///
    /// Workers may go on pushing. Every push that has returned is in it, and none is in it in part. New pushes wait only for those in progress to be
    /// applied. It fails if a stopped peer holds it up for 30 s, and names that peer.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let destination = Self::destination(path)?;
        let (cut, contents) = match &self.shared {
            Some(shared) => {
                Cut::take(shared, || self.contents(Some(shared))).map(|(cut, found)| (Some(cut), found))?
            }
            None => (None, self.contents(None)),
        };
        destination.write(|file| {
            let mut out = BufWriter::with_capacity(256 << 10, Checksummed::new(file));
            let tensors = contents.tensors(cut.is_some());
            let listed = tensors.iter().map(|tensor| (tensor.name.as_str(), tensor.dtype, &tensor.shape[..]));
            tensors::write_header(
                &mut out,
                &contents.manifest.notes(),
                &Vec::from_iter(listed.chain([tensors::CHECKSUM])),
            )?;
            match cut.zip(self.shared.as_ref()) {
                Some((mut cut, shared)) => tensors.iter().enumerate().try_for_each(|(index, tensor)| {
                    let is_last = tensors[index + 1..].iter().all(|later| later.table != tensor.table);
                    let (member, keys) = (&shared.members[tensor.table], &contents.keys[tensor.table]);
                    copy(&mut cut.undo, member, keys, tensor.part, is_last, &mut out)
                })?,
                None => self.copy_in_place(&mut out)?,
            }
            out.into_inner()?.finish()
        })
    }

    /// Checks that [`save`](Self::save) could write to `path`.
    pub fn destination(path: impl AsRef<Path>) -> Result<Destination> {
        let path = path.as_ref();
        if path.extension().is_some_and(|extension| extension == "npy") {
            return Err(Error::Invalid(format!(
                "cannot save to {path:?}: a checkpoint is not in NumPy's format\n  end its name with .safetensors"
            )));
        }
        Destination::new(path)
    }

    fn contents(&self, shared: Option<&SharedState>) -> Contents {
        let Some(shared) = shared else {
            let tables = vec![(self.shape.first().clone(), 0)];
            return Contents {
                manifest: Manifest { optimizer: self.optimizer(), tables, updates: 0 },
                keys: vec![Vec::new()],
            };
        };
        let tables = shared.members.iter().map(|member| (member.spec.clone(), shared.step(member))).collect();
        let updates = (0..self.shards()).map(|shard| shared.shard_state(shard).updates).max().unwrap_or(0);
        let keys = |member: &Member| {
            (0..self.shards()).filter(|_| member.spec.is_keyed).map(|shard| member.keys_in(shard)).collect()
        };
        Contents {
            manifest: Manifest { optimizer: self.optimizer(), tables, updates },
            keys: shared.members.iter().map(keys).collect(),
        }
    }

    /// For a table that is not served.
    fn copy_in_place(&self, out: &mut impl Write) -> io::Result<()> {
        let mut batch = Vec::new();
        batches(self.rows(), self.columns()).try_for_each(|rows| {
            batch.resize(rows.len() * self.columns(), 0.0);
            self.pull(&Vec::from_iter(rows.map(|row| row as u32)), &mut batch).map_err(io::Error::other)?;
            out.write_all(batch.as_bytes())
        })
    }
}

/// Writes one tensor as it was at the cut. `keys` says which rows were taken then.
fn copy(
    undo: &mut UndoReader<'_>,
    member: &Member,
    keys: &[usize],
    part: Part,
    is_last: bool,
    out: &mut impl Write,
) -> io::Result<()> {
    let (spec, shards, label) = (&member.spec, member.shards(), 4 * member.spec.value_words());
    let (half, bytes) = match part {
        Part::Keys => (Half::Values, label..label + 8),
        Part::Stamps => (Half::Values, label + 8..label + 16),
        Part::Weight => (Half::Values, 0..spec.columns * spec.precision.bytes()),
        Part::State => (Half::State, 0..4 * member.store.shape().state_columns),
    };
    let is_taken = |row: usize| {
        keys.get(owner(row as u32, shards)).is_none_or(|count| rank(row as u32, shards) < *count)
    };
    undo.pass(&member.store, half, is_last, |rows, words| {
        let each = words.as_bytes().chunks_exact(4 * words.len() / rows.len());
        rows.zip(each)
            .filter(|(row, _)| is_taken(*row))
            .try_for_each(|(_, row)| out.write_all(&row[bytes.clone()]))
    })
}
