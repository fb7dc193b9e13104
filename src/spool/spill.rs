//! A log in files. The file `TRAIL.N` holds the records that start in the log's `N`th extent, so it can go once
//! the head has left that. A receiver that is still reading has it open.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use zerocopy::IntoBytes;

use crate::protocol::mpmc_log::layout::RecordHeader;
use crate::protocol::spsc::layout::MAX_POSITION;
use crate::segment::Segment;

const EXTENT_BYTES: u64 = 4 << 20;

/// One peer's access to the files. It keeps one open at most.
#[derive(Default)]
pub(super) struct Spill {
    folder: Option<PathBuf>,
    /// With its log and extent.
    open: Option<(usize, u64, File)>,
}

impl Spill {
    fn path(&mut self, segment: &Segment, log: usize, position: u64) -> io::Result<PathBuf> {
        let folder = match &mut self.folder {
            Some(folder) => folder,
            none => none.insert(segment.spill_folder()?),
        };
        Ok(folder.join(format!("{log}.{}", position / EXTENT_BYTES)))
    }

    /// Makes the file of this position the open one.
    pub fn open(&mut self, segment: &Segment, log: usize, position: u64, writes: bool) -> io::Result<()> {
        let extent = position / EXTENT_BYTES;
        // A cleaner of temporary files may have removed it, or the folder.
        let is_removed = |file: &File| file.metadata().is_ok_and(|found| found.nlink() == 0);
        if self
            .open
            .as_ref()
            .is_none_or(|open| (open.0, open.1) != (log, extent) || writes && is_removed(&open.2))
        {
            self.folder.take_if(|folder| writes && !folder.exists());
            let path = self.path(segment, log, position)?;
            self.open =
                Some((log, extent, File::options().read(true).write(writes).create(writes).open(path)?));
        }
        Ok(())
    }

    /// Closes the file if the record at `position` is its last, so that its space can be freed.
    pub fn close_after(&mut self, position: u64, bytes: u64) {
        self.open.take_if(|_| position % EXTENT_BYTES + RecordHeader::stride(bytes) >= EXTENT_BYTES);
    }

    fn file(&self) -> &File {
        &self.open.as_ref().expect("opened for this record").2
    }

    pub fn write(&self, position: u64, header: RecordHeader, parts: &[&[u8]]) -> io::Result<()> {
        let (mut file, offset) = (self.file(), position % EXTENT_BYTES);
        file.seek(SeekFrom::Start(offset))?;
        let mut out = BufWriter::new(file);
        let header = [header.sequence, header.bytes];
        let written = [header.as_bytes()].iter().chain(parts).try_for_each(|part| out.write_all(part));
        let written = written.and_then(|()| out.flush());
        drop(out);
        written.inspect_err(|_| self.abort(position))
    }

    /// Frees the space of a record that was not committed.
    pub fn abort(&self, position: u64) {
        let _ = self.file().set_len(position % EXTENT_BYTES);
    }

    pub fn close(&mut self) {
        self.open = None;
    }

    pub fn set_sequence(&self, position: u64, sequence: u64) -> io::Result<()> {
        self.file().write_all_at(sequence.as_bytes(), position % EXTENT_BYTES)
    }

    /// The header at `position`, if the file holds all of its record.
    pub fn header(&self, position: u64) -> io::Result<RecordHeader> {
        let (mut words, offset) = ([0_u64; 2], position % EXTENT_BYTES);
        self.file().read_exact_at(words.as_mut_bytes(), offset)?;
        let [sequence, bytes] = words;
        let is_possible =
            position < MAX_POSITION && (bytes < EXTENT_BYTES || bytes <= self.file().metadata()?.len());
        if is_possible {
            Ok(RecordHeader { sequence, bytes })
        } else {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }

    /// Where the first record from `start` on lies whose file is still there, or `end` if none does before that. A file has
    /// zeros up to its first record.
    pub fn next_surviving(&mut self, segment: &Segment, log: usize, start: u64, end: u64) -> io::Result<u64> {
        self.close();
        let names =
            self.path(segment, log, start)?.with_file_name(".").read_dir().into_iter().flatten().flatten();
        let extent_of = |name: &str| {
            name.strip_prefix(&format!("{log}."))?.parse::<u64>().ok()?.checked_mul(EXTENT_BYTES)
        };
        let mut extents = Vec::from_iter(names.filter_map(|entry| extent_of(entry.file_name().to_str()?)));
        extents.sort_unstable();
        for first in
            extents.into_iter().filter(|first| *first < end && start / EXTENT_BYTES <= first / EXTENT_BYTES)
        {
            let mut bytes = Vec::new();
            File::open(self.path(segment, log, first)?)?.take(EXTENT_BYTES).read_to_end(&mut bytes)?;
            let mut places = (first..)
                .step_by(RecordHeader::ALIGN as usize)
                .zip(bytes.chunks(RecordHeader::ALIGN as usize));
            if let Some((position, _)) =
                places.find(|(at, bytes)| *at >= start && bytes.iter().take(8).any(|byte| *byte != 0))
            {
                return Ok(position.min(end));
            }
        }
        Ok(end)
    }

    pub fn read(&self, position: u64, skip: usize, into: &mut [u8]) -> io::Result<()> {
        self.file().read_exact_at(into, position % EXTENT_BYTES + RecordHeader::BYTES + skip as u64)
    }

    /// The head has moved. A file that a kill leaves here goes with the spool.
    pub fn passed(&mut self, segment: &Segment, log: usize, from: u64, to: u64) {
        if from / EXTENT_BYTES != to / EXTENT_BYTES {
            let _ = self.path(segment, log, from).and_then(fs::remove_file);
        }
    }
}
