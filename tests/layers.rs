//! Each module uses only those before it, no files use each other in a circle, and `unsafe` and the calls into the
//! operating system stay in the lowest modules.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [&str; 21] = [
    "sys",
    "error",
    "message",
    "kernel",
    "wait",
    "segment",
    "protocol",
    "channel",
    "spool",
    "pool",
    "list",
    "loader",
    "group",
    "files",
    "resources",
    "launch",
    "shard",
    "recording",
    "word2vec",
    "inspect",
    "binding",
];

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
fn used(text: &str) -> Vec<&'static str> {
    let root = &code(&source().join("lib"))[0].1;
    let home = |name: &str| {
        let exports = |layer: &&str| names_after(root, &format!("pub use {layer}::")).contains(&name);
        let direct = LAYERS.into_iter().find(|layer| *layer == name);
        direct.or(LAYERS.into_iter().find(exports)).unwrap_or_else(|| panic!("{name}?"))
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
    assert_eq!(used("use crate::{wait::{A, B}, Queue}; crate::sys::f()"), ["wait", "channel", "sys"]);
    for (index, layer) in LAYERS.into_iter().enumerate() {
        for (path, text) in code(&source().join(layer)) {
            assert!(!text.contains("super::super"), "{path:?} hides what it uses");
            for other in used(&text) {
                assert!(LAYERS[..=index].contains(&other), "{path:?} uses {other}");
            }
        }
    }
}

#[test]
fn unsafe_stays_in_four_modules() {
    let has_unsafe = |layer: &&str| code(&source().join(layer)).iter().any(|file| file.1.contains("unsafe"));
    assert_eq!(
        Vec::from_iter(LAYERS.into_iter().filter(has_unsafe)),
        ["sys", "kernel", "segment", "protocol"]
    );
}

#[test]
fn only_sys_calls_the_operating_system() {
    let calls = |text: &str| {
        ["libc::", "nix::", "memmap2::"].iter().any(|name| text.replace("unix::", "").contains(name))
    };
    let has_calls = |layer: &&str| code(&source().join(layer)).iter().any(|file| calls(&file.1));
    assert_eq!(Vec::from_iter(LAYERS.into_iter().filter(has_calls)), ["sys"]);
}

type Imports = BTreeMap<String, BTreeSet<String>>;

/// For each file or folder in `folder`, the others that it uses. `root` is the file that declares them, and `prefix` how
/// their paths start from outside. Models and tests may use anything.
fn imports(folder: &Path, root: &str, prefix: &str) -> Imports {
    let declarations = code(&folder.join(root)).remove(0).1;
    let paths = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    let stem = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let is_test = |path: &Path| ["loom", "model", "model_ends", "tests"].contains(&stem(path).as_str());
    let children = Vec::from_iter(paths.iter().map(|path| stem(path)));
    let home = |name: &str| {
        let exports = |child: &&String| names_after(&declarations, &format!(" {child}::")).contains(&name);
        children.iter().find(|child| *child == name).or(children.iter().find(exports)).cloned()
    };
    let used_by = |child: &PathBuf| {
        let mut used = BTreeSet::new();
        for (path, text) in code(child).into_iter().filter(|file| !is_test(&file.0)) {
            let text = text.split("mod tests").next().unwrap();
            let is_beside = path == *child || path == child.join("mod.rs");
            let names = [
                names_after(text, prefix),
                if is_beside { names_after(text, "super::") } else { Vec::new() },
            ];
            used.extend(names.concat().into_iter().filter_map(home).filter(|other| *other != stem(child)));
        }
        (stem(child), used)
    };
    paths.iter().filter(|path| !is_test(path) && stem(path) != root).map(used_by).collect()
}

/// What is left after removing, again and again, each file that uses no other or that no other uses.
fn circles(mut imports: Imports) -> Imports {
    loop {
        let before = imports.clone();
        imports.retain(|name, used| {
            used.iter().any(|other| before.contains_key(other))
                && before.values().any(|used| used.contains(name))
        });
        if imports == before {
            return imports;
        }
    }
}

fn assert_no_circles(folder: &Path, root: &str, prefix: &str) {
    assert_eq!(circles(imports(folder, root, prefix)), Imports::new(), "in {folder:?}");
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()) {
        assert_no_circles(&path, "mod", &format!("{prefix}{}::", path.file_name().unwrap().display()));
    }
}

#[test]
fn no_files_use_each_other_in_a_circle() {
    let mut group = imports(&source().join("group"), "mod", "crate::group::");
    assert!(group["reduce"].contains("handle"));
    group.get_mut("handle").unwrap().insert("reduce".into());
    assert!(circles(group).contains_key("handle"));

    assert_no_circles(&source(), "lib", "crate::");
    // The published crate has no Python sources.
    for (folder, root) in [("../python/src", "lib"), ("../tools/ringshard", "mod")] {
        if source().join(folder).exists() {
            assert_no_circles(&source().join(folder), root, "crate::");
        }
    }
}
