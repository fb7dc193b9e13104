//! Appending blocks to a recording: rolling its files, syncing them, and dropping old ones.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::folder;
use super::layout::{self, ALIGN, BlockHeader, Head};
use crate::wait::{Deadline, retry};
use crate::{Error, Result};

/// A successor reads from the last head on, and a reader finds one within this much of one that is damaged.
const HEAD_SPACING_BYTES: u64 = 16 << 20;
/// For a killed predecessor to let go of the folder.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Policy {
    pub file_bytes: Option<u64>,
    pub max_bytes: Option<u64>,
    pub max_age: Option<Duration>,
    pub sync_interval: Option<Duration>,
}

struct Open {
    file: File,
    bytes: u64,
    head_offset: u64,
    began: Instant,
    has_messages: bool,
}

pub(super) struct Writer {
    folder: PathBuf,
    /// The folder itself, which is locked.
    lock: File,
    policy: Policy,
    number: u64,
    open: Option<Open>,
    /// Since when something has been written and not synced.
    unsynced: Option<Instant>,
    /// What the next head will say. The positions are those of what has been written.
    pub head: Head,
    pub is_head_stale: bool,
    /// Where the written blocks end.
    pub sequence: u64,
    pub time_ns: u64,
}

/// A block with room for its header.
pub(super) fn empty_block(block: &mut Vec<u8>) {
    block.clear();
    block.resize(ALIGN, 0);
}

fn failure(folder: &Path, cause: io::Error) -> Error {
    let remedy = match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            "\n  all that was written can be read; free some space, or bound the recording's size"
        }
        _ => "",
    };
    Error::io(format!("record into {folder:?}"), io::Error::new(cause.kind(), format!("{cause}{remedy}")))
}

impl Writer {
    /// Creates the folder if need be, and locks it. No file that exists is ever written again.
    pub fn open(folder: &Path, policy: Policy) -> Result<Self> {
        let failed = |cause| failure(folder, cause);
        let lock = fs::create_dir_all(folder).and_then(|()| File::open(folder)).map_err(failed)?;
        let try_lock = || match lock.try_lock() {
            Ok(()) => Ok(Some(())),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(failed(cause)),
        };
        retry(Deadline::After(LOCK_TIMEOUT), try_lock)?
            .ok_or_else(|| Error::busy(format!("another recorder is writing to {folder:?}")))?;
        Ok(Self {
            number: folder::numbers(folder).map_err(failed)?.last().copied().unwrap_or(0),
            folder: folder.into(),
            lock,
            policy,
            open: None,
            unsynced: None,
            head: Head::default(),
            is_head_stale: true,
            sequence: 0,
            time_ns: 0,
        })
    }

    /// A quarter of any bound on the whole, so that dropping one does not empty the recording.
    fn file_bytes(&self) -> u64 {
        self.policy
            .file_bytes
            .unwrap_or_else(|| self.policy.max_bytes.map_or(u64::MAX, |most| most / 4).min(256 << 20))
    }

    /// Writes a block from [`empty_block`], after a head if one is due. `time_ns` is that of its last message.
    pub fn append(&mut self, kind: u16, count: u64, time_ns: u64, block: &mut Vec<u8>) -> Result<()> {
        let is_full = |open: &Open| {
            open.has_messages && open.bytes + block.len() as u64 + ALIGN as u64 > self.file_bytes()
        };
        if self.open.as_ref().is_some_and(is_full) {
            self.close()?;
        }
        if self.is_head_stale
            || self.open.as_ref().is_none_or(|open| open.bytes - open.head_offset >= HEAD_SPACING_BYTES)
        {
            self.write_head()?;
        }
        self.write(kind, count, time_ns, block)
    }

    pub fn write_head(&mut self) -> Result<()> {
        if self.open.is_none() {
            self.number += 1;
            let file = File::create_new(folder::file(&self.folder, self.number));
            let file = file.map_err(|cause| failure(&self.folder, cause))?;
            self.open =
                Some(Open { file, bytes: 0, head_offset: 0, began: Instant::now(), has_messages: false });
            self.policy
                .sync_interval
                .map_or(Ok(()), |_| self.lock.sync_all())
                .map_err(|cause| failure(&self.folder, cause))?;
            self.drop_old_files()?;
        }
        let mut block = vec![0; ALIGN];
        serde_json::to_writer(&mut block, &self.head).expect("it is plain data");
        self.is_head_stale = false;
        self.write(layout::HEAD, 0, self.time_ns, &mut block)
    }

