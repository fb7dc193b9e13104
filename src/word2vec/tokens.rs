//! The corpus as numbers, in an unnamed temporary file.
//!
//! A token is a little-endian `u32`: a word's id, with [`SENTENCE_START`] on the first of each sentence.

use std::{env, fs::File, io, os::unix::fs::FileExt};

use zerocopy::IntoBytes;

use super::files::io_error;
use crate::{Error, Result};

pub(super) const SENTENCE_START: u32 = 1 << 31;
pub(super) const ID_MASK: u32 = SENTENCE_START - 1;

/// While counting, the id of a word that is in the [spill](super::spill).
pub(super) const SPILLED: u32 = ID_MASK;

/// The new id of a word that is left out.
pub(super) const DROPPED: u32 = u32::MAX;

const TOKEN_BYTES: u64 = size_of::<u32>() as u64;
const CHUNK_TOKENS: usize = 1 << 16;

pub(super) struct TokenFile {
    pub file: File,
    /// How many tokens the file holds.
    pub count: u64,
}

impl TokenFile {
    pub fn create() -> Result<Self> {
        Ok(Self { file: tempfile::tempfile().map_err(temporary_error)?, count: 0 })
    }

    pub fn append(&mut self, tokens: &[u32]) -> Result<()> {
        self.file.write_all_at(tokens.as_bytes(), self.count * TOKEN_BYTES).map_err(temporary_error)?;
        self.count += tokens.len() as u64;
        Ok(())
    }

    /// Replaces each id by its entry in `new_ids`, in place, and each spilled one by the next that `spilled` gives.
    /// `visit` gets the new tokens, a chunk at a time.
    pub fn renumber(
        &mut self,
        new_ids: &[u32],
        mut spilled: impl FnMut() -> Result<u32>,
        mut visit: impl FnMut(&[u32]) -> Result<()>,
    ) -> Result<()> {
        let old_count = std::mem::take(&mut self.count);
        let mut buffer = vec![0u32; CHUNK_TOKENS];
        // A dropped word hands its sentence's start on to the next word.
        let mut start = 0;
        for first in (0..old_count).step_by(CHUNK_TOKENS) {
            let chunk = &mut buffer[..(old_count - first).min(CHUNK_TOKENS as u64) as usize];
            self.file.read_exact_at(chunk.as_mut_bytes(), first * TOKEN_BYTES).map_err(temporary_error)?;
            let mut kept = 0;
            for i in 0..chunk.len() {
                let id =
                    new_ids.get((chunk[i] & ID_MASK) as usize).map_or_else(&mut spilled, |id| Ok(*id))?;
                start |= chunk[i] & SENTENCE_START;
                chunk[kept] = id | start;
                kept += usize::from(id != DROPPED);
                // Of all new ids, only `DROPPED` has this bit.
                start &= id;
            }
            visit(&chunk[..kept])?;
            self.append(&chunk[..kept])?;
        }
        self.file.set_len(self.count * TOKEN_BYTES).map_err(temporary_error)
    }
}

/// The error for any failure of the temporary file.
pub(super) fn temporary_error(cause: io::Error) -> Error {
    io_error(
        format!("keep the corpus in a temporary file in {:?}", env::temp_dir()),
        cause,
        "set TMPDIR to a writable folder with 4 bytes free for each word of the corpus, and room for its rare words",
    )
}
