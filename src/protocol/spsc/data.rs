//! A ring's data area, addressed by position.

use std::sync::atomic::Ordering::Acquire;

use super::layout::{MAX_CAPACITY, MAX_POSITION};
use crate::message::record::{HEADER_BYTES, Header, PADDING};
use crate::sys::Region;
use crate::sys::sync::AtomicU64;

/// Bytes that no correct peer would have written.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Damage {
    #[error("the record at position {position} has length {} and type {}", header.length(), header.type_id())]
    Record { position: u64, header: Header },
    #[error("{0} cannot be a position in its ring")]
    Position(u64),
    #[error("the records from position {0} have no end")]
    Endless(u64),
}

/// A committed record, checked to lie within the data.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub(in crate::protocol) position: u64,
    pub(in crate::protocol) header: Header,
}

impl Record {
    #[inline(always)]
    pub fn type_id(self) -> i32 {
        self.header.type_id()
    }

    #[inline(always)]
    pub fn payload_bytes(self) -> usize {
        self.header.payload_bytes()
    }

    #[inline(always)]
    pub fn position(self) -> u64 {
        self.position
    }

    #[inline(always)]
    pub fn end(self) -> u64 {
        self.position + self.header.stride() as u64
    }

    pub(in crate::protocol) fn is_padding(self) -> bool {
        self.type_id() == PADDING
    }
}

#[derive(Clone)]
pub(in crate::protocol) struct Data {
    region: Region,
    /// The capacity less 8: it makes any position an aligned offset in bounds.
    mask: u64,
}

impl Data {
    pub fn new(region: Region) -> Self {
        assert!(region.len().is_power_of_two() && (HEADER_BYTES..=MAX_CAPACITY).contains(&region.len()));
        Self { mask: (region.len() - HEADER_BYTES) as u64, region }
    }

    #[inline(always)]
    pub fn region(&self) -> &Region {
        &self.region
    }

    #[inline(always)]
    pub fn capacity(&self) -> u64 {
        self.region.len() as u64
    }

    #[inline(always)]
    pub fn offset(&self, position: u64) -> usize {
        (position & self.mask) as usize
    }

    /// The first position of the next lap.
    #[inline(always)]
    pub fn lap_end(&self, position: u64) -> u64 {
        (position | self.mask) + HEADER_BYTES as u64
    }

    #[inline(always)]
    pub fn header_word(&self, position: u64) -> &AtomicU64 {
        // SAFETY: the mask leaves a multiple of 8 that is at least 8 below the capacity.
        unsafe { self.region.atomic_unchecked(self.offset(position)) }
    }

    #[inline(always)]
    pub fn header(&self, position: u64) -> Header {
        // Acquire: pairs with `writer::publish`, so the payload and the zero after it are visible.
        Header(self.header_word(position).load(Acquire))
    }

    /// The message or padding at `position`, if it is committed.
    #[inline(always)]
    pub fn record(&self, position: u64) -> Result<Option<Record>, Damage> {
        let header = self.header(position);
        if !header.is_ready() {
            Ok(None)
        } else if header.is_valid(self.region.len() - self.offset(position)) {
            Ok(Some(Record { position, header }))
        } else {
            Err(Damage::Record { position, header })
        }
    }

    /// Whether a record from `oldest()` on has this type, and where the records end. The ring may be in use, if nothing
    /// from that position on is overwritten.
    pub fn find_type(&self, type_id: i32, oldest: impl Fn() -> u64) -> Result<(bool, u64), Damage> {
        let start = check_position(oldest())?;
        let (mut position, mut is_found) = (start, false);
        while position - start < self.capacity() {
            let record = self.record(position);
            match check_position(oldest())? {
                later if later > position => position = later,
                _ => {
                    let Some(record) = record? else { break };
                    is_found |= record.type_id() == type_id;
                    position = record.end();
                }
            }
        }
        Ok((is_found, position))
    }

    /// Visits the committed records from `start`, and returns where they end. None may be overwritten meanwhile.
    pub fn walk(&self, start: u64, mut visit: impl FnMut(Record)) -> Result<u64, Damage> {
        let mut position = check_position(start)?;
        while let Some(record) = self.record(position)? {
            position = record.end();
            if position - start >= self.capacity() {
                return Err(Damage::Endless(start));
            }
            visit(record);
        }
        Ok(position)
    }
}

/// Admits a position that was read from shared memory.
pub(in crate::protocol) fn check_position(position: u64) -> Result<u64, Damage> {
    if position.is_multiple_of(8) && position < MAX_POSITION {
        Ok(position)
    } else {
        Err(Damage::Position(position))
    }
}
