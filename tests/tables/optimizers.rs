//! Each optimizer through a served table, against the formulas of the guide in `f64`.

use std::collections::BTreeMap;

use ringshard::shard::{Init, Optimizer, Update};

use crate::fixture::{Site, connect, contents, gradients, seeded, serve};

const ROWS: u32 = 100;

struct Cell {
    weight: f64,
    first: f64,
    second: f64,
}

struct Step {
    rate: f64,
    count: i32,
    gradient: f64,
    /// Over the gradient's row.
    mean_square: f64,
}

fn follows(optimizer: Optimizer, oracle: impl Fn(&mut Cell, Step)) {
    let mut random = seeded();
    for (shards, columns) in [(1, 1), (1, 67), (3, 7), (3, 33), (3, 4099)] {
        let site = Site::new();
        let builder = site.table().shards(shards).optimizer(optimizer.learning_rate(0.1));
        let table =
            builder.init(Init::Uniform { low: -1.0, high: 1.0 }).create(ROWS as usize, columns).unwrap();
        let (_shards, mut worker, mut rate) = (serve(&table), connect(&table), 0.1);
        let cell = |weight: f32| Cell { weight: weight.into(), first: 0.0, second: 0.0 };
        let mut cells = Vec::from_iter(contents(&table).into_iter().map(cell));
        for count in 1..=12 {
            if count % 5 == 0 {
                rate /= 2.0;
                worker.set_learning_rate(rate).unwrap();
            }
            // Two pushes in three reach only the first shard. The widest rows make the third take several frames.
            let (len, below) = if count % 3 == 0 { (150, ROWS) } else { (9, 16) };
            let (ids, values) = gradients(&mut random, len, below, columns);
            worker.push(Update::Gradient, &ids, &values).unwrap();
            worker.push(Update::Add, &[0], &vec![0.0; columns]).unwrap();

            let mut sums = BTreeMap::new();
            for (id, row) in ids.iter().zip(values.chunks(columns)) {
                let sum = sums.entry(*id as usize).or_insert_with(|| vec![0.0; columns]);
                sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += f64::from(*value));
            }
            for (id, sum) in sums {
                let mean_square = sum.iter().map(|value| value * value).sum::<f64>() / columns as f64;
                for (cell, gradient) in cells[id * columns..].iter_mut().zip(sum) {
                    oracle(cell, Step { rate, count, gradient, mean_square });
                }
            }
        }
        worker.flush().unwrap();
        assert_eq!(table.optimizer(), optimizer.learning_rate(rate));
        for (place, (found, Cell { weight, .. })) in contents(&table).into_iter().zip(cells).enumerate() {
            let is_close = (f64::from(found) - weight).abs() < 1e-5;
            assert!(
                is_close,
                "{found} for {weight} at {place}, with {shards} shard(s) and {columns} columns"
            );
        }
    }
}

#[test]
fn sgd() {
    follows(Optimizer::sgd(0.0), |cell, step| cell.weight -= step.rate * step.gradient);
}

#[test]
fn sgd_with_momentum_and_weight_decay() {
    follows(Optimizer::sgd(0.0).momentum(0.9).weight_decay(0.05), |cell, step| {
        cell.first = 0.9 * cell.first + step.gradient + 0.05 * cell.weight;
        cell.weight -= step.rate * cell.first;
    });
}

#[test]
fn adagrad() {
    follows(Optimizer::adagrad(0.0).eps(0.01), |cell, step| {
        cell.second += step.gradient.powi(2);
        cell.weight -= step.rate * step.gradient / (cell.second.sqrt() + 0.01);
    });
}

#[test]
fn row_adagrad() {
    follows(Optimizer::row_adagrad(0.0), |cell, step| {
        cell.second += step.mean_square;
        cell.weight -= step.rate * step.gradient / (cell.second.sqrt() + 1e-10);
    });
}

#[test]
fn adam_counts_each_gradient_push_once_in_every_shard() {
    follows(Optimizer::adam(0.0).betas(0.8, 0.99), |cell, step| {
        cell.first = 0.8 * cell.first + 0.2 * step.gradient;
        cell.second = 0.99 * cell.second + 0.01 * step.gradient.powi(2);
        let correction = (1.0 - 0.99_f64.powi(step.count)).sqrt() / (1.0 - 0.8_f64.powi(step.count));
        cell.weight -= step.rate * correction * cell.first / (cell.second.sqrt() + 1e-8);
    });
}
