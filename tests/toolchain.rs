//! The library and the command build with Rust and a linker alone.

use std::process::Command;

#[test]
fn no_dependency_compiles_c() {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--frozen", "--edges=normal,build", "--prefix=none"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    for package in String::from_utf8(output.stdout).unwrap().lines() {
        let name = package.split(' ').next().unwrap();
        assert!(
            !["cc", "cmake"].contains(&name),
            "a dependency needs a C compiler; find it with `cargo tree --edges=normal,build --invert {name}`"
        );
    }
}