    fn write(&mut self, kind: u16, count: u64, time_ns: u64, block: &mut Vec<u8>) -> Result<()> {
        let open = self.open.as_mut().expect("a head has been written");
        block.resize((block.len() + 1).next_multiple_of(ALIGN) - 1, 0);
        block.push(layout::LAST_BYTE);
        let head_offset = if kind == layout::HEAD { open.bytes } else { open.head_offset };
        let mut header = BlockHeader {
            magic: layout::MAGIC,
            version: layout::VERSION,
            kind,
            body_bytes: (block.len() - ALIGN) as u32,
            sequence: self.sequence,
            count,
            times_ns: [self.time_ns, self.time_ns.max(time_ns)],
            head_offset,
            body_crc: crc32fast::hash(&block[ALIGN..]),
            crc: 0,
        };
        header.crc = header.checksum(open.bytes);
        block[..ALIGN].copy_from_slice(header.as_bytes());
        if let Err(cause) = open.file.write_all(block) {
            // Nothing may follow a block that is cut.
            self.open = None;
            return Err(failure(&self.folder, cause));
        }
        (open.bytes, open.head_offset) = (open.bytes + header.bytes(), head_offset);
        open.has_messages |= kind != layout::HEAD;
        (self.sequence, self.time_ns) = (header.next_sequence(), header.times_ns[1]);
        self.unsynced.get_or_insert_with(Instant::now);
        self.sync_if_due()
    }

    /// How soon [`tend`](Self::tend) has something to do, at the latest.
    pub fn due_in(&self) -> Duration {
        let sync = self
            .unsynced
            .zip(self.policy.sync_interval)
            .map(|(since, every)| every.saturating_sub(since.elapsed()));
        sync.unwrap_or(Duration::MAX).min(Duration::from_secs(1))
    }

    fn sync_if_due(&mut self) -> Result<()> {
        if self.due_in().is_zero() { self.sync() } else { Ok(()) }
    }

    pub fn sync(&mut self) -> Result<()> {
        let file =
            self.open.as_ref().filter(|_| self.unsynced.take().and(self.policy.sync_interval).is_some());
        file.map_or(Ok(()), |open| open.file.sync_data()).map_err(|cause| failure(&self.folder, cause))
    }

    fn close(&mut self) -> Result<()> {
        self.write_head().and_then(|()| self.sync())?;
        self.open = None;
        Ok(())
    }

    /// What must happen even when no message comes.
    pub fn tend(&mut self) -> Result<()> {
        self.sync_if_due()?;
        let Some(most) = self.policy.max_age else { return Ok(()) };
        if self.open.as_ref().is_some_and(|open| open.has_messages && open.began.elapsed() >= most / 4) {
            self.close().and_then(|()| self.write_head())?;
        }
        self.drop_old_files()
    }

    /// It leaves room for the file that is being written, which is never dropped.
    fn drop_old_files(&self) -> Result<()> {
        let Policy { max_bytes, max_age, .. } = self.policy;
        if max_bytes.is_none() && max_age.is_none() {
            return Ok(());
        }
        let (failed, mut bytes, mut is_old) =
            (|cause| failure(&self.folder, cause), self.file_bytes(), false);
        let mut doomed = Vec::new();
        for number in folder::numbers(&self.folder)
            .map_err(failed)?
            .into_iter()
            .rev()
            .filter(|number| *number < self.number)
        {
            let Ok(metadata) = folder::file(&self.folder, number).metadata() else { continue };
            bytes = bytes.saturating_add(metadata.len());
            let age = metadata.modified().ok().and_then(|time| time.elapsed().ok());
            is_old |=
                max_bytes.is_some_and(|most| bytes > most) || max_age.is_some_and(|most| age > Some(most));
            doomed.extend(is_old.then_some(number));
        }
        // The oldest first, so that a kill leaves no hole.
        doomed
            .into_iter()
            .rev()
            .try_for_each(|number| fs::remove_file(folder::file(&self.folder, number)))
            .map_err(failed)
    }
}
