//! Each module uses only those before it, and `unsafe` stays in the lowest.

use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [&str; 16] = [
    "error",
    "sys",
    "message",
    "kernel",
    "segment",
    "ring",
    "channel",
    "spool",
    "group",
    "files",
    "resources",
    "launch",
    "shard",
    "word2vec",
    "inspect",
    "binding",
];
/// `word2vec` has these, whose insides only the compiler keeps from it, and `files`.
const PUBLIC: [&str; 6] = ["error", "message", "kernel", "channel", "launch", "shard"];

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Each file of a module, without its comments.
fn code(path: &Path) -> Vec<(PathBuf, String)> {
    if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path.with_extension("rs")).unwrap();
    vec![(
        path.into(),
        text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n"),
    )]
}

fn word(text: &str) -> &str {
    text.trim_start().split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap()
}

/// The first word of each path that follows `prefix`, also within braces.
fn names_after<'a>(text: &'a str, prefix: &str) -> Vec<&'a str> {
    let mut names = Vec::new();
    for (start, _) in text.match_indices(prefix) {
        let (rest, mut depth) = (&text[start + prefix.len()..], 0);
        names.push(word(rest));
        for (index, letter) in rest.char_indices() {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            match (depth, letter) {
                (0, _) => break,
                (1, '{' | ',') => names.push(word(&rest[index + 1..])),
                _ => {}
            }
        }
    }
    names.into_iter().filter(|name| !name.is_empty()).collect()
}

/// The modules that `text` uses. What the crate's root re-exports counts for its own module.
fn used(text: &str) -> Vec<(&'static str, bool)> {
    let root = &code(&source().join("lib"))[0].1;
    let home = |name: &str| {
        let exports = |layer: &&str| names_after(root, &format!("pub use {layer}::")).contains(&name);
        let direct = LAYERS.into_iter().find(|layer| *layer == name).map(|layer| (layer, false));
        direct
            .or(LAYERS.into_iter().find(exports).map(|layer| (layer, true)))
            .unwrap_or_else(|| panic!("{name}?"))
    };
    names_after(text, "crate::").into_iter().map(home).collect()
}

#[test]
fn every_module_has_its_place() {
    let mut found: Vec<_> = source().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    found.retain(|path| !LAYERS.contains(&path.file_stem().unwrap().to_str().unwrap()));
    assert_eq!(found, [source().join("lib.rs")]);
}

#[test]
fn no_module_uses_a_later_one() {
    assert_eq!(
        used("use crate::{ring::{A, B}, Queue}; crate::sys::f()"),
        [("ring", false), ("channel", true), ("sys", false)]
    );
    for (index, layer) in LAYERS.into_iter().enumerate() {
        for (path, text) in code(&source().join(layer)) {
            assert!(!text.contains("super::super"), "{path:?} hides what it uses");
            for (other, is_exported) in used(&text) {
                assert!(LAYERS[..=index].contains(&other), "{path:?} uses {other}");
                let is_public = is_exported || PUBLIC.contains(&other) || ["files", layer].contains(&other);
                assert!(layer != "word2vec" || is_public, "{path:?} uses {other}, which users cannot");
            }
        }
    }
}

#[test]
fn unsafe_stays_in_four_modules() {
    let has_unsafe = |layer: &&str| code(&source().join(layer)).iter().any(|file| file.1.contains("unsafe"));
    assert_eq!(Vec::from_iter(LAYERS.into_iter().filter(has_unsafe)), ["sys", "kernel", "segment", "ring"]);
}
