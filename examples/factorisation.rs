//! Factorises a matrix of ratings. Four worker processes share two served tables, of users and of items.

use std::env;
use std::process::{self, Command};

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use ringshard::Result;
use ringshard::shard::{Init, Optimizer, Supervisor, Table, Update, serve_if_child};

const WORKERS: usize = 4;
const USERS: u32 = 2000;
const ITEMS: u32 = 1000;
const FACTORS: usize = 8;
const TRAINING: usize = 200_000;
const HELD_OUT: usize = 20_000;
const EPOCHS: usize = 10;
const BATCH: usize = 256;

struct Rating {
    /// The user and the item.
    ids: [u32; 2],
    score: f32,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    serve_if_child();
    let ratings = ratings();
    let (training, held_out) = ratings.split_at(TRAINING);
    if let [index, users, items] = &Vec::from_iter(env::args().skip(1))[..] {
        let share = training.chunks(TRAINING / WORKERS).nth(index.parse()?).ok_or("no such worker")?;
        return Ok(train(&[Table::named(users).open()?, Table::named(items).open()?], share)?);
    }

    let names = ["users", "items"].map(|name| format!("{name}-{}", process::id()));
    let create = |name: &str, rows: u32, seed| {
        let table = Table::named(name).optimizer(Optimizer::adagrad(0.3)).seed(seed);
        table.init(Init::Normal { mean: 0.0, deviation: 0.1 }).create(rows as usize, FACTORS)
    };
    let tables = [create(&names[0], USERS, 1)?, create(&names[1], ITEMS, 2)?];
    let shards = [Supervisor::start(&tables[0])?, Supervisor::start(&tables[1])?];

    let program = env::current_exe()?;
    let workers =
        (0..WORKERS).map(|index| Command::new(&program).arg(index.to_string()).args(&names).spawn());
    for mut worker in workers.collect::<Result<Vec<_>, _>>()? {
        if !worker.wait()?.success() {
            return Err("a worker failed".into());
        }
    }
    shards.into_iter().try_for_each(Supervisor::stop)?;

    let [(_, users), (_, items)] = pull(&tables, held_out)?;
    let mean = training.iter().map(|rating| rating.score).sum::<f32>() / TRAINING as f32;
    let error = |predict: &dyn Fn(usize) -> f32| {
        let squares = held_out.iter().enumerate().map(|(at, rating)| (predict(at) - rating.score).powi(2));
        (squares.sum::<f32>() / HELD_OUT as f32).sqrt()
    };
    println!("held-out RMSE of the mean:  {:.3}", error(&|_| mean));
    println!("held-out RMSE of the model: {:.3}", error(&|at| dot(&users[at], &items[at])));
    Ok(())
}

type Row = [f32; FACTORS];

fn train(tables: &[Table; 2], share: &[Rating]) -> Result<()> {
    let mut workers = [tables[0].worker()?, tables[1].worker()?];
    for batch in (0..EPOCHS).flat_map(|_| share.chunks(BATCH)) {
        let [(user_ids, mut users), (item_ids, mut items)] = pull(tables, batch)?;
        // Each row is replaced by its gradient.
        for ((user, item), rating) in users.iter_mut().zip(&mut items).zip(batch) {
            let error = dot(user, item) - rating.score;
            (*user, *item) = (item.map(|value| error * value), user.map(|value| error * value));
        }
        workers[0].push(Update::Gradient, &user_ids, users.as_flattened())?;
        workers[1].push(Update::Gradient, &item_ids, items.as_flattened())?;
        // Otherwise a worker could push many gradients before the first has changed what it pulls.
        workers.iter_mut().try_for_each(|worker| worker.flush())?;
    }
    Ok(())
}

/// The ids and the rows of these ratings' users, and those of their items.
fn pull(tables: &[Table; 2], ratings: &[Rating]) -> Result<[(Vec<u32>, Vec<Row>); 2]> {
    let side = |side: usize| {
        let ids = Vec::from_iter(ratings.iter().map(|rating| rating.ids[side]));
        let mut rows = vec![Row::default(); ids.len()];
        tables[side].pull(&ids, rows.as_flattened_mut()).map(|()| (ids, rows))
    };
    Ok([side(0)?, side(1)?])
}

/// Products of hidden factors, with noise that leaves no model an error below 0.1.
fn ratings() -> Vec<Rating> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let [users, items] = [USERS, ITEMS].map(|count| {
        Vec::from_iter((0..count).map(|_| [(); FACTORS].map(|()| random.random_range(-1.0..1.0))))
    });
    let rating = |_| {
        let ids = [USERS, ITEMS].map(|count| random.random_range(0..count));
        let noise = random.random_range(-0.175..0.175);
        Rating { ids, score: dot(&users[ids[0] as usize], &items[ids[1] as usize]) + noise }
    };
    (0..TRAINING + HELD_OUT).map(rating).collect()
}

fn dot(a: &Row, b: &Row) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
