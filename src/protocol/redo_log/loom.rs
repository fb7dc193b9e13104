//! A shard's commits against a reader. Commit `n` fills its rows with `n`, so a torn row has two numbers.

use std::sync::atomic::Ordering::Relaxed;

use loom::thread;

use super::gate::Gate;
use super::layout::{ArrayShape, LogShape, METADATA_WORDS};
use super::{RedoLog, Store};
use crate::segment::{PeerTable, SlotToken};
use crate::sys::model::{check_asleep, check_without_fences, explore_one_copy, region};

/// Two of the model's words.
const COLUMNS: usize = 4;
const LOG: LogShape = LogShape { shards: 1, log_rows: 2, record_floats: COLUMNS };
const SHAPE: ArrayShape = ArrayShape { index: 0, rows: 2, columns: COLUMNS, state_columns: 0 };

fn store(versions: usize) -> Store {
    let sizes = [8 * versions, LOG.log_bytes(), 4 * SHAPE.rows * COLUMNS, 8];
    Store::new(LOG, SHAPE, sizes.map(region))
}

fn recover(store: &Store) -> RedoLog {
    RedoLog::recover(vec![store.clone()], &SlotToken::for_model(0)).unwrap()
}

/// Row 1 is negative, so that one row cannot pass for the other.
fn value(row: u32, number: u64) -> f32 {
    number as f32 * if row == 0 { 1.0 } else { -1.0 }
}

fn stage(log: &mut RedoLog, rows: &[u32], number: u64) {
    for &row in rows {
        let index = log.stage(row).unwrap();
        log.edit(index, |values, _| values.fill(value(row, number)));
    }
}

fn commit(log: &mut RedoLog, rows: &[u32], number: u64) {
    stage(log, rows, number);
    log.commit([number; METADATA_WORDS]);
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
            let mut log = recover(store);
            commit(&mut log, &[0], 1);
            commit(&mut log, &[0], 2);
        });
    });
}

#[test]
fn a_record_that_is_reused_or_aborted_is_not_read() {
    check_asleep(2, || {
        race(store(2), &[0, 1], 1, |store| {
            let mut log = recover(store);
            commit(&mut log, &[0], 1);
            stage(&mut log, &[0], 9);
            log.abort();
            commit(&mut log, &[1], 2);
        });
    });
}

#[test]
fn rows_may_share_a_version() {
    check_asleep(2, || {
        race(store(1), &[0, 1], 1, |store| {
            let mut log = recover(store);
            commit(&mut log, &[1, 0], 1);
            commit(&mut log, &[1], 2);
        });
    });
}

