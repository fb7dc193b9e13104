//! Mesos's rules, by cases and against the naive list.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringshard::resources::Resources;

use crate::naive::Naive;
use crate::{command, outcome};

/// Derived from Mesos's rules: model-labelled, and not run against Mesos.
const CASES: &[(&str, &str, &str, &str)] = &[
    ("parse", "cpus:6;mem:3072", "", "cpus:6;mem:3072"),
    ("parse", "cpus(*):3", "", "cpus:3"),
    ("parse", "cpus:1.25;cpus:2.5", "", "cpus:3.75"),
    ("parse", "cpus:2.7186", "", "cpus:2.719"),
    ("parse", "shm:1234567.500", "", "shm:1234567.5"),
    ("parse", "cpus:0;ports:[];gpus:{};mem:96", "", "mem:96"),
    ("parse", "ports:[7300-7310, 7100-7105, 7106-7120, 7305-7340]", "", "ports:[7100-7120,7300-7340]"),
    ("parse", "cores(lab/vision):[8-15];cores:[0-7]", "", "cores(lab/vision):[8-15];cores:[0-7]"),
    ("parse", "cpus", "", "error"),
    ("parse", "cpus:2:3", "", "error"),
    ("parse", "cpus:0.0004", "", "error"),
    ("parse", "cpus:nan", "", "error"),
    ("parse", "shm:64MB", "", "error"),
    ("parse", "(trainer):2", "", "error"),
    ("parse", "cpus():2", "", "error"),
    ("parse", "cpus(-trainer):2", "", "error"),
    ("parse", "cpus(lab/..):2", "", "error"),
    ("parse", "ports:[7100]", "", "error"),
    ("parse", "ports:[7200-7100]", "", "error"),
    ("parse", "nics:{ib0,ib0}", "", "error"),
    ("parse", "cores:4;cores(trainer):[0-3]", "", "error"),
    ("add", "cpus:3;mem:700", "cpus:1.5;shm:48", "cpus:4.5;mem:700;shm:48"),
    ("add", "cpus:1.0004", "cpus:1.0004", "cpus:2"),
    (
        "add",
        "cpus(trainer):3",
        "cpus(trainer):4;cpus(loader):2;cpus:1",
        "cpus(trainer):7;cpus(loader):2;cpus:1",
    ),
    ("add", "cores:[0-3]", "cores:[4-9,12-12]", "cores:[0-9,12-12]"),
    ("add", "nics:{ib0,ib1}", "nics:{ib1,eth2}", "nics:{ib0,ib1,eth2}"),
    ("sub", "cpus:9;mem:900", "cpus:2.25;mem:900", "cpus:6.75"),
    ("sub", "cpus:1.1", "cpus:0.9", "cpus:0.2"),
    ("sub", "cpus:2", "cpus:2", "{}"),
    ("sub", "cpus:2", "shm:32", "cpus:2"),
    ("sub", "cpus(trainer):6", "cpus:2;cpus(loader):1", "cpus(trainer):6"),
    ("sub", "ports:[7100-7150]", "ports:[7140-7300]", "ports:[7100-7139]"),
    ("sub", "nics:{ib0,ib1}", "nics:{ib1,eth2}", "nics:{ib0}"),
    ("sub", "cores:[0-3]", "cores:2", "cores:[0-3]"),
    ("contains", "cpus:6", "cpus:6.001", "false"),
    ("contains", "cpus:6", "cpus:6.0004", "true"),
    ("contains", "cpus:6", "shm:0", "true"),
    ("contains", "cpus(lab):8", "cpus(lab/vision):1", "false"),
    ("contains", "cores:[0-3,4-7]", "cores:[2-5]", "true"),
    ("contains", "cores:[0-3,5-7]", "cores:[2-5]", "false"),
    ("equal", "cpus:3;nics:{ib0,ib1}", "nics:{ib1,ib0};cpus:3.0002", "true"),
    ("equal", "cores:[0-2,3-5]", "cores:[0-5]", "true"),
    ("equal", "cpus(trainer):3", "cpus:3", "false"),
    ("parse", " cpus ( a , b , { y : 2 , x } ) : 1e1 ; ", "", "cpus(a,b,{x,y:2}):10"),
    ("parse", "cpus:9223372036854775.807;cpus:0.001", "", "error"),
    ("parse", "cpus[a:b]:1", "", "error"),
    ("parse", "disk<SHARED>:1", "", "error"),
    ("parse", "cpus(a b):1", "", "error"),
    ("parse", "cpus:-1", "", "error"),
    ("add", "cpus:9223372036854775", "cpus:1", "error"),
    ("add", "cores:[0-3]", "cores(a):2", "error"),
    ("add", "disk[a:b]<SHARED>:2", "disk[a:b]<SHARED>:2", "disk[a:b]<SHARED>:2<2>"),
    ("equal", "disk[a:b]:2;disk[a:b]:2", "disk[a:b]:4", "false"),
    ("sub", "disk[a:b]:2", "disk[a:b]:1", "disk[a:b]:2"),
    (
        "sub",
        "p:[0-18446744073709551615]",
        "p:[0-0,18446744073709551615-18446744073709551615]",
        "p:[1-18446744073709551614]",
    ),
];

