//! Loom's atomics, with a switch that weakens the ordering of one call. `tools/orderings.py` uses it to find the
//! orderings that no model needs.
//!
//! A call is named by `FILE:LINE:COLUMN:HALF`, where the half is `acquire`, `release` or `full`. `$WEAKEN_ORDERING`
//! names one to leave out. With `$LIST_ORDERINGS` set, each is printed when it is first reached.

use std::cell::RefCell;
use std::collections::HashSet;
use std::panic::Location;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};

pub(crate) use loom::sync::atomic::AtomicBool;

static WEAKENED: LazyLock<Option<(String, u32, u32, String)>> = LazyLock::new(|| {
    let name = std::env::var("WEAKEN_ORDERING").ok()?;
    let [file, line, column, half] = name.split(':').collect::<Vec<_>>()[..] else {
        panic!("{name} names no call")
    };
    Some((file.into(), line.parse().unwrap(), column.parse().unwrap(), half.into()))
});
static IS_LISTING: LazyLock<bool> = LazyLock::new(|| std::env::var_os("LIST_ORDERINGS").is_some());

std::thread_local! {
    static LISTED: RefCell<HashSet<(u32, u32, *const u8, &'static str)>> = RefCell::default();
}

/// Whether the caller keeps this half of its ordering.
#[track_caller]
pub(super) fn keeps(half: &'static str) -> bool {
    let call = Location::caller();
    let key = (call.line(), call.column(), call.file().as_ptr(), half);
    if *IS_LISTING && LISTED.with_borrow_mut(|listed| listed.insert(key)) {
        println!("\nordering {call}:{half}");
    }
    WEAKENED.as_ref().is_none_or(|(file, line, column, weakened)| {
        (*line, *column, &**weakened, &**file) != (call.line(), call.column(), half, call.file())
    })
}

#[track_caller]
fn weaken(ordering: Ordering) -> Ordering {
    if ordering == SeqCst {
        return if keeps("full") { SeqCst } else { AcqRel };
    }
    let acquires = matches!(ordering, Acquire | AcqRel) && keeps("acquire");
    let releases = matches!(ordering, Release | AcqRel) && keeps("release");
    match (acquires, releases) {
        (true, true) => AcqRel,
        (true, false) => Acquire,
        (false, true) => Release,
        (false, false) => Relaxed,
    }
}

#[track_caller]
pub(crate) fn fence(ordering: Ordering) {
    match weaken(ordering) {
        Relaxed => {}
        ordering => loom::sync::atomic::fence(ordering),
    }
}

#[derive(Default)]
pub(crate) struct AtomicU64(loom::sync::atomic::AtomicU64);

macro_rules! read_modify_write {
    ($($name:ident),*) => {$(
        #[track_caller]
        pub fn $name(&self, value: u64, ordering: Ordering) -> u64 {
            self.0.$name(value, weaken(ordering))
        }
    )*};
}

impl AtomicU64 {
    read_modify_write!(fetch_add, fetch_and, fetch_or, fetch_max);

    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> u64 {
        self.0.load(weaken(ordering))
    }

    #[track_caller]
    pub fn store(&self, value: u64, ordering: Ordering) {
        self.0.store(value, weaken(ordering));
    }

    #[track_caller]
    pub fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        self.0.compare_exchange(old, new, weaken(success), weaken(failure))
    }

    #[track_caller]
    pub fn fetch_update(
        &self,
        success: Ordering,
        failure: Ordering,
        update: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        self.0.fetch_update(weaken(success), weaken(failure), update)
    }
}
