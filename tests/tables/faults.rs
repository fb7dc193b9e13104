//! What a shard cannot apply costs only the worker that sent it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use ringshard::Error;
use ringshard::shard::{Update, Worker};
use zerocopy::IntoBytes;

use crate::fixture::{EXIT, PANIC, Site, Spread, connect, contents, serve};

/// `offend` sends something to shard 0 while that is stopped. It is to add `applied` to row 0, and no more.
#[track_caller]
fn costs_one_worker(reason: &str, applied: f32, offend: impl Fn(&Site, &mut Worker)) {
    let site = Site::new();
    let table = site.table().shards(2).max_workers(2).create(32, 1).unwrap();
    let (shards, mut bystander, mut offender) = (serve(&table), connect(&table), connect(&table));
    let (stopped, mut expected) = (site.stop_shard(0), [1.0; 32]);
    offend(&site, &mut offender);
    offender.push(Update::Add, &[5], &[100.0]).unwrap();
    bystander.push_dense(Update::Add, 0, &[1.0; 32]).unwrap();
    let pid = stopped.0;
    drop(stopped);

    for result in [offender.flush(), offender.push(Update::Add, &[20], &[100.0])] {
        assert!(
            matches!(&result, Err(Error::Refused { message: text, .. }) if text.contains(reason)),
            "{result:?}"
        );
    }
    bystander.flush().unwrap();
    expected[0] += applied;
    assert_eq!(contents(&table), expected);
    assert!(matches!(table.worker(), Err(Error::Busy { .. })));

    drop(offender);
    let mut successor = connect(&table);
    successor.push_dense(Update::Add, 0, &[2.0; 32]).and_then(|()| successor.flush()).unwrap();
    assert_eq!(contents(&table), expected.map(|value| value + 2.0));
    assert_eq!(site.pid(0) == pid, !reason.contains("ended the shard"));
    shards.stop().unwrap();
}

#[test]
fn a_handler_that_fails_or_panics_changes_nothing() {
    for (row, reason) in [
        (EXIT, "ended the shard 5 times"),
        (32, "no row 32"),
        (16, "belongs to shard 1"),
        (PANIC, "as it was asked to"),
    ] {
        let messages = [[0, 0, 0], [1, 2, row], [3, 3, 3]].map(|rows| Spread { rows, amount: 1 });
        costs_one_worker(reason, 3.0, |_, worker| worker.send(messages.iter().map(|one| (0, one))).unwrap());
    }
}

#[test]
fn a_message_with_no_handler() {
    costs_one_worker("no handler", 0.0, |_, worker| worker.send([(0, &7_u64)]).unwrap());
}

#[test]
fn garbage_in_a_lane() {
    const VALUES: [f32; 2] = [1234.5, 6789.25];
    // From the lane's start or back from the values: the record's length and type, the frame's header, the
    // action, the number of rows, and the last id.
    for place in [0_isize, 4, 8, -16, -12, -4] {
        for byte in [0x5a, 0xa5] {
            println!("{byte:#x} at {place}");
            costs_one_worker("cut this worker off", 0.0, |site, worker| {
                worker.push(Update::Add, &[1, 2], &VALUES).unwrap();
                let bytes = fs::read(site.segment()).unwrap();
                let values = 4 * bytes.windows(8).step_by(4).position(|at| at == VALUES.as_bytes()).unwrap();
                let start = if place < 0 { values } else { values & !4095 }.strict_add_signed(place);
                let garbage = vec![byte; if place == 8 { values - start } else { 4 }];
                let file = File::options().write(true).open(site.segment()).unwrap();
                file.write_all_at(&garbage, start as u64).unwrap();
            });
        }
    }
}
