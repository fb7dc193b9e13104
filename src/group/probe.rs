//! Asking whether a rank is alive while the group's handle is busy on another thread.

use std::sync::Arc;

use super::Group;
use super::layout::title;
use crate::segment::Segment;
use crate::segment::layout::Status;
use crate::{Error, PeerInfo, Result};

/// Tells whether the ranks of a group, as they were when this was made, are still there.
#[allow(missing_debug_implementations)]
pub struct LivenessProbe {
    segment: Arc<Segment>,
    /// Each rank's slot and id.
    ranks: Vec<(usize, String)>,
}

#[doc(hidden)]
impl Group {
    pub fn liveness_probe(&self) -> LivenessProbe {
        let ranks = self.members.slots.iter().copied().zip(self.members.ids.clone()).collect();
        LivenessProbe { segment: self.members.segment.clone(), ranks }
    }
}

impl LivenessProbe {
    /// Fails with [`Error::PeerDied`] or [`Error::PeerLeft`] if `rank` has gone.
    pub fn check(&self, rank: usize) -> Result<()> {
        let (slot, id) =
            self.ranks.get(rank).ok_or_else(|| Error::Invalid(format!("there is no rank {rank}")))?;
        self.segment.probe(&(*slot..slot + 1))?;
        let peer = || {
            Box::new(PeerInfo {
                role: title(rank, Some(id)),
                rank: Some(rank),
                ..self.segment.describe(*slot)
            })
        };
        match self.segment.state(*slot).status() {
            Status::Dead | Status::Replaced => Err(Error::PeerDied(peer())),
            Status::Closed => Err(Error::PeerLeft {
                message: format!("{} has left {}", peer(), self.segment.place()),
                peer: peer(),
            }),
            _ => Ok(()),
        }
    }
}
