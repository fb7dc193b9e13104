//! Exactly once, while shards and workers are killed at random moments.

use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{TryRecvError, channel};
use std::time::Duration;
use std::{iter, thread};

use rand::{RngExt, SeedableRng};
use ringshard::shard::{Bags, Init, Optimizer, Precision, Table, TableSpec, Update};

use crate::collections::pull;
use crate::common::journal::Journal;
use crate::common::{Process, wait_until};
use crate::fixture::{Random, Site, Spread, connect, contents, gradients, seeded, serve, setting};

const DEFAULT_KILLS: u64 = 100;
const KILLS_PER_ROUND: u64 = 25;
const WORKERS: usize = 2;
const COLUMNS: usize = 131;
/// The rows that go to one shard in turn.
const BLOCK: usize = 16;
/// The blocks of each shard that all workers change. Each worker has one more to itself.
const SHARED_BLOCKS: usize = 4;

/// Calls `round` with its number and its share of the kills.
fn in_rounds(mut round: impl FnMut(usize, usize, &mut Random)) {
    let (mut random, kills) = (seeded(), setting("RINGSHARD_KILLS").unwrap_or(DEFAULT_KILLS));
    for (number, done) in (0..kills).step_by(KILLS_PER_ROUND as usize).enumerate() {
        round(number, KILLS_PER_ROUND.min(kills - done) as usize, &mut random);
    }
}

fn pause(random: &mut Random) {
    thread::sleep(Duration::from_micros(random.random_range(0..3000)));
}

/// What one worker sends. Each call has one frame for each shard.
struct Script {
    seed: u64,
    worker: usize,
    shards: usize,
}

impl Script {
    /// The row to which each of its frames for this shard adds 3.
    fn tally(&self, shard: usize) -> usize {
        ((SHARED_BLOCKS + self.worker) * self.shards + shard) * BLOCK
    }

    fn frame(&self, call: u64, shard: usize) -> Vec<Spread> {
        let mut random = Random::seed_from_u64(self.seed ^ (call << 8 | shard as u64));
        let mut frame = vec![Spread { rows: [self.tally(shard) as u32; 3], amount: 1 }];
        for _ in 0..random.random_range(0..40) {
            let rows = [(); 3].map(|()| {
                let block = random.random_range(0..SHARED_BLOCKS) * self.shards + shard;
                (block * BLOCK + random.random_range(0..BLOCK)) as u32
            });
            let spread = Spread { rows, amount: [-3, -2, -1, 1, 2, 3][random.random_range(0..6)] };
            frame.extend(iter::repeat_n(spread, random.random_range(1..4)));
        }
        frame
    }
}

/// Sends until it is killed. Its word of the journal counts the calls that have returned.
pub fn worker(args: &[String]) {
    let table = Table::named("t").dir(&args[0]).open().unwrap();
    let (journal, mut worker) = (Journal::open(Path::new(&args[1])), connect(&table));
    let script =
        Script { seed: args[2].parse().unwrap(), worker: args[3].parse().unwrap(), shards: table.shards() };
    let mut values = Vec::new();
    for call in 0.. {
        let spreads = Vec::from_iter((0..script.shards).flat_map(|shard| script.frame(call, shard)));
        if call % 4 == 3 {
            worker.send(spreads.iter().map(|spread| (spread.rows[0], spread))).unwrap();
        } else {
            values.clear();
            spreads.iter().for_each(|spread| values.extend([spread.amount as f32; 3 * COLUMNS]));
            let ids = Vec::from_iter(spreads.iter().flat_map(|spread| spread.rows));
            worker.push(Update::Add, &ids, &values).unwrap();
        }
        journal[script.worker].store(call + 1, Release);
    }
}

#[track_caller]
fn assert_whole(values: &[f32]) {
    for (id, row) in values.chunks(COLUMNS).enumerate() {
        assert!(row.iter().all(|value| *value == row[0]), "row {id} is torn: {row:?}");
    }
}

