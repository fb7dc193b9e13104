//! The memory of one of a spool's trails: a ring of [stamped](super::stamps) records, which are copied in and out.

use std::sync::atomic::Ordering::Relaxed;

use super::Stamped;
use crate::sys::Region;

/// Its length is a power of two.
#[derive(Clone)]
pub(crate) struct Shelf(pub Region);

impl Shelf {
    pub fn capacity(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn offset(&self, position: u64) -> u64 {
        position & (self.capacity() - 1)
    }

    /// The offset of a record's payload, if all of it lies within the lap.
    fn payload(&self, position: u64, bytes: u64) -> Option<usize> {
        let start = self.offset(position) + Stamped::BYTES;
        let fits = position.is_multiple_of(Stamped::ALIGN) && bytes <= self.capacity() - start;
        fits.then_some(start as usize)
    }

    /// The header at `position`, if it is a possible one. [`Stamps`](super::Stamps) orders the loads.
    pub fn header(&self, position: u64) -> Option<Stamped> {
        self.payload(position, 0)?;
        let [stamp, bytes] =
            [0, 8].map(|field| self.0.atomic(self.offset(position) as usize + field).load(Relaxed));
        self.payload(position, bytes).map(|_| Stamped { stamp, bytes })
    }

    pub fn stamp(&self, position: u64, stamp: u64) {
        self.0.atomic(self.offset(position) as usize).store(stamp, Relaxed);
    }

    /// Makes one record of padding up to `end`, which is within the lap or at its end.
    pub fn pad(&self, position: u64, end: u64) {
        self.stamp(position, 0);
        let bytes = end.wrapping_sub(position) - Stamped::BYTES;
        self.0.atomic(self.offset(position) as usize + 8).store(bytes, Relaxed);
    }

    /// Writes all of a record but its stamp. The caller is the trail's sender, and has found the room [free](super::Stamps::free).
    pub fn write(&mut self, position: u64, parts: &[&[u8]]) {
        let bytes = parts.iter().map(|part| part.len()).sum::<usize>();
        let start = self.payload(position, bytes as u64).expect("the sender has made room");
        self.0.atomic(start - 8).store(bytes as u64, Relaxed);
        // SAFETY: in bounds, as just checked. No receiver reads room that is free, and this process has no other
        // reference into it: `read` copies.
        let mut rest = unsafe { self.0.for_writing(start, bytes).as_mut() };
        for part in parts {
            rest.split_off_mut(..part.len()).expect("summed above").copy_from_slice(part);
        }
    }

    /// Copies out of the payload of a record that the caller has taken and not released.
    pub fn read(&self, position: u64, skip: usize, into: &mut [u8]) {
        let bytes = skip + into.len();
        let start = self.payload(position, bytes as u64).expect("the header was checked");
        // SAFETY: in bounds, as just checked, and the sender leaves the record alone until its release.
        into.copy_from_slice(&unsafe { self.0.for_reading(start, bytes).as_ref() }[skip..]);
    }
}
