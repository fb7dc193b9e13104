//! What a recorder needs of a channel. It takes no slot, so no peer counts it or waits for its end.

use std::path::Path;
use std::time::Duration;

use super::member::Channel;
use super::options::Options;
use super::rings::{self, senders_seen};
use crate::message::description::Description;
use crate::protocol::spsc::{Damage, Hold, RecorderHead, StampList, Tap};
use crate::segment::layout::{Header, State, Status};
use crate::segment::{Kind, Place, Types};
use crate::sys::lock::LockGuard;
use crate::wait::{Deadline, Wait, Waiter, retry};
use crate::{Error, Result};

/// For a killed predecessor to let go of its lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// One sender's ring.
pub(crate) struct Followed {
    /// Its place among the channel's.
    pub index: usize,
    pub tap: Tap,
    pub stamps: Option<StampList>,
    recorder: Option<RecorderHead>,
}

pub(crate) struct Follower {
    channel: Channel,
    types: Types,
    /// The senders' slots as they were at the start.
    first_states: Vec<State>,
    /// The peer table's count of changes when it last looked for rings.
    changes: Option<u64>,
    known: Vec<usize>,
    hold: Option<(Hold, LockGuard)>,
}

impl Follower {
    /// The kind of the channel of this name.
    pub fn kind_of(folder: Option<&Path>, name: &str) -> Result<Kind> {
        let place = Place::new(folder, name)?;
        let header = crate::sys::file::open(&place.path()).and_then(|file| Header::read(&file));
        let header = header.map_err(|cause| place.io("open", cause))?;
        // Opening it says what else is wrong.
        match header.ok().and_then(|header| Kind::from_code(header.kind)).unwrap_or(Kind::Queue) {
            kind @ (Kind::Queue | Kind::Broadcast) => Ok(kind),
            kind => {
                Err(place
                    .mismatch(format_args!("is a {kind}, and only a queue or a broadcast has a recording")))
            }
        }
    }

    /// It creates the channel, if that is missing.
    pub fn open(folder: Option<&Path>, name: &str, kind: Kind) -> Result<Self> {
        let options = Options { folder: folder.map(Into::into), ..Options::named(name) };
        Self::new(Channel::open_to_receive(&options, kind)?)
    }

    pub(super) fn new(channel: Channel) -> Result<Self> {
        let Channel { segment, geometry, .. } = &channel;
        segment.probe(&geometry.sender_slots())?;
        if geometry.receiver_slots().any(|slot| segment.state(slot).status() == Status::External) {
            return Err(segment
                .place()
                .mismatch("has an external receiver, which wipes what it reads before it can be recorded"));
        }
        let first_states = geometry.sender_slots().map(|slot| segment.state(slot)).collect();
        Ok(Self {
            types: Types::fixed(segment),
            first_states,
            changes: None,
            known: Vec::new(),
            hold: None,
            channel,
        })
    }

    pub fn place(&self) -> &Place {
        self.channel.segment.place()
    }

    pub fn id(&self) -> u64 {
        self.channel.segment.header().id
    }

    pub fn kind(&self) -> Kind {
        self.channel.geometry.kind
    }

    pub fn damaged(&self, damage: Damage) -> Error {
        self.channel.damaged(damage)
    }

    /// One that its senders wake.
    pub fn waiter(&self) -> Waiter {
        self.channel.segment.waiter(self.channel.message_event(), Wait::Adaptive)
    }

    fn slot(&self, ring: usize) -> usize {
        self.channel.geometry.sender_slots().start + ring
    }

    /// That of the ring's present or last sender.
    pub fn pid(&self, ring: usize) -> u32 {
        self.channel.segment.peers.identity(self.slot(ring)).pid
    }

