//! What both kinds of evaluation need: their file's text, and words found whatever their case.

use std::io::Read;
use std::path::Path;

use bstr::ByteSlice;
use foldhash::HashMap;

use super::{Vectors, files};
use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// With every line ending as a line feed.
pub(super) fn read_text(path: &Path) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    files::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut text)
        .map_err(|cause| files::read_error(path, cause))?;
    files::refuse_foreign(path, &text)?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::Invalid(format!(
            "{path:?} has over 64 MiB, the most that an evaluation file can"
        )));
    } else if text.contains(&0) {
        return Err(Error::Invalid(format!(
            "{path:?} is not text\n  save it as UTF-8, or as UTF-16 with a byte-order mark"
        )));
    }
    Ok(text.replace("\r\n", "\n").replace("\r", "\n"))
}

fn fold(word: &[u8]) -> Vec<u8> {
    str::from_utf8(word).map_or_else(|_| word.to_ascii_uppercase(), |text| text.to_uppercase().into())
}

/// Of words that differ in case alone, the first stands for all: in a trained file, the most frequent.
pub(super) struct Lexicon {
    first: HashMap<Vec<u8>, usize>,
    /// For each word, the one that stands for it.
    pub canonical: Vec<usize>,
}

impl Lexicon {
    pub fn new(vectors: &Vectors) -> Self {
        let mut first = HashMap::default();
        let canonical = (0..vectors.len())
            .map(|index| *first.entry(fold(vectors.word(index))).or_insert(index))
            .collect();
        Self { first, canonical }
    }

    pub fn find(&self, word: &[u8]) -> Option<usize> {
        self.first.get(&fold(word)).copied()
    }
}
