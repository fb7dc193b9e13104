//! Reading a recording in order, and seeking in it.

use std::ops::Range;
use std::path::{Path, PathBuf};

use zerocopy::{FromBytes, IntoBytes};

use super::blocks::{Blocks, Found, Line, parse_head};
use super::entry::{Damage, Entry, Gap, Recorded, RecordedType};
use super::folder;
use super::layout::{self, BlockHeader, GapBody, Head, RunHeader};
use crate::message::record::{HEADER_BYTES, Header, PADDING};
use crate::protocol::spsc::footer_in;
use crate::{Error, Result};

/// A recording, and a place in it. Its recorder may still be writing. The [module](super) has an example.
pub struct Recording {
    folder: PathBuf,
    /// The file that is being read with its number, and where its next block is.
    file: Option<(u64, Blocks)>,
    offset: u64,
    /// The last head, with the positions brought up to the last run; and where in this file it is.
    pub(super) head: Head,
    head_offset: Option<u64>,
    types: Vec<RecordedType>,
    body: Vec<Line>,
    /// The parts of the body that are yet to be read: the runs, and the present one's stamps and records.
    runs: Range<usize>,
    stamps: Range<usize>,
    records: Range<usize>,
    run: RunHeader,
    /// That of the next message, once a block has been read.
    pub(super) sequence: Option<u64>,
    /// That of the last message.
    pub(super) time_ns: u64,
    /// Whether damage has been reported since the last whole block.
    is_after_damage: bool,
    /// A seek passes over what lies before this sequence, or this time.
    wanted: (u64, u64),
}

/// What a recording holds, from its first and last blocks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The name of the channel.
    pub channel: String,
    /// `queue` or `broadcast`.
    pub kind: String,
    /// That of its rings, or zero if it has had no sender.
    pub capacity: usize,
    /// The number of files.
    pub files: usize,
    /// Their bytes.
    pub bytes: u64,
    /// From the first sequence to just past the last.
    pub sequences: Range<u64>,
    /// No message is earlier than the first time, or later than the second. Both are in nanoseconds since 1970.
    pub times_ns: [u64; 2],
    /// The types, as they were last.
    pub types: Vec<RecordedType>,
}

/// An [`Entry`] that borrows nothing.
pub(super) enum Step {
    Message(Place),
    Gap(Gap),
    Damage(Damage),
}

#[derive(Clone, Copy)]
pub(super) struct Place {
    header: Header,
    offset: usize,
    pub sequence: u64,
    stamp_ns: Option<u64>,
}

