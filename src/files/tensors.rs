//! The headers and checksums of safetensors files, whose tensors are streamed.
//!
//! `word2vec` includes this file as a module of its own, so it may use only the crate's public API.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::{Error, Result};

/// The limit that the format sets.
pub(crate) const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Writes the header alone. The caller writes the tensors' data after it, in the same order.
pub(crate) fn write_header(
    mut out: impl Write,
    notes: &[(&str, String)],
    tensors: &[(&str, Dtype, &[usize])],
) -> io::Result<()> {
    let mut infos = Vec::new();
    let mut start = 0;
    for &(name, dtype, shape) in tensors {
        let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
        infos
            .push((name.to_owned(), TensorInfo { dtype, shape: shape.to_vec(), data_offsets: (start, end) }));
        start = end;
    }
    let notes: HashMap<_, _> = notes.iter().map(|(key, value)| ((*key).to_owned(), value.clone())).collect();
    let mut header = serde_json::to_value(Metadata::new(Some(notes), infos).map_err(io::Error::other)?)?;
    // So that equal contents give equal files, whatever features serde_json has.
    header.sort_all_objects();
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    out.write_all(&[&text.len().to_le_bytes(), &text[..]].concat())
}

/// Returns its bytes too, for [`verify`].
pub(crate) fn read_header(mut input: impl Read) -> io::Result<(Metadata, Vec<u8>)> {
    let mut length = [0; 8];
    input.read_exact(&mut length)?;
    let text = read_bytes(input, u64::from_le_bytes(length).min(MAX_HEADER_BYTES))?;
    Ok((serde_json::from_slice(&text)?, [&length, &text[..]].concat()))
}

/// Reads exactly `wanted` bytes. The buffer grows as they arrive, so a damaged length cannot exhaust the memory.
pub(crate) fn read_bytes(input: impl Read, wanted: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match input.take(wanted).read_to_end(&mut bytes)? {
        found if found as u64 == wanted => Ok(bytes),
        found => Err(io::Error::other(format!(
            "it is cut short: {wanted} more bytes should follow, and {found} do"
        ))),
    }
}

pub(crate) fn note<'a>(header: &'a Metadata, key: &str) -> Option<&'a str> {
    header.metadata().as_ref()?.get(key).map(String::as_str)
}

/// Whether the note `key` says that this is a file of ours. It fails if that gives another version.
pub(crate) fn has_version(header: &Metadata, key: &str, version: &str, path: &Path) -> Result<bool> {
    match note(header, key) {
        Some(found) if found != version => Err(Error::unsupported(format_args!("{path:?}"), found, version)),
        found => Ok(found.is_some()),
    }
}

/// The last tensor of our files: the CRC-32 of all the bytes before it. Those of the first release have none.
pub(crate) const CHECKSUM: (&str, Dtype, &[usize]) = ("ringshard.crc32", Dtype::U8, &[4]);

/// Sums what passes through it.
pub(crate) struct Checksummed<T> {
    inner: T,
    hasher: crc32fast::Hasher,
}

impl<T> Checksummed<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, hasher: crc32fast::Hasher::new() }
    }
}

impl<W: Write> Checksummed<W> {
    /// Writes the data of the tensor [`CHECKSUM`].
    pub fn finish(mut self) -> io::Result<()> {
        self.inner.write_all(&self.hasher.finalize().to_le_bytes())?;
        self.inner.flush()
    }
}

impl<W: Write> Write for Checksummed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|written| self.hasher.update(&bytes[..*written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// Fails if the file has a checksum, and does not match it. `input` is what follows the header.
pub(crate) fn verify((header, bytes): &(Metadata, Vec<u8>), mut input: impl Read) -> io::Result<()> {
    let Some(info) = header.info(CHECKSUM.0) else { return Ok(()) };
    let (mut sum, mut stored) = (Checksummed::new(io::sink()), [0; 4]);
    sum.write_all(bytes)?;
    let before = input.by_ref().take(info.data_offsets.0 as u64);
    io::copy(&mut io::BufReader::with_capacity(1 << 18, before), &mut sum)?;
    input.read_exact(&mut stored).map_err(|_| io::Error::other("it is cut short"))?;
    if sum.hasher.finalize() == u32::from_le_bytes(stored) {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "its bytes do not match its checksum; if you have edited it, leave out the tensor {:?}",
        CHECKSUM.0
    )))
}
