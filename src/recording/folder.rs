//! A recording's folder, whose files are numbered in order.

use std::io;
use std::path::{Path, PathBuf};

const SUFFIX: &str = ".ringshard";

pub(super) fn file(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{number:08}{SUFFIX}"))
}

/// The numbers of its files, in order. Whatever else is there is left alone.
pub(super) fn numbers(folder: &Path) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let number = path.file_name().and_then(|name| name.to_str()?.strip_suffix(SUFFIX)?.parse().ok());
        numbers.extend(number.filter(|number| path == file(folder, *number) && path.is_file()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}
