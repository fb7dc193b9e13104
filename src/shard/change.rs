//! The arithmetic of a push, on the rows that one transaction has staged.
//!
//! Each stage is a loop of its own over all those rows. The rows of one loop overlap in the processor, and no vector is loaded while the
//! narrower stores that made it are still under way.

use super::push::{Action, Body};
use crate::kernel::optimizer::Operands;
use crate::kernel::precision::{Precision, Rounding};
use crate::kernel::scratch::{aligned, with_row};
use crate::kernel::{Kernels, Step};
use crate::protocol::redo_log::RedoLog;
use crate::protocol::redo_log::index::mix;

/// A row that has a record in the log.
pub(super) struct Staged {
    /// Its place in the frame.
    pub index: usize,
    /// The shard's count of updates, with this one. It seeds the rounding.
    pub updates: u64,
}

/// It is kept between pushes, so that they allocate nothing.
#[derive(Default)]
pub(super) struct Scratch {
    /// In the order of the log's records.
    pub staged: Vec<Staged>,
    /// What the frame says of each.
    values: Vec<f32>,
    /// One of those, while it is added up.
    sum: Vec<f32>,
    /// Half rows in `f32`.
    wide: Vec<f32>,
}

/// What is the same for all rows of a frame.
pub(super) struct Change<'a> {
    pub kernels: Kernels,
    pub action: Action,
    pub precision: Precision,
    pub step: Step,
    pub body: &'a Body<'a>,
}

impl Change<'_> {
    /// Changes the staged rows. Meanwhile it fetches those of `upcoming`, one for each.
    pub fn apply(&self, log: &mut RedoLog, scratch: &mut Scratch, upcoming: &[u32]) {
        let Scratch { staged, values, sum, wide } = scratch;
        let values = aligned(values, staged.len() * self.body.columns);
        self.kernels.vectorize(
            #[inline(always)]
            || {
                with_row(
                    self.body.columns,
                    sum,
                    #[inline(always)]
                    |sum| {
                        let mut upcoming = upcoming.iter();
                        for (row, staged) in values.chunks_exact_mut(sum.len().max(1)).zip(&*staged) {
                            if let Some(later) = upcoming.next() {
                                log.prefetch(*later);
                            }
                            self.body.values(staged.index, sum);
                            row.copy_from_slice(sum);
                        }
                    },
                )
            },
        );
        let shape = *log.store().shape();
        log.edit_all(|records| {
            let records = Records { floats: records, words: shape.columns, len: shape.record_floats() };
            self.update(records, values, staged, wide);
        });
    }

    fn update(&self, mut records: Records<'_>, values: &[f32], staged: &[Staged], wide: &mut Vec<f32>) {
        let (precision, columns) = (self.precision, self.body.columns.max(1));
        let each = values.chunks_exact(columns);
        match self.action {
            Action::State => {
                each.zip(records.iter()).for_each(|(values, (_, state))| state.copy_from_slice(values))
            }
            Action::Assign => self.kernels.vectorize(
                #[inline(always)]
                || {
                    for (values, (words, _)) in each.zip(records.iter()) {
                        precision.narrow(values, words, Rounding::Nearest);
                    }
                },
            ),
            _ if precision == Precision::F32 => {
                self.compute(
                    each.zip(records.iter())
                        .map(|(values, (words, state))| (values, &mut words[..columns], state)),
                );
            }
            _ => {
                let wide = aligned(wide, values.len());
                self.kernels.vectorize(
                    #[inline(always)]
                    || {
                        for (row, (words, _)) in wide.chunks_exact_mut(columns).zip(records.iter()) {
                            precision.widen(words, row);
                        }
                    },
                );
                let rows = each.zip(wide.chunks_exact_mut(columns));
                self.compute(
                    rows.zip(records.iter()).map(|((values, row), (_, state))| (values, row, state)),
                );
                self.kernels.vectorize(
                    #[inline(always)]
                    || {
                        for ((row, (words, _)), staged) in
                            wide.chunks_exact(columns).zip(records.iter()).zip(staged)
                        {
                            precision.narrow(row, words, Rounding::Stochastic(mix(staged.updates) as u32));
                        }
                    },
                );
            }
        }
    }

    fn compute<'a>(&self, rows: impl Iterator<Item = Operands<'a>>) {
        match self.action {
            Action::Gradient => self.kernels.step_rows(&self.step, rows),
            _ => rows.for_each(|(values, row, _)| self.kernels.axpy(1.0, values, row)),
        }
    }
}

/// The log's records, which are `len` floats each.
struct Records<'a> {
    floats: &'a mut [f32],
    /// How many of those are the stored row. The rest are its state.
    words: usize,
    len: usize,
}

impl Records<'_> {
    #[inline(always)]
    fn iter(&mut self) -> impl Iterator<Item = (&mut [f32], &mut [f32])> {
        let words = self.words;
        self.floats.chunks_exact_mut(self.len).map(move |record| record.split_at_mut(words))
    }
}
