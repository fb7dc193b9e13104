//! Which layout a type id of a channel has now. Peers announce the layouts that they use, as with hazard pointers, and a
//! layout that nobody announces can be replaced.
//!
//! | word | written by |
//! |---|---|
//! | a slot's row: for each type, zero, or the key that it uses or is about to | its peer |
//! | a type's layout: the fingerprint, and a count of those who have adopted one | any peer, by compare-and-swap |
//!
//! To adopt a layout, a peer announces it and then swaps it in, even if it is there already. To replace one, it first finds
//! that no row has the old key and that no message of the type is unread. Whoever has adopted the old one since has raised
//! the count, so that swap fails.
//!
//! **Invariant.** All present peers whose rows have a type without the pending bit have its present key, and so does every
//! unread message of the type. A killed peer's row does not count, and its successor clears it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{Appendix, MAX_TYPES};
use crate::sys::Region;

/// No type id has this bit.
const PENDING: u64 = 1 << 63;

pub(super) struct TypeUsers {
    pub layouts: Region,
    /// Those of all slots.
    pub rows: Region,
    /// The caller's.
    pub row: Region,
}

impl TypeUsers {
    /// For the holder of a slot, before it is attached.
    pub fn clear(&self) {
        (0..MAX_TYPES.min(self.row.len() / 8)).for_each(|index| self.give_up(index));
    }

    pub fn give_up(&self, index: usize) {
        // Release: pairs with `is_used_by`, which then sees the messages that were sent with the layout.
        self.row.atomic(8 * index).store(0, Release);
    }

    pub fn is_used_by(&self, slot: usize, index: usize, key: u64) -> bool {
        // Acquire: pairs with `give_up`.
        self.rows.atomic(slot * self.row.len() + 8 * index).load(Acquire) & !PENDING == key
    }

    pub fn present_key(&self, index: usize, first_key: u64) -> u64 {
        Appendix::present_key(first_key, self.layouts.atomic(8 * index).load(Relaxed))
    }

    /// Makes the caller a user of `key`. If the type has another, `check_unused` gets that, and may refuse. One thread of a peer
    /// calls this at a time, for a type that it does not use yet.
    pub fn adopt<E>(
        &self,
        index: usize,
        first_key: u64,
        key: u64,
        mut check_unused: impl FnMut(u64) -> Result<(), E>,
    ) -> Result<(), E> {
        let (own, layout) = (self.row.atomic(8 * index), self.layouts.atomic(8 * index));
        own.store(key | PENDING, Relaxed);
        loop {
            // Acquire: pairs with the swap below, so the rows of all earlier users are visible.
            let seen = layout.load(Acquire);
            let present = Appendix::present_key(first_key, seen);
            if present != key
                && let Err(refusal) = check_unused(present)
            {
                // What was in the way may be a message of the very layout that it wants.
                if self.present_key(index, first_key) != present {
                    continue;
                }
                self.give_up(index);
                return Err(refusal);
            }
            let count = u64::from(((seen >> 32) as u32).wrapping_add(1).max(1));
            if layout.compare_exchange(seen, count << 32 | u64::from(key as u32), Release, Relaxed).is_ok() {
                own.store(key, Relaxed);
                return Ok(());
            }
        }
    }
}

#[cfg(all(test, loom))]
#[test]
fn loom_two_layouts_are_never_both_adopted() {
    use crate::sys::model::{check, region};

    check(3, || {
        let (layouts, rows) = (region(8), region(16));
        let adopt = move |slot: usize, key: u64| {
            let users =
                TypeUsers { layouts: layouts.clone(), rows: rows.clone(), row: rows.part(8 * slot, 8) };
            let check_unused = |old| if users.is_used_by(1 - slot, 0, old) { Err(()) } else { Ok(()) };
            users.adopt(0, 1 << 32 | 7, 1 << 32 | key, check_unused).is_ok()
        };
        let other = adopt.clone();
        let old = loom::thread::spawn(move || other(0, 7));
        assert_ne!(adopt(1, 8), old.join().unwrap());
    });
}
