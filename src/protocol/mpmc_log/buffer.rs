//! The memory of a log: a ring of records, which are copied in and out.

use std::sync::atomic::Ordering::Relaxed;

use super::layout::RecordHeader;
use crate::sys::Region;

/// Its length is a power of two.
#[derive(Clone)]
pub(crate) struct LogBuffer(pub Region);

impl LogBuffer {
    pub fn capacity(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn offset(&self, position: u64) -> u64 {
        position & (self.capacity() - 1)
    }

    /// The offset of a record's payload, if all of it lies within the lap.
    fn payload(&self, position: u64, bytes: u64) -> Option<usize> {
        let start = self.offset(position) + RecordHeader::BYTES;
        let fits = position.is_multiple_of(RecordHeader::ALIGN) && bytes <= self.capacity() - start;
        fits.then_some(start as usize)
    }

    /// The header at `position`, if it is a possible one. The consumer orders the loads.
    pub fn header(&self, position: u64) -> Option<RecordHeader> {
        self.payload(position, 0)?;
        let [sequence, bytes] =
            [0, 8].map(|field| self.0.atomic(self.offset(position) as usize + field).load(Relaxed));
        self.payload(position, bytes).map(|_| RecordHeader { sequence, bytes })
    }

    pub(super) fn set_sequence(&self, position: u64, sequence: u64) {
        self.0.atomic(self.offset(position) as usize).store(sequence, Relaxed);
    }

    /// Makes one record of padding up to `end`, which is within the lap or at its end.
    pub(super) fn pad(&self, position: u64, end: u64) {
        self.set_sequence(position, 0);
        let bytes = end.wrapping_sub(position) - RecordHeader::BYTES;
        self.0.atomic(self.offset(position) as usize + 8).store(bytes, Relaxed);
    }

    /// Writes all of a record but its sequence number.
    ///
    /// # Safety
    /// The caller owns the log, and no consumer reads this room.
    pub(super) unsafe fn write(&self, position: u64, parts: &[&[u8]]) {
        let bytes = parts.iter().map(|part| part.len()).sum::<usize>();
        let start = self.payload(position, bytes as u64).expect("the sender has made room");
        self.0.atomic(start - 8).store(bytes as u64, Relaxed);
        // SAFETY: in bounds, as just checked, and the caller rules out other references.
        let mut rest = unsafe { self.0.for_writing(start, bytes).as_mut() };
        for part in parts {
            rest.split_off_mut(..part.len()).expect("summed above").copy_from_slice(part);
        }
    }

    /// Copies out of a payload.
    ///
    /// # Safety
    /// The caller has taken the record, and its hazard pointer still points there.
    pub(super) unsafe fn read(&self, position: u64, skip: usize, into: &mut [u8]) {
        let bytes = skip + into.len();
        let start = self.payload(position, bytes as u64).expect("the header was checked");
        // SAFETY: in bounds, as just checked, and the hazard pointer keeps the producer away.
        into.copy_from_slice(&unsafe { self.0.for_reading(start, bytes).as_ref() }[skip..]);
    }
}
