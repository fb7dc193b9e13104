//! The body of a channel's segment. Its header's parameters are the capacity, the most senders and
//! the most receivers.
//!
//! ```text
//!  | control: 4,096 | a broadcast's cursors | ring 0 | ring 1 | ...
//!
//!  a ring:  | data: the capacity | trailer: 4,096 | a work queue's task states: capacity / 8 |
//! ```
//!
//! Sender `n` has ring `n`. A service's client `n` has ring `2n` for requests and `2n + 1` for
//! replies. Rings start at multiples of 4,096, or of 2 MiB if they are that large, for huge pages.
//! A ring is a hole in the file until its first sender comes.

use std::ops::Range;

use crate::protocol::broadcast::layout as broadcast;
use crate::protocol::spsc::layout::{MAX_CAPACITY, MIN_CAPACITY};
use crate::segment::layout::{Header, PAGE_BYTES, Parameters, body_offset};
use crate::segment::{Kind, Role};
use crate::sys::HUGE_PAGE_BYTES;

/// The most senders, and the most receivers.
pub(crate) const MAX_PEERS: usize = 1024;

/// In the control page: where receivers sleep.
pub(crate) const MESSAGE_EVENT: usize = 0;
/// In the control page: how many messages of a work queue have been given back.
pub(crate) const RETURNS: usize = 128;
/// In the trailer of a lane of replies: where the client sleeps.
pub(crate) const REPLY_EVENT: usize = 1024;
/// There too: requests with a lower id came from an earlier client.
pub(crate) const FIRST_REQUEST: usize = 1032;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub kind: Kind,
    pub capacity: usize,
    pub senders: usize,
    pub receivers: usize,
}

impl Geometry {
    /// The geometry that a header describes, if it is a possible one and fits the file.
    pub fn of(header: &Header) -> Option<Self> {
        let [capacity, senders, receivers] = [0, 1, 2].map(|index| header.parameters[index] as usize);
        let geometry = Self { kind: Kind::from_code(header.kind)?, capacity, senders, receivers };
        let shape_fits = match geometry.kind {
            Kind::Queue | Kind::Service => receivers == 1,
            Kind::Broadcast => senders == 1,
            Kind::WorkQueue => true,
            _ => false,
        };
        let is_valid = shape_fits
            && capacity.is_power_of_two()
            && (MIN_CAPACITY..=MAX_CAPACITY).contains(&capacity)
            && [senders, receivers].iter().all(|peers| (1..=MAX_PEERS).contains(peers))
            && (geometry.slots(), geometry.bytes() as u64) == (header.slots(), header.bytes);
        is_valid.then_some(geometry)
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
        let (cursors, bytes) = self.broadcast_control();
        (cursors + bytes).next_multiple_of(align) + index * self.ring_bytes().next_multiple_of(align)
    }

    /// The offset and size of a work queue's task states for a ring.
    pub fn task_states(&self, index: usize) -> (usize, usize) {
        (self.ring(index) + self.capacity + PAGE_BYTES, self.capacity / 8)
    }

    pub fn bytes(&self) -> usize {
        self.ring(self.senders * self.rings_per_sender() - 1) + self.ring_bytes()
    }
}