#[test]
fn the_cases_hold_through_the_command() {
    for &(operation, left, right, expected) in CASES {
        let arguments = ["resources", "calc", left, operation, right];
        let (code, found, errors) =
            outcome(&mut command("/".as_ref(), &arguments[..if operation == "parse" { 3 } else { 5 }]));
        assert_eq!(code, i32::from(expected == "error"), "{arguments:?}: {errors}");
        let expected =
            expected.parse::<Resources>().map_or(expected.replace("error", ""), |parsed| parsed.to_string());
        assert_eq!(found.trim_end(), expected, "{arguments:?}");
    }
}

#[test]
fn an_error_points_at_the_place() {
    let error = "cpus:1;ports:[9-3]".parse::<Resources>().unwrap_err().to_string();
    assert!(
        error.contains("column 15") && error.ends_with("\n  cpus:1;ports:[9-3]\n                ^"),
        "{error}"
    );
    let error = "a:1;cores:4;cores(x):[0-3];b:1".parse::<Resources>().unwrap_err().to_string();
    assert!(error.contains("column 13"), "{error}");
}

#[test]
fn names_of_any_length_sort_and_add_up() {
    let sorted = [
        "a",
        "a(r)",
        "ab",
        "abcdefghijklmnop",
        "abcdefghijklmnop(r)",
        "abcdefghijklmnopq",
        "abcdefghijklmnopr",
        "abcdefghijklmnoé",
        "b-2",
        "é",
    ];
    let once: Resources =
        Vec::from_iter(sorted.iter().rev().map(|key| format!("{key}:1"))).join(";").parse().unwrap();
    let twice = &once + once.to_string().parse::<Resources>().unwrap();
    assert_eq!(twice.to_string(), sorted.map(|key| format!("{key}:2")).join(";"));
    assert_eq!((twice.scalar("abcdefghijklmnop"), twice.scalar("abcdefghijklmnopq")), (4.0, 2.0));
}

#[test]
fn entries_are_found_by_name_and_role() {
    let all: Resources = "cpus:1;cpus(a):0.5;mem(a):2;disk[a:b]<SHARED>:3<4>".parse().unwrap();
    assert_eq!((all.scalar("cpus"), all.scalar("disk"), all.scalar("none")), (1.5, 3.0, 0.0));
    assert_eq!(
        [all.named("cpus"), all.of_role("a")].map(|some| some.to_string()),
        ["cpus:1;cpus(a):0.5", "cpus(a):0.5;mem(a):2"]
    );
}

fn text() -> impl Strategy<Value = String> {
    let reservation = prop::sample::select(&["", "(a)", "(a/b)", "(a, p)", "(a, p, {k: v})"][..]);
    let span = (0..30_u8, 0..8_u8).prop_map(|(start, len)| format!("{start}-{}", start + len));
    let entry = (reservation, 0..6_usize, 0..4_u8, span, 0..3_u8).prop_map(
        |(reservation, kind, amount, span, item)| match kind {
            0 => format!("cpus{reservation}:{amount}.25"),
            1 | 2 => format!("ports{reservation}:[{span}]"),
            3 => format!("gpus{reservation}:{{{item}}}"),
            4 => format!("disk{reservation}[id:path]:{}", 1 + item),
            _ => format!("disk{reservation}[id:path]<SHARED>:{}", 1 + item),
        },
    );
    prop::collection::vec(entry, 0..25).prop_map(|entries| entries.join(";"))
}

/// The naive list reads shared copies one by one.
fn is_same(ours: &Resources, oracle: &Naive) -> bool {
    let spell = |entry: String| match entry.strip_suffix('>').and_then(|rest| rest.rsplit_once('<')) {
        Some((one, copies)) => vec![one; copies.parse().unwrap()].join(";"),
        None => entry,
    };
    let ours = Naive::parse(&Vec::from_iter(ours.iter().map(|entry| spell(entry.to_string()))).join(";"));
    ours.contains(oracle) && oracle.contains(&ours)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn arithmetic_matches_the_naive_list(a in text(), b in text()) {
        let (ours, other): (Resources, Resources) = (a.parse().unwrap(), b.parse().unwrap());
        let (mut sum, mut difference, theirs) = (Naive::parse(&a), Naive::parse(&a), Naive::parse(&b));
        assert_eq!(ours.contains(&other), sum.contains(&theirs));
        assert_eq!(ours.checked_sub(&other).is_ok(), ours.contains(&other));
        sum.add(&theirs);
        difference.subtract(&theirs);
        let (added, left) = (&ours + &other, &ours - &other);
        assert!(is_same(&added, &sum) && is_same(&left, &difference));
        assert!(added.contains(&other) && added == [&other, &ours].into_iter().sum());
        assert_eq!(added.to_string().parse::<Resources>().unwrap(), added);
    }
}
