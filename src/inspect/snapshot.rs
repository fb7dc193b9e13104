//! What a segment held at one moment. The [module](super) has an example.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Serialize, Serializer};

use crate::PeerState;

/// The roles at the two ends of a channel.
pub(super) const SENDING: [&str; 2] = ["sender", "client"];
pub(super) const RECEIVING: [&str; 2] = ["receiver", "server"];

fn as_text<S: Serializer>(value: &impl ToString, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&value.to_string())
}

fn path_as_text<S: Serializer>(path: &std::path::Path, serializer: S) -> Result<S::Ok, S::Error> {
    as_text(&path.display(), serializer)
}

/// A segment. Its peers go on while it is read, so two figures may be from slightly different moments.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The file's name.
    pub name: String,
    /// Where the file is.
    #[serde(serialize_with = "path_as_text")]
    pub path: PathBuf,
    /// Such as `queue`.
    pub kind: String,
    /// The format's version.
    pub version: u32,
    /// Tells this segment from an earlier one of the same name.
    pub id: String,
    /// The memory that it takes.
    pub bytes: u64,
    /// The file's length, holes included.
    pub file_bytes: u64,
    /// The time since it was created.
    pub age_s: f64,
    /// Whether any live process has it open, as a peer or not.
    pub is_open: bool,
    /// Whether it may outlive its peers.
    pub is_persistent: bool,
    /// The peers that are attached, or died there.
    pub peers: Vec<Peer>,
    /// How many peers have died since it was created.
    pub deaths: u64,
    /// The message types that have been used on it.
    pub types: Vec<TypeInfo>,
    /// A channel's rings.
    pub rings: Vec<Ring>,
    /// The pid of the live recorder that its senders wait for.
    pub recorder_pid: Option<u32>,
    /// A table's shape and progress.
    pub table: Option<TableInfo>,
    /// A group's members, by slot.
    pub ranks: Vec<Rank>,
    /// The items of a Python `Queue`.
    pub spool: Option<Spool>,
    /// A pool's buffers.
    pub pool: Option<PoolInfo>,
    /// A data loader's workers.
    pub loader_workers: Vec<LoaderWorker>,
    /// The roles of the peers that were last in each slot.
    #[serde(skip)]
    pub(super) roles_seen: BTreeSet<String>,
}

/// The items of a Python `Queue`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Spool {
    /// How many have been put.
    pub sent: u64,
    /// How many of those nobody has got yet.
    pub waiting: u64,
    /// The bytes of those. A kill may leave it off by one item, and in version 1 it is zero.
    #[serde(skip)]
    pub waiting_bytes: u64,
    /// Its `maxsize`, if it has one.
    pub max_items: Option<u64>,
    /// The slots of the receivers that have got items which are not declared done, and how many.
    #[serde(skip)]
    pub(super) unfinished: Vec<(usize, u64)>,
}

/// The buffers of a pool, and the bytes of their pages.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PoolInfo {
    /// The most that all may take, if it has a limit.
    pub limit_bytes: Option<u64>,
    /// Those that a process holds, or held when it died.
    pub held: u64,
    /// Their bytes.
    pub held_bytes: u64,
    /// Those that are on their way in a message.
    pub sent: u64,
    /// Their bytes.
    pub sent_bytes: u64,
    /// Those that wait to be reused.
    pub free: u64,
    /// Their bytes.
    pub free_bytes: u64,
}

/// A worker of a data loader, with its predecessors.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LoaderWorker {
    /// Its id in the loader.
    pub index: usize,
    /// Its place in the peer table.
    pub slot: usize,
    /// The batches that it has made.
    pub batches: u64,
    /// Those of them that the trainer has yet to receive.
    pub ready: u64,
    /// How long the trainer has waited for it.
    pub awaited_s: f64,
}

impl Snapshot {
    /// The bytes that some receiver has yet to release, or some shard to apply.
    pub fn backlog_bytes(&self) -> u64 {
        let pushes = self.served().into_iter().flat_map(|served| &served.shards).map(|shard| shard.lag_bytes);
        self.rings
            .iter()
            .map(Ring::fill_bytes)
            .chain(pushes)
            .chain(self.spool.as_ref().map(|spool| spool.waiting_bytes))
            .chain(self.pool.as_ref().map(|pool| pool.sent_bytes))
            .fold(0, u64::saturating_add)
    }

