//! Recordings that are cut, damaged, rolled and searched.

use std::fs;
use std::time::Duration;

use ringshard::Error;
use ringshard::recording::{Entry, Recording};

use crate::common::wait_until;
use crate::fixture::{Seen, Site, numbered, read, send};

/// Each block's end, and the sequence after it.
fn blocks(bytes: &[u8]) -> Vec<(usize, u64)> {
    let word = |offset: usize| u64::from_le_bytes(*bytes[offset..].first_chunk().unwrap());
    let next = |&(start, _): &(usize, u64)| {
        (start < bytes.len())
            .then(|| (start + 64 + (word(start + 8) >> 32) as usize, word(start + 16) + word(start + 24)))
    };
    std::iter::successors(Some((0, 0)), next).collect()
}

#[test]
fn a_file_that_is_cut_at_any_byte_or_ends_in_zeros_gives_every_whole_block() {
    let site = Site::recorded(|builder| builder, 30);
    let (path, whole) = (&site.paths()[0], fs::read(&site.paths()[0]).unwrap());
    let blocks = blocks(&whole);
    assert!(blocks.len() > 5);
    for cut in 0..=whole.len() {
        let count = blocks.iter().rfind(|block| block.0 <= cut).unwrap().1;
        for length in [cut, whole.len() + cut % 2 * 5000] {
            let mut bytes = whole[..cut].to_vec();
            bytes.resize(length, 0);
            fs::write(path, bytes).unwrap();
            assert_eq!(site.read(), numbered(0..count), "cut at {cut} of {length}");
            assert_eq!(site.recording().summary().unwrap().sequences, 0..count, "cut at {cut} of {length}");
        }
    }
}

#[test]
fn damage_at_any_byte_is_reported_with_its_place_and_costs_one_block() {
    let site = Site::recorded(|builder| builder, 30);
    let (path, mut bytes) = (&site.paths()[0], fs::read(&site.paths()[0]).unwrap());
    for block in blocks(&bytes).windows(2) {
        let [(start, first), (end, next)] = *block else { unreachable!() };
        let wanted = Vec::from_iter(
            numbered(0..first).into_iter().chain([Seen::Damage(start as u64)]).chain(numbered(next..30)),
        );
        for place in start..end {
            bytes[place] ^= 0x10;
            fs::write(path, &bytes).unwrap();
            assert_eq!(site.read(), wanted, "byte {place}");
            bytes[place] ^= 0x10;
        }
    }
}

#[test]
fn a_recorder_goes_on_after_a_cut_with_no_duplicate() {
    let site = Site::new();
    let mut sender = site.broadcast().sender().unwrap();
    let mut recorder = site.attach(site.recorder().count(25));
    send(&mut sender, 0..25);
    recorder.run().map(|()| drop(recorder)).unwrap();
    let bytes = fs::read(&site.paths()[0]).unwrap();
    let &(end, kept) = blocks(&bytes).iter().find(|block| block.1 > 0).unwrap();
    fs::write(&site.paths()[0], &bytes[..end + 100]).unwrap();
    site.attach(site.recorder().count(25 - kept)).run().unwrap();
    assert_eq!(site.read(), numbered(0..25));
}

#[test]
fn any_sequence_and_time_is_found_across_files() {
    let site = Site::recorded(|builder| builder.file_bytes(16 << 10).sync_every(Duration::ZERO), 1500);
    assert!(
        site.paths().len() > 8 && site.paths().iter().all(|path| path.metadata().unwrap().len() <= 17 << 10)
    );
    let (mut recording, mut times) = (site.recording(), Vec::new());
    while let Some(Entry::Message(message)) = recording.read().unwrap() {
        times.push(message.time_ns);
    }
    assert_eq!(recording.summary().unwrap().times_ns, [times[0], times[1499]]);
    let next = |recording: &mut Recording| match recording.read().unwrap() {
        Some(Entry::Message(message)) => message.sequence as usize,
        other => other.map_or(1500, |entry| panic!("{entry:?}")),
    };
    for sequence in (0..1502).rev() {
        recording.seek_sequence(sequence as u64).unwrap();
        assert_eq!(next(&mut recording), sequence.min(1500));
        let time_ns = times[sequence % 1500] + sequence as u64 % 2;
        recording.seek_time(time_ns).unwrap();
        assert_eq!(next(&mut recording), times.partition_point(|found| *found < time_ns));
    }

    fs::remove_file(&site.paths()[3]).unwrap();
    assert_eq!(site.read().iter().filter(|seen| matches!(seen, Seen::Damage(0))).count(), 1);
}

#[test]
fn old_files_are_dropped_by_size_and_by_age() {
    let site = Site::recorded(|builder| builder.max_bytes(64 << 10), 3000);
    let summary = site.recording().summary().unwrap();
    assert!((32 << 10..=66 << 10).contains(&summary.bytes), "{summary:?}");
    assert_eq!(read(&mut site.recording()), numbered(summary.sequences.start..3000));

    let mut sender = site.broadcast().sender().unwrap();
    let running = site.record(site.recorder().max_age(Duration::from_millis(1)));
    send(&mut sender, 0..1);
    wait_until("all is dropped", || site.recording().summary().unwrap().sequences == (3001..3001));
    running.stop();
}

#[test]
fn a_newer_version_and_a_wrong_folder_are_refused() {
    let site = Site::recorded(|builder| builder, 1);
    let mut bytes = fs::read(&site.paths()[0]).unwrap();
    bytes[8] = 9;
    let crc = crc32fast::hash(&[&bytes[..60], &[0; 8]].concat());
    bytes[60..64].copy_from_slice(&crc.to_le_bytes());
    fs::write(&site.paths()[0], bytes).unwrap();
    assert!(matches!(Recording::open(site.file("rec")), Err(Error::Unsupported { .. })));
    assert!(Recording::open(site.file("")).unwrap_err().to_string().contains("has no recording"));
}
