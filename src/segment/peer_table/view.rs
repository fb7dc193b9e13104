//! One handle's private copy of a range of the table, and the deaths that it has yet to report.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::PeerTable;
use crate::segment::layout::{State, Status, slot};

/// Which comings and goings are news.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Since {
    /// Those from now on.
    Now,
    /// Every visit, and every death that no such view has reported yet.
    Creation,
}

struct Seen {
    state: State,
    deaths_reported: u32,
    /// The generation of a peer that had gone before the view was made.
    old_generation: u32,
}

impl Seen {
    fn has_unreported_death(&self) -> bool {
        self.state.deaths() != self.deaths_reported
    }
}

pub(crate) struct View {
    table: PeerTable,
    slots: Range<usize>,
    since: Since,
    /// The table's count of changes as of the last scan; so are the fields below.
    changes: u64,
    seen: Vec<Seen>,
    present: usize,
    was_visited: bool,
    unreported: Option<usize>,
}

impl View {
    pub fn new(table: &PeerTable, slots: Range<usize>, since: Since) -> Self {
        let baseline = |slot| {
            let state = table.state(slot);
            let (deaths_reported, old_generation) = match since {
                Since::Now if state.is_present() => (state.deaths(), 0),
                Since::Now => (state.deaths(), state.generation()),
                Since::Creation => (table.word(slot, slot::DEATHS_REPORTED).load(Relaxed) as u32, 0),
            };
            Seen { state, deaths_reported, old_generation }
        };
        let mut view = Self {
            table: table.clone(),
            seen: slots.clone().map(baseline).collect(),
            slots,
            since,
            changes: 0,
            present: 0,
            was_visited: false,
            unreported: None,
        };
        view.scan();
        view
    }

    pub fn slots(&self) -> &Range<usize> {
        &self.slots
    }

    /// Whether anything has happened since the last scan.
    #[inline(always)]
    pub fn is_stale(&self) -> bool {
        self.table.has_changed_since(self.changes)
    }

    /// Scans, if anything has happened. Returns whether it had.
    #[inline]
    pub fn refresh(&mut self) -> bool {
        let is_stale = self.is_stale();
        if is_stale {
            self.scan();
        }
        is_stale
    }

    /// Copies each slot's state.
    pub fn scan(&mut self) {
        // The count is read first, so that a change during the scan leaves the view stale.
        self.changes = self.table.changes();
        self.present = 0;
        self.unreported = None;
        for (slot, seen) in self.table.used(&self.slots).zip(&mut self.seen) {
            seen.state = self.table.state(slot);
            self.present += usize::from(seen.state.is_present());
            self.was_visited |= seen.state.generation() != seen.old_generation;
            if seen.has_unreported_death() {
                self.unreported = Some(slot);
            }
        }
    }

    /// Each slot that has ever been taken, with its state at the last scan.
    pub fn states(&self) -> impl Iterator<Item = (usize, State)> {
        let states = self.table.used(&self.slots).zip(&self.seen).map(|(slot, seen)| (slot, seen.state));
        states.filter(|(_, state)| state.status() != Status::Unused)
    }

    pub fn present(&self) -> usize {
        self.present
    }

    /// Whether some peer has been here, and none is left.
    #[inline]
    pub fn is_deserted(&self) -> bool {
        // A scan reads one slot at a time. It can miss a newcomer, and then see the last old peer
        // gone. The newcomer has raised the count of changes by then.
        self.was_visited && self.present == 0 && !self.is_stale()
    }

    /// The slot that [`take_death`](Self::take_death) would give.
    pub fn unreported(&self) -> Option<usize> {
        self.unreported
    }

    /// A slot whose death has not been reported, and now counts as reported.
    pub fn take_death(&mut self) -> Option<usize> {
        let slot = self.unreported?;
        let seen = &mut self.seen[slot - self.slots.start];
        seen.deaths_reported = seen.state.deaths();
        if self.since == Since::Creation {
            self.table.word(slot, slot::DEATHS_REPORTED).store(seen.deaths_reported.into(), Relaxed);
        }
        // No new scan: the caller has drained only what was committed before the last one.
        self.unreported =
            self.seen.iter().position(Seen::has_unreported_death).map(|index| self.slots.start + index);
        Some(slot)
    }
}
