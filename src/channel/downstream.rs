//! What a sender knows of the other end, and when that makes waiting for room pointless.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::member::{Channel, Member};
use super::rings::{broadcast_control, hold};
use crate::segment::layout::Status;
use crate::segment::{Kind, Watch};
use crate::wait::{Poll, expect_no_notification};
use crate::{Error, Result};

pub(super) struct Downstream {
    pub watch: Watch,
    pub member: Arc<Member>,
    /// On a lane of replies: the client's slot, and the request that is being answered.
    pub answering: Option<(usize, u64)>,
}

impl Downstream {
    /// Fails if there is no point in waiting for room.
    pub fn check_peers(&mut self, poll: Poll) -> Result<()> {
        let Channel { segment, geometry, options, .. } = &self.member.channel;
        self.watch.update(poll)?;
        if hold(segment, geometry).map_or(Ok(false), |hold| hold.drop_if_dead(|| segment.has_recorder()))? {
            // A recorder has no slot, so nobody announces its death.
            expect_no_notification();
        }
        if geometry.kind == Kind::Broadcast {
            if poll == Poll::Probe {
                let first = geometry.receiver_slots().start;
                broadcast_control(segment, geometry).drop_dead(|index| segment.is_locked(first + index))?;
            }
            return self.watch.check_named();
        }
        // Only the present client counts. A predecessor's death must not cost it a reply.
        if let Some((slot, request)) = self.answering {
            if request < self.member.channel.first_request(slot).load(Relaxed) {
                return Err(Error::Closed);
            }
            return self.watch.check_named().and_then(|()| self.watch.require_peer());
        }
        if geometry.kind == Kind::Service && !options.keep_open {
            return self.watch.report().and_then(|()| self.watch.require_peer());
        }
        // The death of one receiver among several is no reason to give up.
        if geometry.receivers > 1 && self.watch.present() > 0 {
            return self.watch.check_named();
        }
        self.watch.report()?;
        let have_closed = self.watch.is_deserted()
            && self.watch.states().all(|(_, state)| state.status() == Status::Closed);
        if have_closed && !options.keep_open { Err(Error::Closed) } else { Ok(()) }
    }
}
