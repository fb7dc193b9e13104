//! Every instruction set against plain `f64` arithmetic.

use std::cell::Cell;

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::{Example, Isa, Kernels, Loss, Matrix, Tile};

const LANES: usize = Tile::SCORE_LANES;
const ROWS: u32 = 12;

/// Repeatable values between -1 and 1.
fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut state = seed;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count).map(next).collect()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

#[track_caller]
fn assert_near(kernels: Kernels, got: impl Into<f64>, expected: f64, tolerance: f64) {
    let got = got.into();
    assert!((got - expected).abs() <= tolerance, "{kernels:?}: got {got}, expected {expected}");
}

fn bits(cells: &[Cell<f32>]) -> Vec<u32> {
    cells.iter().map(|cell| cell.get().to_bits()).collect()
}

#[test]
fn slices_match_the_oracle_at_every_length_and_alignment() {
    for kernels in Kernels::under_test() {
        for (length, offset) in (0..=300).flat_map(|length| [0, 1, 3].map(|offset| (length, offset))) {
            let (x, y) = (noise(length as u64, length + 5), noise(!0 - length as u64, length + 20));
            let (x, range) = (&x[5..], offset..offset + length);
            let dot = x.iter().zip(&y[offset..]).map(|(&x, &y)| f64::from(x) * f64::from(y)).sum();
            assert_near(kernels, kernels.dot(x, &y[range.clone()]), dot, 2e-5);
            assert_near(kernels, kernels.sum(x), x.iter().copied().map(f64::from).sum(), 2e-5);

            let check = |kernel: &dyn Fn(&mut [f32]), oracle: &dyn Fn(f64, f64) -> f64| {
                let mut got = y.clone();
                kernel(&mut got[range.clone()]);
                for (i, (&got, &y)) in got.iter().zip(&y).enumerate() {
                    match range.contains(&i) {
                        true => assert_near(kernels, got, oracle(x[i - offset].into(), y.into()), 3e-7),
                        false => assert_eq!(got, y, "{kernels:?} wrote outside the slice"),
                    }
                }
            };
            check(&|y| kernels.axpy(0.75, x, y), &|x, y| y + 0.75 * x);
            check(&|y| kernels.scale(-1.5, y), &|_, y| -1.5 * y);
            check(&|y| kernels.sigmoid(y), &|_, y| sigmoid(y));
        }
    }
}

#[test]
fn sigmoid_is_accurate_over_its_whole_range() {
    let x: Vec<f32> = (-8600..8600).map(|i| i as f32 / 100.0).collect();
    for kernels in Kernels::under_test() {
        let mut got = x.clone();
        kernels.sigmoid(&mut got);
        for (&got, &x) in got.iter().zip(&x) {
            assert_near(kernels, got, sigmoid(x.into()), 1e-6 * sigmoid(x.into()));
        }
        let mut extremes = [f32::NEG_INFINITY, f32::MIN, f32::MAX, f32::INFINITY, f32::NAN];
        kernels.sigmoid(&mut extremes);
        for (got, expected) in extremes.into_iter().zip([0.0, 0.0, 1.0, 1.0]) {
            assert_near(kernels, got, expected, 1e-37);
        }
        assert!(extremes[4].is_nan());
    }
}

/// Applies a tile as [`Tile`] documents it, and returns the scores and the loss.
fn oracle(rows: &mut [Vec<f64>], tile: Tile<'_>) -> (Vec<f64>, f64) {
    let before = rows.to_vec();
    let (mut scores, mut loss) = (vec![0.0; tile.inputs.len() * LANES], 0.0);
    let mut deltas = vec![vec![0.0; rows[0].len()]; tile.outputs.len()];
    for (i, &input) in tile.inputs.iter().enumerate() {
        let visited = rows[input as usize].clone();
        for (j, &output) in tile.outputs.iter().enumerate() {
            let output = &before[output as usize];
            let score: f64 = before[input as usize].iter().zip(output).map(|(a, b)| a * b).sum();
            scores[i * LANES + j] = score;
            let (label, score) = (f64::from(tile.positives >> j & 1), score.clamp(-30.0, 30.0));
            loss -= sigmoid(score * (2.0 * label - 1.0)).ln();
            let gradient = f64::from(tile.rate) * (label - sigmoid(score));
            for column in 0..output.len() {
                rows[input as usize][column] += gradient * output[column];
                deltas[j][column] += gradient * visited[column];
            }
        }
    }
    for (&output, delta) in tile.outputs.iter().zip(deltas) {
        rows[output as usize].iter_mut().zip(delta).for_each(|(cell, delta)| *cell += delta);
    }
    (scores, loss)
}

