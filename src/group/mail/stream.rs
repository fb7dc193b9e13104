//! The streams of parts between this member and each other: lanes, and files for what does not fit.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Release};

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::group::lanes::Lanes;
use crate::group::layout::PartHeader;
use crate::group::membership::Membership;
use crate::sys::Region;
use crate::{Error, Result};

const TYPE_ID: i32 = 1;
const HEADER_BYTES: usize = size_of::<PartHeader>();

/// The next part from one rank.
pub(super) struct Part {
    pub header: PartHeader,
    /// After the header.
    pub bytes: usize,
    /// Nothing, if it is on the lane.
    file: Option<File>,
}

pub(super) struct Streams {
    pub members: Membership,
    lanes: Lanes,
    counts: Region,
    /// The parts sent to each rank, and taken from each.
    sent: Vec<u64>,
    taken: Vec<u64>,
}

impl Streams {
    pub fn new(members: Membership) -> Result<Self> {
        let (size, (offset, bytes)) = (members.geometry.size, members.geometry.mail_counts());
        members.segment.allocate(offset, bytes)?;
        Ok(Self {
            lanes: Lanes::new(size, size * size),
            counts: members.segment.region().part(offset, bytes),
            sent: vec![0; size],
            taken: vec![0; size],
            members,
        })
    }

    /// The most that one part on a lane carries.
    pub fn part_bytes(&self) -> usize {
        self.members.geometry.lane_capacity() / 8
    }

    /// Sends a part on the lane, if there is room.
    pub fn try_send(&mut self, to: usize, header: PartHeader, data: &[u8]) -> Result<bool> {
        let (writer, bytes) = (self.lanes.writer(&self.members, to)?, HEADER_BYTES + data.len());
        if !writer.fits(bytes, 8) && !writer.make_room(bytes, 8)? {
            return Ok(false);
        }
        let mut record = writer.reserve(TYPE_ID, bytes, 8).expect("there is room");
        record[..HEADER_BYTES].copy_from_slice(PartHeader { number: self.sent[to], ..header }.as_bytes());
        record[HEADER_BYTES..].copy_from_slice(data);
        record.commit(bytes);
        self.publish(to);
        Ok(true)
    }

    /// Sends a part of any length in a file.
    pub fn spill(&mut self, to: usize, header: PartHeader, data: &[u8]) -> Result<()> {
        let header = PartHeader { number: self.sent[to], ..header };
        let path = self.path(self.members.rank, to, header.number)?;
        let written = File::create(&path)
            .and_then(|mut file| file.write_all(header.as_bytes()).and_then(|()| file.write_all(data)));
        if let Err(cause) = written {
            let _ = fs::remove_file(&path);
            return Err(match cause.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::no_space(format!(
                    "{} bytes for rank {to} fit neither in its lane nor in {path:?}\n  \
                     receive sooner, or set TMPDIR to a folder with more room",
                    data.len()
                )),
                _ => self.failed(cause),
            });
        }
        self.publish(to);
        Ok(())
    }

    fn publish(&mut self, to: usize) {
        self.sent[to] += 1;
        // Release: pairs with `peek`.
        self.counts.atomic(8 * (to * self.sent.len() + self.members.rank)).store(self.sent[to], Release);
        self.members.event.notify();
    }

    /// The next part from a rank, if it has been sent.
    pub fn peek(&mut self, from: usize) -> Result<Option<Part>> {
        let (members, number) = (&self.members, self.taken[from]);
        // Acquire: pairs with `publish`.
        if self.counts.atomic(8 * (members.rank * self.taken.len() + from)).load(Acquire) <= number {
            return Ok(None);
        }
        let reader = self.lanes.reader(members, from)?;
        let record = reader.seek().map_err(|damage| members.segment.corrupt(damage))?;
        let on_lane =
            record.and_then(|record| PartHeader::read_from_prefix(reader.view::<[u8]>(record)?).ok());
        if let Some((header, data)) = on_lane.filter(|(header, _)| header.number == number) {
            return Ok(Some(Part { header, bytes: data.len(), file: None }));
        }
        let open = |path| {
            let (mut file, mut header) = (File::open(path)?, PartHeader::new_zeroed());
            file.read_exact(header.as_mut_bytes())?;
            let bytes = (file.metadata()?.len() as usize).saturating_sub(HEADER_BYTES);
            Ok(Some(Part { header, bytes, file: Some(file) }))
        };
        open(self.path(from, self.members.rank, number)?).map_err(|cause| self.failed(cause))
    }

    /// Copies out the part that was just peeked at, and frees its room. `into` has its length.
    pub fn take(&mut self, from: usize, part: Part, into: &mut [u8]) -> Result<()> {
        if let Some(mut file) = part.file {
            file.read_exact(into).map_err(|cause| self.failed(cause))?;
            let _ = fs::remove_file(self.path(from, self.members.rank, self.taken[from])?);
        } else {
            let reader = self.lanes.reader(&self.members, from)?;
            let record = reader.peek().and_then(|record| reader.take::<[u8]>(record));
            let record = record.filter(|record| record.len() == HEADER_BYTES + into.len());
            let record =
                record.ok_or_else(|| self.members.segment.corrupt("a part of a message has changed"))?;
            into.copy_from_slice(&record[HEADER_BYTES..]);
            drop(record);
            self.members.event.notify();
        }
        self.taken[from] += 1;
        Ok(())
    }

    fn path(&self, from: usize, to: usize, number: u64) -> Result<PathBuf> {
        let folder = self.members.segment.spill_folder().map_err(|cause| self.failed(cause))?;
        Ok(folder.join(format!("{from}.{to}.{number}")))
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::io(
            format!("pass a message of {} through a file in TMPDIR", self.members.segment.place()),
            cause,
        )
    }
}
