//! The recorder, the sender and a receiver that catches up are killed at random moments.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use ringshard::recording::{Entry, Recording};
use ringshard::{Broadcast, Error};

use crate::common::journal::Journal;
use crate::common::{Process, wait_until};
use crate::fixture::{Site, number_of, send};

/// The journal's words: the strategy's next sequence, and how many gaps it was told of.
const NEXT: usize = 0;
const LOST: usize = 1;

fn broadcast(dir: &str) -> Broadcast {
    Broadcast::named("c").dir(dir).capacity(64 << 10).keep_open(true)
}

/// Each message's number is its sequence.
pub fn sender(args: &[String]) {
    let mut sender = broadcast(&args[0]).sender().unwrap();
    let first = broadcast(&args[0]).lossy(true).receiver().unwrap().sequence().unwrap();
    for first in (first..).step_by(50) {
        send(&mut sender, first..first + 50);
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Goes on from what its predecessor had got, or some way before.
pub fn strategy(args: &[String]) {
    let journal = Journal::open(Path::new(&args[2]));
    let mut next = journal[NEXT].load(Acquire).saturating_sub(args[3].parse().unwrap());
    let mut receiver = Recording::open(&args[1]).unwrap().catch_up(&broadcast(&args[0]), next).unwrap();
    loop {
        match receiver.recv::<[u64]>().map(|message| number_of(&message)) {
            Ok(number) => {
                assert_eq!(number, next);
                next += 1;
            }
            Err(Error::PeerDied(_)) => {}
            Err(Error::Corrupt { .. }) => {
                journal[LOST].fetch_add(1, Release);
                next = receiver.sequence().unwrap();
            }
            Err(error) => panic!("{error}"),
        }
        journal[NEXT].fetch_max(next, Release);
    }
}

#[test]
fn every_sequence_is_recorded_once_or_is_in_a_stated_gap() {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seed = setting("RINGSHARD_SEED").unwrap_or_else(|| RandomState::new().hash_one(0));
    println!("RINGSHARD_SEED={seed}");
    let mut random = rand_xoshiro::Xoshiro256PlusPlus::seed_from_u64(seed);
    for round in 0..setting("RINGSHARD_KILLS").unwrap_or(100).div_ceil(50) {
        // Where the recorder is spared, nothing may be lost at all.
        let (site, spares_recorder) = (Site::new(), round % 2 == 1);
        let (paths, _holder) =
            ([site.file("rec"), site.file("journal")], broadcast(site.dir()).lossy(true).receiver().unwrap());
        let [folder, journal_path] = paths.each_ref().map(|path| path.to_str().unwrap());
        let start_strategy =
            |back: u64| Process::spawn(strategy, &[site.dir(), folder, journal_path, &back.to_string()]);
        let (journal, mut recorder) = (Journal::open(&paths[1]), site.start_recorder(" --file-size 1MiB"));
        let (mut feed, mut reader) = (Process::spawn(sender, &[site.dir()]), start_strategy(0));
        for _ in 0..50 {
            if random.random() {
                let before = journal[NEXT].load(Acquire);
                wait_until("the strategy gets on", || journal[NEXT].load(Acquire) > before);
            }
            std::thread::sleep(Duration::from_micros(random.random_range(0..8000)));
            match random.random_range(usize::from(spares_recorder)..3) {
                0 => {
                    recorder = {
                        drop(recorder);
                        site.start_recorder(" --file-size 1MiB")
                    }
                }
                1 => {
                    feed = {
                        feed.kill();
                        Process::spawn(sender, &[site.dir()])
                    }
                }
                _ => {
                    reader = {
                        reader.kill();
                        start_strategy(random.random_range(0..20_000))
                    }
                }
            }
        }
        feed.kill();
        let end = broadcast(site.dir()).lossy(true).receiver().unwrap().sequence().unwrap();
        wait_until("the strategy has all", || journal[NEXT].load(Acquire) >= end);
        wait_until("all is recorded", || site.recording().summary().unwrap().sequences.end >= end);

        let (mut recording, mut next, mut gaps) = (site.recording(), 0, 0);
        while let Some(entry) = recording.read().unwrap() {
            next += match entry {
                Entry::Message(message)
                    if [message.sequence, number_of(message.get().unwrap())] == [next; 2] =>
                {
                    1
                }
                Entry::Gap(gap) if gap.sequence == next => gap.messages.inspect(|_| gaps += 1).unwrap(),
                other => panic!("{other:?}, where {next} belongs"),
            };
        }
        assert!(!spares_recorder || (gaps, journal[LOST].load(Acquire)) == (0, 0));
        println!("round {round}: {next} sequences, {gaps} gaps");
    }
}