proptest! {
    #![proptest_config(Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn tiles_match_the_oracle(
        columns in 1..=300usize,
        offset in 0..4usize,
        inputs in prop_oneof![8 => vec(0..ROWS, 0..=13), 1 => vec(0..ROWS, 60..140)],
        outputs in vec(0..ROWS, 1..=Tile::MAX_OUTPUTS),
        upcoming in any::<[u32; 8]>(),
        positives: u8,
        rate in 0.01..0.1f32,
        seed: u64,
    ) {
        let stride = Matrix::stride_for(columns);
        let values = noise(seed, ROWS as usize * columns);
        let mut start = vec![Cell::new(0.0); offset + ROWS as usize * stride];
        for (i, &value) in values.iter().enumerate() {
            start[offset + i / columns * stride + i % columns] = Cell::new(value);
        }
        let tile = Tile::new(&inputs, &outputs, positives, rate).prefetching(&upcoming);
        let mut expected: Vec<Vec<f64>> =
            values.chunks(columns).map(|row| row.iter().copied().map(f64::from).collect()).collect();
        let (expected_scores, expected_loss) = oracle(&mut expected, tile);

        for kernels in Kernels::under_test() {
            let (fused, mut fused_loss) = (start.clone(), Loss::default());
            kernels.train(Matrix::new(&fused[offset..], columns), tile, &mut fused_loss);
            for (row, expected) in fused[offset..].chunks(stride).zip(&expected) {
                for (cell, &expected) in row.iter().zip(expected) {
                    assert_near(kernels, cell.get(), expected, 2e-5 * (1.0 + expected.abs()));
                }
                prop_assert!(row[columns..].iter().all(|cell| cell.get() == 0.0));
            }
            assert_near(kernels, fused_loss.sum(), expected_loss, 1e-5 * (1.0 + expected_loss));
            prop_assert_eq!(fused_loss.pairs(), (inputs.len() * outputs.len()) as u64);

            let (split, mut split_loss) = (start.clone(), Loss::default());
            let matrix = Matrix::new(&split[offset..], columns);
            let mut scores = vec![f32::NAN; inputs.len() * LANES];
            kernels.scores(matrix, tile, &mut scores);
            for (&got, &expected) in scores.iter().zip(&expected_scores) {
                assert_near(kernels, got, expected, 1e-5 * (1.0 + expected.abs()));
            }
            kernels.update(matrix, tile, &scores, &mut split_loss);
            prop_assert_eq!(bits(&split), bits(&fused));
            prop_assert_eq!(split_loss.sum(), fused_loss.sum());
        }
    }
}

#[test]
fn loss_stays_accurate_over_many_tiles() {
    let cells = vec![Cell::new(0.0); 16];
    let tile = Tile::new(&[0; 3], &[0; 6], 0, 0.0);
    let scores: Vec<f32> = noise(7, 50_000 * 3 * LANES).iter().map(|x| x * 40.0).collect();
    let real = scores.chunks(LANES).flat_map(|lanes| &lanes[..6]);
    let expected: f64 = real.map(|&score| f64::from(score.min(30.0)).exp().ln_1p()).sum();
    for kernels in Kernels::under_test() {
        let mut loss = Loss::default();
        for scores in scores.chunks(3 * LANES) {
            kernels.update(Matrix::new(&cells, 1), tile, scores, &mut loss);
        }
        assert_near(kernels, loss.sum(), expected, 1e-7 * expected);
        assert_eq!(loss.pairs(), 50_000 * 18);
    }
}

#[test]
fn a_score_that_is_not_finite_poisons_the_loss_but_not_the_padding() {
    for kernels in Kernels::under_test() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let cells = vec![Cell::new(0.0); 32];
            let (matrix, tile) = (Matrix::new(&cells, 3), Tile::new(&[0], &[1], 1, 0.1));
            let (mut scores, mut loss) = ([0.0; LANES], Loss::default());
            scores[0] = bad;
            kernels.update(matrix, tile, &scores, &mut loss);
            kernels.train(matrix, tile, &mut loss);
            assert!(loss.sum().is_nan(), "{kernels:?} missed {bad}");
            assert!(cells.iter().all(|cell| cell.get() == 0.0));
        }
    }
}