    /// A served table's shards and workers.
    pub fn served(&self) -> Option<&Serving> {
        self.table.as_ref()?.served.as_ref()
    }

    /// How many peers are alive.
    pub fn live_peers(&self) -> usize {
        self.peers.len() - self.dead_peers()
    }

    /// How many peers are dead.
    pub fn dead_peers(&self) -> usize {
        self.peers.iter().filter(|peer| peer.state == PeerState::Dead).count()
    }

    pub(super) fn in_slots(&self, slots: &Range<usize>) -> Vec<&Peer> {
        self.peers.iter().filter(|peer| slots.contains(&peer.slot)).collect()
    }

    /// Whether a peer in one of these roles has ever been attached.
    pub(super) fn has_had(&self, roles: [&'static str; 2]) -> bool {
        roles.iter().any(|role| self.roles_seen.contains(*role))
    }

    pub(super) fn in_roles(&self, roles: [&'static str; 2]) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter(move |peer| roles.contains(&peer.role.as_str()))
    }

    /// The age of the oldest message that the peer in `slot` has yet to release.
    pub fn oldest_unread_s(&self, slot: usize) -> Option<f64> {
        let cursors =
            self.rings.iter().flat_map(|ring| &ring.cursors).filter(|cursor| cursor.readers.contains(&slot));
        cursors.filter_map(|cursor| cursor.oldest_unread_s).reduce(f64::max)
    }

    /// The peer in `slot`.
    pub fn peer(&self, slot: usize) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.slot == slot)
    }
}

/// A process that is attached to a segment, or died there.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Peer {
    /// Its place in the peer table.
    pub slot: usize,
    /// Such as `sender`.
    pub role: String,
    /// Its process id, in its own PID namespace.
    pub pid: u32,
    /// Its process name.
    pub name: String,
    /// What it is doing.
    #[serde(serialize_with = "as_text")]
    pub state: PeerState,
    /// What it is blocked on in this segment: `message`, `room`, `ranks` or `shards`.
    pub awaits: Option<&'static str>,
    /// How long it and its predecessors in the slot have waited in blocking calls. In version 1 it is zero.
    pub blocked_s: f64,
    /// How late the messages that it receives are.
    pub latency: Option<super::Latency>,
    #[serde(skip)]
    pub(super) wait_flags: u64,
    #[serde(skip)]
    pub(super) pid_namespace: u64,
}

impl std::fmt::Display for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (pid {}, {:?})", self.role, self.pid, self.name)
    }
}

/// A message type, as its first user described it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TypeInfo {
    /// Its type id.
    pub id: i32,
    /// Such as `Tick{id:u64,price:f64}`. In version 1 a long one is cut short.
    pub layout: String,
    /// Its alignment.
    pub align: usize,
}

/// A lane or a broadcast ring.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Ring {
    /// Its number in the segment.
    pub index: usize,
    /// The slot of the peer that writes it.
    pub writer: usize,
    /// Its size.
    pub capacity_bytes: u64,
    /// The position at which the next record goes, which is also the bytes written so far.
    pub tail: u64,
    /// The messages that have passed: sent on a broadcast, and otherwise released.
    pub messages: u64,
    /// Whether the writer is inside a claim.
    pub has_open_claim: bool,
    /// Whether the writer has found no room, and not been given any since.
    pub is_full: bool,
    /// The bytes that its lossless recorder has yet to write.
    pub recorder_lag_bytes: Option<u64>,
    /// How far it has been read. A broadcast has one for each receiver.
    pub cursors: Vec<Cursor>,
    #[serde(skip)]
    pub(super) site: super::site::Site,
}

impl Ring {
    /// The cursor that holds the writer back.
    pub(super) fn slowest(&self) -> Option<&Cursor> {
        self.cursors.iter().filter(|cursor| cursor.is_lossless).max_by_key(|cursor| cursor.lag_bytes)
    }

