//! The body of a channel's segment. Its header's parameters are the capacity, the most senders and
//! the most receivers.
//!
//! ```text
//!  | control: 4,096 | a broadcast's cursors | ring 0 | ring 1 | ... | the appendix |
//!
//!  a ring:  | data: the capacity | trailer: 4,096 | a work queue's task states: capacity / 8 |
//! ```
//!
//! Sender `n` has ring `n`. A service's client `n` has ring `2n` for requests and `2n + 1` for
//! replies. Rings start at multiples of 4,096, or of 2 MiB if they are that large, for huge pages.
//! A ring is a hole in the file until its first sender comes.
//!
//! A receiver that names no capacity makes a file that *grows*: it has no rings, and zero for that parameter. The first
//! peer that needs a capacity puts one in the control page, and the rings then follow the appendix.

use std::ops::Range;

use crate::protocol::broadcast::layout as broadcast;
use crate::protocol::spsc::layout::{MAX_CAPACITY, MIN_CAPACITY};
use crate::segment::layout::{Appendix, Header, PAGE_BYTES, Parameters, body_offset};
use crate::segment::{Kind, Role};
use crate::sys::HUGE_PAGE_BYTES;

/// The most senders, and the most receivers.
pub(crate) const MAX_PEERS: usize = 1024;

/// In the control page: where receivers sleep.
pub(crate) const MESSAGE_EVENT: usize = 0;
/// In the control page: how many messages of a work queue have been given back.
pub(crate) const RETURNS: usize = 128;
/// In the control page of a file that grows: the capacity, or zero until someone swaps one in.
pub(crate) const CAPACITY: usize = 256;
/// In the control page, from version 2: one once any peer has asked for a service to be at-most-once.
pub(crate) const AT_MOST_ONCE: usize = 264;
/// In the control page, from version 2: the recorder's [hold](crate::protocol::spsc::Hold).
pub(crate) const HOLD: usize = 384;
/// In the trailer of any ring, from version 2: the recorder's head, and the sampled stamps.
pub(crate) const RECORDER_HEAD: usize = 1280;
pub(crate) const STAMPS: usize = 2048;
/// In the trailer of a lane of requests, from version 2: its [gate](crate::protocol::requests).
pub(crate) const GATE: usize = 1024;
/// In the trailer of a sender's lane, from version 2: when its last sender came, in monotonic nanoseconds.
pub(crate) const ATTACHED_NS: usize = 1152;
/// In the trailer of a lane of replies: where the client sleeps.
pub(crate) const REPLY_EVENT: usize = 1024;
/// There too: requests with a lower id came from an earlier client.
pub(crate) const FIRST_REQUEST: usize = 1032;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub kind: Kind,
    /// Zero in a file that grows, until it is known.
    pub capacity: usize,
    pub senders: usize,
    pub receivers: usize,
    pub has_appendix: bool,
    pub grows: bool,
}

impl Geometry {
    /// The geometry that a header describes, if it is a possible one and fits the file.
    pub fn of(header: &Header) -> Option<Self> {
        let [capacity, senders, receivers] = [0, 1, 2].map(|index| header.parameters[index] as usize);
        let (has_appendix, grows) = (header.appendix().is_some(), header.grows());
        let geometry =
            Self { kind: Kind::from_code(header.kind)?, capacity, senders, receivers, has_appendix, grows };
        let shape_fits = match geometry.kind {
            Kind::Queue | Kind::Service => receivers == 1,
            Kind::Broadcast => senders == 1,
            Kind::WorkQueue => true,
            _ => false,
        };
        let is_valid = shape_fits
            && if grows { capacity == 0 } else { is_capacity(capacity) }
            && [senders, receivers].iter().all(|peers| (1..=MAX_PEERS).contains(peers))
            && (geometry.slots(), geometry.bytes() as u64) == (header.slots(), header.bytes);
        is_valid.then_some(geometry)
    }

    /// That of a file that has grown, if `capacity` is a possible one.
    pub fn with_capacity(&self, capacity: usize) -> Option<Self> {
        is_capacity(capacity).then_some(Self { capacity, ..*self })
    }

    pub fn parameters(&self) -> Parameters {
        let mut parameters = Parameters::default();
        parameters[..3]
            .copy_from_slice(&[self.capacity, self.senders, self.receivers].map(|value| value as u64));
        parameters
    }

    pub fn slots(&self) -> usize {
        self.senders + self.receivers
    }

    /// A broadcast's one sender has the first slot. In the other kinds the receivers come first.
    pub fn sender_slots(&self) -> Range<usize> {
        if self.kind == Kind::Broadcast { 0..1 } else { self.receivers..self.slots() }
    }

    pub fn receiver_slots(&self) -> Range<usize> {
        if self.kind == Kind::Broadcast { 1..self.slots() } else { 0..self.receivers }
    }

    /// What the sending and the receiving peers are called.
    pub fn roles(&self) -> (Role, Role) {
        if self.kind == Kind::Service { (Role::Client, Role::Server) } else { (Role::Sender, Role::Receiver) }
    }

    pub fn control(&self) -> usize {
        body_offset(self.slots())
    }

    /// The offset and size of a broadcast ring's control.
    pub fn broadcast_control(&self) -> (usize, usize) {
        let bytes = if self.kind == Kind::Broadcast { broadcast::control_bytes(self.receivers) } else { 0 };
        (self.control() + PAGE_BYTES, bytes)
    }

    pub fn rings_per_sender(&self) -> usize {
        if self.kind == Kind::Service { 2 } else { 1 }
    }

    /// The indices of the rings of the sender in `slot`.
    pub fn rings_of(&self, slot: usize) -> Range<usize> {
        let first = (slot - self.sender_slots().start) * self.rings_per_sender();
        first..first + self.rings_per_sender()
    }

    pub fn ring_bytes(&self) -> usize {
        self.capacity + PAGE_BYTES + if self.kind == Kind::WorkQueue { self.capacity / 8 } else { 0 }
    }

    pub fn ring(&self, index: usize) -> usize {
        let align = if self.capacity >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { PAGE_BYTES };
        let start = if self.grows { self.bytes() } else { self.control_end() };
        start.next_multiple_of(align) + index * self.ring_bytes().next_multiple_of(align)
    }

    /// The offset and size of a work queue's task states for a ring.
    pub fn task_states(&self, index: usize) -> (usize, usize) {
        (self.ring(index) + self.capacity + PAGE_BYTES, self.capacity / 8)
    }

    pub fn control_end(&self) -> usize {
        let (cursors, bytes) = self.broadcast_control();
        cursors + bytes
    }

    pub fn rings_end(&self) -> usize {
        self.ring(self.senders * self.rings_per_sender() - 1) + self.ring_bytes()
    }

    /// The file's length when it is made.
    pub fn bytes(&self) -> usize {
        let end = if self.grows { self.control_end() } else { self.rings_end() };
        if self.has_appendix { end.next_multiple_of(PAGE_BYTES) + Appendix::bytes(self.slots()) } else { end }
    }
}

fn is_capacity(bytes: usize) -> bool {
    bytes.is_power_of_two() && (MIN_CAPACITY..=MAX_CAPACITY).contains(&bytes)
}
