//! One handle's view of the peers at the other end: who is there, who left, and who died.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::Segment;
use super::layout::{MEMBERSHIP, State, Status, slot};
use crate::sys::Word;
use crate::{Error, PeerInfo, Result};

/// Which comings and goings are news.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Since {
    /// Those from now on.
    Now,
    /// Every visit, and every death that no such watch has reported yet.
    Creation,
}

struct Seen {
    state: State,
    deaths_reported: u32,
    /// The generation of a peer that had gone before the watch began.
    old_generation: u32,
}

pub(crate) struct Watch {
    segment: Arc<Segment>,
    slots: Range<usize>,
    since: Since,
    membership: Word,
    membership_seen: u64,
    /// For each slot, as of the last census; so are the fields below.
    seen: Vec<Seen>,
    present: usize,
    visited: bool,
    unreported: Option<usize>,
    removed: bool,
}

impl Watch {
    pub fn new(segment: &Arc<Segment>, slots: Range<usize>, since: Since) -> Result<Self> {
        segment.probe(&slots)?;
        let baseline = |slot| {
            let state = segment.state(slot);
            let (deaths_reported, old_generation) = match since {
                Since::Now => (state.deaths(), if state.is_present() { 0 } else { state.generation() }),
                Since::Creation => (segment.slot_word(slot, slot::DEATHS_REPORTED).load(Relaxed) as u32, 0),
            };
            Seen { state, deaths_reported, old_generation }
        };
        let mut watch = Self {
            seen: slots.clone().map(baseline).collect(),
            membership: segment.region.word(MEMBERSHIP),
            segment: segment.clone(),
            slots,
            since,
            membership_seen: 0,
            present: 0,
            visited: false,
            unreported: None,
            removed: false,
        };
        watch.census();
        Ok(watch)
    }

    /// Whether anything has happened since the last census.
    #[inline(always)]
    pub fn is_stale(&self) -> bool {
        self.membership.load(Relaxed) != self.membership_seen
    }

    pub fn update(&mut self, probe: bool) -> Result<()> {
        if probe {
            return self.probe();
        }
        self.refresh();
        Ok(())
    }

    /// Catches up with the peer table, if anything has happened. Returns whether it had.
    #[inline]
    pub fn refresh(&mut self) -> bool {
        let changed = self.is_stale();
        if changed {
            self.census();
        }
        changed
    }

    /// Asks the kernel who is alive, and whether the file still has its name.
    pub fn probe(&mut self) -> Result<()> {
        self.segment.probe(&self.slots)?;
        self.census();
        // Peers that have met go on without the name, until newcomers use it for another file.
        self.removed =
            self.segment.is_unlinked() && (self.present == 0 || self.segment.place.path().exists());
        Ok(())
    }

    fn census(&mut self) {
        // Acquire: pairs with `Segment::announce`. It is read first, so that a later change is not overlooked.
        self.membership_seen = self.membership.load(Acquire);
        (self.present, self.unreported) = (0, None);
        for (slot, seen) in self.segment.used(&self.slots).zip(&mut self.seen) {
            seen.state = self.segment.state(slot);
            self.present += usize::from(seen.state.is_present());
            self.visited |= seen.state.generation() != seen.old_generation;
            if seen.state.deaths() != seen.deaths_reported {
                self.unreported = Some(slot);
            }
        }
    }

    /// Each slot that has ever been taken, with its state at the last census.
    pub fn states(&self) -> impl Iterator<Item = (usize, State)> {
        let states = self.segment.used(&self.slots).zip(&self.seen).map(|(slot, seen)| (slot, seen.state));
        states.filter(|(_, state)| state.status() != Status::Unused)
    }

    pub fn present(&self) -> usize {
        self.present
    }

    /// Whether some peer has been here, and none is left.
    #[inline]
    pub fn is_deserted(&self) -> bool {
        // A census reads one slot at a time. It can miss a newcomer, and then see the last old peer
        // gone. The newcomer has changed the membership by then.
        self.visited && self.present == 0 && !self.is_stale()
    }

    /// The slot whose death [`report`](Self::report) would tell next.
    pub fn unreported(&self) -> Option<usize> {
        self.unreported
    }

    /// Fails once for each death, and for as long as the segment is cut off from its name.
    pub fn report(&mut self) -> Result<()> {
        if let Some(slot) = self.unreported {
            let seen = &mut self.seen[slot - self.slots.start];
            seen.deaths_reported = seen.state.deaths();
            if self.since == Since::Creation {
                self.segment
                    .slot_word(slot, slot::DEATHS_REPORTED)
                    .store(seen.deaths_reported.into(), Relaxed);
            }
            // No new census: the caller has drained what was committed before this one only.
            let is_news = |seen: &Seen| seen.state.deaths() != seen.deaths_reported;
            self.unreported = self.seen.iter().position(is_news).map(|index| self.slots.start + index);
            return Err(Error::PeerDied(Box::new(self.segment.describe_dead(slot))));
        }
        self.check_named()
    }

    /// Fails for as long as the one watched peer has closed or died, and has no successor.
    pub fn require_peer(&self) -> Result<()> {
        match self.states().next().map(|(slot, state)| (slot, state.status())) {
            Some((slot, Status::Dead | Status::Buried)) => {
                Err(Error::PeerDied(Box::new(self.segment.describe_dead(slot))))
            }
            Some((_, Status::Closed)) => Err(Error::Closed),
            _ => Ok(()),
        }
    }

    pub fn check_named(&self) -> Result<()> {
        if self.removed { Err(self.segment.removed()) } else { Ok(()) }
    }

    /// The peers that are alive now.
    pub fn peers(&self) -> Vec<PeerInfo> {
        // If the kernel cannot be asked, the table's last word stands.
        let _ = self.segment.probe(&self.slots);
        let present = self.segment.used(&self.slots).filter(|&slot| self.segment.state(slot).is_present());
        present.map(|slot| self.segment.describe(slot)).collect()
    }
}
