//! Undo logs, which keep a checkpoint one cut while the shards go on.
//!
//! While the gate says that a saver is copying, a shard appends each row to a file before it first changes it, and then publishes the file's
//! length. The saver copies rows with no regard to the shards, reads the lengths, and puts the logged rows in place of its copies. The
//! release fence before a commit's rows are written pairs with the saver's acquire fence, so a copy that has any byte of that commit
//! comes with the longer log. A successor does not know what was logged, and logs rows again: the first record of a row counts.
//!
//! ```text
//!  a record:  | array: u32 | row: u32 | values | state |
//! ```

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::IntoBytes;

use super::shared::SharedState;
use crate::protocol::redo_log::gate::Phase;
use crate::protocol::redo_log::layout::ArrayShape;
use crate::protocol::redo_log::{RedoLog, Store};
use crate::sys::sync::fence;

const HEADER_WORDS: usize = 2;
/// How much of a log the saver reads at a time. It is more than any record.
const READ_WORDS: usize = 1 << 18;

/// A shard's side.
#[derive(Default)]
pub(super) struct UndoWriter(Option<Attempt>);

struct Attempt {
    phase: Phase,
    file: File,
    /// For each array, a bit for each row that is logged.
    logged: Vec<Vec<u64>>,
    records: Vec<f32>,
}

impl UndoWriter {
    /// Logs the staged rows as the table still has them, if a saver needs that.
    #[inline]
    pub fn preserve(&mut self, shared: &SharedState, log: &RedoLog) {
        let phase = shared.gate.copying();
        if phase.is_some() || self.0.is_some() {
            self.preserve_slowly(shared, log, phase);
        }
    }

    #[cold]
    fn preserve_slowly(&mut self, shared: &SharedState, log: &RedoLog, phase: Option<Phase>) {
        if let Some(over) = self.0.take_if(|attempt| Some(attempt.phase) != phase) {
            // Its saver may have died.
            let _ = over.file.set_len(0);
        }
        let Some(phase) = phase else { return };
        if let Err(cause) = self.append(shared, log, phase) {
            shared.gate.fail(phase, (cause.raw_os_error().unwrap_or(0) as u32) << 8 | log.shard() as u32);
        }
    }

    fn append(&mut self, shared: &SharedState, log: &RedoLog, phase: Phase) -> io::Result<()> {
        let Attempt { file, logged, records, .. } = match &mut self.0 {
            Some(attempt) => attempt,
            none => none.insert(Attempt {
                phase,
                file: crate::sys::file::open(&shared.segment.undo_log(log.shard()))?,
                logged: shared.arrays().map(|array| vec![0; array.shape().rows.div_ceil(64)]).collect(),
                records: Vec::new(),
            }),
        };
        let (store, ArrayShape { index, columns, state_columns, .. }) = (log.store(), *log.store().shape());
        records.clear();
        for &row in log.staged() {
            let (bits, bit) = (&mut logged[index][row as usize / 64], 1 << (row % 64));
            if std::mem::replace(bits, *bits | bit) & bit == 0 {
                records.extend([index as u32, row].map(f32::from_bits));
                let start = records.len();
                records.resize(start + columns + state_columns, 0.0);
                let (values, state) = records[start..].split_at_mut(columns);
                store.values().load(row as usize * columns, values);
                store.states().load(row as usize * state_columns, state);
            }
        }
        let length = shared.undo_length(log.shard());
        let start = length.load(Relaxed);
        file.write_all_at(records.as_bytes(), start)?;
        // Release: pairs with `UndoReader::catch_up`.
        length.store(start + records.as_bytes().len() as u64, Release);
        Ok(())
    }
}

/// The part of each row that a pass over an array copies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Half {
    Values,
    State,
}

/// The saver's side.
pub(super) struct UndoReader<'a> {
    shared: &'a SharedState,
    /// For each shard, its log and how much of it has been read.
    logs: Vec<(File, u64)>,
    /// For each array, and each batch of its rows, the records in order. A batch that is needed no more has none.
    pending: Vec<(ArrayShape, Vec<Option<Vec<f32>>>)>,
    buffer: Vec<f32>,
}

/// The rows in a batch of about 256 KiB.
fn batch_rows(shape: &ArrayShape) -> usize {
    (1_usize << 16).div_ceil(shape.record_floats())
}

