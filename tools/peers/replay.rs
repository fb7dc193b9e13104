//! For `optimizers.py`: loads a table, applies the steps on standard input, and saves it.
//!
//! usage: replay OPTIMIZER FIRST_VALUES CHECKPOINT
//!
//! Each line is JSON: a new learning rate, or a push as `[ids, gradients]`.

use std::{env, io};

use ringshard::shard::{Optimizer, Supervisor, Table, Update, serve_if_child};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    serve_if_child();
    let [name, first_values, checkpoint] = &Vec::from_iter(env::args().skip(1))[..] else {
        return Err("usage: replay OPTIMIZER FIRST_VALUES CHECKPOINT".into());
    };
    let optimizer = match name.as_str() {
        "sgd" => Optimizer::sgd(0.0),
        "sgd-momentum" => Optimizer::sgd(0.0).momentum(0.9).weight_decay(0.01),
        "adagrad" => Optimizer::adagrad(0.0),
        "row-adagrad" => Optimizer::row_adagrad(0.0),
        "adam" => Optimizer::adam(0.0),
        _ => return Err(format!("there is no optimizer {name:?}").into()),
    };
    let table = Table::named(name).shards(3).optimizer(optimizer).load(first_values)?;
    let shards = Supervisor::start(&table)?;
    let mut worker = table.worker()?;
    for line in io::stdin().lines() {
        let line = line?;
        if let Ok(rate) = line.parse() {
            worker.set_learning_rate(rate)?;
        } else {
            let (ids, gradients): (Vec<u32>, Vec<f32>) = serde_json::from_str(&line)?;
            worker.push(Update::Gradient, &ids, &gradients)?;
        }
    }
    table.save(checkpoint)?;
    Ok(shards.stop()?)
}
