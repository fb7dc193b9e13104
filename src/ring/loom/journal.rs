//! A shard's commits against a reader. Commit `n` fills its rows with `n`, so a torn row has two numbers.

use loom::thread;

use super::region;
use crate::ring::layout::journal::{NOTE_WORDS, Shape};
use crate::ring::{Journal, Store};
use crate::sys::model::{check_asleep, explore_one_copy};

/// Two of the model's words.
const COLUMNS: usize = 4;
const SHAPE: Shape = Shape { rows: 2, columns: COLUMNS, state_columns: 0, shards: 1, log_rows: 2 };

fn store(stripes: usize) -> Store {
    let sizes = [8 * stripes, SHAPE.log_bytes(), 4 * SHAPE.rows * COLUMNS, 8];
    Store::new(SHAPE, sizes.map(region))
}

fn recover(store: &Store) -> Journal {
    Journal::recover(store.clone(), 0).unwrap()
}

/// Row 1 is negative, so that one row cannot pass for the other.
fn value(row: u32, number: u64) -> f32 {
    number as f32 * if row == 0 { 1.0 } else { -1.0 }
}

fn stage(journal: &mut Journal, rows: &[u32], number: u64) {
    for &row in rows {
        let index = journal.stage(row).unwrap();
        journal.edit(index, |values, _| values.fill(value(row, number)));
    }
}

fn commit(journal: &mut Journal, rows: &[u32], number: u64) {
    stage(journal, rows, number);
    journal.commit([number; NOTE_WORDS]);
}

/// Which of these commits the row is from.
fn read(store: &Store, row: u32, numbers: &[u64]) -> u64 {
    let mut values = [f32::NAN; COLUMNS];
    store.read(row, &mut values);
    let number = numbers.iter().find(|number| values == [value(row, **number); COLUMNS]);
    *number.unwrap_or_else(|| panic!("row {row} is {values:?}"))
}

/// Reads row 0 while `shard` runs. `last` is what it holds in the end.
fn race(store: Store, numbers: &'static [u64], last: u64, shard: impl FnOnce(&Store) + Send + 'static) {
    let (readers, shards) = (store.clone(), store.clone());
    let reader = thread::spawn(move || {
        explore_one_copy();
        read(&readers, 0, numbers)
    });
    let shard = thread::spawn(move || shard(&shards));
    let seen = reader.join().unwrap();
    shard.join().unwrap();
    assert!(seen <= read(&store, 0, &[last]));
}

#[test]
fn no_row_is_torn_by_two_commits() {
    check_asleep(2, || {
        race(store(2), &[0, 1, 2], 2, |store| {
            let mut journal = recover(store);
            commit(&mut journal, &[0], 1);
            commit(&mut journal, &[0], 2);
        });
    });
}

#[test]
fn a_record_that_is_reused_or_aborted_is_not_read() {
    check_asleep(2, || {
        race(store(2), &[0, 1], 1, |store| {
            let mut journal = recover(store);
            commit(&mut journal, &[0], 1);
            stage(&mut journal, &[0], 9);
            journal.abort();
            commit(&mut journal, &[1], 2);
        });
    });
}

#[test]
fn rows_may_share_a_stripe() {
    check_asleep(2, || {
        race(store(1), &[0, 1], 1, |store| {
            let mut journal = recover(store);
            commit(&mut journal, &[1, 0], 1);
            commit(&mut journal, &[1], 2);
        });
    });
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Death {
    Staged,
    Sealed,
    Marked,
    HalfCopied,
    Unmarked,
}

/// Takes commit 1 as far as `death`.
fn die(store: &Store, death: Death) {
    let mut journal = recover(store);
    let copy = |start| {
        // SAFETY: the journal is idle, and nothing makes references into the table.
        unsafe { store.arrays()[0].store(start, &[value(0, 1); 2]) }
    };
    stage(&mut journal, &[0], 1);
    if death >= Death::Sealed {
        journal.seal([1; NOTE_WORDS]);
    }
    if death >= Death::Marked {
        journal.mark(true);
    }
    if death >= Death::HalfCopied {
        loom::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        copy(0);
    }
    if death >= Death::Unmarked {
        copy(2);
        journal.mark(false);
    }
}

/// A reader that waited for the dead shard would exceed loom's bound on branches.
fn without_a_successor(death: Death) {
    race(store(2), &[0, 1], (death >= Death::Marked).into(), move |store| die(store, death));
}

/// The kernel orders a successor after the death, so one thread plays both.
fn with_a_successor(death: Death) {
    let number = u64::from(death >= Death::Sealed);
    race(store(2), &[0, 1], number, move |store| {
        die(store, death);
        let mut journal = recover(store);
        assert_eq!(store.notes(0), (number, [number; NOTE_WORDS]));
        commit(&mut journal, &[1], 2);
    });
}

#[test]
fn a_dead_shard_holds_up_no_reader() {
    check_asleep(2, || without_a_successor(Death::Sealed));
    check_asleep(2, || without_a_successor(Death::Marked));
    check_asleep(2, || without_a_successor(Death::HalfCopied));
}

#[test]
fn a_successor_finishes_what_was_sealed_and_nothing_else() {
    check_asleep(2, || with_a_successor(Death::Staged));
    check_asleep(2, || with_a_successor(Death::Sealed));
    check_asleep(2, || with_a_successor(Death::Marked));
    check_asleep(2, || with_a_successor(Death::HalfCopied));
    check_asleep(2, || with_a_successor(Death::Unmarked));
}

/// With nothing but the commit word between them, the successor sees any stores that a kill could leave.
#[test]
fn the_commit_word_covers_the_log_and_the_notes() {
    check_asleep(2, || {
        let store = store(2);
        let dying = store.clone();
        let shard = thread::spawn(move || die(&dying, Death::Sealed));
        let successor = thread::spawn(move || {
            let (number, notes) = store.notes(0);
            assert_eq!(notes, [number; NOTE_WORDS]);
            recover(&store);
            assert!(read(&store, 0, &[0, 1]) >= number);
        });
        [shard, successor].into_iter().for_each(|thread| thread.join().unwrap());
    });
}
