//! Several tables in one segment, keys, and half rows.

use std::collections::HashMap;
use std::fs;

use rand::RngExt;
use ringshard::Error;
use ringshard::shard::{Bags, Init, Optimizer, Precision, Table, TableSpec, Update, Worker};

use crate::fixture::{Site, assert_invalid, connect, seeded, serve};

const SPREAD: Init = Init::Uniform { low: 1.0, high: 2.0 };

pub fn pull(table: &Table, index: usize, ids: &[u64]) -> Vec<f32> {
    let mut values = vec![f32::NAN; ids.len() * table.tables()[index].columns];
    table.pull_pooled(&Bags::new(ids).table(index), &mut values).unwrap();
    values
}

fn sorted_keys(table: &Table) -> Vec<u64> {
    let mut keys = table.keys(0).unwrap();
    keys.sort_unstable();
    keys
}

/// For a first table of one column.
fn push(worker: &mut Worker, update: Update, ids: &[u64]) -> ringshard::Result<()> {
    worker.push_pooled(update, &[(Bags::new(ids), &vec![1.0; ids.len()])]).and_then(|()| worker.flush())
}

#[test]
fn bags_of_every_kind_agree_with_a_map() {
    let mut random = seeded();
    // Common widths have code of their own.
    for (shards, widths) in
        [(1, [40, 7]), (3, [40, 7]), (1, [64, 16]), (3, [16, 32]), (2, [32, 128]), (1, [128, 64])]
    {
        let (site, stride) = (Site::new(), widths[0] + widths[1]);
        let specs =
            [TableSpec::new(300, widths[0]).name("rows"), TableSpec::keyed(300, widths[1]).name("keys")];
        let table = site.table().shards(shards).create_from(&specs).unwrap();
        let (_shards, mut worker) = (serve(&table), connect(&table));
        let keys = Vec::from_iter((0..298).map(|_| random.random()).chain([0, u64::MAX]));
        let mut expected = HashMap::<_, Vec<f32>>::new();
        for round in 0..40 {
            // Sizes and weights that are powers of two keep every sum exact.
            let (bags, size) = (random.random_range(0..30), 1 << random.random_range(0..5));
            let rows = Vec::from_iter((0..bags * size).map(|_| random.random_range(0..300_u64)));
            let ids = [rows.clone(), Vec::from_iter(rows.iter().map(|row| keys[*row as usize]))];
            let weights = Vec::from_iter(rows.iter().map(|_| [0.5, 1.0, -2.0][random.random_range(0..3)]));
            let offsets = Vec::from_iter((0..bags).map(|bag| bag * size));
            let values = Vec::from_iter((0..bags * stride).map(|_| random.random_range(-8..8) as f32));
            let (is_mean, mut pulled, mut sums) = (round % 2 == 0, values.clone(), vec![0.0; values.len()]);
            let starts = [0, widths[0].min(values.len())];
            let each = [0, 1].map(|index| {
                Bags::new(&ids[index])
                    .table(index)
                    .offsets(&offsets)
                    .weights(&weights)
                    .mean(is_mean)
                    .stride(stride)
            });
            for index in 0..2 {
                table.pull_pooled(&each[index], &mut pulled[starts[index]..]).unwrap();
            }
            let before = expected.clone();
            for (index, place) in (0..2).flat_map(|index| (0..rows.len()).map(move |place| (index, place))) {
                let (key, start) = ((index, ids[index][place]), place / size * stride + starts[index]);
                let share = weights[place] / if is_mean { size as f32 } else { 1.0 };
                for (column, value) in
                    expected.entry(key).or_insert(vec![0.0; widths[index]]).iter_mut().enumerate()
                {
                    sums[start + column] += share * before.get(&key).map_or(0.0, |row| row[column]);
                    *value += share * values[start + column];
                }
            }
            assert_eq!(pulled, sums);
            worker
                .push_pooled(Update::Add, &[0, 1].map(|index| (each[index], &values[starts[index]..])))
                .unwrap();
            worker.flush().unwrap();
        }
        expected.iter().for_each(|((index, id), row)| assert_eq!(pull(&table, *index, &[*id]), *row));
        assert_eq!(table.keys(1).unwrap().len(), expected.keys().filter(|key| key.0 == 1).count());
    }
}

