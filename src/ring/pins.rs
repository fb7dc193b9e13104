//! Messages that a receiver keeps, and releases in any order. The head follows the released prefix.

use std::collections::VecDeque;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use super::cursor::{Cursor, Progress, Room};
use super::data::Data;
use crate::sys::Origin;
use crate::sys::sync::Mutex;

#[derive(Default)]
struct Ledger {
    /// Where each pin starts, oldest first, and whether it is still held. The first always is.
    pins: VecDeque<(Progress, bool)>,
    held: u64,
    /// How far the reader has released what is not pinned.
    read: Progress,
}

pub(super) struct Pins {
    /// Keeps the pinned bytes mapped.
    _data: Data,
    cursor: Cursor,
    room: Room,
    origin: Origin,
    ledger: Mutex<Ledger>,
}

impl Pins {
    pub fn new(data: Data, cursor: Cursor, room: Room, origin: Origin) -> Self {
        Self { _data: data, cursor, room, origin, ledger: Mutex::default() }
    }

    /// # Safety
    /// `value` is a valid `T` in the record at `start`, which the head has not passed. Since the
    /// last [`read_up_to`](Self::read_up_to), and until one returns false, nothing else moves the head.
    pub unsafe fn pin<T: ?Sized>(self: &Arc<Self>, start: Progress, value: NonNull<T>) -> Pinned<T> {
        if self.origin.is_here() {
            let mut ledger = self.ledger.lock();
            ledger.pins.push_back((start, true));
            ledger.held += 1;
        }
        Pinned { pins: self.clone(), position: start.position, value }
    }

    /// Notes the reader's progress. Returns whether any pin is left.
    pub fn read_up_to(&self, read: Progress) -> bool {
        let mut ledger = self.ledger.lock();
        ledger.read = read;
        self.publish(&ledger);
        ledger.held > 0
    }

    fn unpin(&self, position: u64) {
        let mut ledger = self.ledger.lock();
        let index = ledger.pins.partition_point(|(start, _)| start.position < position);
        ledger.pins[index].1 = false;
        ledger.held -= 1;
        while ledger.pins.pop_front_if(|(_, held)| !*held).is_some() {}
        self.publish(&ledger);
    }

    fn publish(&self, ledger: &Ledger) {
        let oldest = ledger.pins.front().map(|&(start, _)| start);
        let head = oldest.filter(|start| start.position < ledger.read.position).unwrap_or(ledger.read);
        let before = self.cursor.head().min(head.position);
        self.cursor.set_kept(ledger.held);
        self.cursor.publish(head);
        self.room.head_moved(before, head.position);
    }
}

/// A message that stays in the ring until this is dropped.
pub(crate) struct Pinned<T: ?Sized> {
    pins: Arc<Pins>,
    position: u64,
    value: NonNull<T>,
}

// SAFETY: it acts as an `Arc<T>` whose `T` needs no drop.
unsafe impl<T: ?Sized + Sync> Send for Pinned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: ?Sized + Sync> Sync for Pinned<T> {}

impl<T: ?Sized> Deref for Pinned<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `pins` keeps it mapped, and keeps the head from passing it while `self` lives.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized> Drop for Pinned<T> {
    fn drop(&mut self) {
        if self.pins.origin.is_here() {
            self.pins.unpin(self.position);
        }
    }
}
