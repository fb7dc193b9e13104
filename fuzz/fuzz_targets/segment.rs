//! Opens, reads and writes channels of every kind while their bytes change. From the project's root:
//!
//! ```sh
//! cargo fuzz run -s none -a segment -- -max_total_time=600 -timeout=20 -max_len=512 -len_control=0
//! ```
//!
//! Give each finding a test in `tests/corrupt.rs`.

#![no_main]

#[path = "../../tests/kinds/mod.rs"]
mod kinds;
#[path = "../../tests/corrupt/script.rs"]
mod script;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let folder = tempfile::TempDir::with_prefix_in("ringshard-fuzz-", "/dev/shm").unwrap();
    script::run(folder.path(), bytes);
});