#[test]
fn a_key_starts_from_its_seed_alone_and_a_full_table_says_so() {
    let (sites, spec) = ([Site::new(), Site::new(), Site::new()], TableSpec::keyed(3, 1).init(SPREAD));
    let table = sites[0].table().create_from(std::slice::from_ref(&spec)).unwrap();
    let first = pull(&table, 0, &[7, 8, 9, 10]);
    assert_eq!(
        pull(
            &sites[1].table().shards(4).create_from(std::slice::from_ref(&spec)).unwrap(),
            0,
            &[7, 8, 9, 10]
        ),
        first
    );
    assert_ne!(pull(&sites[2].table().create_from(&[spec.seed(2)]).unwrap(), 0, &[7, 8, 9, 10]), first);
    assert!(first[0] != first[1] && sorted_keys(&table).is_empty());

    let (_shards, mut worker) = (serve(&table), connect(&table));
    push(&mut worker, Update::Add, &[7, 8, 9]).unwrap();
    for _ in 0..2 {
        let error = push(&mut worker, Update::Add, &[10, 7]).unwrap_err();
        assert!(matches!(error, Error::NoSpace { .. }) && error.to_string().contains("3 keys"), "{error}");
    }
    push(&mut worker, Update::Add, &[8]).unwrap();
    assert_eq!(
        pull(&table, 0, &[7, 8, 9, 10]),
        [first[0] + 1.0 + 1.0 + 1.0, first[1] + 1.0 + 1.0, first[2] + 1.0, first[3]]
    );
    let doctor = sites[0].ringshard("doctor t").output().unwrap();
    assert!(String::from_utf8_lossy(&doctor.stdout).contains("holds 3 keys"), "{doctor:?}");
}

#[test]
fn any_number_of_shards_holds_the_whole_capacity() {
    let mut random = seeded();
    for (capacity, shards) in [(5, 4), (1000, 3), (50_000, 2)] {
        let site = Site::new();
        let table = site.table().shards(shards).create_from(&[TableSpec::keyed(capacity, 1)]).unwrap();
        let (_shards, start) = (serve(&table), random.random::<u32>());
        let keys = Vec::from_iter((0..capacity as u64).map(|n| (u64::from(start) + n) << 24));
        push(&mut connect(&table), Update::Assign, &keys).unwrap();
        assert_eq!(sorted_keys(&table), keys);
    }
}

#[test]
fn keys_are_admitted_after_their_sightings_and_cold_ones_go_with_their_state() {
    let (site, spec) = (Site::new(), TableSpec::keyed(4, 1).admit_after(3).evict(true));
    let table = site.table().optimizer(Optimizer::adagrad(1.0)).create_from(&[spec]).unwrap();
    let (_shards, mut worker) = (serve(&table), connect(&table));
    let mut thrice = |ids: &[u64]| {
        for sighting in 0..3 {
            assert!(!sorted_keys(&table).contains(&ids[0]), "after {sighting}");
            push(&mut worker, Update::Gradient, ids).unwrap();
        }
    };
    thrice(&[1, 1, 2]);
    thrice(&[3, 4, 2]);
    thrice(&[5, 2]);
    assert_eq!(sorted_keys(&table), [2, 3, 4, 5]);
    thrice(&[1]);
    // Adagrad's first step is its rate.
    assert_eq!(pull(&table, 0, &[1, 5, 3]), [-1.0, -1.0, 0.0]);
    push(&mut worker, Update::Assign, &Vec::from_iter(100..120)).unwrap();
    assert_eq!(sorted_keys(&table), [116, 117, 118, 119]);
}

#[test]
fn hot_keys_outlast_a_stream_of_cold_ones() {
    let site = Site::new();
    let table = site.table().shards(2).create_from(&[TableSpec::keyed(2000, 1).evict(true)]).unwrap();
    let (_shards, mut worker, hot) = (serve(&table), connect(&table), Vec::from_iter(0..100));
    for round in 1..=200 {
        push(&mut worker, Update::Add, &Vec::from_iter((round << 32..).take(100).chain(0..100))).unwrap();
    }
    assert_eq!(pull(&table, 0, &hot), [200.0; 100]);
}

#[test]
fn steps_far_below_the_spacing_of_half_rows_still_count() {
    for precision in [Precision::Bf16, Precision::F16] {
        let site = Site::new();
        let builder =
            site.table().precision(precision).init(Init::Constant(1.0)).optimizer(Optimizer::sgd(1e-4));
        let table = builder.create(64, 33).unwrap();
        let (_shards, mut worker) = (serve(&table), connect(&table));
        (0..1000).for_each(|_| worker.push_dense(Update::Gradient, 0, &[-1.0; 64 * 33]).unwrap());
        worker.flush().unwrap();
        let mean = pull(&table, 0, &Vec::from_iter(0..64)).iter().sum::<f32>() / (64.0 * 33.0);
        assert!((mean - 1.1).abs() < 0.003, "{precision:?} gives {mean}");
        assert_invalid(worker.push(Update::Assign, &[0], &[f32::MAX; 33]), "too large");
    }
}