#[test]
fn the_cap_picks_the_best_instruction_set_below_it() {
    let available: Vec<Isa> = Kernels::available().into_iter().map(Kernels::isa).collect();
    let capped = |cap: &str| Kernels::capped(cap).unwrap().isa();
    for &isa in &available {
        assert_eq!(capped(&isa.to_string()), isa);
    }
    assert_eq!(capped("baseline"), available[0]);
    assert_eq!(Some(&capped("")), available.last());
    assert_eq!(Some(&capped("avx512")), available.last());
    let error = Kernels::capped("mmx").unwrap_err().to_string();
    assert!(error.contains("RINGSHARD_SIMD") && error.contains("baseline, neon, avx2, avx512"), "{error}");
}

fn train_on_two_rows(inputs: &[u32], outputs: &[u32]) {
    let cells = vec![Cell::new(0.0); 47];
    let tile = Tile::new(inputs, outputs, 1, 0.1);
    Kernels::available()[0].train(Matrix::new(&cells, 3), tile, &mut Loss::default());
}

#[test]
#[should_panic(expected = "row 2 is outside a matrix of 2 rows")]
fn an_input_out_of_bounds_panics() {
    train_on_two_rows(&[0, 1, 2], &[1]);
}

#[test]
#[should_panic(expected = "row 2 is outside a matrix of 2 rows")]
fn an_output_out_of_bounds_panics() {
    train_on_two_rows(&[0], &[1, 1, 1, 1, 1, 2]);
}

#[test]
#[should_panic(expected = "1 to 6 outputs, not 7")]
fn too_many_outputs_panic() {
    train_on_two_rows(&[0], &[1; 7]);
}

#[test]
#[should_panic(expected = "take 16 floats, not 8")]
fn too_little_room_for_scores_panics() {
    let cells = vec![Cell::new(0.0); 16];
    Kernels::available()[0].scores(Matrix::new(&cells, 3), Tile::new(&[0, 0], &[0], 1, 0.1), &mut [0.0; 8]);
}

#[test]
#[should_panic(expected = "equal lengths, not 2 and 3")]
fn unequal_lengths_panic() {
    Kernels::available()[0].dot(&[0.0; 2], &[0.0; 3]);
}

#[test]
fn pooled_tiles_match_the_oracle_whole_and_in_two_steps() {
    let (inputs, outputs) = ([0, 1, 0], [2, 3, 4, 2, 5, 6, 7]);
    for (kernels, columns) in Kernels::under_test()
        .into_iter()
        .flat_map(|one| [1, 9, 47, 100, 300, 1100].map(|columns| (one, columns)))
    {
        let (stride, values) = (Matrix::stride_for(columns), noise(columns as u64, 8 * columns));
        let value = |row: u32, column: usize| f64::from(values[row as usize * columns + column] / 4.0);
        let cell = |at: usize| {
            Cell::new(if at % stride < columns {
                value((at / stride) as u32, at % stride) as f32
            } else {
                0.0
            })
        };
        let [together, single, stepped] = [(); 3].map(|()| Vec::from_iter((0..8 * stride).map(cell)));
        let tiles = [
            Tile::new(&inputs, &outputs[..6], 0b101, 0.5).pooled(),
            Tile::new(&inputs, &outputs[6..], 1, 0.5).pooled(),
        ];
        let (mut loss, mut scores) = (Loss::default(), [0.0; 8]);
        kernels.train_pooled(Matrix::new(&together, columns), &tiles, &mut loss);
        assert_eq!(loss.pairs(), 7);

        let mean = |column| inputs.iter().map(|row| value(*row, column)).sum::<f64>() / 3.0;
        let mut expected: Vec<_> = (0..8 * stride).map(|at| f64::from(cell(at).get())).collect();
        for (row, label) in outputs.into_iter().zip([1.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]) {
            let gradient =
                0.5 * (label - sigmoid((0..columns).map(|column| mean(column) * value(row, column)).sum()));
            for column in 0..columns {
                expected[row as usize * stride + column] += gradient * mean(column);
                inputs.iter().for_each(|input| {
                    expected[*input as usize * stride + column] += gradient * value(row, column)
                });
            }
        }
        together
            .iter()
            .zip(expected)
            .for_each(|(found, expected)| assert_near(kernels, found.get(), expected, 1e-5));

        kernels.train(Matrix::new(&single, columns), tiles[0], &mut loss);
        kernels.scores(Matrix::new(&stepped, columns), tiles[0], &mut scores);
        kernels.update(Matrix::new(&stepped, columns), tiles[0], &scores, &mut loss);
        assert_eq!(bits(&single), bits(&stepped));
    }
}

