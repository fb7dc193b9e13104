//! Names the shared library by its ABI's major version.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libringshard.so.1");
}
