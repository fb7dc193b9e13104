//! The benchmarks run, and report in the promised shape. No figure is judged here.

#![cfg(feature = "cli")]

use std::process::Command;

use serde_json::Value;

fn bench(arguments: &str) -> (Vec<Value>, tempfile::TempDir) {
    run(&format!("{arguments} --passes 1"))
}

fn run(arguments: &str) -> (Vec<Value>, tempfile::TempDir) {
    let (segments, files) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringshard"));
    command.current_dir(&files).env("RINGSHARD_DIR", segments.path());
    let output =
        command.args(format!("bench {arguments} --json --duration 5ms").split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(segments.path().read_dir().unwrap().count(), 0);
    (serde_json::from_slice::<Value>(&output.stdout).unwrap()["results"].as_array().unwrap().clone(), files)
}

#[test]
fn latency_covers_the_transports_and_writes_its_files() {
    let (results, files) = bench("latency --plot plot.svg --hgrm text");
    for transport in ["ringshard", "unix-socket", "pipe"] {
        for wait in ["spin", "sleep"] {
            let result = results
                .iter()
                .find(|result| result["transport"] == transport && result["wait"] == wait)
                .unwrap();
            let percentiles = ["p50_ns", "p99_ns", "p999_ns"].map(|key| result[key].as_u64().unwrap());
            assert!(result["size_bytes"] == 32 && percentiles[0] > 0 && percentiles.is_sorted());
            assert_eq!(result["speedup"].is_f64(), transport == "ringshard");
        }
    }
    let read = |name| std::fs::read_to_string(files.path().join(name)).unwrap();
    assert!(
        read("plot.svg").contains("ringshard, spin") && read("text/pipe-32-sleep.hgrm").contains("#[Max")
    );
}

#[test]
fn every_kind_carries_every_shape_of_work() {
    let kinds = "--transport ringshard --wait sleep --size 13,100KiB --kind";
    for (case, count) in [
        (format!("latency {kinds} queue,work-queue,service --senders 3"), 6),
        (format!("latency {kinds} broadcast,work-queue --receivers 2 --rate 2000"), 4),
        (format!("latency {kinds} queue,service --rate 2000 --one-way --cold"), 4),
        (format!("throughput {kinds} queue,work-queue,service --senders 2"), 6),
        (format!("throughput {kinds} broadcast,work-queue --receivers 2"), 4),
        ("throughput --transport unix-socket,pipe,memcpy --wait sleep --size 1MiB".to_owned(), 3),
    ] {
        assert_eq!(bench(&case).0.len(), count, "{case}");
    }
}

#[test]
fn idle_cost_is_measured_by_senders_and_by_channels() {
    let (results, _) = run("idle --count 1,50");
    let shape = |result: &Value| ["channels", "senders"].map(|key| result[key].as_u64().unwrap());
    assert_eq!(Vec::from_iter(results.iter().map(shape)), [[1, 1], [1, 50], [50, 1]]);
    assert!(results.iter().all(|result| result["core_share"].is_f64()));
}

#[test]
fn a_round_trip_is_measured_beside_busy_loops() {
    assert_eq!(bench("latency --busy --transport ringshard,unix-socket --wait sleep").0.len(), 2);
}

#[test]
fn collectives_check_their_results_on_any_number_of_ranks() {
    for case in ["--ranks 1", "--ranks 2 --touch", "--ranks 3 --touch", "--ranks 5"] {
        let (results, files) = bench(&format!("collectives --size 8,100KiB --plot plot.svg {case}"));
        assert_eq!(results.len(), 16, "{case}");
        assert!(results.iter().all(|result| result["time_ns"].as_f64().unwrap() > 0.0));
        assert!(std::fs::read_to_string(files.path().join("plot.svg")).unwrap().contains("scatter, group"));
    }
}

#[test]
fn shard_compares_pushes_and_pulls_with_a_baseline() {
    let (results, _) = bench("shard --rows 1000 --columns 13 --batch 64");
    for name in ["push-sgd", "push-adagrad", "pull"] {
        let result = results.iter().find(|result| result["name"] == name).unwrap();
        assert!(result["speedup"].as_f64().unwrap() > 0.0, "{result}");
    }
}
