//! A read-only list of byte strings, which is whole before anyone can open it. It is behind Python's `SharedList`.
//!
//! ```text
//!  | the count: 8 | where the index starts: 8 | records, each from a multiple of 8 | the index: where each record ends |
//! ```

use std::cell::RefCell;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use zerocopy::IntoBytes;

use crate::channel::is_worth_keeping;
use crate::segment::layout::{Header, body_offset};
use crate::segment::{Kind, Place, Segment, Spec};
use crate::sys::Region;
use crate::wait::retry;
use crate::{Error, Result};

const COUNT: usize = body_offset(0);
const RECORDS: usize = COUNT + 16;
/// How much is gathered for one write.
const BLOCK_BYTES: usize = 1 << 20;

/// A list lasts while a process has it open.
pub struct List {
    segment: Segment,
    memory: Region,
    len: usize,
    index: usize,
}

impl List {
    /// Opens the list, or else makes it. `next` appends a record to its argument, or returns false at the end.
    pub fn create(dir: &Path, name: &str, next: impl FnMut(&mut Vec<u8>) -> Result<bool>) -> Result<Self> {
        let spec = Spec {
            version: Spec::NEWEST,
            slots: 0,
            parameters: Default::default(),
            bytes: RECORDS,
            allocated: Vec::new(),
            flags: Header::GROWS,
            group_access: false,
        };
        let (place, next) = (Place::new(Some(dir), name)?, RefCell::new(Some(next)));
        let initialise = |segment: Segment| match next.take() {
            Some(next) => fill(&segment, next),
            None => Err(Error::busy(format!("{place} was made and removed by another process meanwhile"))),
        };
        Self::map(Segment::open_with(
            place.clone(),
            Kind::List,
            Some(&spec),
            is_worth_keeping,
            Some(&initialise),
        )?)
    }

    /// Opens one that exists, or comes within `timeout`.
    pub fn open(dir: &Path, name: &str, timeout: Option<Duration>) -> Result<Self> {
        let place = Place::new(Some(dir), name)?;
        let open = || Segment::open(place.clone(), Kind::List, None, is_worth_keeping);
        let found = retry(timeout.into(), || match open() {
            Err(Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        })?;
        Self::map(found.map_or_else(open, Ok)?)
    }

    fn map(segment: Segment) -> Result<Self> {
        let word = |offset| segment.region().atomic(offset).load(Relaxed) as usize;
        let (len, index) =
            (segment.header().bytes == RECORDS as u64).then(|| (word(COUNT), word(COUNT + 8))).unzip();
        let (len, index) =
            len.zip(index.filter(|index| index.is_multiple_of(8))).ok_or_else(|| segment.misfit())?;
        let memory = segment.map_part(0, index.saturating_add(len.saturating_mul(8)))?;
        Ok(Self { segment, memory, len, index })
    }

    /// Maps every page, so that none counts as a reader's own.
    pub fn populate(&self) {
        self.memory.populate();
    }

    /// The number of records.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The size of a record, and a function that copies it out.
    pub fn get(&self, index: usize) -> Result<(usize, impl Fn(&mut [u8]))> {
        assert!(index < self.len);
        let end = |index: usize| self.memory.atomic(self.index + 8 * index).load(Relaxed) as usize;
        let (start, end) = (index.checked_sub(1).map_or(RECORDS, end), end(index));
        let start = start.min(self.index).next_multiple_of(8);
        if start > end || end > self.index {
            return Err(self.segment.corrupt(format_args!("record {index} lies outside the list")));
        }
        Ok((end - start, move |into: &mut [u8]| self.memory.load(start, into)))
    }
}

fn fill(segment: &Segment, mut next: impl FnMut(&mut Vec<u8>) -> Result<bool>) -> Result<()> {
    let write = |offset: usize, bytes: &[u8]| {
        segment.allocate(offset, bytes.len())?;
        segment.file().write_all_at(bytes, offset as u64).map_err(|cause| segment.place().io("write", cause))
    };
    let (mut block, mut ends) = (Vec::new(), Vec::new());
    let mut written = RECORDS;
    loop {
        let has_record = next(&mut block)?;
        ends.extend(has_record.then_some(written + block.len()));
        block.resize(block.len().next_multiple_of(8), 0);
        if block.len() >= BLOCK_BYTES || !has_record {
            write(written, &block)?;
            written += block.len();
            block.clear();
        }
        if !has_record {
            write(written, ends.as_bytes())?;
            return write(COUNT, [ends.len(), written].as_bytes());
        }
    }
}
