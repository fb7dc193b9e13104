//! One open file, and the part of it that every segment has.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, SystemTime};

use zerocopy::{FromBytes, IntoBytes};

use super::{Peer, Snapshot, Spool, TypeInfo, ranks, rings, tables};
use crate::channel::layout::Geometry;
use crate::protocol::mpmc_log::layout as queue;
use crate::segment::layout::{self, Fault, Header, Identity, State, Status, TypeDescription, slot};
use crate::segment::{Awaited, Kind};
use crate::shard::layout::Shape;
use crate::sys::{self, lock};
use crate::{Error, PeerState, Result, spool};

/// A segment's file, opened read-only. The [module](super) has an example.
pub struct Inspector {
    path: PathBuf,
    file: File,
    pub(super) header: Header,
}

impl Inspector {
    /// Opens a segment or a copy of one. Fails with [`Error::Foreign`], [`Error::Corrupt`] or, for a
    /// newer format, [`Error::Unsupported`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let failed = |cause| Error::io(format!("read {path:?}"), cause);
        let foreign = || Error::foreign(format!("{path:?} is not a ringshard segment"));
        // Opening a FIFO or a device would disturb its users.
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(foreign());
        }
        let file = sys::file::open_to_read(path).map_err(failed)?;
        let header = Header::read(&file).map_err(failed)?.map_err(|fault| match fault {
            Fault::Foreign => foreign(),
            Fault::Version(found) => Error::unsupported(format_args!("{path:?}"), found, layout::VERSION),
            Fault::Length { .. } | Fault::Slots(_) => corrupt(path, fault),
        })?;
        Ok(Self { path: path.to_owned(), file, header })
    }

    /// Whether the file has lost its name.
    pub fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    pub(super) fn corrupt(&self, what: impl std::fmt::Display) -> Error {
        corrupt(&self.path, what)
    }

    fn failed(&self, cause: std::io::Error) -> Error {
        Error::io(format!("read {:?}", self.path), cause)
    }

    pub(super) fn read_into(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        // Pairs with the writers' releases. A system call alone does not keep reads in order.
        fence(Ordering::Acquire);
        self.file.read_exact_at(into, offset as u64).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => {
                self.corrupt(format_args!("it ends before offset {}", offset + into.len()))
            }
            _ => self.failed(cause),
        })
    }

    pub(super) fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_into(offset, value.as_mut_bytes()).map(|()| value)
    }

    pub(super) fn is_locked(&self, byte: u64) -> Result<bool> {
        lock::is_held(&self.file, byte).map_err(|cause| self.failed(cause))
    }

    /// The segment as it is now. This reads no message, so its cost does not grow with the backlog.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let (header, metadata) = (&self.header, self.file.metadata().map_err(|cause| self.failed(cause))?);
        let kind = Kind::from_code(header.kind);
        let kind = kind.ok_or_else(|| Error::Unsupported {
            message: format!("cannot read {:?}: it is of an unknown kind, {}", self.path, header.kind),
        })?;
        let used = (self.read::<u64>(layout::SLOTS_USED)? as usize).min(header.slots());
        let (mut peers, mut taken) = (Vec::new(), Vec::new());
        for slot in 0..used {
            let state = self.state(slot)?;
            taken.extend((state.status() != Status::Unused).then_some(slot));
            peers.extend(self.peer(slot, state)?);
        }
        let age = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .saturating_sub(Duration::from_nanos(header.created_ns));
        let mut snapshot = Snapshot {
            name: self.path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            path: self.path.clone(),
            kind: kind.to_string(),
            version: header.version,
            id: format!("{:016x}", header.id),
            bytes: metadata.blocks() * 512,
            file_bytes: header.bytes,
            age_s: age.as_secs_f64(),
            is_open: self.is_locked(layout::PRESENCE_LOCK)?,
            is_persistent: header.flags & Header::DURABLE != 0,
            peers,
            types: self.types()?,
            rings: Vec::new(),
            table: None,
            ranks: Vec::new(),
            spool: None,
        };
        let misfit = || self.corrupt(layout::MISFIT);
        match kind {
            Kind::Queue | Kind::Broadcast | Kind::WorkQueue | Kind::Service => {
                snapshot.rings =
                    rings::read(self, &Geometry::of(header).ok_or_else(misfit)?, &taken, &snapshot.peers)?;
            }
            Kind::Group => snapshot.ranks = ranks::read(self, &taken, &snapshot)?,
            Kind::Buffer | Kind::Ledger => {}
            Kind::Spool => {
                let most = spool::layout::bound(header).ok_or_else(misfit)?;
                let taken: u64 = self.read(spool::layout::CONTROL + queue::TAKEN)?;
                let sent = self.read::<u64>(spool::layout::CONTROL + queue::SENT)? >> queue::LOG_BITS;
                let max_items = Some(most).filter(|most| *most != u64::MAX);
                snapshot.spool = Some(Spool { sent, waiting: sent.saturating_sub(taken), max_items });
            }
            Kind::Table => {
                let shape = Shape::of(header).ok_or_else(misfit)?;
                snapshot.table = Some(tables::read(self, &shape, &taken, &snapshot)?);
            }
        }
        Ok(snapshot)
    }

    fn state(&self, slot: usize) -> Result<State> {
        self.read(layout::slot_offset(slot) + slot::STATE).map(State)
    }

    fn peer(&self, slot: usize, state: State) -> Result<Option<Peer>> {
        if matches!(state.status(), Status::Unused | Status::Closed) {
            return Ok(None);
        }
        let identity: Identity = self.read(layout::slot_offset(slot) + slot::IDENTITY)?;
        let info = identity.describe(match state.status() {
            Status::External => PeerState::External,
            Status::Attached if self.is_locked(layout::slot_lock(slot))? => identity.live_state(),
            // It has closed meanwhile.
            Status::Attached if self.state(slot)? != state => return Ok(None),
            _ => PeerState::Dead,
        });
        let awaited: u64 = self.read(layout::slot_offset(slot) + slot::AWAITED)?;
        let awaits = [
            (Awaited::Message, "message"),
            (Awaited::Room, "room"),
            (Awaited::Ranks, "ranks"),
            (Awaited::Shards, "shards"),
        ]
        .into_iter()
        .find(|(code, _)| *code as u64 == awaited);
        let awaits = awaits.filter(|_| info.state != PeerState::Dead).map(|(_, text)| text);
        Ok(Some(Peer {
            slot,
            role: info.role,
            pid: info.pid,
            name: info.name,
            state: info.state,
            awaits,
            pid_namespace: identity.pid_namespace,
        }))
    }

    /// The message types that have been used so far.
    pub fn types(&self) -> Result<Vec<TypeInfo>> {
        let keys: [u64; layout::MAX_TYPES] = self.read(layout::TYPE_KEYS)?;
        let describe = |(index, key): (usize, u64)| {
            let description: TypeDescription = self.read(layout::description_offset(index))?;
            Ok(TypeInfo {
                id: (key >> 32) as i32,
                layout: layout::text(&description.text),
                align: description.align as usize,
            })
        };
        keys.into_iter().enumerate().filter(|(_, key)| *key != 0).map(describe).collect()
    }
}

fn corrupt(path: &Path, what: impl std::fmt::Display) -> Error {
    Error::corrupt(format!("{path:?} is corrupt: {what}"))
}

impl std::fmt::Debug for Inspector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Inspector of {:?}", self.path)
    }
}