impl Recording {
    /// Opens the recording in this folder, at its start. One that was cut anywhere opens as it is.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let recording = Self::at_start(folder.as_ref());
        match recording.numbers()?.first() {
            Some(&first) => recording.first_header(first).map(|_| recording),
            None => Err(Error::Invalid(format!(
                "{:?} has no recording\n  name the folder that was given to `ringshard record`",
                recording.folder
            ))),
        }
    }

    pub(super) fn at_start(folder: &Path) -> Self {
        Self {
            folder: folder.into(),
            file: None,
            offset: 0,
            head: Head::default(),
            head_offset: None,
            types: Vec::new(),
            body: Vec::new(),
            runs: 0..0,
            stamps: 0..0,
            records: 0..0,
            run: RunHeader::default(),
            sequence: None,
            time_ns: 0,
            is_after_damage: false,
            wanted: (0, 0),
        }
    }

    fn numbers(&self) -> Result<Vec<u64>> {
        folder::numbers(&self.folder)
            .map_err(|cause| Error::io(format!("read the recording {:?}", self.folder), cause))
    }

    fn open_file(&self, number: u64) -> Result<Option<Blocks>> {
        Blocks::open(folder::file(&self.folder, number))
    }

    fn first_header(&self, number: u64) -> Result<Option<BlockHeader>> {
        let Some(file) = self.open_file(number)? else { return Ok(None) };
        Ok(file.search(0, file.len()?)?.map(|found| found.1))
    }

    /// It reads only a few blocks, however long the recording is.
    pub fn summary(&self) -> Result<Summary> {
        let (numbers, end, mut start) =
            (self.numbers()?, Self::at_end(&self.folder)?, Self::at_start(&self.folder));
        let sizes = numbers.iter().filter_map(|number| folder::file(&self.folder, *number).metadata().ok());
        let last = end.sequence.unwrap_or(0);
        let first = loop {
            match start.advance()? {
                Some(Step::Message(place)) => break place.sequence,
                Some(Step::Gap(gap)) => break gap.sequence,
                Some(Step::Damage(_)) => {}
                None => break last,
            }
        };
        Ok(Summary {
            files: numbers.len(),
            bytes: sizes.map(|metadata| metadata.len()).sum(),
            sequences: first..last,
            times_ns: [start.time_ns, end.time_ns],
            types: end.types,
            channel: end.head.channel,
            kind: end.head.kind,
            capacity: end.head.capacity,
        })
    }

    /// One that has read to the end of the last whole block, and so knows every ring's position.
    pub(super) fn at_end(folder: &Path) -> Result<Self> {
        let (mut recording, mut before) = (Self::at_start(folder), None);
        // The last blocks may have whole headers and nothing else. Then the search is made again, for an earlier one.
        while recording.sequence.is_none() {
            let header =
                recording.seek_block(|header| before.is_none_or(|sequence| header.sequence < sequence))?;
            recording.offset = header.map_or(0, |header| header.head_offset.min(recording.offset));
            while recording.next_run() || recording.next_block()?.is_some() {}
            let Some(header) = header else { break };
            before = Some(header.sequence);
        }
        Ok(recording)
    }

    /// Goes to the last block that `is_early`, and returns its header; or else to the start.
    fn seek_block(&mut self, is_early: impl Fn(&BlockHeader) -> bool) -> Result<Option<BlockHeader>> {
        let numbers = self.numbers()?;
        *self = Self { body: std::mem::take(&mut self.body), ..Self::at_start(&self.folder) };
        // A file with no block counts as the next that has one.
        let starts_early = |index: usize| {
            let first = numbers[index..].iter().find_map(|number| self.first_header(*number).transpose());
            Ok::<_, Error>(first.transpose()?.is_some_and(|header| is_early(&header)))
        };
        let (mut early, mut late) = (0, numbers.len());
        while early < late {
            let middle = early.midpoint(late);
            if starts_early(middle)? { early = middle + 1 } else { late = middle }
        }
        for &number in numbers[..early].iter().rev() {
            if let Some(file) = self.open_file(number)?
                && let Some((offset, header)) = file.last(&is_early)?
            {
                (self.file, self.offset) = (Some((number, file)), offset);
                return Ok(Some(header));
            }
        }
        Ok(None)
    }

    /// Makes the next message the first with this sequence or a later one.
    pub fn seek_sequence(&mut self, sequence: u64) -> Result<()> {
        self.seek_block(|header| header.sequence < sequence)?;
        self.wanted = (sequence, 0);
        Ok(())
    }

    /// Makes the next message the first at this time or later, in nanoseconds since 1970.
    pub fn seek_time(&mut self, time_ns: u64) -> Result<()> {
        self.seek_block(|header| header.times_ns[0] < time_ns)?;
        self.wanted = (0, time_ns);
        Ok(())
    }

    /// The next entry, or nothing at the end. If the recorder is running, a later call may find more.
    #[inline]
    pub fn read(&mut self) -> Result<Option<Entry<'_>>> {
        Ok(self.advance()?.map(|step| match step {
            Step::Message(place) => Entry::Message(self.message(place)),
            Step::Gap(gap) => Entry::Gap(gap),
            Step::Damage(damage) => Entry::Damage(damage),
        }))
    }

    /// The message that [`advance`](Self::advance) has just found.
    #[inline(always)]
    pub(super) fn message(&self, place: Place) -> Recorded<'_> {
        Recorded {
            sequence: place.sequence,
            time_ns: self.time_ns,
            stamp_ns: place.stamp_ns,
            sender: self.run.sender.into(),
            sender_pid: self.run.sender_pid,
            type_id: place.header.type_id(),
            payload: &self.body.as_bytes()[place.offset + HEADER_BYTES..][..place.header.payload_bytes()],
            types: &self.types,
        }
    }

    #[inline(always)]
    pub(super) fn advance(&mut self) -> Result<Option<Step>> {
        loop {
            while let Some(place) = self.next_message() {
                if place.sequence >= self.wanted.0 && self.time_ns >= self.wanted.1 {
                    return Ok(Some(Step::Message(place)));
                }
            }
            if !self.next_run() {
                match self.next_block()? {
                    Some(None) => {}
                    step => return Ok(step.flatten()),
                }
            }
        }
    }

    #[inline(always)]
    fn next_message(&mut self) -> Option<Place> {
        let body = self.body.as_bytes();
        let (header, offset, rest) = loop {
            let (offset, rest) = (self.records.start, body.get(self.records.clone())?);
            let header = Header(u64::from_le_bytes(*rest.first_chunk()?));
            let rest = rest.get(header.stride()..).filter(|_| header.is_valid(rest.len()))?;
            self.records.start += header.stride();
            if header.type_id() != PADDING {
                break (header, offset, rest);
            }
        };
        let end = self.run.position.wrapping_add(u64::from(self.run.bytes)).wrapping_sub(rest.len() as u64);
        let sampled = <[u64; 2]>::read_from_prefix(&body[self.stamps.clone()]).ok().map(|found| found.0);
        let own = sampled.filter(|[position, _]| position.wrapping_add(header.stride() as u64) == end);
        self.stamps.start += if own.is_some() { 16 } else { 0 };
        let since_1970 = |monotonic_ns: u64| monotonic_ns.wrapping_add(self.run.clock_offset_ns);
        let stamp_ns = footer_in(rest, end).or(own.map(|[_, time_ns]| time_ns)).map(since_1970);
        // No message was sent after the next that has a stamp.
        let bound_ns = stamp_ns.or(sampled.map(|[_, time_ns]| since_1970(time_ns))).unwrap_or(u64::MAX);
        self.time_ns = self.time_ns.max(bound_ns.min(self.run.time_ns));
        let sequence = self.sequence.unwrap_or(0);
        self.sequence = Some(sequence.wrapping_add(1));
        Some(Place { header, offset, sequence, stamp_ns })
    }

    /// Hands `visit` the payloads that follow the message just found, and that differ from it in nothing else but their
    /// sequences, which go up to `last_sequence`. It may stop sooner. Returns how many there were.
    #[inline]
    pub(super) fn visit_alike(
        &mut self,
        place: Place,
        last_sequence: u64,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<u64> {
        let (body, stride) = (self.body.as_bytes(), place.header.stride());
        let Some(records) = body.get(self.records.clone()).filter(|_| place.stamp_ns.is_none()) else {
            return Ok(0);
        };
        let position =
            self.run.position.wrapping_add(self.run.bytes.into()).wrapping_sub(records.len() as u64);
        // The time changes only after a stamp.
        let sampled = u64::read_from_prefix(&body[self.stamps.clone()]).ok();
        let unstamped = sampled.map_or(u64::MAX, |(next, _)| next.wrapping_sub(position) / stride as u64);
        let most = unstamped.min(last_sequence.saturating_sub(place.sequence));
        let is_alike = |record: &[u8]| record.starts_with(&place.header.0.to_le_bytes());
        let (mut count, mut rest, mut visited) = (0, records, Ok(()));
        // What follows a record shows that it has no footer.
        while let Some((record, after)) = rest.split_at_checked(stride)
            && count < most
            && visited.is_ok()
            && is_alike(record)
            && is_alike(after)
        {
            visited = visit(&record[HEADER_BYTES..][..place.header.payload_bytes()]);
            (count, rest) = (count + 1, after);
        }
        self.records.start = self.records.end - rest.len();
        self.sequence = Some(place.sequence.wrapping_add(count + 1));
        visited.map(|()| count)
    }

    /// Returns false at the end of the block. What is left of the last run is passed over.
    fn next_run(&mut self) -> bool {
        while self.next_message().is_some() {}
        let Some((run, _)) = RunHeader::read_from_prefix(&self.body.as_bytes()[self.runs.clone()]).ok()
        else {
            return false;
        };
        let stamps = self.runs.start + size_of::<RunHeader>();
        let stamps = stamps..stamps + 16 * usize::from(run.stamps);
        let start = stamps.end + run.padding_bytes as usize;
        let records = start..start + run.bytes as usize;
        if run.bytes == 0 || records.end > self.runs.end {
            self.runs = 0..0;
            return false;
        }
        self.head.positions.insert(run.sender, run.position.wrapping_add(run.bytes.into()));
        (self.runs.start, self.stamps, self.records, self.run) = (records.end, stamps, records, run);
        true
    }

    /// Returns nothing at the end, and otherwise what there is to report of the next block.
    #[inline(never)]
    fn next_block(&mut self) -> Result<Option<Option<Step>>> {
        (self.runs, self.stamps, self.records) = (0..0, 0..0, 0..0);
        let mut found = self.read_block()?;
        if let Found::End = found {
            let present = self.file.as_ref().map(|file| file.0);
            let Some(later) = self.numbers()?.into_iter().find(|number| Some(*number) > present) else {
                return Ok(None);
            };
            // The recorder may have finished this file meanwhile.
            found = self.read_block()?;
            if let Found::End = found {
                if let Some(file) = self.open_file(later)? {
                    (self.file, self.offset, self.head_offset) = (Some((later, file)), 0, None);
                }
                return Ok(Some(None));
            }
        }
        let (offset, expected) = (self.offset, self.sequence);
        let (header, bytes) = match found {
            Found::Block(header)
                if self.is_after_damage || expected.is_none_or(|next| next == header.sequence) =>
            {
                (Some(header), header.bytes())
            }
            // The block is read again, after this report.
            Found::Block(_) | Found::End => (None, 0),
            Found::Damage(next) => (None, next - offset),
        };
        (self.offset, self.is_after_damage) = (offset + bytes, header.is_none());
        let Some(header) = header else {
            let path = self.file.as_ref().map(|file| file.1.path.clone()).unwrap_or_default();
            return Ok(Some(Some(Step::Damage(Damage {
                path,
                offset,
                bytes,
                sequence: expected.unwrap_or(0),
            }))));
        };
        self.enter(header, offset).map(Some)
    }

    fn read_block(&mut self) -> Result<Found> {
        self.file.as_ref().map_or(Ok(Found::End), |(_, file)| file.read(self.offset, &mut self.body))
    }

    /// Takes in the block that has just been read.
    fn enter(&mut self, header: BlockHeader, offset: u64) -> Result<Option<Step>> {
        let body = &self.body.as_bytes()[..header.body_bytes as usize];
        let head = match &self.file {
            _ if header.kind == layout::HEAD && header.head_offset == offset => parse_head(body),
            Some((_, file)) if self.head_offset != Some(header.head_offset) => {
                file.head(header.head_offset)?
            }
            _ => None,
        };
        if let Some(head) = head {
            (self.types, self.head) = (head.types.iter().map(RecordedType::of).collect(), head);
        }
        self.head.is_complete &= header.kind == layout::HEAD;
        (self.head_offset, self.time_ns) = (Some(header.head_offset), self.time_ns.max(header.times_ns[0]));
        self.sequence =
            Some(if header.kind == layout::MESSAGES { header.sequence } else { header.next_sequence() });
        match (header.kind, GapBody::read_from_prefix(body)) {
            (layout::MESSAGES, _) => self.runs = 0..body.len(),
            (layout::GAP, Ok((gap, _))) => {
                let (messages, time_ns) = ((gap.is_counted != 0).then_some(header.count), header.times_ns[1]);
                let is_wanted = header.next_sequence().max(header.sequence.saturating_add(1)) > self.wanted.0
                    && time_ns >= self.wanted.1;
                self.time_ns = time_ns;
                let gap = Gap {
                    sequence: header.sequence,
                    messages,
                    bytes: gap.bytes,
                    sender: gap.sender as usize,
                    time_ns,
                };
                return Ok(is_wanted.then_some(Step::Gap(gap)));
            }
            _ => {}
        }
        Ok(None)
    }
}

impl std::fmt::Debug for Recording {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Recording in {:?}", self.folder)
    }
}
