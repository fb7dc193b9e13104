//! The kernels on every instruction set that this processor has. Each benchmark first checks its answer.

use std::{cell::Cell, hint::black_box};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use ringshard::kernel::{Kernels, Loss, Matrix, Tile};

const ROWS: usize = 77_498;
const WINDOWS: usize = 1 << 16;
const RATE: f32 = 0.025;

/// Repeatable values from 0 to 1.
fn uniform() -> impl FnMut() -> f32 {
    let mut state = 1u64;
    move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 24) as f32
    }
}

fn assert_near(got: f32, expected: f32) {
    assert!((got - expected).abs() <= 1e-4 * expected.abs().max(1e-3), "got {got}, expected {expected}");
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn slices(criterion: &mut Criterion) {
    for length in [100, 4096] {
        let x: Vec<f32> = std::iter::repeat_with(uniform()).take(length).collect();
        let mut group = criterion.benchmark_group(format!("slices/{length}"));
        group.throughput(Throughput::Elements(length as u64));
        for kernels in Kernels::available() {
            let id = |name| BenchmarkId::new(name, kernels.isa());
            assert_near(kernels.dot(&x, &x), x.iter().map(|x| x * x).sum());
            group.bench_function(id("dot"), |b| b.iter(|| kernels.dot(black_box(&x), &x)));
            assert_near(kernels.sum(&x), x.iter().sum());
            group.bench_function(id("sum"), |b| b.iter(|| kernels.sum(black_box(&x))));

            let mut in_place = |name, kernel: &dyn Fn(&mut [f32]), oracle: fn(f32) -> f32| {
                let mut y = x.clone();
                kernel(&mut y);
                y.iter().zip(&x).for_each(|(&y, &x)| assert_near(y, oracle(x)));
                group.bench_function(id(name), |b| b.iter(|| kernel(black_box(&mut y))));
            };
            in_place("axpy", &|y| kernels.axpy(0.5, &x, y), |x| 1.5 * x);
            in_place("scale", &|y| kernels.scale(-1.0, y), |x| -x);
            in_place("sigmoid", &|y| kernels.sigmoid(y), sigmoid);
        }
    }
}

/// Each window is 6 outputs from the matrix's second half, then 1 to 10 inputs from its first, by Zipf's law.
fn windows() -> Vec<Vec<u32>> {
    let (mut uniform, words) = (uniform(), ROWS as u32 / 2);
    let window = |_| {
        let ids = Tile::MAX_OUTPUTS + 1 + (uniform() * 10.0) as usize;
        let id = |i| (words as f32).powf(uniform()) as u32 - 1 + u32::from(i < Tile::MAX_OUTPUTS) * words;
        (0..ids).map(id).collect()
    };
    (0..WINDOWS).map(window).collect()
}

/// Checks one step on two rows against scalar arithmetic.
fn check_step(matrix: Matrix<'_>, step: impl FnOnce(Tile<'_>, &mut Loss)) {
    let row = |id| matrix.row(id).iter().map(Cell::get).collect::<Vec<_>>();
    let (input, output, mut loss) = (row(0), row(1), Loss::default());
    let p = sigmoid(input.iter().zip(&output).map(|(a, b)| a * b).sum());
    step(Tile::new(&[0], &[1], 1, RATE), &mut loss);
    assert_near(loss.sum() as f32, -p.ln());
    for (id, own, other) in [(0, &input, &output), (1, &output, &input)] {
        for (column, got) in row(id).into_iter().enumerate() {
            assert_near(got, own[column] + RATE * (1.0 - p) * other[column]);
        }
    }
}

fn tiles(criterion: &mut Criterion) {
    let windows = windows();
    for (name, columns) in [("train", 100), ("train", 300), ("scores+update", 56), ("scores+update", 152)] {
        let mut group = criterion.benchmark_group(name);
        for kernels in Kernels::available() {
            let cells = vec![Cell::new(0.0); ROWS * Matrix::stride_for(columns) + 15];
            let matrix = Matrix::new(&cells[cells.as_ptr().align_offset(64)..], columns);
            let mut uniform = uniform();
            for cell in (0..ROWS as u32).flat_map(|id| matrix.row(id)) {
                cell.set((uniform() - 0.5) / 10.0);
            }
            let (fused, mut scores) = (name == "train", [0.0; 10 * Tile::SCORE_LANES]);
            let mut step = |tile: Tile<'_>, inputs: usize, loss: &mut Loss| {
                if fused {
                    kernels.train(matrix, tile, loss);
                } else {
                    let scores = &mut scores[..inputs * Tile::SCORE_LANES];
                    kernels.scores(matrix, tile, scores);
                    kernels.update(matrix, tile, scores, loss);
                }
            };
            check_step(matrix, |tile, loss| step(tile, 1, loss));

            let (mut next, mut loss) = (0, Loss::default());
            group.bench_function(BenchmarkId::new(columns.to_string(), kernels.isa()), |b| {
                b.iter(|| {
                    next = (next + 1) % WINDOWS;
                    let (outputs, inputs) = windows[next].split_at(Tile::MAX_OUTPUTS);
                    let ahead = &windows[(next + 2) % WINDOWS];
                    let upcoming = std::array::from_fn(|index| ahead[index.min(ahead.len() - 1)]);
                    let tile = Tile::new(inputs, outputs, 1, RATE).prefetching(&upcoming);
                    step(tile, inputs.len(), &mut loss);
                })
            });
            assert!(loss.sum().is_finite(), "training diverged");
        }
    }
}

criterion_group!(benches, slices, tiles);
criterion_main!(benches);
