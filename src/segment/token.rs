//! Ownership as a type: the proof that this process alone may write a part of a segment.
//!
//! Across processes, a slot's file lock keeps out a second owner. Within one, its [`SlotToken`] does: it hands out one
//! [`Ownership`] at a time for each part. A protocol's writing end is made from the token and keeps the ownership,
//! which in turn keeps the lock. So safe code can neither make two such ends, nor let a successor in while one lives.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::Segment;
use crate::sys::lock::LockGuard;
use crate::sys::{Origin, Region};

/// Proves that this process holds a slot. [`Peer::join`](super::Peer::join) makes one, and it cannot be copied.
pub(crate) struct SlotToken {
    slot: usize,
    origin: Origin,
    /// Nothing for memory that no other process reaches.
    lock: Option<Arc<LockGuard>>,
    /// The memory that the slot is of. A model's parts are mapped one by one, so there it has none.
    memory: Option<Region>,
    /// More of it, once the segment has grown.
    grown: Arc<OnceLock<Region>>,
    /// The parts that have been handed out, by address.
    owned: Mutex<HashMap<usize, Weak<Option<Arc<LockGuard>>>>>,
}

/// The sole right to write one part of a segment.
pub(crate) struct Ownership {
    _lock: Arc<Option<Arc<LockGuard>>>,
}

impl SlotToken {
    pub(super) fn new(slot: usize, lock: LockGuard, segment: &Segment) -> Self {
        Self {
            slot,
            origin: segment.origin,
            lock: Some(Arc::new(lock)),
            memory: Some(segment.region.clone()),
            grown: segment.grown.clone(),
            owned: Mutex::default(),
        }
    }

    /// Zeroed memory of this process alone, and the token of its only slot, 0.
    pub fn private(bytes: usize) -> io::Result<(Self, Region)> {
        let memory = Region::anonymous(bytes)?;
        let origin = Origin::here()?;
        Ok((
            Self {
                slot: 0,
                origin,
                lock: None,
                memory: Some(memory.clone()),
                grown: Arc::default(),
                owned: Mutex::default(),
            },
            memory,
        ))
    }

    #[cfg(all(test, loom))]
    pub fn for_model(slot: usize) -> Self {
        Self {
            slot,
            origin: Origin::here().unwrap(),
            lock: None,
            memory: None,
            grown: Arc::default(),
            owned: Mutex::default(),
        }
    }

    pub fn slot(&self) -> usize {
        self.slot
    }

    /// The process that holds the slot. A forked child does not.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Hands out the part that starts at `offset` of `region`, and that the format gives to the slot `owner`.
    ///
    /// # Panics
    /// If that is another slot or another segment, or the part is still owned.
    pub fn own(&self, owner: usize, region: &Region, offset: usize) -> Ownership {
        assert_eq!(owner, self.slot, "this part belongs to another slot");
        let has_it = |memory: &Region| memory.shares_mapping_with(region);
        let is_ours = self.memory.as_ref().is_none_or(has_it) || self.grown.get().is_some_and(has_it);
        assert!(is_ours, "this part belongs to another segment");
        let lock = Arc::new(self.lock.clone());
        let mut owned = self.owned.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let last_owner = owned.entry(region.address(offset).addr()).or_default();
        assert!(last_owner.strong_count() == 0, "this part has an owner already");
        // Acquire: pairs with the drop of the last owner's `Arc`, which may have been on another thread.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        *last_owner = Arc::downgrade(&lock);
        Ownership { _lock: lock }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "has an owner already"]
    fn a_part_has_one_owner() {
        let (token, memory) = SlotToken::private(16).unwrap();
        let _first = token.own(0, &memory, 8);
        token.own(0, &memory.part(8, 8), 0);
    }

    #[test]
    fn a_part_is_free_again_when_its_owner_has_gone() {
        let (token, memory) = SlotToken::private(16).unwrap();
        let _other = token.own(0, &memory, 0);
        drop(token.own(0, &memory, 8));
        token.own(0, &memory, 8);
    }

    #[test]
    #[should_panic = "another slot"]
    fn a_token_is_for_one_slot() {
        let (token, memory) = SlotToken::private(8).unwrap();
        token.own(1, &memory, 0);
    }

    #[test]
    #[should_panic = "another segment"]
    fn a_token_is_for_one_segment() {
        SlotToken::private(8).unwrap().0.own(0, &Region::anonymous(8).unwrap(), 0);
    }
}
