//! What tables start with, what pushes do to them, and what pulls give.

use ringshard::Error;
use ringshard::group::Reduction;
use ringshard::shard::{Init, Optimizer, Update};

use crate::common::{files_in, wait_until};
use crate::fixture::{Site, Spread, assert_invalid, connect, contents, gradients, seeded, serve};

#[test]
fn first_values_depend_on_the_seed_and_not_on_the_shards() {
    let values = |init, seed, shards| {
        contents(&Site::new().table().init(init).seed(seed).shards(shards).create(10_001, 13).unwrap())
    };
    for (init, mean, deviation) in [
        (Init::Zeros, 0.0, 0.0),
        (Init::Constant(0.5), 0.5, 0.0),
        (Init::Uniform { low: -1.0, high: 5.0 }, 2.0, 3_f64.sqrt()),
        (Init::Normal { mean: 3.0, deviation: 0.5 }, 3.0, 0.5),
    ] {
        let first = values(init, 7, 1);
        assert!(first == values(init, 7, 3) && first == values(init, 7, 16), "{init:?}");
        assert_eq!(first == values(init, 8, 1), deviation == 0.0, "{init:?}");
        let moment = |power| {
            first.iter().map(|value| (f64::from(*value) - mean).powi(power)).sum::<f64>() / first.len() as f64
        };
        assert!(moment(1).abs().max((moment(2).sqrt() - deviation).abs()) <= 0.02 * deviation, "{init:?}");
    }
}

#[test]
fn bags_are_pooled_by_sum_or_mean() {
    let site = Site::new();
    let table = site.table().shards(2).create(40, 2).unwrap();
    table.write_rows(0, &Vec::from_iter((0..40).flat_map(|row| [row as f32, 1.0]))).unwrap();
    let (ids, offsets, mut out) = ([3, 20, 20, 39, 7], [0, 0, 4, 5], [9.0; 8]);
    table.pull_bags(&ids, &offsets, Reduction::Sum, &mut out).unwrap();
    assert_eq!(out, [0.0, 0.0, 82.0, 4.0, 7.0, 1.0, 0.0, 0.0]);
    table.pull_bags(&ids, &offsets, Reduction::Mean, &mut out).unwrap();
    assert_eq!(out, [0.0, 0.0, 20.5, 1.0, 7.0, 1.0, 0.0, 0.0]);

    for offsets in [[1, 2, 3, 4], [0, 3, 2, 4], [0, 1, 2, 6]] {
        assert_invalid(table.pull_bags(&ids, &offsets, Reduction::Sum, &mut out), "offsets");
    }
    assert_invalid(table.pull_bags(&ids, &offsets, Reduction::Max, &mut out), "sum or mean");
    assert_invalid(table.pull_bags(&[40; 5], &offsets, Reduction::Sum, &mut out), "no row 40");
    assert_invalid(table.pull_bags(&ids, &offsets, Reduction::Sum, &mut out[1..]), "not 7");
}

#[test]
fn repeated_ids_add_up_before_the_step_and_the_last_assignment_counts() {
    let site = Site::new();
    let table = site.table().shards(2).optimizer(Optimizer::adagrad(0.5)).create(32, 1).unwrap();
    let (_shards, mut worker) = (serve(&table), connect(&table));
    for (update, expected) in
        [(Update::Assign, [5.0, -4.0]), (Update::Add, [14.0, -10.0]), (Update::Gradient, [13.5, -9.5])]
    {
        worker.push(update, &[1, 17, 1, 17, 1], &[1.0, -2.0, 3.0, -4.0, 5.0]).unwrap();
        worker.flush().unwrap();
        let mut all = [0.0; 32];
        [all[1], all[17]] = expected;
        assert_eq!(contents(&table), all, "{update:?}");
    }
}

#[test]
fn pushes_larger_than_a_lane_arrive_whole_and_in_order() {
    let mut random = seeded();
    for (shards, rows, columns) in [(1, 9000, 67), (3, 9000, 67), (3, 40, 65_536)] {
        let site = Site::new();
        let table = site.table().shards(shards).create(rows, columns).unwrap();
        let (_shards, mut worker) = (serve(&table), connect(&table));
        let (ids, values) = gradients(&mut random, rows, rows as u32, columns);
        let dense = &values[5 * columns..];
        worker.push_dense(Update::Add, 0, &values).unwrap();
        worker.push_dense(Update::Assign, 3, dense).unwrap();
        worker.push(Update::Add, &ids, &values).unwrap();
        worker.push(Update::Add, &[], &[]).unwrap();
        worker.flush().unwrap();

        let mut expected = values.clone();
        expected[3 * columns..][..dense.len()].copy_from_slice(dense);
        for (id, row) in ids.iter().zip(values.chunks(columns)) {
            expected[*id as usize * columns..].iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        }
        assert!(contents(&table) == expected, "{shards} shard(s), {columns} columns");
        assert!((0..table.rows() as u32).flat_map(|row| table.racy_view(row).unwrap()).eq(expected));
    }
}

