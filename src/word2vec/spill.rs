//! The words that came after the counter was full. They are counted exactly, on disk, a part at a time.

use std::collections::HashMap;
use std::fs::File;
use std::hash::BuildHasher;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};

use foldhash::fast::RandomState;

use super::tokens::temporary_error;
use crate::Result;

/// About how much text one part has, and how many parts there can be.
const PART_BYTES: u64 = 8 << 20;
const MAX_PARTS: u64 = 512;

/// Each occurrence in the corpus's order, one to a line.
#[derive(Default)]
pub(super) struct Spill {
    file: Option<File>,
    bytes: u64,
}

fn lines(mut file: &File) -> io::Result<io::Split<BufReader<&File>>> {
    file.rewind().map(|()| BufReader::with_capacity(64 << 10, file).split(b'\n'))
}

impl Spill {
    pub fn append(&mut self, lines: &[u8]) -> Result<()> {
        if !lines.is_empty() && self.file.is_none() {
            self.file = Some(tempfile::tempfile().map_err(temporary_error)?);
        }
        self.bytes += lines.len() as u64;
        self.file.iter_mut().try_for_each(|file| file.write_all(lines)).map_err(temporary_error)
    }

    /// Hands each part's distinct words to `visit`, with their counts. No word is in two parts.
    pub fn count(
        &self,
        mut visit: impl FnMut(&mut dyn Iterator<Item = (&[u8], u64)>) -> Result<()>,
    ) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let (count, hasher) = (self.bytes.div_ceil(PART_BYTES).min(MAX_PARTS), RandomState::default());
        let deal = || {
            let mut parts = (0..count)
                .map(|_| tempfile::tempfile().map(BufWriter::new))
                .collect::<io::Result<Vec<_>>>()?;
            for word in lines(file)? {
                let mut word = word?;
                let part = &mut parts[(hasher.hash_one(&word) % count) as usize];
                word.push(b'\n');
                part.write_all(&word)?;
            }
            parts
                .into_iter()
                .map(|part| part.into_inner().map_err(Into::into))
                .collect::<io::Result<Vec<_>>>()
        };
        for part in deal().map_err(temporary_error)? {
            let mut counts = HashMap::<_, u64, RandomState>::default();
            let counted = lines(&part).and_then(|mut words| {
                words.try_for_each(|word| word.map(|word| *counts.entry(word).or_default() += 1))
            });
            counted.map_err(temporary_error)?;
            visit(&mut counts.iter().map(|(word, count)| (word.as_slice(), *count)))?;
        }
        Ok(())
    }

    /// Every occurrence again, in order.
    pub fn replay(&self) -> Result<impl Iterator<Item = io::Result<Vec<u8>>>> {
        Ok(self.file.as_ref().map(lines).transpose().map_err(temporary_error)?.into_iter().flatten())
    }
}
