//! Runs that succeed.

use std::fs;

use ringshard::kernel::{Isa, Kernels};
use ringshard::word2vec::Vectors;

use crate::fixture::{Bench, assert_failed, assert_learned_topics, fixed_corpus, topics};

#[test]
fn every_mode_learns_and_reports() {
    let bench = Bench::new(topics(20, 10, 8, 5000));
    for flags in
        ["--shards 1", "--shards 3", "--mode hogwild --shards 3 --workers 2", "--window 30 --negative 13"]
    {
        let (vectors, report) = bench.train(&format!("--dim 40 --sample 0 --epochs 3 {flags}"));
        assert_learned_topics(&vectors);
        assert_eq!((&report["vocabulary"], &report["corpus_words"]), (&200.into(), &40_000.into()));
        let loss: Vec<_> =
            report["loss"].as_array().unwrap().iter().map(|loss| loss.as_f64().unwrap()).collect();
        assert!(loss.len() == 3 && loss[0] < 0.7 && loss[2] < loss[0], "{loss:?}");
        let words = report["words_per_s"].as_f64().unwrap() * report["train_s"].as_f64().unwrap();
        assert_eq!(words.round(), 120_000.0);
    }
}

#[test]
fn any_number_of_shards_and_workers_gives_the_same_vectors() {
    let bench = Bench::new(topics(60, 10, 8, 6000));
    for model in ["", "--negative 12 --window 9", "--hs --negative 2", "--model cbow --hs --negative 2"] {
        let run = |flags| {
            let (vectors, report) = bench.train(&format!("--dim 30 --epochs 2 {model} {flags}"));
            (vectors, report["loss"].clone())
        };
        let first = run("--shards 1");
        for flags in ["--shards 2 --workers 3", "--shards 3", "--shards 8 --workers 1", "--shards 11"] {
            assert!(first == run(flags), "{model} {flags}");
        }
        assert!(first != run("--seed 2"));
    }
}

/// The numbers are from AVX2.
#[test]
fn every_instruction_set_that_fuses_gives_the_same_file() {
    let bench = Bench::new(fixed_corpus());
    for isa in Kernels::available().into_iter().map(Kernels::isa).filter(|isa| *isa != Isa::Baseline) {
        let hashes = ["", "--hs --negative 7", "--model cbow", "--model cbow --hs"].map(|model| {
            let mut command = bench.command(&format!("train corpus -o out.bin --dim 100 --epochs 2 {model}"));
            assert_failed(&command.env("RINGSHARD_SIMD", isa.to_string()).output().unwrap(), 0, &[]);
            let bytes = fs::read(bench.path("out.bin")).unwrap();
            bytes.iter().fold(0_u32, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x100_0193))
        });
        assert_eq!(hashes, [870_560_082, 1_863_419_872, 1_147_679_104, 3_558_402_297], "{isa}");
    }
}

#[test]
fn both_formats_hold_the_same_words_most_frequent_first() {
    let bench = Bench::new("rare common common often often common\n".repeat(50));
    let (binary, _) = bench.train("--dim 3 --sample 0");
    assert!(bench.run("train corpus -o out.txt --dim 3 --sample 0").status.success());
    assert_eq!(Vectors::load(bench.path("out.txt")).unwrap(), binary);
    let text = fs::read_to_string(bench.path("out.txt")).unwrap();
    assert!(text.lines().map(|line| line.split(' ').next().unwrap()).eq(["3", "common", "often", "rare"]));
}

#[test]
fn t1_one_long_line_and_many_short_ones_are_trained_to_the_end() {
    // The last topic's words occur only in the last sentences.
    let sorted = |text: String| {
        let mut lines: Vec<_> = text.split_inclusive('\n').collect();
        lines.sort_by_key(|line| line.split('w').next());
        lines.concat()
    };
    for corpus in [sorted(topics(10, 8, 3, 20_000)), sorted(topics(10, 8, 3, 20_000)).replace('\n', " ")] {
        assert_learned_topics(&Bench::new(corpus).train("--dim 20 --sample 0").0);
    }
}

#[test]
fn windows_stop_at_the_end_of_a_line() {
    let output = Bench::new("one\nword\neach\n".repeat(2000)).run("train corpus -o out --sample 0");
    assert_failed(&output, 1, &["no sentence had two words"]);
}

#[test]
fn t5_tiny_corpora_train() {
    let three = Bench::new("the cat sat\nthe dog sat\na bird flew\n");
    for mode in ["sharded", "hogwild"] {
        let (vectors, _) =
            three.train(&format!("--min-count 1 --workers 4 --shards 2 --mode {mode} --sample 0"));
        assert!(
            vectors.len() == 7
                && (0..7).flat_map(|index| vectors.vector(index)).all(|value| value.is_finite())
        );
    }
    let twenty = Bench::new(topics(4, 5, 12, 4000));
    for flags in ["--shards 1", "--shards 2", "--shards 2 --lr 0.05"] {
        assert_learned_topics(&twenty.train(&format!("--sample 0 {flags}")).0);
    }
}

#[test]
fn similar_lists_neighbours_and_escapes_them() {
    let bench = Bench::new("3 2\nking 1 0\nqueen 1 1\n\x1b[2J 0 1\n");
    assert_eq!(bench.run("similar corpus king").stdout, b"queen\t0.7071\n\\u{1b}[2J\t0.0000\n");
    assert_eq!(bench.run("similar corpus king -k 1").stdout, b"queen\t0.7071\n");
    assert_failed(&bench.run("similar corpus kong"), 1, &["\"kong\" is not among the 3 words"]);
}

#[test]
fn the_demo_learns() {
    let output = Bench::new("").run("demo");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.contains("shard 1") && text.contains("30 of 30"), "{text}");
}
