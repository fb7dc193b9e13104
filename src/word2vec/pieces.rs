//! The corpus's files as pieces of text that end between words, and a piece's words as ids.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use walkdir::WalkDir;

use super::counter::{Counter, PADDING_BYTES, UNKNOWN};
use super::files::{self, read_error};
use super::split::{WORD_BYTES_MAX, find_edges, is_space};
use super::tokens::SENTENCE_START;
use crate::{Error, Result};

/// Small enough that a piece, its edges and its ids stay in the second-level cache.
const PIECE_BYTES: usize = 64 << 10;
const HEAD_BYTES: usize = 4096;

#[derive(Default)]
pub(super) struct Piece {
    /// Whole words, and then the padding that the counter needs.
    text: Vec<u8>,
    starts_sentence: bool,
    /// Each word's start and end.
    edges: Vec<u32>,
    /// Each word as a token, once it is looked up.
    pub ids: Vec<u32>,
    /// The indices of those that the counter did not know.
    unknown: Vec<u32>,
}

impl Piece {
    pub fn look_up(&mut self, counter: &Counter) {
        find_edges(&self.text[..self.text.len() - PADDING_BYTES], &mut self.edges);
        let spans = self.edges.as_chunks().0;
        counter.look_up(&self.text, spans, &mut self.ids);
        self.unknown.clear();
        let (mut gap, mut starts_sentence) = (0, self.starts_sentence);
        for ((id, &[start, end]), index) in self.ids.iter_mut().zip(spans).zip(0..) {
            if *id == UNKNOWN {
                self.unknown.push(index);
                *id = 0;
            }
            if std::mem::take(&mut starts_sentence) | ends_line(&self.text[gap..start as usize]) {
                *id |= SENTENCE_START;
            }
            gap = end as usize;
        }
    }

    pub fn add_new_words(&mut self, counter: &mut Counter) {
        for &index in &self.unknown {
            self.ids[index as usize] |= counter.add(&self.text, self.edges.as_chunks().0[index as usize]);
        }
    }
}

struct Input<'a> {
    path: &'a Path,
    reader: Box<dyn Read>,
    /// The start of a word that the last piece cut, and its offset in the input.
    carried: Vec<u8>,
    offset: usize,
    starts_sentence: bool,
}

impl Input<'_> {
    /// Returns whether there may be more.
    fn read(&mut self, piece: &mut Piece, between_reads: &mut dyn FnMut() -> Result<()>) -> Result<bool> {
        let (text, carried) = (&mut piece.text, self.carried.len());
        text.resize(carried + PIECE_BYTES, 0);
        text[..carried].copy_from_slice(&self.carried);
        let fresh = loop {
            between_reads()?;
            match self.reader.read(&mut text[carried..]) {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                result => break result.map_err(|cause| read_error(self.path, cause))?,
            }
        };
        text.truncate(carried + fresh);
        if let Some(at) = text.find_byte(0) {
            // A binary file shows itself early. Later, it is debris.
            if self.offset + at < HEAD_BYTES {
                return Err(not_text(self.path, self.offset + at));
            }
            text[at..].iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = b' ');
        }
        // Only the first word can be longer than a piece.
        const { assert!(PIECE_BYTES <= WORD_BYTES_MAX) };
        if text.iter().take_while(|&&byte| !is_space(byte)).count() > WORD_BYTES_MAX {
            return Err(word_too_long(self.path, self.offset));
        }
        let whole = match fresh {
            0 => text.len(),
            _ => text.iter().rposition(|&byte| is_space(byte)).map_or(0, |at| at + 1),
        };
        self.carried = text.split_off(whole);
        self.offset += whole;
        let last_end = text.iter().rposition(|&byte| !is_space(byte)).map_or(0, |at| at + 1);
        piece.starts_sentence = self.starts_sentence;
        self.starts_sentence = ends_line(&text[last_end..]) || self.starts_sentence && last_end == 0;
        text.extend([0; PADDING_BYTES]);
        Ok(fresh > 0)
    }
}

pub(super) struct Pieces<'a> {
    files: std::slice::Iter<'a, PathBuf>,
    input: Option<Input<'a>>,
}

impl<'a> Pieces<'a> {
    pub fn new(files: &'a [PathBuf]) -> Self {
        Self { files: files.iter(), input: None }
    }

    /// Makes `pieces` the next `most`, or all that are left.
    pub fn fill(
        &mut self,
        pieces: &mut Vec<Piece>,
        most: usize,
        between_reads: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        pieces.resize_with(most, Piece::default);
        for index in 0..most {
            if self.input.is_none()
                && let Some(path) = self.files.next()
            {
                let reader = Box::new(files::open(path)?);
                self.input =
                    Some(Input { path, reader, carried: Vec::new(), offset: 0, starts_sentence: true });
            }
            let Some(input) = &mut self.input else {
                pieces.truncate(index);
                break;
            };
            if !input.read(&mut pieces[index], between_reads)? {
                self.input = None;
            }
        }
        Ok(())
    }
}

/// Listing comes first, so that a mistyped path is reported before any long read.
pub(super) fn list_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if path == "-" || !path.metadata().map_err(|cause| read_error(path, cause))?.is_dir() {
            files.push(path.clone());
            continue;
        }
        for entry in WalkDir::new(path).follow_links(true).sort_by_file_name() {
            let entry = entry.map_err(|cause| {
                let remedy = "check the folder's permissions and links, or name its files";
                files::io_error(format!("list {path:?}"), cause.into(), remedy)
            })?;
            if entry.file_type().is_file() {
                files.push(entry.into_path());
            }
        }
    }
    Ok(files)
}

fn ends_line(spaces: &[u8]) -> bool {
    spaces.iter().any(|byte| matches!(byte, b'\n' | b'\r'))
}

fn not_text(path: &Path, offset: usize) -> Error {
    Error::Invalid(format!(
        "{path:?} is an archive or another binary file, not text: it has a NUL byte at offset {offset}\n  \
         unpack a zip or tar archive first; save text as UTF-8, or as UTF-16 with a byte-order mark"
    ))
}

fn word_too_long(path: &Path, offset: usize) -> Error {
    Error::Invalid(format!(
        "{path:?} has a word of more than {WORD_BYTES_MAX} bytes at offset {offset}\n  \
         separate the words with spaces"
    ))
}
