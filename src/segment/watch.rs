//! One handle's watch on the peers at the other end: its view of the peer table, kept true by asking the kernel, and
//! the errors that follow from it.

use std::collections::HashSet;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use super::Segment;
use super::layout::Status;
use super::peer_table::{Since, View};
use crate::wait::Poll;
use crate::{Error, PeerInfo, PeerState, Result};

pub(crate) struct Watch {
    view: View,
    segment: Arc<Segment>,
    is_removed: bool,
}

impl Deref for Watch {
    type Target = View;

    #[inline(always)]
    fn deref(&self) -> &View {
        &self.view
    }
}

impl DerefMut for Watch {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut View {
        &mut self.view
    }
}

impl Watch {
    pub fn new(segment: &Arc<Segment>, slots: Range<usize>, since: Since) -> Result<Self> {
        segment.probe(&slots)?;
        Ok(Self {
            view: View::new(&segment.peers, slots, since),
            segment: segment.clone(),
            is_removed: false,
        })
    }

    /// Catches up with the peer table. A probe also finds out whether the file still has its name.
    pub fn update(&mut self, poll: Poll) -> Result<()> {
        if poll == Poll::Probe {
            self.segment.probe_unless_monitored(self.view.slots())?;
            self.scan();
        } else {
            self.view.refresh();
        }
        Ok(())
    }

    /// Asks the kernel now who is alive, and whether the file still has its name.
    pub fn probe(&mut self) -> Result<()> {
        self.segment.probe(self.view.slots())?;
        self.scan();
        Ok(())
    }

    fn scan(&mut self) {
        self.view.scan();
        // Peers that have met go on without the name, until newcomers use it for another file.
        self.is_removed =
            self.segment.is_unlinked() && (self.view.present() == 0 || self.segment.place.path().exists());
    }

    /// Fails once for each death, and for as long as the segment is cut off from its name.
    pub fn report(&mut self) -> Result<()> {
        match self.view.take_death() {
            Some(slot) => Err(Error::PeerDied(Box::new(self.segment.describe_dead(slot)))),
            None => self.check_named(),
        }
    }

    /// Fails for as long as the one watched peer has closed or died, and has no successor.
    pub fn require_peer(&self) -> Result<()> {
        match self.states().next().map(|(slot, state)| (slot, state.status())) {
            Some((slot, Status::Dead | Status::Replaced)) => {
                Err(Error::PeerDied(Box::new(self.segment.describe_dead(slot))))
            }
            Some((_, Status::Closed)) => Err(Error::Closed),
            _ => Ok(()),
        }
    }

    pub fn check_named(&self) -> Result<()> {
        if self.is_removed { Err(self.segment.removed()) } else { Ok(()) }
    }

    /// How many peers are alive, and the likeliest to hold up a wait: a stopped one, or else the first. Every timeout
    /// comes here, so it asks about each process once, however many slots that has.
    pub fn suspect(&self) -> Option<(usize, PeerInfo)> {
        // If the kernel cannot be asked, the table's last word stands.
        let _ = self.segment.probe_unless_monitored(self.slots());
        let present: Vec<_> = self.present_slots().collect();
        let mut seen = HashSet::new();
        let is_stopped = |&slot: &usize| {
            let identity = self.segment.peers.identity(slot);
            seen.insert((identity.pid_namespace, identity.pid))
                && self.segment.describe(slot).state == PeerState::Stopped
        };
        let slot = present.iter().copied().find(is_stopped).or(present.first().copied())?;
        Some((present.len(), self.segment.describe(slot)))
    }

    fn present_slots(&self) -> impl Iterator<Item = usize> {
        self.segment.used(self.slots()).filter(|&slot| self.segment.state(slot).is_present())
    }

    /// The peers that are alive now.
    pub fn peers(&self) -> Vec<PeerInfo> {
        // If the kernel cannot be asked, the table's last word stands.
        let _ = self.segment.probe(self.slots());
        self.present_slots().map(|slot| self.segment.describe(slot)).collect()
    }
}