#[test]
fn the_table_is_the_sum_of_the_committed_frames_and_no_row_is_ever_torn() {
    let (mut frames, mut unreturned) = (0, 0);
    in_rounds(|round, kills, random| {
        let (site, shards) = (Site::new(), 1 + round % 3);
        let rows = (SHARED_BLOCKS + WORKERS + kills) * shards * BLOCK;
        let table = site.table().shards(shards).create(rows, COLUMNS).unwrap();
        let (supervisor, path) = (serve(&table), site.file("journal"));
        let (journal, mut scripts) = (Journal::open(&path), Vec::new());
        let mut spawn = |seed: u64| {
            let number = scripts.len();
            scripts.push(Script { seed, worker: number, shards });
            let args = [site.dir(), path.to_str().unwrap(), &seed.to_string(), &number.to_string()];
            (number, Process::spawn(worker, &args))
        };
        thread::scope(|scope| {
            let ((_running, stop), site) = (channel::<()>(), &site);
            scope.spawn(move || {
                let (table, ids) = (
                    site.table().open().unwrap(),
                    Vec::from_iter(0..(SHARED_BLOCKS * shards * BLOCK) as u32),
                );
                let mut values = vec![0.0; ids.len() * COLUMNS];
                while stop.try_recv() == Err(TryRecvError::Empty) {
                    table.pull(&ids, &mut values).unwrap();
                    assert_whole(&values);
                }
            });
            let mut workers = Vec::from_iter((0..WORKERS).map(|_| spawn(random.random())));
            for _ in 0..kills {
                let victim = random.random_range(0..WORKERS);
                let calls = || journal[workers[victim].0].load(Acquire);
                let before = calls();
                wait_until("the worker gets on", || calls() > before);
                if random.random_ratio(1, 3) {
                    pause(random);
                    workers.remove(victim).1.kill();
                    workers.push(spawn(random.random()));
                } else {
                    let shard = random.random_range(0..shards);
                    site.pid(shard);
                    pause(random);
                    site.kill_shard(shard);
                }
            }
        });
        supervisor.stop().unwrap();

        let (values, mut expected) = (contents(&table), vec![0; rows]);
        assert_whole(&values);
        for script in &scripts {
            let returned = journal[script.worker].load(Acquire);
            for shard in 0..shards {
                let applied = values[script.tally(shard) * COLUMNS] as u64 / 3;
                assert!((returned..=returned + 1).contains(&applied), "{applied} frames of {returned} calls");
                for spread in (0..applied).flat_map(|call| script.frame(call, shard)) {
                    spread.rows.iter().for_each(|row| expected[*row as usize] += spread.amount);
                }
                (frames, unreturned) = (frames + applied, unreturned + applied - returned);
            }
        }
        for (row, expected) in expected.into_iter().enumerate() {
            assert_eq!(values[row * COLUMNS], expected as f32, "row {row} in round {round}");
        }
    });
    println!("{frames} frames, {unreturned} of them from calls that never returned");
}

/// Takes steps while `goes_on` says so, and returns their number.
fn train(site: &Site, seed: u64, goes_on: &dyn Fn(usize) -> bool) -> usize {
    let (table, mut random) = (site.table().open().unwrap(), Random::seed_from_u64(seed));
    // Made beforehand, so that the shards are the ones that are busy. The last takes several frames.
    let pushes = [1, 3, 40, 200, 700, 90, 2500].map(|count| gradients(&mut random, count, 2000, COLUMNS));
    let mut worker = connect(&table);
    let steps = (0..).take_while(|step| goes_on(*step)).inspect(|step| {
        if step % 3 == 0 {
            worker.set_learning_rate(random.random_range(0.001..0.1)).unwrap();
        }
        let (ids, values) = &pushes[step % pushes.len()];
        worker.push(Update::Gradient, ids, values).unwrap();
    });
    steps.count()
}

fn kill_shards(site: &Site, shards: usize, kills: usize, random: &mut Random) {
    for _ in 0..kills {
        let shard = random.random_range(0..shards);
        site.pid(shard);
        pause(random);
        site.kill_shard(shard);
    }
}

#[test]
fn adam_gives_the_same_checkpoint_with_kills_as_without() {
    same_with_kills(&[TableSpec::new(2000, COLUMNS)], train);
}

