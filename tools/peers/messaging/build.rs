//! Links the C library that messaging.sh has installed.

fn main() {
    let prefix = std::env::var("RINGSHARD_PREFIX").expect("run tools/peers/messaging.sh");
    println!("cargo::rustc-link-search={prefix}/lib");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{prefix}/lib");
}