#[test]
fn bad_input_changes_nothing_and_the_worker_goes_on() {
    let site = Site::new();
    let table = site.table().shards(2).optimizer(Optimizer::adam(0.1)).create(32, 2).unwrap();
    let (_shards, mut worker, before) = (serve(&table), connect(&table), site.checkpoint(&table));
    for update in [Update::Assign, Update::Add, Update::Gradient] {
        assert_invalid(worker.push(update, &[0, 32], &[1.0; 4]), "no row 32");
        assert_invalid(worker.push(update, &[0, 16], &[1.0; 5]), "4 values, not 5");
        assert_invalid(worker.push_dense(update, 31, &[1.0; 4]), "no row 32");
        assert_invalid(worker.push_dense(update, u32::MAX, &[1.0; 4]), "no row");
        assert_invalid(worker.push_dense(update, 0, &[1.0; 3]), "not 3");
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert_invalid(worker.push(update, &[16, 0, 16], &[bad, 1.0, 1.0, 1.0, 1.0, 1.0]), "row 16");
            for place in 0..62 {
                let mut values = [1.0; 62];
                values[place] = bad;
                assert_invalid(worker.push_dense(update, 0, &values), &format!("row {} ", place / 2));
            }
        }
    }
    assert_invalid(worker.push(Update::Gradient, &[3, 3], &[f32::MAX; 4]), "row 3");
    assert_invalid(worker.set_learning_rate(f64::NAN), "learning rate");
    assert_invalid(worker.set_learning_rate(-1.0), "learning rate");
    let spread = Spread { rows: [0; 3], amount: 1 };
    assert_invalid(worker.send([(0, &spread), (32, &spread)]), "no row 32");
    assert_invalid(table.pull(&[32], &mut [0.0; 2]), "no row 32");
    assert_invalid(table.pull(&[0], &mut [0.0; 3]), "not 3");
    assert!(site.checkpoint(&table) == before);

    worker.push(Update::Assign, &[0], &[f32::MAX; 2]).and_then(|()| worker.flush()).unwrap();
    assert_eq!(contents(&table)[..3], [f32::MAX, f32::MAX, 0.0]);
}

#[test]
fn a_table_that_does_not_fit_is_refused_with_the_sizes() {
    let site = Site::new();
    let result = site.table().create(1 << 30, 4096);
    let Err(Error::NoSpace { message: text, .. }) = &result else { panic!("{result:?}") };
    assert!(text.contains("needs 16.0 TiB") && text.contains("B free"), "{text}");
    let result = site.table().optimizer(Optimizer::adam(0.1)).create(u32::MAX as usize, 65_536);
    assert!(
        matches!(&result, Err(Error::NoSpace { message: text, .. }) if text.contains("needs 3.0 PiB")),
        "{result:?}"
    );
    assert_invalid(site.table().create(0, 1), "rows, not 0");
    assert_invalid(site.table().create(1, 65_537), "columns, not 65537");
    assert_eq!(files_in(site.dir().as_ref()), 0);
}

#[test]
fn a_persistent_table_keeps_its_rows_and_its_waiting_pushes() {
    let site = Site::new();
    let table = site.table().shards(2).persistent(true).create(32, 1).unwrap();
    let (shards, mut worker) = (serve(&table), connect(&table));
    worker.push_dense(Update::Add, 0, &[1.0; 32]).unwrap();
    shards.stop().unwrap();
    worker.push_dense(Update::Add, 0, &[2.0; 32]).unwrap();
    drop((worker, table));

    assert!(matches!(site.table().create(33, 1), Err(Error::Mismatch { .. })));
    assert!(matches!(site.table().shards(3).open(), Err(Error::Mismatch { .. })));
    let table = site.table().open().unwrap();
    assert_eq!(contents(&table), [1.0; 32]);
    assert_invalid(table.save(site.file("early")), "pushes waiting");
    let _shards = serve(&table);
    wait_until("the waiting push is applied", || contents(&table) == [3.0; 32]);
}
