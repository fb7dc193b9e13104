//! Looks into segments without joining them.
//!
//! Files are opened read-only and read with `pread`, so a hole or a truncated file cannot crash the
//! caller. Nothing here takes a peer's slot, consumes a message or makes a peer wait. It works on live
//! segments, on those whose processes are dead, and on copies.
//!
//! To add a kind of segment, read its body in `Inspector::snapshot`, and say in `stalls` how it gets stuck.
//!
//! ```
//! use ringshard::Queue;
//! use ringshard::inspect::Folder;
//!
//! let queue = Queue::named("doc-inspect");
//! let (mut sender, mut receiver) = (queue.sender()?, queue.receiver()?);
//! sender.send(&7_u32)?;
//!
//! let inspector = Folder::new(None)?.open("doc-inspect")?;
//! let snapshot = inspector.snapshot()?;
//! assert_eq!((snapshot.kind.as_str(), snapshot.peers.len(), snapshot.backlog_bytes()), ("queue", 2, 16));
//! assert_eq!(inspector.tap(&snapshot.rings[0]).read()?.records[0].payload, [7, 0, 0, 0]);
//! # receiver.recv::<u32>()?;
//! # Ok::<(), ringshard::Error>(())
//! ```

mod crowding;
mod deadlock;
mod doctor;
mod fields;
mod finding;
mod folder;
mod holdups;
mod inspector;
mod latency;
mod loaders;
mod outages;
mod ranks;
mod rehearsal;
mod rings;
mod site;
mod snapshot;
mod stalls;
mod strangers;
mod tables;
mod take_snapshot;
mod tap;
mod value;
mod waits;

pub use fields::Fields;
pub use finding::Finding;
pub use folder::{Collect, Folder, Verdict};
pub use inspector::Inspector;
pub use latency::Latency;
pub use loaders::Pace;
pub use snapshot::{
    Cursor, LoaderWorker, MemberTable, Peer, PoolInfo, Rank, Ring, Serving, ShardProgress, Snapshot, Spool,
    TableInfo, TypeInfo, WorkerProgress,
};
pub use tap::{Batch, Record, Tap};
