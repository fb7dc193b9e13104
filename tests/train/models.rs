//! The four models, and the settings that gensim's users expect.

use std::fs;

use ringshard::word2vec::Vectors;

use crate::common::is_permitted;
use crate::fixture::{Bench, COMMAND, assert_failed, assert_learned_topics, topics};

#[test]
fn every_model_learns_in_every_mode() {
    let bench = Bench::new(topics(10, 10, 16, 2000));
    for model in [
        "--model cbow",
        "--model cbow --hs",
        "--model cbow --hs --negative 7 --window 20",
        "--hs",
        "--hs --negative 2",
    ] {
        for mode in ["--shards 1", "--shards 2", "--mode hogwild --shards 2"] {
            println!("{model} {mode}");
            assert_learned_topics(&bench.train(&format!("--dim 20 --sample 0 --epochs 2 {model} {mode}")).0);
        }
    }
}

#[test]
fn each_setting_changes_the_result() {
    let bench = Bench::new(topics(5, 10, 8, 300) + &"t0w0 t0w1\n".repeat(500));
    let all = ["", "--hs", "--hs --negative 5", "--model cbow", "--min-lr 0.02", "--ns-exponent -0.5"]
        .map(|flags| bench.train(&format!("--dim 8 {flags}")).0);
    assert!(all.iter().all(|one| all.iter().filter(|other| *other == one).count() == 1));
    for flags in ["--negative 0", "--min-lr 1", "--max-vocab 0"] {
        assert_failed(
            &bench.run(&format!("train corpus -o out.bin {flags}")),
            2,
            &[flags.split(' ').next().unwrap()],
        );
    }
}

#[test]
fn the_vocabulary_is_capped_and_saved_and_safetensors_load() {
    let bench = Bench::new("c a a b b a d\n".repeat(50));
    let (vectors, _) = bench.train("--dim 3 --sample 0 --max-vocab 3 --save-vocab words");
    assert_eq!(fs::read_to_string(bench.path("words")).unwrap(), "a 150\nb 100\nc 50\n");
    assert_failed(&bench.run("train corpus -o out.safetensors --dim 3 --sample 0 --max-vocab 3"), 0, &[]);
    assert!(fs::read(bench.path("out.safetensors")).unwrap()[8..].starts_with(b"{"));
    assert_eq!(Vectors::load(bench.path("out.safetensors")).unwrap(), vectors);
    assert_failed(&bench.run("train corpus -o out.bin --max-vocab 1 --hs"), 1, &["nothing was trained"]);
}

#[test]
fn init_keeps_earlier_words_and_adds_new_ones() {
    let bench = Bench::new("old new\n".repeat(50) + "rare once\n");
    fs::write(bench.path("earlier"), "absent 1 2\nold 3 4\nrare 5 6\n").unwrap();
    let (vectors, _) = bench.train("--init earlier --sample 0 --lr 1e-4");
    assert!((0..4).map(|index| vectors.word(index)).eq(["new", "old", "rare", "absent"].map(str::as_bytes)));
    assert!(
        vectors.vector(1) != [3.0, 4.0]
            && (vectors.vector(1)[0] - 3.0).abs() < 0.1
            && vectors.vector(3) == [1.0, 2.0]
    );
    assert_failed(&bench.run("train corpus -o out.bin --init earlier --dim 5"), 1, &["2 dimensions"]);
}

#[test]
fn t11_a_table_that_outgrows_the_folder_trains_all_the_same() {
    let unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"];
    if !is_permitted(&[&unshare[..], &["mount -t tmpfs tmpfs /mnt"]].concat()) {
        return;
    }
    let (bench, flags) = (Bench::new(topics(200, 10, 8, 3000)), "--dim 1000 --epochs 1 --shards 2");
    let script = format!(
        r#"mount -t tmpfs -o size=8m tmpfs /mnt && RINGSHARD_DIR=/mnt "$0" train corpus -o small.bin {flags}"#
    );
    assert_failed(
        &bench.program(unshare[0]).args(&unshare[1..]).args([&script, COMMAND]).output().unwrap(),
        0,
        &[],
    );
    assert!(Vectors::load(bench.path("small.bin")).unwrap() == bench.train(flags).0);
}
