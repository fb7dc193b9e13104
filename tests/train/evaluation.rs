//! `eval`, and analogies in `similar`.

use std::fs;

use serde_json::{Value, json};

use crate::fixture::{Bench, assert_failed};

/// `KING` would answer the analogy, if it did not count as `king`.
const VECTORS: &str = "man 1 0 0\nwoman 0 1 0\nking 1 0 1\nQueen 0 1 1.2\nKING -1 2 1.4\napple 1 1 -1\n";

fn eval(flag: &str, file: impl AsRef<[u8]>) -> std::process::Output {
    let bench = Bench::new(VECTORS);
    fs::write(bench.path("file"), file).unwrap();
    bench.run(&format!("eval corpus --{flag} file --json"))
}

fn score(flag: &str, file: impl AsRef<[u8]>) -> Value {
    let output = eval(flag, file);
    assert_failed(&output, 0, &[]);
    serde_json::from_slice::<Value>(&output.stdout).unwrap()[flag][0].clone()
}

#[test]
fn pairs_score_the_same_however_they_are_saved() {
    // The cosines rank 1, 4, 3, 2, and the judgements 1, 4, 2.5, 2.5.
    let (rows, expected) =
        ("man|woman|1\nwoman|queen|5\nMAN|king|9\nking|queen|5\nman|pear|3\n", 4.5 / (5.0_f64 * 4.5).sqrt());
    let utf16: Vec<_> =
        format!("\u{feff}{}", rows.replace('|', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [
        format!("# a comment\n{}", rows.replace('|', "\t")).into_bytes(),
        format!("\u{feff}\"Word 1\",Word 2,Human (mean)\r\n{}", rows.replace('|', ",").replace('\n', "\r\n"))
            .into(),
        format!("a b score\n\n{}", rows.replace('|', "  ").trim_end()).into(),
        format!(
            ",a,b,score\n{}",
            rows.lines().map(|row| format!("0,{}\n", row.replace('|', ","))).collect::<String>()
        )
        .into(),
        utf16,
    ] {
        let found = score("pairs", &file);
        assert_eq!(
            (&found["file"], &found["covered"], &found["total"]),
            (&json!("file"), &json!(4), &json!(5))
        );
        assert!((found["spearman"].as_f64().unwrap() - expected).abs() < 1e-9, "{found}");
    }
}

#[test]
fn analogies_are_scored_by_section_and_ignore_case() {
    let found = score(
        "analogies",
        ": royal\r\nMan woman king queen\nman woman king apple\n\n: fruit\nman woman pear apple\n",
    );
    assert_eq!((&found["accuracy"], &found["covered"], &found["total"]), (&json!(0.5), &json!(2), &json!(3)));
    assert_eq!(
        found["sections"][1],
        json!({ "name": "fruit", "accuracy": null, "correct": 0, "covered": 0, "total": 1 })
    );
}

#[test]
fn a_bad_line_is_named() {
    assert_failed(&eval("pairs", "a b 1\nc d 2\n# e\n\ne f 7,5\n"), 1, &["line 5"]);
    assert_failed(&eval("pairs", "a|b|1\n"), 1, &["line 1"]);
    assert!(eval("pairs", "a;b;1\n").status.success());
    assert_failed(&eval("pairs", ""), 1, &["it has none"]);
    assert_failed(&eval("analogies", ": one\na b c\n"), 1, &["line 2 has 3"]);
}

#[test]
fn similar_solves_analogies_and_suggests_spellings() {
    let bench = Bench::new(VECTORS.replace("KING -1 2 1.4\n", ""));
    assert!(bench.run("similar corpus king - man + woman -k 1").stdout.starts_with(b"Queen\t0.9"));
    assert!(
        bench
            .command("similar corpus -k 1")
            .arg("king \u{2212} man + woman")
            .output()
            .unwrap()
            .stdout
            .starts_with(b"Queen\t")
    );
    assert_failed(&bench.run("similar corpus queen"), 1, &["did you mean: Queen"]);
    assert_failed(&bench.run("similar corpus wmoan"), 1, &["did you mean: woman"]);
}
