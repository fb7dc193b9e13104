//! One buffer, and those who race for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::thread;

use super::{Descriptor, Held, Hint, Holder};
use crate::segment::SlotToken;
use crate::sys::Region;
use crate::sys::model::{check, region};

#[derive(Clone)]
struct Model {
    memory: Region,
    hint: Hint,
}

impl Model {
    fn new() -> Self {
        Self { memory: region(24), hint: Hint(region(8).word(0)) }
    }

    fn buffer(&self) -> Descriptor<'_> {
        Descriptor {
            memory: &self.memory,
            payload: 0,
            stride: 8,
            state: 8,
            backing: 16,
            hint: &self.hint,
            index: 0,
        }
    }

    fn holder(&self, slot: usize) -> Arc<Holder> {
        Holder::new(&SlotToken::for_model(slot), &self.memory)
    }

    fn fill(&self, slot: usize) -> Option<Held> {
        let mut held = self.buffer().acquire(&self.holder(slot))?;
        held.bytes_mut(8).fill(slot as u8);
        Some(held)
    }
}

#[test]
fn a_buffer_is_reused_only_after_its_holder_is_done() {
    check(3, || {
        let model = Model::new();
        let theirs = model.clone();
        let other =
            thread::spawn(move || theirs.fill(1).inspect(|held| assert_eq!(held.bytes(8), [1; 8])).is_some());
        let has_held = model.fill(2).inspect(|held| assert_eq!(held.bytes(8), [2; 8])).is_some();
        assert!(other.join().unwrap() || has_held);
    });
}

#[test]
fn a_repeated_handle_is_taken_once_with_its_payload() {
    check(3, || {
        let model = Model::new();
        let take = |model: &Model, slot| {
            model
                .buffer()
                .take(1, &model.holder(slot))
                .inspect(|held| assert_eq!(held.bytes(8), [1; 8]))
                .is_some()
        };
        let takers = [2, 3]
            .map(|slot| (model.clone(), slot))
            .map(|(model, slot)| thread::spawn(move || take(&model, slot)));
        assert_eq!(model.fill(1).unwrap().give(), 1);
        let taken = takers.map(|taker| usize::from(taker.join().unwrap()));
        assert_eq!(taken[0] + taken[1] + usize::from(take(&model, 4)), 1);
    });
}

#[test]
fn a_slow_reclaimer_leaves_a_successors_buffer_alone() {
    check(3, || {
        let model = Model::new();
        let buffer = model.buffer();
        model.memory.atomic(8).store(buffer.state().held_by(1).0, Relaxed);
        // It stands for the kernel's lock on slot 1.
        let is_locked = Arc::new(loom::sync::Mutex::new(false));
        let (theirs, their_lock) = (model.clone(), is_locked.clone());
        let reclaimer = thread::spawn(move || theirs.buffer().reclaim(|_| !*their_lock.lock().unwrap()));
        *is_locked.lock().unwrap() = true;
        let has_freed = buffer.reclaim(|slot| slot == 1);
        let held = model.fill(1);
        assert_ne!(reclaimer.join().unwrap(), has_freed);
        assert_eq!(buffer.state().holder(), held.as_ref().map(|_| 1));
    });
}
