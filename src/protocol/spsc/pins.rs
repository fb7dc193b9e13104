//! Messages that a receiver keeps, and releases in any order. The head follows the released prefix.

use std::collections::VecDeque;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use super::cursor::{Cursor, ReadPosition, Room};
use super::data::Data;
use crate::segment::Ownership;
use crate::sys::Origin;
use crate::sys::sync::Mutex;

#[derive(Default)]
struct PinList {
    /// Where each pin starts, oldest first, and whether it is still live. The first always is.
    pins: VecDeque<(ReadPosition, bool)>,
    live: u64,
    /// How far the reader has released what is not pinned.
    read: ReadPosition,
}

pub(super) struct Pins {
    /// Keeps the pinned bytes mapped.
    _data: Data,
    /// Of the cursor. It is here because a kept message may outlive the reader.
    _ownership: Ownership,
    cursor: Cursor,
    room: Room,
    origin: Origin,
    list: Mutex<PinList>,
}

impl Pins {
    pub fn new(ownership: Ownership, origin: Origin, data: Data, cursor: Cursor, room: Room) -> Self {
        Self { _data: data, _ownership: ownership, cursor, room, origin, list: Mutex::default() }
    }

    /// # Safety
    /// `value` is a valid `T` in the record at `start`, which the head has not passed. Since the
    /// last [`read_up_to`](Self::read_up_to), and until one returns false, nothing else moves the head.
    pub unsafe fn pin<T: ?Sized>(self: &Arc<Self>, start: ReadPosition, value: NonNull<T>) -> Pinned<T> {
        if self.origin.is_here() {
            let mut list = self.list.lock();
            list.pins.push_back((start, true));
            list.live += 1;
        }
        Pinned { pins: self.clone(), position: start.position, value }
    }

    /// Notes the reader's position. Returns whether any pin is left.
    pub fn read_up_to(&self, read: ReadPosition) -> bool {
        let mut list = self.list.lock();
        list.read = read;
        self.publish(&list);
        list.live > 0
    }

    fn unpin(&self, position: u64) {
        let mut list = self.list.lock();
        let index = list.pins.partition_point(|(start, _)| start.position < position);
        list.pins[index].1 = false;
        list.live -= 1;
        while list.pins.pop_front_if(|(_, is_live)| !*is_live).is_some() {}
        self.publish(&list);
    }

    fn publish(&self, list: &PinList) {
        let oldest = list.pins.front().map(|&(start, _)| start);
        let head = oldest.filter(|start| start.position < list.read.position).unwrap_or(list.read);
        let before = self.cursor.head().min(head.position);
        self.cursor.set_kept(list.live);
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