/// A matrix of `ROWS` rows, after `train` has had it.
fn trained(columns: usize, train: impl Fn(Matrix<'_>)) -> Vec<Cell<f32>> {
    let cells = vec![Cell::new(0.0); ROWS as usize * Matrix::stride_for(columns)];
    let matrix = Matrix::new(&cells, columns);
    for row in 0..ROWS {
        matrix
            .row(row)
            .iter()
            .zip(noise(row.into(), columns))
            .for_each(|(cell, value)| cell.set(value / 2.0));
    }
    train(matrix);
    cells
}

/// Applies pairs as `train_pairs` documents it, and returns the loss.
fn pairs_oracle(rows: &mut [Vec<f64>], pairs: &[[u32; 2]], noise: &[u32], rate: f64) -> f64 {
    let (groups, mut loss) = (pairs.len().div_ceil(Kernels::PAIR_GROUP), 0.0);
    for group in 0..groups {
        let noise = &noise[group * noise.len() / groups..(group + 1) * noise.len() / groups];
        let (first, further) = noise.split_at(noise.len().min(5));
        let steps = further.chunks(6).map(|six| (Some(six[0]), &six[1..]));
        for (stand_in, shared) in [(None, first)].into_iter().chain(steps) {
            let (before, mut deltas) = (rows.to_vec(), vec![vec![0.0; rows[0].len()]; rows.len()]);
            for &[input, output] in pairs[group..].iter().step_by(groups) {
                let (input, visited) = (input as usize, rows[input as usize].clone());
                for (j, &id) in [stand_in.unwrap_or(output)].iter().chain(shared).enumerate() {
                    let (id, label) = (id as usize, f64::from(j == 0 && stand_in.is_none()));
                    let score: f64 = before[input].iter().zip(&before[id]).map(|(a, b)| a * b).sum();
                    loss -= sigmoid(score * (2.0 * label - 1.0)).ln();
                    let gradient = rate * (label - sigmoid(score));
                    for column in 0..visited.len() {
                        rows[input][column] +=
                            gradient * if j == 0 { rows[id][column] } else { before[id][column] };
                        (if j == 0 { &mut rows[id] } else { &mut deltas[id] })[column] +=
                            gradient * visited[column];
                    }
                }
            }
            rows.iter_mut().flatten().zip(deltas.concat()).for_each(|(cell, delta)| *cell += delta);
        }
    }
    loss
}

#[test]
fn pairs_match_the_oracle() {
    for (columns, count, negatives) in
        [(1, 1, 5), (9, 0, 5), (16, 8, 0), (47, 13, 2), (100, 41, 5), (300, 20, 13)]
    {
        let pairs = Vec::from_iter((0..count).map(|n: u32| [n * n % 5, 5 + n * 3 % 7]));
        let noise = Vec::from_iter((0..count.div_ceil(8) * negatives).map(|n| 5 + n * n % 7));
        let as_rows = |cells: &[Cell<f32>]| {
            let row = |row: &[Cell<f32>]| Vec::from_iter(row.iter().map(|cell| f64::from(cell.get())));
            Vec::from_iter(cells.chunks(Matrix::stride_for(columns)).map(row))
        };
        let mut expected = as_rows(&trained(columns, |_| {}));
        let expected_loss = pairs_oracle(&mut expected, &pairs, &noise, 0.03125);
        for kernels in Kernels::under_test() {
            let found = trained(columns, |matrix| {
                let mut loss = Loss::default();
                kernels.train_pairs(matrix, &pairs, &noise, 0.03125, &mut loss);
                assert_eq!(loss.pairs(), u64::from(count * (1 + negatives)));
                assert_near(kernels, loss.sum(), expected_loss, 1e-5 * (1.0 + expected_loss));
            });
            for (found, expected) in as_rows(&found).concat().into_iter().zip(expected.concat()) {
                assert_near(kernels, found, expected, 1e-5);
            }
        }
    }
}

#[test]
fn examples_match_the_oracle() {
    let outputs = Vec::from_iter((0..64).map(|n| 5 + n * n % 7));
    let shapes: [(&[u32], usize); 13] =
        std::array::from_fn(|n| (&[0, 1, 2, 0, 4][n % 5..], [1, 6, 2, 64, 7, 3][n % 7 % 6]));
    let examples =
        shapes.map(|(inputs, count)| Example::new(inputs, &outputs[..count], 0x8000_0000_0000_0069).unwrap());
    for columns in [1, 9, 47, 100, 300] {
        let value = |cell: &Cell<f32>| f64::from(cell.get());
        let start = trained(columns, |_| {});
        let mut rows = Vec::from_iter(
            start.chunks(Matrix::stride_for(columns)).map(|row| Vec::from_iter(row.iter().map(value))),
        );
        let mean = |rows: &[Vec<f64>], inputs: &[u32], column: usize| {
            inputs.iter().map(|id| rows[*id as usize][column]).sum::<f64>() / inputs.len() as f64
        };
        // An example of 64 outputs is a group by itself.
        for group in [&shapes[..3], &shapes[3..4], &shapes[4..10], &shapes[10..11], &shapes[11..]] {
            let before = rows.clone();
            for &(inputs, count) in group {
                let mut step = vec![0.0; columns];
                // A lone input is read in place.
                let source = if inputs.len() == 1 { rows.clone() } else { before.clone() };
                for (j, &id) in outputs[..count].iter().enumerate() {
                    let score = (0..columns)
                        .map(|column| mean(&before, inputs, column) * before[id as usize][column])
                        .sum();
                    let gradient = (f64::from([0, 3, 5, 6, 63].contains(&j)) - sigmoid(score)) / 64.0;
                    for (column, step) in step.iter_mut().enumerate() {
                        *step += gradient * rows[id as usize][column];
                        rows[id as usize][column] += gradient * mean(&source, inputs, column);
                    }
                }
                inputs.iter().for_each(|id| {
                    rows[*id as usize].iter_mut().zip(&step).for_each(|(cell, step)| *cell += step)
                });
            }
        }
        for kernels in Kernels::under_test() {
            let found = trained(columns, |matrix| {
                kernels.train_examples(matrix, &examples, 1.0 / 64.0, &mut Loss::default())
            });
            found
                .iter()
                .zip(rows.concat())
                .for_each(|(found, expected)| assert_near(kernels, found.get(), expected, 2e-5));
        }
    }
    assert!(
        Example::new(&[], &[1], 0)
            .or(Example::new(&[0], &[], 0))
            .or(Example::new(&[0], &[1; 65], 0))
            .is_none()
    );
}

#[test]
fn training_gives_the_same_bits_on_every_instruction_set_that_fuses() {
    let pairs = Vec::from_iter((0..41).map(|n: u32| [n * n % 5, 5 + n * 3 % 7]));
    let noise = Vec::from_iter((0..6 * 7).map(|n| 5 + n * n % 7));
    for kernels in Kernels::under_test().into_iter().filter(|kernels| kernels.isa() != Isa::Baseline) {
        let train = |matrix: Matrix<'_>| {
            let (tile, loss) = (Tile::new(&[0, 1, 2], &noise[..6], 0b11, 0.1), &mut Loss::default());
            kernels.train_pairs(matrix, &pairs, &noise, 0.05, loss);
            kernels.train(matrix, tile, loss);
            kernels.train(matrix, tile.pooled(), loss);
            kernels.train_examples(
                matrix,
                &[Example::new(&[0, 3, 1], &noise[..11], 0b1011).unwrap(); 9],
                0.05,
                loss,
            );
        };
        let all = (1..=130).flat_map(|columns| bits(&trained(columns, train)));
        let hash = all.fold(0_u64, |hash, bits| (hash ^ u64::from(bits)).wrapping_mul(0x100_0000_01b3));
        assert_eq!(hash, 5_431_471_211_344_550_166, "{kernels:?} differs from what AVX2 gave");
    }
}

#[test]
fn combined_rows_match_the_oracle() {
    for (kernels, width) in
        Kernels::under_test().into_iter().flat_map(|one| [0, 5, 128, 200].map(|width| (one, width)))
    {
        let (weights, rows, mut out) = (noise(1, 7), noise(2, 7 * width), vec![9.0; width]);
        kernels.combine_rows(&weights, &rows, &mut out);
        let expected =
            |column: usize| (0..7).map(|row| f64::from(weights[row] * rows[row * width + column])).sum();
        out.iter()
            .enumerate()
            .for_each(|(column, found)| assert_near(kernels, *found, expected(column), 1e-5));
    }
}