fn same_with_kills(specs: &[TableSpec], train: fn(&Site, u64, &dyn Fn(usize) -> bool) -> usize) {
    let specs =
        Vec::from_iter(specs.iter().map(|spec| spec.clone().init(Init::Uniform { low: -1.0, high: 1.0 })));
    let mut total = 0;
    in_rounds(|round, kills, random| {
        let (sites, shards, seed) = ([Site::new(), Site::new()], 1 + round % 3, random.random());
        let tables = sites.each_ref().map(|site| {
            let builder = site.table().shards(shards).optimizer(Optimizer::adam(0.01));
            builder.create_from(&specs).unwrap()
        });
        let (_supervisors, site) = (tables.each_ref().map(serve), &sites[0]);
        let steps = thread::scope(|scope| {
            let (running, stop) = channel::<()>();
            let goes_on = move |step| step < 10 || stop.try_recv() == Err(TryRecvError::Empty);
            let trainer = scope.spawn(move || train(site, seed, &goes_on));
            kill_shards(site, shards, kills, random);
            drop(running);
            trainer.join().unwrap()
        });
        total += train(&sites[1], seed, &|step| step < steps);
        let is_same = sites[0].checkpoint(&tables[0]) == sites[1].checkpoint(&tables[1]);
        assert!(is_same, "the checkpoints of round {round} differ after {steps} steps");
    });
    println!("{total} steps");
}

/// Takes steps on a collection with every kind of table, while `goes_on` says so.
fn train_collection(site: &Site, seed: u64, goes_on: &dyn Fn(usize) -> bool) -> usize {
    let (table, mut random) = (site.table().open().unwrap(), Random::seed_from_u64(seed));
    let (values, mut worker) = (gradients(&mut random, 300, 1, COLUMNS).1, connect(&table));
    let steps = (0..).take_while(|step| goes_on(*step)).inspect(|step| {
        let (bags, size) = (random.random_range(1..300), [1, 6][step % 2]);
        let ids = Vec::from_iter((0..bags * size).map(|_| random.random_range(0..2000)));
        let offsets = Vec::from_iter((0..bags).map(|bag| bag * size));
        let pieces =
            (0..4).map(|index| (Bags::new(&ids).offsets(&offsets).table(index).stride(COLUMNS), &values[..]));
        worker.push_pooled(Update::Gradient, &Vec::from_iter(pieces.skip(step % 3))).unwrap();
    });
    steps.count()
}

#[test]
fn keys_eviction_and_half_rows_give_the_same_checkpoint_with_kills_as_without() {
    let specs = [
        TableSpec::new(2000, COLUMNS).name("half").precision(Precision::Bf16),
        TableSpec::keyed(2000, 64).name("keyed"),
        TableSpec::keyed(300, 9).name("evicting").evict(true).precision(Precision::F16),
        TableSpec::keyed(200, 20).name("admitting").evict(true).admit_after(3),
    ];
    same_with_kills(&specs, train_collection);
}

#[test]
fn a_pull_never_gives_another_keys_row() {
    const KEYS: u64 = 400;
    in_rounds(|round, kills, random| {
        let (site, shards) = (&Site::new(), 1 + round % 2);
        let table =
            site.table().shards(shards).create_from(&[TableSpec::keyed(40, COLUMNS).evict(true)]).unwrap();
        let (_supervisor, keys) = (serve(&table), &Vec::from_iter(1..=KEYS));
        thread::scope(|scope| {
            let ((_pushing, stop_pushing), (_pulling, stop_pulling)) = (channel::<()>(), channel::<()>());
            scope.spawn(move || {
                let mut worker = connect(&site.table().open().unwrap());
                let values = Vec::from_iter(keys.iter().flat_map(|key| [*key as f32; COLUMNS]));
                while stop_pushing.try_recv() == Err(TryRecvError::Empty) {
                    worker.push_pooled(Update::Assign, &[(Bags::new(keys), &values)]).unwrap();
                }
            });
            scope.spawn(move || {
                let table = site.table().open().unwrap();
                while stop_pulling.try_recv() == Err(TryRecvError::Empty) {
                    for (key, row) in keys.iter().zip(pull(&table, 0, keys).chunks(COLUMNS)) {
                        assert!(
                            row == [0.0; COLUMNS] || row == [*key as f32; COLUMNS],
                            "key {key} has {row:?}"
                        );
                    }
                }
            });
            kill_shards(site, shards, kills, random);
        });
    });
}