    /// Whether a peer has come or gone since [`new_rings`](Self::new_rings).
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.changes != Some(self.channel.segment.changes())
    }

    /// Those that it has not given before.
    pub fn new_rings(&mut self) -> Result<Vec<Followed>> {
        let (channel, mut found) = (&self.channel, Vec::new());
        self.changes = Some(channel.segment.changes());
        for slot in senders_seen(&channel.segment, &channel.geometry) {
            let Err(place) = self.known.binary_search(&slot) else { continue };
            channel.prepare_rings(slot)?;
            self.known.insert(place, slot);
            let index = channel.geometry.rings_of(slot).start;
            let tap = if self.kind() == Kind::Broadcast {
                channel.broadcast_ring().tap()
            } else {
                channel.lane(slot).tap()
            };
            let (stamps, recorder) =
                (channel.rings().stamps(index), channel.rings().recorder_head(&channel.segment, slot));
            found.push(Followed { index, tap, stamps, recorder });
        }
        Ok(found)
    }

    /// Where a record starts that is whole now: a lane's head, or a broadcast's latest message. For the latter it gives the
    /// sequence too, and whether a message lies there.
    pub fn landing(&self, ring: usize) -> Result<(u64, Option<(u64, bool)>)> {
        if self.kind() != Kind::Broadcast {
            return Ok((self.channel.rings().lane(self.slot(ring)).head(), None));
        }
        let latest = self.channel.broadcast_control().latest().map_err(|damage| self.damaged(damage))?;
        Ok((latest.position, Some((latest.sequence, latest.is_message))))
    }

    pub fn key_of(&self, type_id: i32) -> Option<u64> {
        self.types.key_of(type_id)
    }

    pub fn describe(&self, type_id: i32) -> Option<Description> {
        self.types.describe(type_id)
    }

    /// Why some sender will not wait for a recorder, if one will not.
    pub fn why_lossy(&self) -> Option<&'static str> {
        let Channel { segment, geometry, .. } = &self.channel;
        if !geometry.has_appendix {
            Some("it was made by an older ringshard, in version 1")
        } else if self.kind() == Kind::Broadcast && self.channel.broadcast_control().is_lossy_only() {
            Some("its sender admits only lossy receivers")
        } else {
            let is_external = |slot| segment.state(slot).status() == Status::External;
            senders_seen(segment, geometry).any(is_external).then_some("it has an external sender")
        }
    }

    /// Becomes the one recorder that the senders wait for. They do so from [`hold`](Self::hold) on.
    pub fn lock(&mut self) -> Result<()> {
        let Channel { segment, geometry, .. } = &self.channel;
        let Some(hold) = rings::hold(segment, geometry) else { return Ok(()) };
        let Some(lock) = retry(Deadline::After(LOCK_TIMEOUT), || segment.lock_for_recorder())? else {
            let (place, pid) = (segment.place(), hold.holder().unwrap_or(0));
            return Err(Error::busy(format!(
                "{place} already has its one lossless recorder (pid {pid})\n  end that, or record lossily"
            )));
        };
        self.hold = Some((hold, lock));
        Ok(())
    }

    pub fn hold(&self) {
        self.hold.iter().for_each(|(hold, _)| hold.turn_on(std::process::id()));
    }

    /// Lets the ring's sender overwrite what lies before `position`.
    pub fn release(&self, ring: &Followed, position: u64) {
        if let Some(recorder) = ring.recorder.as_ref().filter(|_| self.hold.is_some()) {
            ring.tap.release(recorder, position);
        }
    }

    /// Asks the kernel who is alive. Fails if the channel has lost its name, and has no sender.
    pub fn probe(&self) -> Result<()> {
        let (segment, slots) = (&self.channel.segment, self.channel.geometry.sender_slots());
        segment.probe(&slots)?;
        let is_deserted = || !segment.used(&slots).any(|slot| segment.state(slot).is_present());
        if segment.is_unlinked() && is_deserted() { Err(segment.removed()) } else { Ok(()) }
    }

    /// Whether every sender that it has seen has closed, and how many those are.
    pub fn closed_senders(&self) -> Option<usize> {
        let Channel { segment, geometry, .. } = &self.channel;
        let states =
            segment.used(&geometry.sender_slots()).map(|slot| segment.state(slot)).zip(&self.first_states);
        let mut seen = states.filter(|(now, first)| now != *first || now.is_present());
        seen.try_fold(0, |count, (now, _)| (now.status() == Status::Closed).then_some(count + 1))
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        // A waiting sender looks again by itself.
        if let Some((hold, _)) = self.hold.as_ref().filter(|_| self.channel.segment.origin().is_here()) {
            hold.turn_off();
        }
    }
}