#[test]
fn a_row_of_another_array_is_not_read_from_the_log() {
    check_asleep(2, || {
        let (versions, logs) = (region(8), region(LOG.log_bytes()));
        let arrays = [0, 1].map(|index| {
            let regions = [versions.clone(), logs.clone(), region(4 * SHAPE.rows * COLUMNS), region(8)];
            Store::new(LOG, ArrayShape { index, ..SHAPE }, regions)
        });
        race(arrays[0].clone(), &[0, 1], 1, move |_| {
            let mut log = RedoLog::recover(arrays.to_vec(), &SlotToken::for_model(0)).unwrap();
            commit(&mut log, &[0], 1);
            log.select(1);
            commit(&mut log, &[0], 9);
        });
    });
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Death {
    Staged,
    Sealed,
    VersionsOdd,
    HalfCopied,
    VersionsEven,
}

/// Takes commit 1 as far as `death`.
fn die(store: &Store, death: Death) {
    let mut log = recover(store);
    let copy = |start| {
        // SAFETY: the redo log is idle, and nothing makes references into the table.
        unsafe { store.values().store(start, &[value(0, 1); 2]) }
    };
    stage(&mut log, &[0], 1);
    if death >= Death::Sealed {
        log.seal([1; METADATA_WORDS]);
    }
    if death >= Death::VersionsOdd {
        log.set_versions(true);
    }
    if death >= Death::HalfCopied {
        loom::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        copy(0);
    }
    if death >= Death::VersionsEven {
        copy(2);
        log.set_versions(false);
    }
}

/// A reader that waited for the dead shard would exceed loom's bound on branches.
fn without_a_successor(death: Death) {
    race(store(2), &[0, 1], (death >= Death::VersionsOdd).into(), move |store| die(store, death));
}

/// The kernel orders a successor after the death, so one thread plays both.
fn with_a_successor(death: Death) {
    let number = u64::from(death >= Death::Sealed);
    race(store(2), &[0, 1], number, move |store| {
        die(store, death);
        let mut log = recover(store);
        assert_eq!(store.metadata(0), (number, [number; METADATA_WORDS]));
        commit(&mut log, &[1], 2);
    });
}

#[test]
fn a_dead_shard_holds_up_no_reader() {
    check_asleep(2, || without_a_successor(Death::Sealed));
    check_asleep(2, || without_a_successor(Death::VersionsOdd));
    check_asleep(2, || without_a_successor(Death::HalfCopied));
}

#[test]
fn a_successor_finishes_what_was_sealed_and_nothing_else() {
    check_asleep(2, || with_a_successor(Death::Staged));
    check_asleep(2, || with_a_successor(Death::Sealed));
    check_asleep(2, || with_a_successor(Death::VersionsOdd));
    check_asleep(2, || with_a_successor(Death::HalfCopied));
    check_asleep(2, || with_a_successor(Death::VersionsEven));
}

/// With nothing but the commit word between them, the successor sees any stores that a kill could leave.
#[test]
fn the_commit_word_covers_the_log_and_the_metadata() {
    check_asleep(2, || {
        let store = store(2);
        let dying = store.clone();
        let shard = thread::spawn(move || die(&dying, Death::Sealed));
        let successor = thread::spawn(move || {
            let (number, metadata) = store.metadata(0);
            assert_eq!(metadata, [number; METADATA_WORDS]);
            recover(&store);
            assert!(read(&store, 0, &[0, 1]) >= number);
        });
        [shard, successor].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_log_that_is_marked_as_copied_has_been() {
    check_without_fences(2, || {
        let store = store(2);
        let dying = store.clone();
        let shard = thread::spawn(move || commit(&mut recover(&dying), &[0], 1));
        let successor = thread::spawn(move || {
            if store.copied_out(0) == Some(1) {
                let mut row = [0.0; COLUMNS];
                store.values().load(0, &mut row);
                assert_eq!(row, [1.0; COLUMNS]);
            }
        });
        [shard, successor].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// A push of two frames races with a checkpoint. A cut must have both or neither.
fn push_beside_checkpoint(attaches_late: bool, can_break: bool) {
    const SAVER: usize = 0;
    const WORKER: usize = 1;
    let peers = PeerTable::for_model(2);
    let word = can_break.then(|| region(8).word(0));
    let gate = Gate::new(peers.clone(), word, SAVER, WORKER..WORKER + 1, region(8));
    // Two frames, and a word that the saver resets for its cut.
    let words = region(24);
    if !attaches_late {
        peers.attach_in_model(WORKER, 1);
    }
    let worker = (peers.clone(), gate.clone(), words.clone());
    let pushing = thread::spawn(move || {
        let (peers, gate, words) = worker;
        if attaches_late {
            peers.attach_in_model(WORKER, 1);
        }
        let mut may_push = gate.enter(WORKER, 1);
        if let Some(closed) = gate.closed().filter(|_| !may_push && can_break) {
            gate.leave(WORKER);
            gate.break_open(closed);
            may_push = gate.enter(WORKER, 1);
        }
        let is_after_cut = gate.copying().is_some();
        assert!(!is_after_cut || words.atomic(16).load(Relaxed) == 1);
        if may_push {
            [0, 8].into_iter().for_each(|frame| words.atomic(frame).store(1, Relaxed));
        }
        gate.leave(WORKER);
        may_push && !is_after_cut
    });
    let saving = thread::spawn(move || {
        peers.attach_in_model(SAVER, 2);
        let closed = gate.close(1);
        let saved =
            closed.worker_inside().is_none().then(|| [0, 8].map(|frame| words.atomic(frame).load(Relaxed)));
        words.atomic(16).store(1, Relaxed);
        saved.filter(|_| closed.begin_copy())
    });
    let is_before_cut = pushing.join().unwrap();
    assert!(saving.join().unwrap().is_none_or(|saved| saved == [u64::from(is_before_cut); 2]));
}

#[test]
fn no_push_straddles_a_checkpoint() {
    check_without_fences(3, || push_beside_checkpoint(false, false));
    check_without_fences(3, || push_beside_checkpoint(false, true));
    check_without_fences(2, || push_beside_checkpoint(true, false));
    check_without_fences(2, || push_beside_checkpoint(true, true));
}
