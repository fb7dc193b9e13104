//! What loom puts in place of shared memory and the futex.

mod atomics;

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

pub(crate) use atomics::{AtomicBool, AtomicU64, fence};
use loom::cell::UnsafeCell;
use loom::thread::{self, Thread};

use super::sync::{Sleepers, WokenBy};

/// For each word of a mapping, an atomic, and a cell on which loom detects racing payload access.
pub(super) struct Shadow {
    start: usize,
    words: Vec<(AtomicU64, UnsafeCell<()>)>,
}

// SAFETY: the cells hold nothing, and loom runs one thread at a time.
unsafe impl Sync for Shadow {}

impl Shadow {
    pub fn new(start: NonNull<u8>, len: usize) -> Self {
        let words = (0..len / 8).map(|_| (AtomicU64::default(), UnsafeCell::new(()))).collect();
        Self { start: start.addr().get(), words }
    }

    pub fn atomic(&self, address: NonNull<u8>) -> &AtomicU64 {
        &self.words[(address.addr().get() - self.start) / 8].0
    }

    fn cells(&self, bytes: NonNull<[u8]>) -> impl Iterator<Item = &UnsafeCell<()>> {
        self.words[(bytes.addr().get() - self.start) / 8..][..bytes.len().div_ceil(8)]
            .iter()
            .map(|word| &word.1)
    }

    pub fn read(&self, bytes: NonNull<[u8]>) {
        self.cells(bytes).for_each(|cell| cell.with(drop));
    }

    pub fn write(&self, bytes: NonNull<[u8]>) {
        self.cells(bytes).for_each(|cell| cell.with_mut(drop));
    }
}

/// Loom's mutex, with parking_lot's interface. A real one would block loom's only thread.
#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().expect("a panic ends the model")
    }
}

/// The two halves of the argument that a sleeper always gets its message.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sleep {
    /// Nothing orders a waker's store and load, and every sleep times out. This shows that a missed
    /// wake-up loses nothing.
    TimesOut,
    /// A waker's store has landed by the time the sleeper looks again, as after the short first
    /// sleep, and no sleep times out. A missed wake-up is then a deadlock, which loom reports.
    ForEver,
    /// As `ForEver`, with nothing to order a waker's store and load. Only `wake_all` is then sure to be heard.
    ForEverUnfenced,
}

std::thread_local! {
    // Loom runs all the threads of a model on one real thread.
    static SLEEP: Cell<Sleep> = const { Cell::new(Sleep::TimesOut) };
    static SLEEPERS: std::cell::RefCell<Vec<(usize, Thread, Sleepers)>> = const { std::cell::RefCell::new(Vec::new()) };
}

/// Checks every interleaving of `model`, up to a bound on preemptions, under both kinds of sleep.
/// `LOOM_MAX_PREEMPTIONS` sets another bound.
#[cfg(test)]
pub(crate) fn check(preemptions: usize, model: fn()) {
    explore(Sleep::TimesOut, preemptions, model);
    // A sleeper that stays asleep takes far fewer steps, which pays for one more preemption.
    explore(Sleep::ForEver, preemptions + 1, model);
}

/// As [`check`], with no sleep that times out. For models that are too large for both.
#[cfg(test)]
pub(crate) fn check_asleep(preemptions: usize, model: fn()) {
    explore(Sleep::ForEver, preemptions, model);
}

#[cfg(test)]
pub(crate) fn check_without_fences(preemptions: usize, model: fn()) {
    explore(Sleep::ForEverUnfenced, preemptions, model);
}

#[cfg(test)]
pub(crate) fn region(bytes: usize) -> super::Region {
    super::Region::anonymous(bytes).unwrap()
}

#[cfg(test)]
fn explore(sleep: Sleep, preemptions: usize, model: fn()) {
    SLEEP.set(sleep);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 20_000;
    builder.check(model);
}

loom::thread_local! {
    static COPIES_LEFT: Cell<usize> = Cell::new(usize::MAX);
}

/// Loom follows only one path from this thread's second copy of floats on. A reader's retry is the same as a
/// read that starts later, and exploring each multiplies the paths.
#[cfg(test)]
pub(crate) fn explore_one_copy() {
    COPIES_LEFT.with(|left| left.set(1));
}

pub(super) fn count_copy() {
    if COPIES_LEFT.with(|left| left.replace(left.get().wrapping_sub(1))) == 0 {
        loom::skip_branch();
    }
}

#[track_caller]
pub(crate) fn light_fence() {
    if SLEEP.get() == Sleep::ForEver && atomics::keeps("full") {
        loom::sync::atomic::fence(SeqCst);
    }
}

pub(crate) fn futex_wait(word: &AtomicU64, expected: u64, _timeout: Duration, among: Sleepers) -> WokenBy {
    if SLEEP.get() == Sleep::TimesOut {
        thread::yield_now();
        return WokenBy::Change;
    }
    // The kernel compares the newest value, which in loom only a read-modify-write sees. Loom does
    // not switch threads between that and the push.
    if word.fetch_add(0, Relaxed) == expected {
        SLEEPERS.with_borrow_mut(|sleepers| {
            sleepers.push((std::ptr::from_ref(word).addr(), thread::current(), among))
        });
        thread::park();
    }
    WokenBy::Change
}

pub(crate) fn futex_wake(word: &AtomicU64) {
    let address = std::ptr::from_ref(word).addr();
    let woken: Vec<_> = SLEEPERS.with_borrow_mut(|all| all.extract_if(.., |one| one.0 == address).collect());
    woken.into_iter().for_each(|(_, sleeper, _)| sleeper.unpark());
}

pub(crate) fn futex_wake_one(word: &AtomicU64, among: Sleepers) -> bool {
    let address = std::ptr::from_ref(word).addr();
    // A step at which loom may switch threads, as the kernel may before the call.
    word.fetch_add(0, Relaxed);
    let woken = SLEEPERS.with_borrow_mut(|all| {
        all.extract_if(.., |one| one.0 == address && [Sleepers::All, one.2].contains(&among)).next()
    });
    woken.map(|(_, sleeper, _)| sleeper.unpark()).is_some()
}