#[test]
fn a_collection_resumes_in_other_shards_and_each_table_counts_its_own_steps() {
    let (first, second, alone) = (Site::new(), Site::new(), Site::new());
    let specs = [
        TableSpec::new(50, 3).name("half").precision(Precision::F16).init(SPREAD),
        TableSpec::keyed(50, 1).name("a/b\"").init(SPREAD).seed(u64::MAX).admit_after(2),
        TableSpec::new(50, 1).name("rare"),
    ];
    let adam = |site: &Site| site.table().optimizer(Optimizer::adam(0.1));
    let train = |table: &Table, tables: &[usize], ids: &[u64]| {
        let (shards, mut worker) = (serve(table), connect(table));
        for index in tables {
            let values = vec![1.0; ids.len() * table.tables()[*index].columns];
            worker.push_pooled(Update::Gradient, &[(Bags::new(ids).table(*index), &values)]).unwrap();
        }
        shards.stop().unwrap();
    };
    let (table, all) = (adam(&first).shards(2).create_from(&specs).unwrap(), Vec::from_iter(0..50));
    train(&table, &[0, 1, 2, 1, 1, 0], &[3, 20, 40]);
    let mut bytes = first.checkpoint(&table);
    let resumed = second.table().shards(3).load(first.file("saved")).unwrap();
    assert_eq!(resumed.tables()[1], specs[1]);
    [&table, &resumed].into_iter().for_each(|table| train(table, &[1, 2, 1], &[3, 7]));
    (0..3).for_each(|index| assert_eq!(pull(&table, index, &all), pull(&resumed, index, &all)));

    let rare = adam(&alone).create(50, 1).unwrap();
    train(&rare, &[0], &[3, 20, 40]);
    train(&rare, &[0], &[3, 7]);
    assert_eq!(pull(&rare, 0, &all), pull(&resumed, 2, &all));
    let one = Table::named("one").dir(alone.dir()).tensor("half/weight").load(first.file("saved")).unwrap();
    assert_eq!(pull(&one, 0, &all), pull(&table, 0, &all));

    for place in (8..bytes.len()).step_by(7) {
        bytes[place] ^= 4;
        fs::write(first.file("damaged"), &bytes).unwrap();
        let loaded = Table::named("u").dir(first.dir()).load(first.file("damaged"));
        // Only the checksum's own name can change unnoticed.
        let is_harmless = |loaded: Table| first.checkpoint(&loaded).len() == bytes.len() && place < 2000;
        assert!(loaded.ok().is_none_or(is_harmless), "byte {place}");
        bytes[place] ^= 4;
    }
}

#[test]
fn what_does_not_fit_a_collection_is_refused() {
    let (site, named) = (Site::new(), |name| TableSpec::new(4, 2).name(name));
    assert_invalid(site.table().create_from(&[]), "1 to 4096 tables");
    assert_invalid(site.table().create_from(&[named("a"), named("a")]), "of its own");
    assert_invalid(site.table().create_from(&[named("a\n")]), "control");
    assert_invalid(site.table().create_from(&[named("a").evict(true)]), "keyed");
    let table = site.table().create_from(&[named("a"), named("b")]).unwrap();
    assert!(matches!(site.table().create_from(&[named("a"), named("c")]), Err(Error::Mismatch { .. })));
    assert_invalid(table.pull(&[0], &mut [0.0; 2]), "collection of 2");
    assert_invalid(table.pull_pooled(&Bags::new(&[0]).table(2), &mut [0.0; 2]), "no table 2");
    assert_invalid(table.pull_pooled(&Bags::new(&[0]).weights(&[]), &mut [0.0; 2]), "weights");
    assert_invalid(table.pull_pooled(&Bags::new(&[0, 1]).stride(3), &mut [0.0; 4]), "5 values");
    let (shards, mut worker) = (serve(&table), connect(&table));
    let good = (Bags::new(&[0]), &[1.0, 1.0][..]);
    assert_invalid(
        worker.push_pooled(Update::Add, &[good, (Bags::new(&[4]).table(1), good.1)]),
        "no row 4 in the table \"b\"",
    );
    assert_invalid(
        worker.push_pooled(Update::Add, &[good, (good.0.table(1).weights(&[f32::NAN]), good.1)]),
        "NaN",
    );
    assert_invalid(worker.send([(0, &1_u32)]), "collections");
    shards.stop().unwrap();
    assert_eq!(pull(&table, 0, &[0]), [0.0; 2]);
}
