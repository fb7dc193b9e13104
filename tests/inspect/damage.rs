//! Corrupt, truncated, foreign and newer files.

use std::fs;

use crate::fixture::{RING, Stage, TRAILER, assert_has, column};

#[test]
fn each_bad_file_is_reported_and_the_listing_goes_on() {
    let stage = Stage::new();
    stage.actor("sender whole, tick 1, tick 2").finish();
    stage.copy("whole", "cut", |file| file.set_len(5000));
    stage.copy("whole", "cut-header", |file| file.set_len(20));
    fs::write(stage.path("foreign"), "text").unwrap();
    let words = [
        ("head", TRAILER + 384, 1 << 30),
        ("head-cache", TRAILER + 256, 48),
        ("kind", 12, 99),
        ("newer", 8, 99),
        ("parameters", 48, 5),
        ("record", RING + 24, 9999),
        ("slots", 40, u32::MAX),
        ("tail", TRAILER + 128, 3),
    ];
    words.into_iter().for_each(|(name, offset, word)| stage.copy_with("whole", name, offset, word));
    let offset = |offset| format!("offset {offset}");
    let files = [
        ("cut", "corrupt", "corrupt", offset(5000)),
        ("cut-header", "corrupt", "corrupt", offset(20)),
        ("foreign", "foreign", "foreign", "not a ringshard segment".into()),
        ("head", "corrupt", "corrupt", offset(TRAILER + 384)),
        ("head-cache", "corrupt", "corrupt", offset(TRAILER + 384)),
        ("kind", "newer-version", "newer-version", "unknown kind, 99".into()),
        ("newer", "newer-version", "newer-version", "format version 99".into()),
        ("parameters", "corrupt", "corrupt", offset(48)),
        ("record", "queue", "corrupt", offset(RING + 24)),
        ("slots", "corrupt", "corrupt", offset(40)),
        ("tail", "corrupt", "corrupt", offset(TRAILER + 128)),
    ];
    let kinds = column(&stage.json("ls"), "kind");
    assert_eq!(kinds[files.len()], "queue");
    for (index, (name, kind, code, why)) in files.iter().enumerate() {
        assert_eq!(kinds[index], *kind, "{name}");
        for verb in ["inspect", "dump"] {
            let outcome = stage.run(&format!("{verb} {name}"));
            assert_eq!(outcome.code, Some(1), "{outcome:?}");
            assert_has(&outcome.err, &[why]);
        }
        stage.assert_finding(name, code, &[why]);
    }
    assert_has(&stage.run("dump record").out, &["{id: 1"]);
    assert_has(&stage.ok("metrics"), &["\nringshard_unreadable_files 10\n"]);

    stage.ok("gc");
    assert_eq!(stage.names().len(), files.len() + 1);
    stage.ok("gc --force");
    assert_eq!(stage.names(), ["foreign", "newer"]);
}

#[test]
fn segments_may_vanish_at_any_moment() {
    let stage = Stage::new();
    let actor = stage.actor("");
    for line in ["ls", "metrics", "gc --dry-run"].repeat(10) {
        (0..30).for_each(|_| actor.tell("sender a\nbroadcaster b\nclose"));
        let outcome = stage.run(line);
        assert_eq!((outcome.code, outcome.err.as_str()), (Some(0), ""));
        (0..90).for_each(|_| actor.expect("done"));
    }
}
