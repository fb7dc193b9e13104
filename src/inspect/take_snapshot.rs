//! Reads the part that every segment has, and then its body by kind.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use super::{Inspector, Peer, Snapshot, Spool, TypeInfo, ranks, rings, tables};
use crate::channel::layout::{CAPACITY, Geometry, HOLD};
use crate::protocol::mpmc_log::layout as queue;
use crate::segment::layout::{self, Header, Identity, State, Status, slot};
use crate::segment::{Awaited, Kind, descriptions};
use crate::shard::layout::Shape;
use crate::wait::report::flag;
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
        let mut deaths = 0;
        let mut roles_seen = BTreeSet::new();
        for slot in 0..used {
            let state = self.state(slot)?;
            if state.status() == Status::Unused {
                continue;
            }
            let identity: Identity = self.read(layout::slot_offset(slot) + slot::IDENTITY)?;
            let peer = self.peer(slot, state, &identity)?;
            let is_unmarked =
                |peer: &Peer| peer.state == PeerState::Dead && state.status() == Status::Attached;
            deaths += u64::from(state.deaths()) + u64::from(peer.as_ref().is_some_and(is_unmarked));
            roles_seen.insert(identity.describe(PeerState::Dead).role);
            taken.push(slot);
            peers.extend(peer);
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
            file_bytes: metadata.len(),
            age_s: age.as_secs_f64(),
            is_open: self.is_locked(layout::PRESENCE_LOCK)?,
            is_persistent: header.flags & Header::DURABLE != 0,
            peers,
            deaths,
            roles_seen,
            types: self.types()?,
            rings: Vec::new(),
            recorder_pid: None,
            table: None,
            ranks: Vec::new(),
            spool: None,
            pool: None,
            loader_workers: Vec::new(),
        };
        let misfit = || self.corrupt(layout::MISFIT);
        match kind {
            Kind::Queue | Kind::Broadcast | Kind::WorkQueue | Kind::Service => {
                let mut geometry = Geometry::of(header).ok_or_else(misfit)?;
                if geometry.grows && taken.iter().any(|slot| geometry.sender_slots().contains(slot)) {
                    geometry = geometry
                        .with_capacity(self.read(geometry.control() + CAPACITY)?)
                        .ok_or_else(misfit)?;
                }
                let hold: u64 = self.read(geometry.control() + HOLD)?;
                let is_held = hold & 1 == 1 && self.is_locked(layout::RECORDER_LOCK)?;
                snapshot.recorder_pid = is_held.then_some((hold >> 32) as u32);
                snapshot.rings = rings::read(self, &geometry, &taken, &snapshot.peers, is_held)?;
            }
            Kind::Group => snapshot.ranks = ranks::read(self, &taken, &snapshot)?,
            Kind::Buffer | Kind::Ledger | Kind::List => {}
            Kind::Pool => snapshot.pool = Some(self.pool()?),
            Kind::Loader => snapshot.loader_workers = self.loader_workers()?,
            Kind::Spool => snapshot.spool = Some(self.spool(&taken)?),
            Kind::Table => {
                let shape = Shape::of(header, |offset| self.read(offset).ok()).ok_or_else(misfit)?;
                snapshot.table = Some(tables::read(self, &shape, &taken, &snapshot)?);
            }
        }
        Ok(snapshot)
    }

    fn spool(&self, slots: &[usize]) -> Result<Spool> {
        let most = spool::layout::bound(&self.header).ok_or_else(|| self.corrupt(layout::MISFIT))?;
        let taken: u64 = self.read(spool::layout::CONTROL + queue::TAKEN)?;
        let mut bytes = 0_u64;
        // The receivers come first, so that what they have taken has been counted as sent.
        for &slot in slots.iter().filter(|_| self.header.version >= 2) {
            bytes = match slot.checked_sub(spool::layout::PEERS) {
                None => bytes.wrapping_sub(self.read(spool::layout::taken_bytes(slot))?),
                Some(sender) => bytes.wrapping_add(self.read(spool::layout::sent_bytes(sender))?),
            };
        }
        let sent = self.read::<u64>(spool::layout::CONTROL + queue::SENT)? >> queue::LOG_BITS;
        let waiting = sent.saturating_sub(taken);
        let waiting_bytes = if waiting == 0 { 0 } else { bytes.cast_signed().max(0).cast_unsigned() };
        let mut unfinished = Vec::new();
        for &slot in slots.iter().filter(|slot| **slot < spool::layout::PEERS) {
            let count: u64 = self.read(spool::layout::unfinished(slot))?;
            unfinished.extend((count > 0).then_some((slot, count)));
        }
        let max_items = Some(most).filter(|most| *most != u64::MAX);
        Ok(Spool { sent, waiting, waiting_bytes, max_items, unfinished })
    }

    fn state(&self, slot: usize) -> Result<State> {
        self.read(layout::slot_offset(slot) + slot::STATE).map(State)
    }

    fn peer(&self, slot: usize, state: State, identity: &Identity) -> Result<Option<Peer>> {
        if state.status() == Status::Closed {
            return Ok(None);
        }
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
            (Awaited::Tasks, "tasks"),
            (Awaited::Ranks, "ranks"),
            (Awaited::Shards, "shards"),
        ]
        .into_iter()
        .find(|(code, _)| *code as u64 == awaited & !flag::ALL);
        let awaits = awaits.filter(|_| info.state != PeerState::Dead).map(|(_, text)| text);
        Ok(Some(Peer {
            slot,
            role: info.role,
            pid: info.pid,
            name: info.name,
            state: info.state,
            awaits,
            blocked_s: self.read::<u64>(layout::slot_offset(slot) + slot::BLOCKED_NS)? as f64 / 1e9,
            latency: self.latency(slot)?,
            wait_flags: awaited & flag::ALL,
            pid_namespace: identity.pid_namespace,
        }))
    }

    /// The message types that have been used so far.
    pub fn types(&self) -> Result<Vec<TypeInfo>> {
        let keys: [u64; layout::MAX_TYPES] = self.read(layout::TYPE_KEYS)?;
        let describe = |(index, _): (usize, u64)| {
            let found =
                descriptions::read(&self.file, &self.header, index).map_err(|cause| self.failed(cause))?;
            Ok(TypeInfo { id: found.id(), align: found.align, layout: found.text })
        };
        keys.into_iter().enumerate().filter(|(_, key)| *key != 0).map(describe).collect()
    }
}
