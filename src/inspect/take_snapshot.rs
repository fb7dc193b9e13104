//! Reads the part that every segment has, and then its body by kind.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use super::{Inspector, Peer, Snapshot, Spool, TypeInfo, ranks, rings, tables};
use crate::channel::layout::Geometry;
use crate::protocol::mpmc_log::layout as queue;
use crate::segment::layout::{self, Header, Identity, State, Status, TypeDescription, slot};
use crate::segment::{Awaited, Kind};
use crate::shard::layout::Shape;
use crate::{Error, PeerState, Result, spool};

impl Inspector {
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