    /// The bytes that the writer cannot reuse yet.
    pub fn fill_bytes(&self) -> u64 {
        self.slowest().map_or(0, |cursor| cursor.lag_bytes)
    }
}

/// How far a ring has been read.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Cursor {
    /// The slots of the peers that may move it.
    pub readers: Range<usize>,
    /// Everything before this position is released.
    pub head: u64,
    /// The bytes from there to the tail.
    pub lag_bytes: u64,
    /// The age of the message at the head, if there is one, by the nearest stamp.
    pub oldest_unread_s: Option<f64>,
    /// The messages before the head.
    pub released: u64,
    /// The messages that the receiver keeps.
    pub kept: u64,
    /// Whether the writer waits for it.
    pub is_lossless: bool,
    /// The messages that the lossy receivers in its slot have missed. In version 1 it is zero.
    pub missed: u64,
    /// On a work queue, the slot of the receiver that has the oldest task.
    #[serde(skip)]
    pub(super) holder: Option<usize>,
}

/// The shape of a table, and how far it is served.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TableInfo {
    /// The number of rows, of the first table if there are several.
    pub rows: usize,
    /// The number of columns, likewise.
    pub columns: usize,
    /// Each table of a collection, or the one that has keys or half rows.
    pub members: Vec<MemberTable>,
    /// `rows`, `columns` or `shared`.
    pub split: String,
    /// The columns that each shard writes.
    pub shard_columns: Vec<Range<usize>>,
    /// Only a table that is split by rows has this.
    pub served: Option<Serving>,
}

/// One table of a segment.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MemberTable {
    /// It is empty outside a collection.
    pub name: String,
    /// Its rows, or its capacity.
    pub rows: usize,
    /// The values in a row.
    pub columns: usize,
    /// `f32`, `bf16` or `f16`.
    pub precision: String,
    /// How many keys it holds, if it is keyed.
    pub keys: Option<usize>,
    /// Whether it makes room for new keys.
    pub evicts: bool,
}

/// How far a served table's shards and workers have got.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Serving {
    /// Its name and present settings.
    pub optimizer: String,
    /// The rate that is in force in shard 0.
    pub learning_rate: f64,
    /// By slot.
    pub shards: Vec<ShardProgress>,
    /// Those that are attached or died there, and those that left pushes waiting or were cut off.
    pub workers: Vec<WorkerProgress>,
}

/// What a shard and its predecessors have committed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ShardProgress {
    /// The rows that they have changed, each time counted.
    pub updates: u64,
    /// Adam's count.
    pub optimizer_step: u64,
    /// The rate that is in force.
    pub learning_rate: f64,
    /// The bytes of pushes that wait for it.
    pub lag_bytes: u64,
}

/// A worker of a served table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WorkerProgress {
    /// Its place in the peer table.
    pub slot: usize,
    /// Whether it is in the middle of a push.
    pub is_pushing: bool,
    /// The bytes that it has pushed, and the shards have yet to apply.
    pub lag_bytes: u64,
    /// Its count of steps.
    pub steps: u64,
    /// How many more the fastest live worker has, if this one is alive.
    pub steps_behind: Option<u64>,
    /// The first shard that has cut it off, and why.
    pub cut_off_reason: Option<String>,
}

/// A member of a group, or a place that one has left or not yet taken.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Rank {
    /// Its slot, which is the rank that it joined as.
    pub slot: usize,
    /// Its rank now, unless the others have regrouped without it.
    pub rank: Option<usize>,
    /// Its id, once it has joined.
    pub id: Option<String>,
    /// The collectives that it has completed.
    pub completed: u64,
    /// The call that it is in, such as `all_reduce (sum) of 4 f32`.
    pub operation: Option<String>,
    /// Whether a call has failed, and it has yet to regroup.
    pub has_given_up: bool,
    /// The slots of the members that it waits for, ascending.
    pub waits_for: Vec<usize>,
    /// Its step, and the tail and head of the lane that it waits on.
    #[serde(skip)]
    pub(super) progress: [u64; 3],
}

impl std::fmt::Display for Rank {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rank = self.rank.unwrap_or(self.slot);
        write!(f, "{}", crate::group::layout::title(rank, self.id.as_deref()))
    }
}
