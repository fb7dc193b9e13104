//! One buffer's words, and the steps between its states.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{Backing, State};
use crate::segment::{Ownership, SlotToken};
use crate::sys::sync::AtomicU64;
use crate::sys::{Origin, Region, Word};

/// A slot's right to hold buffers. Each buffer that it holds keeps the slot's lock.
pub(crate) struct Holder {
    slot: usize,
    origin: Origin,
    _ownership: Ownership,
}

impl Holder {
    pub fn new(token: &SlotToken, segment: &Region) -> Arc<Self> {
        Arc::new(Self {
            slot: token.slot(),
            origin: token.origin(),
            _ownership: token.own(token.slot(), segment, 0),
        })
    }
}

/// Where the search for a class's free buffers starts. The lowest is taken, so that few stay warm.
#[derive(Clone)]
pub(crate) struct Hint(pub Word);

impl Hint {
    /// Calls `attempt` on each index from the hint on, until it finds something.
    pub fn search<T, E>(&self, mut attempt: impl FnMut(usize) -> Result<Option<T>, E>) -> Result<T, E> {
        let seen = self.0.load(Relaxed);
        let mut index = seen as u32;
        loop {
            if let Some(found) = attempt(index as usize)? {
                // It fails if a buffer has been freed meanwhile, which this search may have passed.
                let _ =
                    self.0.compare_exchange(seen, Self::next(seen, index.wrapping_add(1)), Relaxed, Relaxed);
                return Ok(found);
            }
            index = index.wrapping_add(1);
        }
    }

    pub fn lower(&self, index: usize) {
        let _ = self
            .0
            .fetch_update(Relaxed, Relaxed, |seen| Some(Self::next(seen, (seen as u32).min(index as u32))));
    }

    fn next(seen: u64, index: u32) -> u64 {
        ((seen >> 32) + 1) << 32 | u64::from(index)
    }
}

/// Where one buffer's parts are in its chunk's memory.
#[derive(Clone, Copy)]
pub(crate) struct Descriptor<'a> {
    pub memory: &'a Region,
    pub payload: usize,
    pub stride: usize,
    pub state: usize,
    pub backing: usize,
    pub hint: &'a Hint,
    pub index: usize,
}

impl Descriptor<'_> {
    fn word(&self) -> &AtomicU64 {
        self.memory.atomic(self.state)
    }

    pub fn state(&self) -> State {
        State(self.word().load(Relaxed))
    }

    /// It may be stale, unless this process holds the buffer.
    pub fn backing(&self) -> Backing {
        Backing(self.memory.atomic(self.backing).load(Relaxed))
    }

    /// Holds the buffer, if it is free.
    pub fn acquire(&self, holder: &Arc<Holder>) -> Option<Held> {
        Some(self.state()).filter(|seen| seen.is_free()).and_then(|seen| self.hold(seen, holder))
    }

    /// Holds the buffer, if it was given in this generation and nobody has taken it.
    pub fn take(&self, generation: u64, holder: &Arc<Holder>) -> Option<Held> {
        self.hold(State::sent(generation), holder)
    }

    fn hold(&self, seen: State, holder: &Arc<Holder>) -> Option<Held> {
        let held = seen.held_by(holder.slot);
        holder.origin.is_here().then_some(())?;
        // Acquire: pairs with `Held::give` and with the drop of a `Held`.
        self.word().compare_exchange(seen.0, held.0, Acquire, Relaxed).ok()?;
        Some(Held {
            payload: self.memory.part(self.payload, self.stride),
            word: self.memory.word(self.state),
            backing: self.memory.word(self.backing),
            hint: self.hint.clone(),
            index: self.index,
            state: Some(held),
            holder: holder.clone(),
        })
    }

    /// Frees the buffer if its holder `is_gone`, which must mean that no other process has that slot's lock. The caller
    /// then lowers the hint.
    pub fn reclaim(&self, is_gone: impl FnOnce(usize) -> bool) -> bool {
        let seen = self.state();
        // The kernel's lock orders the dead holder's accesses before this.
        seen.holder().is_some_and(is_gone)
            && self.word().compare_exchange(seen.0, seen.freed().0, Relaxed, Relaxed).is_ok()
    }
}

/// A buffer that this process holds. It is freed on drop. A forked child leaves it alone.
pub(crate) struct Held {
    payload: Region,
    word: Word,
    backing: Word,
    hint: Hint,
    index: usize,
    /// Nothing once it has been given.
    state: Option<State>,
    holder: Arc<Holder>,
}

impl Held {
    pub fn index(&self) -> usize {
        self.index
    }

    pub fn is_of(&self, holder: &Arc<Holder>) -> bool {
        Arc::ptr_eq(&self.holder, holder)
    }

    /// Its whole stride, for advice. Only the part that has pages may be touched.
    pub fn memory(&self) -> &Region {
        &self.payload
    }

    pub fn backing(&self) -> Backing {
        Backing(self.backing.load(Relaxed))
    }

    pub fn set_backing(&mut self, backing: Backing) {
        self.backing.store(backing.0, Relaxed);
    }

    /// Frees its pages.
    pub fn discard(&mut self) {
        if self.holder.origin.is_here() {
            self.set_backing(self.backing().emptied());
            // SAFETY: a stride is whole pages of this buffer alone, and `&mut self` ends all borrows of them.
            unsafe { self.payload.discard() };
        }
    }

    pub fn bytes(&self, len: usize) -> &[u8] {
        assert!(len <= self.payload.len());
        // SAFETY: in bounds, and by the invariant no other process reaches it.
        unsafe { self.payload.for_reading(0, len).as_ref() }
    }

    pub fn bytes_mut(&mut self, len: usize) -> &mut [u8] {
        assert!(len <= self.payload.len());
        // SAFETY: as in `bytes`, and this is the one `Held` of the buffer.
        unsafe { self.payload.for_writing(0, len).as_mut() }
    }

    /// Leaves the buffer to whoever takes it with the generation that this returns.
    pub fn give(mut self) -> u64 {
        let generation = self.state.take().expect("only giving ends it").generation() + 1;
        if self.holder.origin.is_here() {
            // Release: pairs with `Descriptor::hold`.
            self.word.store(State::sent(generation).0, Release);
        }
        generation
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(state) = self.state.filter(|_| self.holder.origin.is_here()) {
            // Release: pairs with `Descriptor::hold`.
            self.word.store(state.freed().0, Release);
            self.hint.lower(self.index);
        }
    }
}