impl<'a> UndoReader<'a> {
    /// In a segment of version 1 there are no logs, and the gate stays closed.
    pub fn create(shared: &'a SharedState) -> io::Result<Self> {
        let shards = if shared.segment.header().version >= 2 { shared.shards() } else { 0 };
        let logs = (0..shards).map(|shard| Ok((shared.segment.create_undo_log(shard)?, 0)));
        let mut pending = Vec::from_iter(shared.arrays().map(|array| (*array.shape(), Vec::new())));
        for shape in shared.members.iter().map(|member| member.store.shape()) {
            pending[shape.index].1 = vec![Some(Vec::new()); shape.rows.div_ceil(batch_rows(shape))];
        }
        Ok(Self { shared, logs: logs.collect::<io::Result<_>>()?, pending, buffer: Vec::new() })
    }

    /// While the shards are idle, and before the gate says that the copy has begun.
    pub fn reset(&self) {
        (0..self.logs.len()).for_each(|shard| self.shared.undo_length(shard).store(0, Relaxed));
    }

    /// Hands `visit` one half of each batch of rows, as it was at the cut. The last pass over an array frees its records.
    pub fn pass(
        &mut self,
        store: &Store,
        half: Half,
        is_last: bool,
        mut visit: impl FnMut(Range<usize>, &[f32]) -> io::Result<()>,
    ) -> io::Result<()> {
        let (shape, mut words) = (*store.shape(), Vec::new());
        let (floats, skipped, width) = match half {
            Half::Values => (store.values(), HEADER_WORDS, shape.columns),
            Half::State => (store.states(), HEADER_WORDS + shape.columns, shape.state_columns),
        };
        for (batch, first) in (0..shape.rows).step_by(batch_rows(&shape)).enumerate() {
            let rows = first..shape.rows.min(first + batch_rows(&shape));
            words.resize(rows.len() * width, 0.0);
            floats.load(first * width, &mut words);
            self.catch_up()?;
            let records = &mut self.pending[shape.index].1[batch];
            let each = records
                .iter()
                .flat_map(|records| records.rchunks_exact(HEADER_WORDS + shape.record_floats()));
            for record in each {
                let start = (record[1].to_bits() as usize - first) * width;
                words[start..][..width].copy_from_slice(&record[skipped..][..width]);
            }
            records.take_if(|_| is_last);
            visit(rows, &words)?;
        }
        Ok(())
    }

    fn catch_up(&mut self) -> io::Result<()> {
        // Pairs with the fence in `RedoLog::copy_out`.
        fence(Acquire);
        if let Some(detail) = self.shared.gate.failure() {
            let (shard, cause) = (detail & 0xff, io::Error::from_raw_os_error((detail >> 8) as i32));
            let folder = self.shared.segment.place().folder();
            return Err(io::Error::other(format!(
                "shard {shard} cannot keep the rows that change meanwhile in {folder:?}: {cause}"
            )));
        }
        let damaged = || io::Error::other("an undo log is damaged");
        for (shard, (file, read)) in self.logs.iter_mut().enumerate() {
            // Acquire: pairs with `UndoWriter::append`.
            let (length, before) = (self.shared.undo_length(shard).load(Acquire), *read);
            while *read < length {
                self.buffer.resize(READ_WORDS.min((length - *read) as usize / 4), 0.0);
                file.read_exact_at(self.buffer.as_mut_bytes(), *read)?;
                let mut rest = &self.buffer[..];
                while let [array, row, ..] = rest {
                    let (shape, batches) =
                        self.pending.get_mut(array.to_bits() as usize).ok_or_else(damaged)?;
                    let row =
                        Some(row.to_bits() as usize).filter(|row| *row < shape.rows).ok_or_else(damaged)?;
                    let Some(record) = rest.split_off(..HEADER_WORDS + shape.record_floats()) else { break };
                    if let Some(Some(records)) = batches.get_mut(row / batch_rows(shape)) {
                        records.extend_from_slice(record);
                    }
                }
                *read += Some(4 * (self.buffer.len() - rest.len()) as u64)
                    .filter(|used| *used > 0)
                    .ok_or_else(damaged)?;
            }
            let [from, to] = [before, *read].map(|offset| offset >> 20 << 20);
            if from < to {
                crate::sys::file::punch_hole(file, from, to - from);
            }
        }
        Ok(())
    }
}

impl Drop for UndoReader<'_> {
    fn drop(&mut self) {
        self.shared.gate.open();
        // An idle shard keeps its log open.
        self.logs.iter().for_each(|(file, _)| drop(file.set_len(0)));
        if !self.logs.is_empty() {
            self.shared.segment.remove_undo_logs();
        }
    }
}
