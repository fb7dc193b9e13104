//! Names the shared library by its ABI's major version.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libringshard.so.1");
    // Its monitor thread may outlast every handle, so `dlclose` must not unmap it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
