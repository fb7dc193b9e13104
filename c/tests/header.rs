//! The header is what the source gives, and has all that any release had.

use std::collections::BTreeSet;
use std::fs;

fn generate() -> String {
    let template = |name| fs::read_to_string(format!("templates/{name}")).ok();
    let mut config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    (config.header, config.trailer) = (template("before.h"), template("after.h"));
    let mut header = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/lib.rs")
        .generate()
        .unwrap()
        .write(&mut header);
    String::from_utf8(header).unwrap().replace("r#type", "type")
}

/// One line for each function, constant, status and struct's field.
fn abi(header: &str) -> BTreeSet<String> {
    let generated = header.split("#define RS_OPTIONS").next().unwrap();
    let (mut facts, mut statement, mut within) = (BTreeSet::new(), String::new(), None);
    for line in generated.lines().map(str::trim).filter(|line| !line.starts_with("//")) {
        match (line.strip_prefix("typedef ").and_then(|rest| rest.strip_suffix(" {")), &mut within) {
            (Some(name), _) => within = Some((name, 0)),
            (_, Some((name, count))) if line.starts_with('}') => {
                // The others are sized by their callers, and can never grow.
                if !["struct rs_options", "struct rs_error", "enum rs_status"].contains(name) {
                    facts.insert(format!("{name} has {count} fields"));
                }
                within = None;
            }
            (_, Some((name, count))) => {
                facts.insert(format!("{name} {count}: {line}"));
                *count += 1;
            }
            _ if line.starts_with("#define RS_") && !line.contains("ABI_VERSION") => {
                facts.insert(line.into());
            }
            _ if line.starts_with(['#', '}']) || line.starts_with("extern") || line.is_empty() => {}
            _ => {
                statement = format!("{statement} {line}");
                if line.ends_with(';') {
                    facts.insert(std::mem::take(&mut statement).trim().into());
                }
            }
        }
    }
    facts
}

#[test]
fn the_header_is_current_and_keeps_its_abi() {
    let header = generate();
    let (now, released) = (abi(&header), fs::read_to_string("abi.txt").unwrap());
    let gone = Vec::from_iter(released.lines().filter(|fact| !now.contains(*fact)));
    assert!(gone.is_empty(), "programs that are already built need {gone:#?}");
    let listing: String = now.iter().map(|fact| format!("{fact}\n")).collect();
    for (path, text) in [("include/ringshard.h", header), ("abi.txt", listing)] {
        if std::env::var_os("RINGSHARD_BLESS").is_some() {
            fs::write(path, &text).unwrap();
        }
        assert!(fs::read_to_string(path).unwrap() == text, "{path} is stale: run with RINGSHARD_BLESS=1");
    }
}
