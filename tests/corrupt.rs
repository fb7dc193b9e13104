//! Damaged segments give errors, and never a panic or a hang. Each finding of `fuzz/` gets a test here.

mod common;
mod kinds;
#[path = "corrupt/script.rs"]
mod script;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use kinds::{CAPACITY, KINDS, Kind};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use ringshard::{Error, Selectable};

/// Offsets in the files that `kinds` makes.
const FIRST_SLOT: usize = 36_864;
const FIRST_LANE: usize = 45_056;
const BROADCAST_DATA: usize = FIRST_LANE + 4096;
const REPLY_LANE: usize = FIRST_LANE + CAPACITY + 4096;

fn overwrite(folder: &Path, offset: usize, bytes: &[u8]) {
    let file = File::options().write(true).open(folder.join(kinds::NAME)).unwrap();
    file.write_all_at(bytes, offset as u64).unwrap();
}

fn header(length: i32, type_id: i32) -> Vec<u8> {
    [length.to_le_bytes(), type_id.to_le_bytes()].concat()
}

/// Runs `test` on a fresh folder, and fails if it hangs.
fn in_time(test: impl FnOnce(&Path) + Send + 'static) {
    let (folder, (done, ended)) = (common::folder(), mpsc::channel());
    let path = folder.path().to_owned();
    thread::spawn(move || {
        test(&path);
        done.send(())
    });
    ended.recv_timeout(common::DEADLINE).expect("it neither panics nor hangs");
}

#[test]
fn random_damage_is_survived() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for _ in 0..500 {
        let mut bytes = [0; 120];
        random.fill_bytes(&mut bytes);
        println!("{bytes:?}");
        in_time(move |folder| script::run(folder, &bytes));
    }
}

#[test]
fn impossible_headers_are_corruption() {
    for (kind, (length, type_id)) in KINDS
        .into_iter()
        .flat_map(|kind| [(4, 1), (4097, 1), (i32::MAX, 1), (16, 0), (16, -2)].map(|bad| (kind, bad)))
    {
        in_time(move |folder| {
            let (mut receiver, _sender) = (kind.receiver(folder).unwrap(), kind.sender(folder).unwrap());
            let data = if kind.max_senders() == 1 { BROADCAST_DATA } else { FIRST_LANE };
            overwrite(folder, data, &header(length, type_id));
            assert!(matches!(receiver.try_recv(), Err(Error::Corrupt { .. })), "{kind:?}");
        });
    }
}

#[test]
fn a_ring_of_nothing_but_padding_ends_a_search() {
    for kind in KINDS {
        in_time(move |folder| {
            let (mut receiver, _sender) = (kind.receiver(folder).unwrap(), kind.sender(folder).unwrap());
            let data = if kind.max_senders() == 1 { BROADCAST_DATA } else { FIRST_LANE };
            overwrite(folder, data, &header(8, -1).repeat(CAPACITY / 8));
            assert!(matches!(receiver.try_recv(), Err(Error::Corrupt { .. } | Error::Empty)), "{kind:?}");
        });
    }
}

#[test]
fn endless_unwanted_replies_do_not_hold_a_client() {
    in_time(|folder| {
        let mut client = kinds::service(folder).client().unwrap();
        overwrite(folder, REPLY_LANE, &header(8, 1).repeat(CAPACITY / 8));
        assert!(matches!(client.try_recv::<[u8]>(), Err(Error::Empty)));
        assert!(!client.is_ready());
        assert!(matches!(client.recv_timeout::<[u8]>(Duration::from_millis(1)), Err(Error::TimedOut { .. })));
    });
}

/// A server that is killed as it takes over from a dead one leaves the slot like this.
#[test]
fn a_buried_server_with_no_successor_is_dead() {
    in_time(|folder| {
        let _holder = Kind::Service.sender(folder).unwrap();
        overwrite(folder, FIRST_SLOT, &[4, 1, 0, 0, 1, 0, 0, 0]);
        let mut client = kinds::service(folder).client().unwrap();
        assert!(matches!(client.call::<u8, u8>(&1), Err(Error::PeerDied(_))));
    });
}
