//! Trains logistic regression in four processes, and goes on when one of them is killed.
//!
//! `data_parallel` kills rank 0, which is the root. `data_parallel 2` kills rank 2 instead.

use std::env;
use std::process::{self, Command};

use nix::sys::signal::{Signal, raise};
use ringshard::group::{Deal, Group, Reduction};
use ringshard::{Error, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const RANKS: usize = 4;
const SAMPLES: usize = 10_000;
const FEATURES: usize = 4;
const STEPS: usize = 200;
const LEARNING_RATE: f32 = 2.0;

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Sample {
    features: [f32; FEATURES],
    label: f32,
}
ringshard::message!(Sample { features, label }, type_id = 1);

#[derive(Default)]
struct Model {
    weights: [f32; FEATURES],
    step: usize,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let victim = env::args().nth(1).unwrap_or("0".into());
    if env::var_os("RINGSHARD_GROUP").is_none() {
        return launch(&victim);
    }
    let (mut group, mut model) = (Group::from_env()?, Model::default());
    loop {
        match train(&mut group, &mut model, &victim) {
            // A death stops all survivors in the same step, so their models are still equal.
            Err(error @ Error::PeerDied(_)) => {
                group.regroup()?;
                if group.rank() == 0 {
                    println!("{error}; {} ranks go on from step {}", group.size(), model.step);
                }
            }
            done => return Ok(done?),
        }
    }
}

fn launch(victim: &str) -> Result<(), Box<dyn std::error::Error>> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(victim).env("RINGSHARD_GROUP", format!("data-parallel-{}", process::id()));
    command.env("WORLD_SIZE", RANKS.to_string());
    let ranks = (0..RANKS).map(|rank| command.env("RANK", rank.to_string()).spawn());
    let mut finished = 0;
    for mut rank in ranks.collect::<Result<Vec<_>, _>>()? {
        finished += usize::from(rank.wait()?.success());
    }
    if finished < RANKS - 1 { Err(format!("only {finished} ranks finished").into()) } else { Ok(()) }
}

fn train(group: &mut Group, model: &mut Model, victim: &str) -> Result<()> {
    // Whichever rank is the root now loads the data.
    let all = if group.rank() == 0 { load() } else { Vec::new() };
    let share = group.scatter(0, &all, &Deal::by_rank())?.to_vec();

    while model.step < STEPS {
        if model.step == STEPS / 2 && group.id() == victim {
            raise(Signal::SIGKILL).expect("a process may signal itself");
        }
        let mut sums = [0.0; FEATURES + 2];
        let [gradient @ .., loss, right] = &mut sums;
        for Sample { features, label } in &share {
            let predicted = 1.0 / (1.0 + (-dot(&model.weights, features)).exp());
            gradient.iter_mut().zip(features).for_each(|(sum, x)| *sum += (predicted - label) * x);
            *loss -= (1.0 - (predicted - label).abs()).ln();
            *right += f32::from(predicted.round() == *label);
        }
        group.all_reduce(&mut sums, Reduction::Sum)?;

        let [gradient @ .., loss, accuracy] = sums.map(|sum| sum / SAMPLES as f32);
        model.weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= LEARNING_RATE * slope);
        model.step += 1;
        if group.rank() == 0 && model.step.is_multiple_of(40) {
            println!("step {:3}: loss {loss:.4}, accuracy {:.1}%", model.step, 100.0 * accuracy);
        }
    }
    Ok(())
}

/// Points in a cube, labelled by the side of a plane that they lie on, with some noise.
fn load() -> Vec<Sample> {
    let mut state = 1_u64;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    let sample = |_| {
        let features = [(); FEATURES].map(|()| random());
        Sample { features, label: f32::from(dot(&[2.0, -3.0, 0.5, 1.0], &features) > 0.5 * random()) }
    };
    (0..SAMPLES).map(sample).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
