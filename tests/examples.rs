//! Runs the examples, which a plain `cargo test` builds. Before `--test examples`, run `cargo build --examples`.

mod common;

use std::env;
use std::process::Command;

/// What the example prints. It must succeed, and leave no segment.
fn run(example: &str, args: &[&str]) -> String {
    let (folder, test) = (common::folder(), env::current_exe().unwrap());
    let program = test.ancestors().nth(2).unwrap().join("examples").join(example);
    let mut command = Command::new("timeout");
    command.arg(common::DEADLINE.as_secs().to_string()).arg(program).args(args);
    let output = command.env("RINGSHARD_DIR", folder.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(common::files_in(folder.path()), 0);
    String::from_utf8(output.stdout).unwrap()
}

fn number_after(label: &str, text: &str) -> f32 {
    let (_, rest) = text.rsplit_once(label).unwrap_or_else(|| panic!("no {label:?} in {text}"));
    rest.trim_start().split(['\n', '%']).next().unwrap().parse().unwrap()
}

#[test]
fn data_parallel_finishes_training_without_a_killed_rank() {
    for victim in ["0", "2"] {
        let text = run("data_parallel", &[victim]);
        assert!(text.contains("3 ranks go on from step 100") && text.contains("step 200"), "{text}");
        assert!(number_after("accuracy", &text) > 90.0, "{text}");
    }
}

#[test]
#[cfg(feature = "shard")]
fn factorisation_predicts_held_out_ratings_almost_to_their_noise() {
    let text = run("factorisation", &[]);
    assert!((0.9..1.0).contains(&number_after("mean:", &text)), "{text}");
    assert!((0.1..0.15).contains(&number_after("model:", &text)), "{text}");
}

#[test]
#[cfg(feature = "shard")]
fn handler_applies_its_messages_and_refuses_a_bad_one() {
    let text = run("handler", &[]);
    assert!(text.starts_with("refused: ") && text.contains("sensor 7 read NaN"), "{text}");
    let rows = "sensor 7: 3 readings, mean 23, maximum 26\nsensor 16: 2 readings, mean -4, maximum -3\n";
    assert!(text.ends_with(rows), "{text}");
}
