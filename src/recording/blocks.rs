//! One file of a recording: finding its blocks, and telling a cut from damage.
//!
//! It is read with `pread`, so a file that shrinks, or a failing disk, is an error and never a SIGBUS.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::layout::{ALIGN, BlockHeader, HEAD, Head, VERSION};
use crate::{Error, Result};

/// How much a search reads at a time.
const SEARCH_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
pub(super) struct Line([u8; ALIGN]);

/// What lies at an offset.
pub(super) enum Found {
    Block(BlockHeader),
    /// The file ends here, or is cut, or has only zeros from within this block on.
    End,
    /// The next block, or the end, is at this offset.
    Damage(u64),
}

pub(super) struct Blocks {
    pub path: PathBuf,
    file: File,
}

impl Blocks {
    /// Nothing, if it has been removed.
    pub fn open(path: PathBuf) -> Result<Option<Self>> {
        match File::open(&path) {
            Ok(file) => Ok(Some(Self { path, file })),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::io(format!("read {path:?}"), cause)),
        }
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::io(format!("read {:?}", self.path), cause)
    }

    pub fn len(&self) -> Result<u64> {
        self.file.metadata().map(|metadata| metadata.len()).map_err(|cause| self.failed(cause))
    }

    /// Returns false if the file ends first.
    fn fill(&self, offset: u64, into: &mut [u8]) -> Result<bool> {
        match self.file.read_exact_at(into, offset) {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
            read => read.map(|()| true).map_err(|cause| self.failed(cause)),
        }
    }

    fn admit(&self, header: BlockHeader, offset: u64) -> Result<Option<BlockHeader>> {
        match header.is_valid(offset) {
            true if header.version != VERSION => {
                Err(Error::unsupported(format_args!("{:?}", self.path), header.version, VERSION))
            }
            is_valid => Ok(is_valid.then_some(header)),
        }
    }

    fn header(&self, offset: u64) -> Result<Option<BlockHeader>> {
        let mut header = BlockHeader::new_zeroed();
        self.fill(offset, header.as_mut_bytes())?;
        self.admit(header, offset)
    }

    /// The first header from `from` on and before `to`, with its offset.
    pub fn search(&self, from: u64, to: u64) -> Result<Option<(u64, BlockHeader)>> {
        let (mut start, mut headers) = (from.next_multiple_of(ALIGN as u64), Vec::new());
        if let Some(header) = self.header(start)?.filter(|_| start < to) {
            return Ok(Some((start, header)));
        }
        while start + ALIGN as u64 <= to {
            headers.resize(SEARCH_BYTES.min((to - start) as usize) / ALIGN, BlockHeader::new_zeroed());
            if !self.fill(start, headers.as_mut_bytes())? {
                break;
            }
            for header in &headers {
                if let Some(header) = self.admit(*header, start)? {
                    return Ok(Some((start, header)));
                }
                start += ALIGN as u64;
            }
        }
        Ok(None)
    }

    /// The last block that `is_early`, by bisection. All before it must be so too.
    pub fn last(&self, is_early: impl Fn(&BlockHeader) -> bool) -> Result<Option<(u64, BlockHeader)>> {
        let length = self.len()?;
        let (mut low, mut high, mut best) = (0, length, None);
        while low < high {
            let middle = low.midpoint(high) & !(ALIGN as u64 - 1);
            match self.search(middle, high)? {
                Some((offset, header)) if offset + header.bytes() <= length && is_early(&header) => {
                    (low, best) = (offset + header.bytes(), Some((offset, header)))
                }
                _ => high = middle,
            }
        }
        Ok(best)
    }

    /// Reads the block at `offset`, with its body at the start of `body`.
    pub fn read(&self, offset: u64, body: &mut Vec<Line>) -> Result<Found> {
        // It is taken first, since a recorder may be appending.
        let length = self.len()?;
        let header = self.header(offset)?;
        let end = offset + header.map_or(ALIGN as u64, |header| header.bytes());
        if end > length {
            return Ok(Found::End);
        }
        if let Some(header) = header {
            body.resize(body.len().max(header.body_bytes as usize / ALIGN), Line::new_zeroed());
            let bytes = &mut body.as_mut_bytes()[..header.body_bytes as usize];
            if self.fill(offset + ALIGN as u64, bytes)? && crc32fast::hash(bytes) == header.body_crc {
                return Ok(Found::Block(header));
            }
        }
        // Bytes that are lost or gained move the later blocks from their offsets, and those are lost too.
        Ok(match self.search(offset + ALIGN as u64, length)? {
            Some((next, _)) => Found::Damage(next),
            None if self.is_zeros(end - 1, length)? => Found::End,
            None => Found::Damage(length),
        })
    }

    fn is_zeros(&self, from: u64, to: u64) -> Result<bool> {
        let mut bytes = Vec::new();
        for start in (from..to).step_by(SEARCH_BYTES) {
            bytes.resize(SEARCH_BYTES.min((to - start) as usize), 0);
            if self.fill(start, &mut bytes)? && bytes.iter().any(|byte| *byte != 0) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The head at `offset` or, if that is damaged, the next one.
    pub fn head(&self, mut offset: u64) -> Result<Option<Head>> {
        let (length, mut body) = (self.len()?, Vec::new());
        while let Some((found, header)) = self.search(offset.min(length), length)? {
            if header.kind == HEAD
                && let Found::Block(_) = self.read(found, &mut body)?
                && let Some(head) = parse_head(&body.as_bytes()[..header.body_bytes as usize])
            {
                return Ok(Some(head));
            }
            offset = found + header.bytes();
        }
        Ok(None)
    }
}

pub(super) fn parse_head(body: &[u8]) -> Option<Head> {
    serde_json::Deserializer::from_slice(body).into_iter().next()?.ok()
}
